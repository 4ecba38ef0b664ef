"""When snapshots are taken, which are worth the most, and which one a way back begins from."""

import warnings
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from ...core import history
from ...core.commands import Command
from ...core.every import next_multiple
from ...core.facts import Notice
from ...core.history import History
from ...core.journal import AUTOMATIC_SOURCES, Event
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...storage import FolderError
from ...torchutil import memory_budget
from ...torchutil.frozen import changed_among, frozen_in
from ...torchutil.tensors import copied, size_of
from ..checkpoints.checkpointer import Checkpointer
from ..options import Snapshots
from .snapshot import Reason, Snapshot, mark_of
from .store import SnapshotStore

_SHARE_OF_TIME, _SHARE_FOR_LAPS = 0.012, 0.03
_BYTES_A_SECOND = 1e9  # a cautious guess at copying, before any has been timed
_LARGE = 32 * 2**20
_STEPS_APART = 200
_STEPS_APART_TO_ROLL_BACK = 10  # nothing is retrained, so all since the snapshot is lost


class SnapshotKeeper(Plugin):
    def __init__(
        self,
        loop: Loop,
        state: LoopState,
        checkpointer: Checkpointer,
        options: Snapshots,
    ) -> None:
        self._loop, self._record, self._state, self._options = loop, loop.record, state, options
        self._checkpointer = checkpointer
        self.store = SnapshotStore(loop, options.megabytes, self._by_worth)
        self.wanted: set[int] = set()  # the steps that a replay will roll back to
        self.standing: Snapshot | None = None  # no step has come since it was taken or loaded
        self.why_none = "No snapshot has been taken yet."
        self._untouched: Snapshot | None = None  # no cell has had the model since
        self._only_rolls_back = False  # from the last one
        self._stretch: object = None  # the epoch and the phase
        self._spent, self._size, self._first_step = 0.0, 0, -1
        self._spent_on_laps = 0.0
        self._on_line: tuple[object, set[Snapshot]] = None, set()

    # When.

    def due(self, step: int) -> float:
        if self._only_rolls_back or step <= self._first_step:
            return step + 1
        wanted = (each for each in self.wanted if each > step)
        return min([next_multiple(step, self._steps_apart()), *wanted])

    def on_boundary(self) -> None:
        loop, at = self._loop, self._record.progress
        before, self._stretch = self._stretch, (at.epoch, at.phase)
        if self._first_step < 0:
            self._first_step = at.step
            if self._record.folder and self._checkpointer.keeps_weights:
                self.store.read_folder(self._record.folder)
                self._on_line = None, set()
            self._timed_take("anchor")
        elif at.step in self.wanted or (self._only_rolls_back and not self.obstacle()):
            self.take("anchor")
        elif self._state.pauses_between_epochs():
            self.take("automatic")
        elif self._state.begins_lap():
            self._take_for_lap()
        elif before != self._stretch or at.step % self._steps_apart() == 0:
            if not (loop.control.ending or self._record.diverged) and self._has_time():
                self._timed_take("automatic")
        elif (
            at.step == self._first_step + 1 and self.store.kept
        ):  # by now the optimizer has its state
            self._size = loop.agree(size_of(self._state.state_dict()))
            self._warn_ahead(self.store.why_no_room(self._size, needed=True))

    def _steps_apart(self) -> int:
        usual = _STEPS_APART_TO_ROLL_BACK if self._record.way_back == "roll back" else _STEPS_APART
        return (self._options.every and self._options.every.steps) or usual

    def _has_time(self) -> bool:
        expected = self._size / _BYTES_A_SECOND if self._size > _LARGE / 32 else 0
        in_share = self._loop.has_passed(self, (self._spent + expected) / _SHARE_OF_TIME)
        return in_share and self._loop.agree(not self.store.is_writing)

    def _take_for_lap(self) -> None:
        """Without this one no step of the lap can be reached, so it is given more of the time."""
        if self._loop.agree(
            self._spent_on_laps <= _SHARE_FOR_LAPS * (self._loop.timing.clock.now() + 10)
        ):
            began = perf_counter()
            self.take("automatic")
            self._spent_on_laps += perf_counter() - began

    def _timed_take(self, reason: Reason) -> None:
        began = perf_counter()
        self.take(reason)
        if reason == "automatic" or self._size > _LARGE:
            self._spent += perf_counter() - began

    def before_change(self, command: Command) -> None:
        if command.source in AUTOMATIC_SOURCES:
            return
        # A slider sends many changes at one step, and a rewind repeats those without training.
        last = self.latest(step := self._record.progress.step, len(self._record.events))
        if last and last.step == step and last.size > _LARGE and self.obstacle() == "":
            last.reason = "anchor"
            self.store.persist(self._checkpointer)
        else:
            self.take("anchor")

    def on_pause(self) -> None:
        self._untouched = None
        memory_budget.release()

    def on_batch(self, batch: Any) -> None:
        self._state.weights.frozen.before_training()

    def teardown(self) -> None:
        if self._loop.control.ending != "failed" and not self._loop.superseded:
            self.store.persist(self._checkpointer)
        if self._loop.control.ending == "finished":
            self.store.trim_folder()
        self._untouched = None
        self.store.finish_writing()

    def on_superseded(self) -> None:
        self.store.kept.clear()
        self.publish()

    # Taking.

    def take(self, reason: Reason) -> Snapshot | None:
        loop, kept = self._loop, self.store.kept
        # A failure leaves a step half done, and while retraining the journal is not the final one.
        if loop.control.retraining or loop.control.ending == "failed":
            return None
        if self._state.place() is None:
            return None
        self._only_rolls_back = False
        if self._options.megabytes == 0:
            self.why_none = "Snapshots are off: their budget is 0 MB."
            return None
        if not self._state.repeatable:
            self.why_none = "The training data is a generator, which cannot be read twice."
            self.on_superseded()
            return None
        loop.publish()
        snapshot = self.of_now(reason)
        self._only_rolls_back = bool(self.obstacle())
        for twin in kept:
            if (
                twin.state
                and _facts(twin) == _facts(snapshot)
                and (reason != "tip" or twin is self._untouched)
            ):
                twin.reason = max(twin.reason, reason, key=lambda each: each == "anchor")
                self.store.persist(self._checkpointer)
                self.standing = twin
                return twin
        try:
            why = self._keep(snapshot)
        except Exception as error:
            if not self._state.is_optional:
                raise
            why = f"The state cannot be copied: {error!r}."  # the user's loop needs none of it
        if reason != "automatic":
            self._warn_ahead(why)
        if not why:
            self._on_line[1].add(snapshot)
            self.standing = self._untouched = snapshot
            self.store.persist(self._checkpointer)
        self.publish()
        loop.control.refresh()
        return None if why else snapshot

    def _keep(self, snapshot: Snapshot) -> str:
        state = self._state.state_dict()
        snapshot.size = self._size = self._loop.agree(size_of(state))
        self._drop_those_overtaken()
        self.store.shared_bytes = self._state.weights.frozen.thawed_bytes()
        return self.store.add(snapshot, state)

    def of_now(self, reason: Reason) -> Snapshot:
        record, reach = self._record, history.cursor(self._record.history)
        step, count = record.progress.step, len(record.events)
        # A resume changes no state, so its snapshot also lies on the branch that a kill cut off.
        while count and record.events[count - 1]["kind"] == "reopen":
            count -= 1
        mark = mark_of(record.history, reach, record.events, count)
        return Snapshot(step, count, reach, mark, 0, reason, self._state.place())

    def backup(self) -> dict[str, Any]:
        """The state now, whether or not there is room to keep it as the tip of its branch."""
        tip = self.take("tip")
        state: dict[str, Any] = tip.state if tip and tip.state else copied(self._state.state_dict())
        return state

    def _drop_those_overtaken(self) -> None:
        """Their frozen weights have been changed without gradients, so they cannot come back."""
        if not self._state.weights.frozen.were_shared:
            return
        frozen = {each for s in self.store.kept for each in frozen_in(s.state)}
        if changed := changed_among(frozen):
            for snapshot in self.store.kept[:]:
                if changed.intersection(frozen_in(snapshot.state)):
                    self.store.remove(snapshot)

    def _warn_ahead(self, why: str) -> None:
        record, before = self._record, self.why_none
        self.why_none = why or self.why_none
        if why and self.store.kept and record.way_back != "roll back":
            why = f"Undo would retrain from step {self.on_line()[-1].step:,}. {why}"
        elif why:
            why = f"A change made now cannot be undone. {why}"
        if why and before != self.why_none and not record.notice:
            record.notice = Notice("info", why)
        record.irreversible = why

    # Which.

    def on_line(self) -> list[Snapshot]:
        """Those of the current branch, oldest first."""
        record, (journal, known) = self._record, self._on_line
        if journal is not record.events and not self._loop.control.retraining:
            known = {s for s in self.store.kept if s.lies_on(record.history, record.events)}
            self._on_line = record.events, known
        return sorted((each for each in self.store.kept if each in known), key=_order)

    def latest(
        self, step: int, events: int, line: tuple[History, Sequence[Event]] | None = None
    ) -> Snapshot | None:
        """The last one up to that step and that length of the journal."""
        on_line = (
            self.on_line() if line is None else [s for s in self.store.kept if s.lies_on(*line)]
        )
        early = [each for each in on_line if each.step <= step and each.events <= events]
        return max(reversed(early), key=_order, default=None)

    def readable(
        self, step: int, events: int, line: tuple[History, Sequence[Event]] | None = None
    ) -> Snapshot | None:
        """The ``latest``. One whose file is damaged or gone makes way for the one before it."""
        while snapshot := self.latest(step, events, line):
            try:
                self.store.state_of(snapshot)
            except (FolderError, OSError):
                self.store.remove(snapshot)
            else:
                break
        return snapshot

    def obstacle(self, snapshot: Snapshot | None = None) -> str:
        """Why the loop cannot return to that one, or to any."""
        return self._state.obstacle(snapshot and snapshot.place)

    def warn_of_caveats(self, source: str) -> None:
        """Whoever has clicked reads it in the dashboard."""
        if caveats := self._state.caveats():
            text, record = " ".join(["Not all of the loop has gone back.", *caveats]), self._record
            record.notice = record.notice or Notice("info", text)
            if source != "control":
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _by_worth(self) -> list[Snapshot]:
        """The least missed first. The first stays as long as it can, and gaps grow with age."""
        line, now = self.on_line(), self._record.progress.step
        steps = [each.step for each in line] + [now]
        gaps = {
            each: (steps[i + 1] - steps[i - 1]) / (abs(now - each.step) + 1) if i else float("inf")
            for i, each in enumerate(line)
        }
        last_change = next((each for each in reversed(line) if each.reason == "anchor"), None)

        def worth(each: Snapshot) -> tuple[int, float]:
            if each not in gaps:
                return (2 if each.reason == "tip" else 0), 0
            return (4 if each is last_change else 1 if each.reason != "anchor" else 3), gaps[each]

        return sorted(self.store.kept, key=worth)

    def publish(self) -> None:
        record, steps = self._record, tuple(dict.fromkeys(each.step for each in self.on_line()))
        record.earliest, record.snapshots = steps[0] if steps else None, steps
        exactly: Any = "inexact" if record.inexact else "rewind"
        record.way_back = "roll back" if self.obstacle() else exactly


def _facts(snapshot: Snapshot) -> object:
    return snapshot.step, snapshot.events, snapshot.mark, snapshot.reach, snapshot.place


def _order(snapshot: Snapshot) -> tuple[int, int]:
    return snapshot.step, snapshot.events
