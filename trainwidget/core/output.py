"""What a run has printed."""

import threading

MAX_CHARACTERS = 20_000


class Output:
    """The text that a run's thread has printed, of which only the end is kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._text = ""
        self.written = 0  # characters so far, dropped ones included: a cursor for ``since``

    def write(self, text: str) -> None:
        with self._lock:
            self._text = (self._text + text)[-MAX_CHARACTERS:]
            self.written += len(text)

    def since(self, cursor: int) -> tuple[str, int]:
        """What is still kept of the text after ``cursor``, and the next cursor."""
        with self._lock:
            fresh = self.written - cursor
            return (self._text[-fresh:] if fresh > 0 else ""), self.written
