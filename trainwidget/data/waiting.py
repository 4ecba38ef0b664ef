"""How long each thread has waited for its training batches."""

import threading


class _Waited(threading.local):
    seconds = 0.0


waited = _Waited()
