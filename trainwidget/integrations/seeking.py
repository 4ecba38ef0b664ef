"""Leading a loop's code to the line at which a checkpoint or a snapshot was taken."""

from typing import Any

from ..core.control.state import Stage
from ..loop.loop import Loop
from .driver import Point
from .resuming import WatchedJob
from .state import WatchedState

_RESTARTED = (
    "The weights and the optimizer are those of step {:,}, but the loop starts again from its own "
    "beginning, so this resume is not exact. Loop over run.steps(n) or run.batches(loader)."
)


class Seeker:
    """The stage is RESUMING while it does. The iterators skip ahead, and then call ``arrive``."""

    def __init__(self, loop: Loop, state: WatchedState, job: WatchedJob) -> None:
        self._loop, self._state, self._job = loop, state, job

    @property
    def target(self) -> dict[str, Any] | None:
        """The state that the loop is on its way to, if any."""
        return self._state.awaited if self._loop.control.is_resuming else None

    def begin(self) -> None:
        if (saved := self.target) is None:
            return
        if saved["place"]["site"]:
            self._state.is_iterated = True
            self._state.driver.seek(saved)
        else:
            self.stop()
            self._load_at_once(saved)

    def _load_at_once(self, saved: dict[str, Any]) -> None:
        """The checkpoint is of no line: the loop had ended, or does not use our iterators."""
        loop, state = self._loop, self._state
        self._job.is_complete = True
        state.variables.begin()
        state.roll_back(saved)
        for key in ("scores", "timing"):
            state.pieces[key].load_state_dict(saved[key])
        if saved["place"]["is_iterated"] and saved["place"]["has_finished"]:
            for key in ("plan", "position"):
                state.pieces[key].load_state_dict(saved[key])
            state.driver.end_state = saved
            loop.control.end("finished")
        else:
            loop.record.warn(_RESTARTED.format(loop.position.step))

    def arrive(self, point: Point) -> None:
        """The loop has come to that line, and takes the state there."""
        loop, state = self._loop, self._state
        if (saved := self.target) is None:
            return
        self.stop()
        with state.standing_at(point):
            state.variables.begin()
            if state.is_restarted:
                state.load_state_dict(saved)
            else:
                state.resume(saved)
        state.served_step = loop.position.step
        if not state.is_restarted and (caveats := state.caveats()):
            loop.record.warn(" ".join(["This resume is not exact.", *caveats]))

    def stop(self) -> None:
        self._state.awaited = None
        self._loop.control.enter(Stage.STARTING)
