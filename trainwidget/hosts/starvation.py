"""Notices when a busy cell takes the interpreter away from the training thread."""

import threading
import time
from collections.abc import Callable

from ..core.record import WAITING_FOR_CELL, Record
from ..jupyter import cells, inbox

STARVED = (
    "A busy cell is slowing this run, because both share one Python interpreter. "
    "It picks up speed when the cell ends. With processes=1 a run has an interpreter of its own."
)
WINDOW_SECONDS = 1.0


class StarvationWatch:
    """Make it on the training thread. ``warn`` gets the warning, and later an empty text."""

    def __init__(self, record: Record, warn: Callable[[str], None]) -> None:
        self._record, self._warn = record, warn
        self._thread = threading.current_thread()
        self._since: tuple[float, float, float] | None = None
        self._starved = False

    def reset(self) -> None:
        self._since = None
        self._tell(starved=False)

    def sample(self) -> None:
        """Compare this thread's processor time with the others', once in each window."""
        if threading.current_thread() is not self._thread:
            return
        trains = self._record.state == "running" and self._record.activity != WAITING_FOR_CELL
        if not trains or not cells.is_executing() or inbox.is_blocking():
            self.reset()
            return
        since, now = self._since, (time.monotonic(), time.thread_time(), time.process_time())
        if since is None:
            self._since = now
        elif now[0] - since[0] >= WINDOW_SECONDS:
            self._since = now
            elapsed, own, everyone = (end - start for start, end in zip(since, now, strict=True))
            others = everyone - own
            # A thread that waits for data or a GPU is idle too, but then so are the others.
            self._tell(starved=own < elapsed / 3 and others > max(own, elapsed / 10))

    def _tell(self, *, starved: bool) -> None:
        if starved != self._starved:
            self._starved = starved
            self._warn(STARVED if starved else "")
