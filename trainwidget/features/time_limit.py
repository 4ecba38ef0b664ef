"""``max_time=``: the run stops by itself before a scheduler or a notebook service kills it."""

import math
import threading
import time

from ..core.commands import command
from ..core.facts import Notice
from ..core.journal import is_out_of_time
from ..loop.loop import Loop
from ..loop.plugin import Plugin


class TimeLimit(Plugin):
    """Stops the run after ``seconds`` of wall time, pauses included, as a scheduler counts."""

    def __init__(self, loop: Loop, seconds: float) -> None:
        self._loop, self._seconds = loop, seconds
        self._deadline = time.monotonic() + seconds
        self._first_step: int | None = None
        self._pauses = 0
        self._timer: threading.Timer | None = None
        self._notice: Notice | None = None

    def on_start(self) -> None:
        if self._loop.record.ended:  # it is lengthened or sent back, which is another start
            self._deadline, self._first_step = time.monotonic() + self._seconds, None

    def due(self, step: int) -> float:
        return step + 1 if step == self._first_step else math.inf

    def on_boundary(self) -> None:
        loop, control = self._loop, self._loop.control
        if self._first_step is None:
            self._first_step = loop.position.step
        # Each start takes a step, so that repeated starts come to an end.
        if control.ending or control.busy or loop.position.step == self._first_step:
            return
        # The run's clock stands still in a pause, so after one the ranks must ask afresh.
        has_passed = loop.has_passed((self, self._pauses), loop.timing.clock.now() + self._left())
        if has_passed and loop.steps_left() != 0 and not control.stop_is_queued():
            control.put_first(command("stop", "max_time"))

    def _left(self) -> float:
        return self._deadline - time.monotonic()

    def on_pause(self) -> None:
        """Set a timer, since no boundary comes in a pause. Rank 0's stop reaches every rank."""
        control = self._loop.control
        self._pauses += control.paused
        if control.paused and not self._loop.rank:
            wait = min(self._left(), threading.TIMEOUT_MAX)
            self._timer = threading.Timer(wait, control.submit, [command("stop", "max_time")])
            self._timer.daemon = True
            self._timer.start()

    def on_resume(self) -> None:
        if self._timer:
            self._timer.cancel()

    def publish(self) -> None:
        record = self._loop.record
        if record.notice is self._notice and not self._loop.control.ending:
            record.notice = None

    def teardown(self) -> None:
        record = self._loop.record
        if self._loop.control.ending == "stopped" and is_out_of_time(record.events):
            text = "The run has reached max_time, and has not finished."
            if record.folder:
                text += ' Start it again with if_exists="resume" to go on.'
            if record.notice is None or record.notice.level == "info":
                record.notice = self._notice = Notice("info", text)
