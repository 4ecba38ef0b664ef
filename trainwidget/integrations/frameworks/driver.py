"""The part of a run's state that is a framework's: its counters, its data and its files."""

from collections.abc import Callable
from typing import Any, Protocol

from ...features.knobs.bindings import UserKnobs
from ...features.options import RunOptions
from ...loop.cursor import DataCursor
from ...loop.state import Stateful
from .. import refusals
from ..driver import Driver
from ..loop import WatchedLoop
from .bookmarks import go_on_from
from .saved_files import SavedFiles


class FrameworkState(Stateful, Protocol):
    """What a framework's trainer keeps beside the model and the optimizers."""

    def load_counters(self, state: dict[str, Any]) -> None:
        """Load what decides if a trainer that has ended will train when it is called again."""
        return


class FrameworkDriver(Driver):
    """The framework calls us before it fetches each step's batches, and goes back right there."""

    has_moved = False
    own: FrameworkState
    upgrade: Callable[[dict[str, Any]], dict[str, Any]]  # makes its state of one of format 3
    mend_checkpoints: Callable[[], list[str]]  # says which are gone for good

    def __init__(self, options: RunOptions) -> None:
        super().__init__()
        self.cursors, self.files = list[DataCursor](), SavedFiles()
        self.pieces = {"framework": self, "files": self.files}
        self._knobs = UserKnobs(options.knobs)
        self.loop: WatchedLoop

    def cursor(self, index: int) -> DataCursor:
        while index >= len(self.cursors):
            self.left_out.obstacle = refusals.SEVERAL_LOADERS if self.cursors else ""
            cursor = DataCursor(self._knobs, lambda why: self.loop.record.doubt(why), self.left_out)
            self.cursors.append(cursor)
        return self.cursors[index]

    def state_dict(self) -> dict[str, Any]:
        return {"own": self.own.state_dict(), "data": [x.state_dict() for x in self.cursors]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.has_moved = True
        if self.loop.control.has_ended:  # it is loaded again once the loop is back
            self.own.load_counters(state["own"])
            return
        self.own.load_state_dict(state["own"])
        for cursor, saved in zip(self.cursors, state["data"], strict=False):
            cursor.load_state_dict(saved)

    def loaded(self, state: dict[str, Any]) -> None:
        if "format 3" in state:
            self.load_state_dict({"own": self.upgrade(state["format 3"]), "data": state["data"]})
        if not self.loop.control.has_ended:
            self.files.has_renamed = self.loop.agree(self.files.has_renamed)
            with self.loop.randomness.untouched():
                self.loop.state.variables.lost += self.mend_checkpoints()
            self.files.has_renamed = False

    def load_end_state(self) -> None:
        """The run had finished in an earlier call, and the framework is to be as it was then."""
        if self.end_state and "framework" in self.end_state:
            self.own.load_state_dict(self.end_state["framework"]["own"])
            self.files.load_state_dict(self.end_state["files"])

    def opened(self) -> None:
        self.files.is_writer, self.files.agree = not self.loop.rank, self.loop.agree
        if bookmark := self.loop.info.bookmark:
            go_on_from(bookmark, self.loop)

    def is_iterating(self) -> bool:
        return True

    def data(self) -> object:
        return self.loop.info.data

    def obstacle(self, place: Any = None) -> str:
        return "" if all(each.is_repeatable for each in self.cursors) else refusals.GENERATOR

    def has_more(self) -> bool:
        return (left := self.loop.steps_left()) is None or left > 1
