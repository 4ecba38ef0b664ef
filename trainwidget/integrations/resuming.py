"""Resuming a watched loop: from our checkpoint, or beside one that it has loaded by itself."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..core import branches, history, journal
from ..core.control.control import Control
from ..core.control.state import Stage
from ..core.facts import Branch, Progress
from ..core.record import Record
from ..data.passes import fingerprint
from ..features.checkpoints.job import FromCheckpoint, Job, Resumption, described, options_of
from ..features.undo.rollback import best_of
from ..loop.loop import Loop
from ..storage import FolderError, files, recovery, status
from ..torchutil import compat
from .driver import CallbackState, LoopInfo, Point
from .state import WatchedState

_RESTARTED = (
    "The weights and the optimizer are those of step {:,}, but the loop starts again from its own "
    "beginning, so this resume is not exact. Loop over run.steps(n) or run.batches(loader)."
)
# How often the weights had been changed when a run was cut short, in this process.
_cut_short: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()


class WatchedJob(Job):
    """What checkpoints need to know of a watched loop."""

    loose_pieces: tuple[str, ...] = ("variables", "attributes")
    each_ranks_own = ("random", "data", "stepper", "variables", "attributes", "framework")

    def __init__(
        self,
        state: WatchedState,
        optimizers: dict[str, Any],
        info: LoopInfo,
        on_load: Callable[[dict[str, Any] | None], None],
    ) -> None:
        self._state, self._optimizers, self._info, self._on_load = state, optimizers, info, on_load
        if info.is_framework:  # what it has logged or fetched may be of any type
            self.loose_pieces = (*self.loose_pieces, "framework")
        self.has_model = True
        self.keeps_latest = True  # no checkpoint at the end is to replace the latest one

    def edits(self) -> int:
        """A count that grows whenever the weights are written to."""
        return compat.edit_count(self._state.weights.model.parameters())

    def describe(self) -> dict[str, Any]:
        model = self._state.weights.model
        made = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
        start = {"weights": fingerprint(made[-8:]), "edits": self.edits()}
        # An optimizer that has trained holds what its schedule has made of them.
        first = self._state.weights.optimizers[0]
        options = [] if first.state or model in _cut_short else options_of(first)
        for own, group in zip(options, first.param_groups, strict=False):
            own["lr"] = float(group.get("max_lr", group.get("initial_lr", group["lr"])))
        return described(model, self._optimizers) | {"start": start, "options": options}

    def note_cut_short(self) -> None:
        """Remember that a run has left these weights, so that they do not pass for loaded."""
        _cut_short[self._state.weights.model] = self.edits()

    def resumption(self, folder: Path) -> Resumption:
        """Resume from our checkpoint, unless the loop has loaded one of its own."""
        if (folder / files.LATEST).exists() and not self._info.begun.step:
            if not self.has_model:
                raise FolderError(
                    f"{folder} has a checkpoint. To resume from it, pass model=model."
                )
            ours = _FromOurCheckpoint(
                folder, self.read_checkpoint(folder), self._state.weights, self.describe()
            )
            if not self._has_loaded_its_own(ours.checkpoint["job"]["start"]):
                ours.on_load = self._on_load
                return ours
        return _FromItsOwnCheckpoint(folder, self._info, self._on_load)

    def _has_loaded_its_own(self, then: dict[str, int]) -> bool:
        """Whether the weights differ from those of the first start, and were written to since.

        A model that is built as it was the first time has had as many writes to its weights.
        """
        now, weights = self.describe()["start"], self._state.weights
        if self._info.is_framework or _cut_short.get(weights.model) == now["edits"]:
            return False
        was_loaded = now["edits"] > then["edits"] or any(each.state for each in weights.optimizers)
        return now["weights"] != then["weights"] and was_loaded

    def replaces_latest(self) -> bool:
        return self._state.point is not None or not self.keeps_latest


class _FromOurCheckpoint(FromCheckpoint):
    on_load: Callable[[dict[str, Any]], None]

    def description(self, now: dict[str, Any]) -> dict[str, Any]:
        self._check_options(now["options"])
        return now | {"start": self._then["start"], "options": self._then.get("options", [])}

    def load(self, control: Control) -> None:
        control.record.note("reopen", "system")
        self.on_load(self._state_to_load())


class _FromItsOwnCheckpoint(Resumption):
    """The loop has loaded its own weights, so only the history comes from the folder."""

    def __init__(self, folder: Path, info: LoopInfo, on_load: Callable[[None], None]) -> None:
        self._info, self._on_load = info, on_load
        try:
            mark, self.progress = status.read(folder).mark, status.progress_in(folder)
        except FolderError as refusal:
            if "format version" in str(refusal):
                raise
            self.past = recovery.read_past(folder, None)
            self.progress = Progress(
                self.past.last_step, history.epoch_count(self.past.record.history)
            )
        else:
            self.past = recovery.read_past(folder, mark)
        self.progress = info.begun if info.is_framework else self.progress

    def load(self, control: Control) -> None:
        if self._info.is_framework:
            _branch_off(control.record, self._info.begun, self._info.bookmark)
        control.record.best = best_of(control.record)
        control.record.note("reopen", "system")
        self._on_load(None)


def _is_on_current_branch(record: Record, line: Branch, step: int, events: int) -> bool:
    """Whether ``line`` is the same as the current branch that far, as after a resume from there."""
    parts_later = line.step >= step and branches.cut_of(line) >= events
    return line.parent_number == record.branch_number and parts_later


def _branch_off(record: Record, begun: Progress, bookmark: CallbackState | None) -> None:
    """Keep what came after the step that the framework goes on from as a branch."""
    for line in record.branches:
        if (
            bookmark
            and line.number == bookmark["branch"]
            and line.whole
            and line.journal is not None
            and not _is_on_current_branch(record, line, begun.step, bookmark["events"])
        ):
            branches.switch(record, line)
            record.history, record.events = line.whole, line.journal
    curves, events, step = record.history, record.events, begun.step
    whole, rows = history.cursor(curves), curves.epochs
    points = {n: int(np.searchsorted(curves[n].steps, step, "right")) for n in whole["points"]}
    epochs = sum(row["step"] <= step and row["epoch"] <= begun.epoch for row in rows)
    cut = min(bookmark["events"], len(events)) if bookmark else journal.cut_at(events, step)
    if points != whole["points"] or any(map(journal.is_undoable, events[cut:])):
        recovery.announce_loss(record, recovery.keep_as_branch(record, step, cut))
        record.events = events[:cut]
    kept = {"points": {name: length for name, length in points.items() if length}, "epochs": epochs}
    record.history = history.head(curves, kept)


class Seeker:
    """Leads the loop's code to the line at which a checkpoint or a snapshot was taken.

    Meanwhile the stage is RESUMING. The iterators skip ahead, and then call ``arrive``.
    """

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
        """Load a checkpoint that is of no line: the loop had ended, or has no iterator of ours."""
        loop, state = self._loop, self._state
        self._job.keeps_latest = True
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
        """Load the awaited state, now that the loop has come to its line."""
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
        """Stop seeking. The loop trains from where it is."""
        self._state.awaited = None
        self._loop.control.enter(Stage.STARTING)
