"""Resuming a watched loop: from our checkpoint, or beside one that it has loaded by itself."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ..core import branches, history, journal
from ..core.control.control import Control
from ..core.facts import Branch, Progress
from ..core.record import Record
from ..data.passes import fingerprint
from ..features.checkpoints.job import FromCheckpoint, Job, Resumption, described, options_of
from ..features.undo.rollback import best_of
from ..storage import FolderError, files, recovery, status
from ..torchutil import compat
from .driver import CallbackState, LoopInfo
from .state import WatchedState

# How often the weights had been changed when a run was cut short, in this process.
_cut_short: "weakref.WeakKeyDictionary[nn.Module, int]" = weakref.WeakKeyDictionary()


class WatchedJob(Job):
    loose_pieces: tuple[str, ...] = ("variables", "attributes")
    each_ranks_own = ("random", "data", "stepper", "variables", "attributes", "framework")

    def __init__(
        self,
        state: WatchedState,
        optimizers: dict[str, Any],
        info: LoopInfo,
        take_up: Callable[[dict[str, Any] | None], None],
    ) -> None:
        self._state, self._optimizers, self._info, self._take_up = state, optimizers, info, take_up
        if info.is_framework:  # what it has logged or fetched may be of any type
            self.loose_pieces = (*self.loose_pieces, "framework")
        self.has_model = True
        self.is_complete = True  # the latest checkpoint needs no other after it

    def edits(self) -> int:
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
        _cut_short[self._state.weights.model] = self.edits()

    def resumption(self, folder: Path) -> Resumption:
        if (folder / files.LATEST).exists() and not self._info.begun.step:
            if not self.has_model:
                raise FolderError(
                    f"{folder} has a checkpoint. To resume from it, pass model=model."
                )
            ours = _Ours(folder, self.read_checkpoint(folder), self._state.weights, self.describe())
            if not self._has_its_own(ours.checkpoint["job"]["start"]):
                ours.take_up = self._take_up
                return ours
        return _LoopsOwn(folder, self._info, self._take_up)

    def _has_its_own(self, then: dict[str, int]) -> bool:
        """A model that is made as it was the first time has had as many writes to its weights."""
        now, weights = self.describe()["start"], self._state.weights
        if self._info.is_framework or _cut_short.get(weights.model) == now["edits"]:
            return False
        was_loaded = now["edits"] > then["edits"] or any(each.state for each in weights.optimizers)
        return now["weights"] != then["weights"] and was_loaded

    def replaces_latest(self) -> bool:
        return self._state.point is not None or not self.is_complete


class _Ours(FromCheckpoint):
    take_up: Callable[[dict[str, Any]], None]

    def description(self, now: dict[str, Any]) -> dict[str, Any]:
        self._check_options(now["options"])
        return now | {"start": self._then["start"], "options": self._then.get("options", [])}

    def load(self, control: Control) -> None:
        control.record.note("reopen", "system")
        self.take_up(self._state_to_load())


class _LoopsOwn(Resumption):
    """All of the history is kept."""

    def __init__(self, folder: Path, info: LoopInfo, take_up: Callable[[None], None]) -> None:
        self._info, self._take_up = info, take_up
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
            _go_back(control.record, self._info.begun, self._info.bookmark)
        control.record.best = best_of(control.record)
        control.record.note("reopen", "system")
        self._take_up(None)


def _shares(record: Record, line: Branch, step: int, events: int) -> bool:
    """Whether the current branch is one with ``line`` that far, as after a resume from there."""
    parts_later = line.step >= step and branches.cut_of(line) >= events
    return line.parent_number == record.branch_number and parts_later


def _go_back(record: Record, begun: Progress, bookmark: CallbackState | None) -> None:
    """The framework goes on from an earlier step. What came after that becomes a branch."""
    for line in record.branches:
        if (
            bookmark
            and line.number == bookmark["branch"]
            and line.whole
            and line.journal is not None
            and not _shares(record, line, begun.step, bookmark["events"])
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
