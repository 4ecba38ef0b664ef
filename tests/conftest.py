import signal

# A shell starts a background job with interrupts ignored, which our scripts would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
