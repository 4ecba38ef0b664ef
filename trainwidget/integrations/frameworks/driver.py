"""The part of a run's state that is a framework's: its counters, its data and its files."""

from collections.abc import Callable
from typing import Any, Protocol

from ...features.knobs.bindings import UserKnobs
from ...features.options import RunOptions
from ...loop.cursor import DataCursor
from ...loop.state import Stateful
from .. import refusals
from ..driver import CallbackState, Driver
from ..loop import WatchedLoop
from .saved_files import SavedFiles


class FrameworkState(Stateful, Protocol):
    """What a framework's trainer keeps beside the model and the optimizers."""

    def load_counters(self, state: dict[str, Any]) -> None:
        """Load what decides if a trainer that has ended will train when it is called again."""
        return


class FrameworkDriver(Driver):
    """The framework calls us before it fetches each step's batches, and goes back right there."""

    has_moved = False  # a state has been loaded, and the framework's loop has yet to follow
    loop: WatchedLoop
    framework: FrameworkState
    from_format3: Callable[[dict[str, Any]], dict[str, Any]]  # gives ``framework``'s state
    # Called after a load, and told if that has renamed a checkpoint. It returns warnings.
    mend_checkpoints: Callable[[bool], list[str]]

    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self.cursors, self.files = list[DataCursor](), SavedFiles()
        self.pieces = {"framework": self, "files": self.files}
        self._knobs = UserKnobs(options.knobs)

    def cursor(self, index: int) -> DataCursor:
        """The place in the framework's training loader of that index."""
        while index >= len(self.cursors):
            self.left_out.obstacle = refusals.SEVERAL_LOADERS if self.cursors else ""
            self.cursors.append(DataCursor(self._knobs, self.doubt, self.left_out))
        return self.cursors[index]

    def doubt(self, why: str) -> None:
        """Mark the run as not exact. Parts that are made before the run hold this method."""
        self.loop.record.doubt(why)

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.framework.state_dict(), "data": [x.state_dict() for x in self.cursors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.has_moved = True
        if self.loop.control.has_ended:  # it is loaded again once the loop is back
            self.framework.load_counters(state["own"])
            return
        self.framework.load_state_dict(state["own"])
        for cursor, saved in zip(self.cursors, state["data"], strict=False):
            cursor.load_state_dict(saved)

    def loaded(self, state: dict[str, Any]) -> None:
        if "format 3" in state:
            upgraded = self.from_format3(state["format 3"])
            self.load_state_dict({"own": upgraded, "data": state["data"]})
        if not self.loop.control.has_ended:
            has_renamed = self.loop.agree(self.files.has_renamed)
            with self.loop.randomness.untouched():
                self.loop.state.variables.lost += self.mend_checkpoints(has_renamed)
            self.files.has_renamed = False

    def load_end_state(self) -> None:
        """The run had finished in an earlier call, and the framework is to be as it was then."""
        if self.end_state and "framework" in self.end_state:
            self.framework.load_state_dict(self.end_state["framework"]["own"])
            self.files.load_state_dict(self.end_state["files"])

    def opened(self) -> None:
        self.files.is_writer = not self.loop.rank
        if bookmark := self.loop.info.bookmark:
            _load_bookmark(self.loop, bookmark)

    def is_iterating(self) -> bool:
        return True

    def data(self) -> object:
        return self.loop.info.data

    def obstacle(self, place: Any = None) -> str:
        return "" if all(each.is_repeatable for each in self.cursors) else refusals.GENERATOR

    def has_more(self) -> bool:
        return (left := self.loop.steps_left()) is None or left > 1


def bookmark_of(loop: WatchedLoop) -> CallbackState:
    """What the framework's checkpoints keep for us: the rates and knobs that were set by hand.

    It is empty while there is nothing to go on with, so that a checkpoint has no trace of us.
    """
    if not (loop.record.events or loop.record.folder):
        return {}
    return {
        "version": 1,
        "step": loop.position.step,
        "branch": loop.record.branch_number,
        "events": len(loop.record.events),
        "rates": loop.rates.state_dict(),
        "knobs": loop.plugins.stateful["knobs"].state_dict()["turned"],
        "dropped": loop.plugins.stateful["samples"].state_dict()["dropped"],
    }


def _load_bookmark(loop: WatchedLoop, bookmark: CallbackState) -> None:
    stateful, scheduled = loop.plugins.stateful, loop.control.scheduled
    loop.rates.load_state_dict(bookmark["rates"])
    offered = {each.name for each in loop.record.knobs}
    turned = {name: value for name, value in bookmark["knobs"].items() if name in offered}
    stateful["knobs"].load_state_dict({"turned": turned})
    stateful["samples"].load_state_dict(bookmark)
    while scheduled and scheduled[0].step < bookmark["step"]:
        scheduled.popleft()  # the checkpoint has its effect
