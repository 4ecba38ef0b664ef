"""Leading a loop's code to the line at which a checkpoint or a snapshot was taken."""

from typing import TYPE_CHECKING, Any

from ..core.control.state import Stage
from .driver import Point

if TYPE_CHECKING:
    from .loop import WatchedLoop

_RESTARTED = (
    "The weights and the optimizer are those of step {:,}, but the loop starts again from its own "
    "beginning, so this resume is not exact. Loop over run.steps(n) or run.batches(loader)."
)


class Seeker:
    """The stage is RESUMING while it does. The iterators skip ahead, and then call ``arrive``."""

    def __init__(self, loop: "WatchedLoop") -> None:
        self._loop, self._state = loop, loop.state

    @property
    def target(self) -> dict[str, Any] | None:
        """The state that the loop is on its way to, if any."""
        return self._state.awaited if self._loop.control.is_resuming else None

    def take_folder(self, state: dict[str, Any] | None) -> None:
        """The folder has filled the record. ``state`` is None if the loop has loaded its own."""
        self._loop.mount()
        if state is not None:
            self._state.awaited = state
            self._loop.control.enter(Stage.RESUMING)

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
        loop.job.is_complete = True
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
        with loop.standing_at(point):
            state.variables.begin()
            if loop.is_restarted:
                state.load_state_dict(saved)
            else:
                state.resume(saved)
        loop.boundaries.served_step = loop.position.step
        if not loop.is_restarted and (caveats := state.caveats()):
            loop.record.warn(" ".join(["This resume is not exact.", *caveats]))

    def stop(self) -> None:
        self._state.awaited = None
        self._loop.control.enter(Stage.STARTING)
