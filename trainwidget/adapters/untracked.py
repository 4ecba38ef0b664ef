"""Telling the user what of their loop does not go back, before they rely on it."""

import warnings

from ..core.facts import Notice
from ..plugins.plugin import Plugin
from ..plugins.protocols import AnyLoop
from .state import WatchedState

_FIRST_STEPS = 2


class Untracked(Plugin):
    """It looks after 1, 2, 4, 8... steps, and at each pause. So does each snapshot."""

    def __init__(self, loop: AnyLoop, state: WatchedState) -> None:
        self._loop, self._state, self._variables = loop, state, state.variables
        self._first_step: int | None = None
        self._looked_at = self._next_look = 0
        self._told: set[str] = set()

    def due(self, step: int) -> float:
        return self._next_look

    def between_steps(self) -> None:
        step = self._loop.position.step
        if self._first_step is None:
            self._first_step = self._looked_at = step
            if self._loop.record.folder:
                self._variables.check_listed()
        if step >= self._next_look:
            self.resting()
            self._next_look = step + max(step - self._first_step, 1)
        if step >= self._first_step + _FIRST_STEPS:
            self._warn_of_resuming()

    def resting(self) -> None:
        if self._variables.at and self._looked_at != self._loop.position.step:
            self._looked_at = self._loop.position.step
            self._variables.look()
            self.publish()

    def publish(self) -> None:
        record, state = self._loop.record, self._state
        record.tracked, record.untracked = self._variables.tracked, self._variables.untracked
        if state.has_gone_back and not self._loop.control.busy:
            what, state.has_gone_back = state.has_gone_back, ""
            self._told.update(record.untracked)
            self._warn(
                f"{what} has left some state as it was.", state.caveats() + self._variables.lost
            )

    def ending(self) -> None:
        if self._loop.control.ending == "finished":
            self._warn_of_resuming()

    def _warn_of_resuming(self) -> None:
        """Once, and again for a name that turns up later."""
        state, untracked = self._state, self._variables.untracked
        if not (self._loop.record.folder and state.is_iterated) or self._loop.control.busy:
            return
        doubts = [*state.driver.caveats(), *state.driver.resume_obstacles()]
        if not self._told.issuperset([*untracked, *doubts]):
            self._told.update(untracked, doubts)
            causes = state.caveats() + state.driver.resume_obstacles()
            self._warn("This run could not be resumed exactly.", causes)

    def _warn(self, lead: str, causes: list[str]) -> None:
        if causes:
            text, record = " ".join([lead, *dict.fromkeys(causes)]), self._loop.record
            record.notice = record.notice or Notice("info", text)
            warnings.warn(text, RuntimeWarning, stacklevel=1)
