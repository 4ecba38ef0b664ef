"""Telling the user what of their loop does not go back, before they rely on it."""

from ..loop.loop import Loop
from ..loop.plugin import Plugin
from .state import WatchedState

_FIRST_STEPS = 2


class Untracked(Plugin):
    """Looks at the loop's variables after 1, 2, 4, 8... steps, and at each pause."""

    def __init__(self, loop: Loop, state: WatchedState) -> None:
        self._loop, self._state, self._variables = loop, state, state.variables
        self._first_step: int | None = None
        self._looked_at = self._next_look = 0
        self._told: set[str] = set()

    def due(self, step: int) -> float:
        return self._next_look

    def on_boundary(self) -> None:
        step = self._loop.position.step
        if self._first_step is None:
            self._first_step = self._looked_at = step
            if step:  # the resume has named those
                self._told.update(self._variables.untracked)
            if self._loop.record.folder:
                self._variables.check_listed()
        if step >= self._next_look:
            self.on_pause()
            self._next_look = step + max(step - self._first_step, 1)
        if step >= self._first_step + _FIRST_STEPS:
            self._warn_of_resuming()

    def on_pause(self) -> None:
        if self._variables.at and self._looked_at != self._loop.position.step:
            self._looked_at = self._loop.position.step
            self._variables.look()
            self.publish()

    def publish(self) -> None:
        record = self._loop.record
        record.tracked, record.untracked = self._variables.tracked, self._variables.untracked

    def on_end(self) -> None:
        if self._loop.control.ending == "finished":
            self._warn_of_resuming()

    def _warn_of_resuming(self) -> None:
        """Warn that a resume would not be exact: once, and again for any new cause."""
        state, untracked = self._state, self._variables.untracked
        if not (self._loop.record.folder and state.is_iterated) or self._loop.control.busy:
            return
        doubts = [*state.driver.caveats(), *state.driver.resume_obstacles()]
        if not self._told.issuperset([*untracked, *doubts]):
            self._told.update(untracked, doubts)
            causes = dict.fromkeys([*state.caveats(), *state.driver.resume_obstacles()])
            self._loop.record.warn(" ".join(["A resume would not be exact.", *causes]))
