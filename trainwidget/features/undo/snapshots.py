"""When snapshots are taken, which are worth the most, and which one a rewind begins from."""

import math
import warnings
from time import perf_counter
from typing import Any

from ...core import history
from ...core.commands import Command
from ...core.every import next_multiple
from ...core.facts import Branch, Notice
from ...core.journal import AUTOMATIC_SOURCES
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...storage import FolderError
from ...torchutil import memory_budget
from ...torchutil.frozen import changed_among, frozen_in
from ...torchutil.tensors import copied, size_of
from ..checkpoints.checkpointer import Checkpointer
from ..options import Snapshots
from .store import Reason, Snapshot, SnapshotStore, checksum

_SHARE_OF_TIME, _SHARE_FOR_LAPS = 0.012, 0.03
_SECONDS_APART = 0.5  # of training, which a rewind retrains without a noticeable wait
_BYTES_A_SECOND = 1e9  # a cautious guess at copying into new memory
_SMALL, _LARGE = 2**20, 32 * 2**20  # bytes
_STEPS_APART = 200
_STEPS_APART_TO_ROLL_BACK = 10  # nothing is retrained, so all since the snapshot is lost


class SnapshotKeeper(Plugin):
    """Takes a snapshot at the start, before each change, and between those as time allows."""

    def __init__(
        self, loop: Loop, state: LoopState, checkpointer: Checkpointer, options: Snapshots
    ) -> None:
        self._loop, self._record, self._state, self._options = loop, loop.record, state, options
        self.store = SnapshotStore(loop, checkpointer, options.megabytes, self._by_worth)
        self.wanted_steps: set[int] = set()  # those that a replay will roll back to
        self.current: Snapshot | None = None  # no step has come since it was taken or loaded
        self.why_none = "No snapshot has been taken yet."
        self._untouched: Snapshot | None = None  # no cell has had the model since it was taken
        self._last_only_rolls_back = False  # the loop cannot rewind to the last one taken
        self._epoch_and_phase: object = None
        self._first_step, self._size = -1, 0
        self._seconds_spent = self._seconds_spent_on_laps = 0.0
        # Those on the current branch, for as long as the record has this journal.
        self._of_branch: tuple[object, set[Snapshot]] = None, set()

    # When to take one.

    def due(self, step: int) -> float:
        if step <= self._first_step:
            return step + 1
        wanted = (each for each in self.wanted_steps if each > step)
        return min([next_multiple(step, self._steps_apart()), *wanted])

    def on_boundary(self) -> None:
        loop, state, at = self._loop, self._state, self._record.progress
        before, self._epoch_and_phase = self._epoch_and_phase, (at.epoch, at.phase)
        if self._first_step < 0:
            self._first_step = at.step
            if self._record.folder:
                self.store.read_folder(self._record.folder)
                self._of_branch = None, set()
            seconds = self._timed_take("anchor")
            if self._size > _LARGE:
                self._seconds_spent += seconds
        elif at.step in self.wanted_steps or (self._last_only_rolls_back and not state.obstacle()):
            self.take("anchor")
        elif state.pauses_between_epochs():
            self.take("automatic")
        elif state.begins_lap():
            # Without this one no step of the lap can be reached, so it gets more of the time.
            allowed = _SHARE_FOR_LAPS * (loop.timing.clock.now() + 10)
            if loop.agree(self._seconds_spent_on_laps <= allowed):
                self._seconds_spent_on_laps += self._timed_take("automatic")
        elif before != self._epoch_and_phase or at.step % self._steps_apart() == 0:
            if not (loop.control.ending or self._record.diverged) and self._has_time():
                self._seconds_spent += max(self._timed_take("automatic"), self._least_cost())
        elif at.step == self._first_step + 1 and self.store.kept:
            self._size = loop.agree(size_of(state.state_dict()))  # now with the optimizer's state
            self._announce_no_room(self.store.why_no_room(self._size, needed=True))

    def _steps_apart(self) -> int:
        if self._options.every and self._options.every.steps:
            return self._options.every.steps
        return _STEPS_APART_TO_ROLL_BACK if self._record.way_back == "roll back" else _STEPS_APART

    def _has_time(self) -> bool:
        """Whether one more automatic snapshot stays within their share of the training time."""
        expected = self._size / _BYTES_A_SECOND if self._size > _SMALL else 0
        in_share = self._loop.has_passed(self, (self._seconds_spent + expected) / _SHARE_OF_TIME)
        return in_share and self._loop.agree(not self.store.is_writing)

    def _least_cost(self) -> float:
        """The seconds that a snapshot is charged at least, where a rewind can retrain.

        A tiny model then takes only those that it needs. And a copy into memory that the steps
        were reusing looks quick, but the next step pays for new memory in its place.
        """
        if self._record.way_back != "rewind" or self._options.every:
            return 0
        return max(_SECONDS_APART * _SHARE_OF_TIME, self._size / _BYTES_A_SECOND)

    def _timed_take(self, reason: Reason) -> float:
        began = perf_counter()
        self.take(reason)
        return perf_counter() - began

    def before_change(self, command: Command) -> None:
        if command.source in AUTOMATIC_SOURCES:
            return
        # A slider sends many changes at one step, and a rewind repeats those without training.
        last = self.latest(step := self._record.progress.step, len(self._record.events))
        if last and last.step == step and last.size > _LARGE and not self._state.obstacle():
            last.reason = "anchor"
            self.store.write_folder()
        else:
            self.take("anchor")

    def on_pause(self) -> None:
        self._untouched = None
        memory_budget.release()

    def on_batch(self, batch: Any) -> None:
        self._state.weights.frozen.before_training()

    def teardown(self) -> None:
        if self._loop.control.ending != "failed" and not self._loop.superseded:
            self.store.write_folder()
        if self._loop.control.ending == "finished":
            self.store.trim_folder()
        self._untouched = None
        self.store.finish_writing()

    def on_superseded(self) -> None:
        self.store.kept.clear()
        self.publish()

    def publish(self) -> None:
        record, steps = self._record, tuple(dict.fromkeys(each.step for each in self.of_branch()))
        record.earliest, record.snapshots = steps[0] if steps else None, steps
        if self._state.obstacle():
            record.way_back = "roll back"
        else:
            record.way_back = "inexact" if record.inexact else "rewind"

    # Taking one.

    def take(self, reason: Reason) -> Snapshot | None:
        """A snapshot of the state as it is now, or None if there can be none."""
        loop = self._loop
        # A failure leaves a step half done, and while retraining the journal is not the final one.
        if loop.control.retraining or loop.control.ending == "failed":
            return None
        if (place := self._state.place()) is None:
            return None
        self._last_only_rolls_back = False
        if self._options.megabytes == 0:
            self.why_none = "Snapshots are off: their budget is 0 MB."
            return None
        if not self._state.repeatable:
            self.why_none = "The training data is a generator, which cannot be read twice."
            self.on_superseded()
            return None
        loop.publish()
        snapshot = self._describe_now(reason, place)
        self._last_only_rolls_back = bool(self._state.obstacle())
        if twin := self._twin_of(snapshot):
            if reason == "anchor":
                twin.reason = "anchor"
            self.store.write_folder()
            self.current = twin
            return twin
        why = self._copy_state_into(snapshot)
        if reason != "automatic":
            self._announce_no_room(why)
        if not why:
            self._of_branch[1].add(snapshot)
            self.current = self._untouched = snapshot
            self.store.write_folder()
        self.publish()
        loop.control.refresh()
        return None if why else snapshot

    def _describe_now(self, reason: Reason, place: Any) -> Snapshot:
        """A snapshot of this point of the run, which has no state yet."""
        record, reach = self._record, history.cursor(self._record.history)
        count = len(record.events)
        # A resume changes no state, so its snapshot also lies on the branch that a kill cut off.
        while count and record.events[count - 1]["kind"] == "reopen":
            count -= 1
        mark = checksum(record.history, reach, record.events, count)
        return Snapshot(record.progress.step, count, reach, mark, 0, reason, place)

    def _twin_of(self, new: Snapshot) -> Snapshot | None:
        """A kept snapshot of the same point. A branch's tip must have what a cell has changed."""
        point = new.step, new.events, new.mark, new.reach, new.place
        for each in self.store.kept:
            is_same = (each.step, each.events, each.mark, each.reach, each.place) == point
            if is_same and each.state and (new.reason != "tip" or each is self._untouched):
                return each
        return None

    def _copy_state_into(self, snapshot: Snapshot) -> str:
        """Add the snapshot to the store, or return why it cannot be."""
        try:
            state = self._state.state_dict()
            snapshot.size = self._size = self._loop.agree(size_of(state))
            self._drop_outdated()
            self.store.shared_bytes = self._state.weights.frozen.thawed_bytes()
            return self.store.add(snapshot, state)
        except Exception as error:
            if not self._state.is_optional:
                raise
            return f"The state cannot be copied: {error!r}."  # the user's loop needs none of it

    def _drop_outdated(self) -> None:
        """Drop the snapshots that refer to frozen weights which have since been changed."""
        if not self._state.weights.frozen.were_shared:
            return
        frozen = {each for s in self.store.kept for each in frozen_in(s.state)}
        if changed := changed_among(frozen):
            for snapshot in self.store.kept[:]:
                if changed.intersection(frozen_in(snapshot.state)):
                    self.store.remove(snapshot)

    def backup(self) -> dict[str, Any]:
        """The state now, whether or not there is room to keep it as the tip of its branch."""
        tip = self.take("tip")
        state: dict[str, Any] = tip.state if tip and tip.state else copied(self._state.state_dict())
        return state

    def _announce_no_room(self, why: str) -> None:
        """Say what the lack of a snapshot means for undo, before the user counts on it."""
        record = self._record
        if not why:
            record.irreversible = ""
            return
        if (own := self.of_branch()) and record.way_back != "roll back":
            record.irreversible = f"Undo would retrain from step {own[-1].step:,}. {why}"
        else:
            record.irreversible = f"A change made now cannot be undone. {why}"
        if why != self.why_none and not record.notice:
            record.notice = Notice("info", record.irreversible)
        self.why_none = why

    def warn_of_caveats(self, source: str) -> None:
        """Say what has not gone back: in the dashboard, and to a caller in code as a warning."""
        if caveats := self._state.caveats():
            text, record = " ".join(["Not all of the loop has gone back.", *caveats]), self._record
            record.notice = record.notice or Notice("info", text)
            if source != "control":
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    # Finding one.

    def of_branch(self) -> list[Snapshot]:
        """The snapshots of the current branch, oldest first."""
        record, (journal, known) = self._record, self._of_branch
        if journal is not record.events and not self._loop.control.retraining:
            known = {s for s in self.store.kept if s.lies_on(record.history, record.events)}
            self._of_branch = record.events, known
        return sorted((each for each in self.store.kept if each in known), key=_order)

    def latest(self, step: int, events: int, other: Branch | None = None) -> Snapshot | None:
        """The last one up to that step and length of the journal, on this branch or the other."""
        if other is None:
            found = self.of_branch()
        else:
            assert other.whole is not None and other.journal is not None
            found = [each for each in self.store.kept if each.lies_on(other.whole, other.journal)]
        early = [each for each in found if each.step <= step and each.events <= events]
        return max(reversed(early), key=_order, default=None)

    def latest_readable(self, step: int, events: int, other: Branch | None) -> Snapshot | None:
        """As ``latest``, but snapshots whose files are damaged or gone are dropped on the way."""
        while snapshot := self.latest(step, events, other):
            try:
                self.store.state_of(snapshot)
                return snapshot
            except (FolderError, OSError):
                self.store.remove(snapshot)
        return None

    def _by_worth(self) -> list[Snapshot]:
        """All snapshots, the least missed first. Gaps grow with age, and the first one stays."""
        own, now = self.of_branch(), self._record.progress.step
        steps = [each.step for each in own] + [now]
        gaps = {
            each: (steps[i + 1] - steps[i - 1]) / (abs(now - each.step) + 1) if i else math.inf
            for i, each in enumerate(own)
        }
        last_change = next((each for each in reversed(own) if each.reason == "anchor"), None)

        def worth(each: Snapshot) -> tuple[int, float]:
            if each not in gaps:  # of another branch
                return (2 if each.reason == "tip" else 0), 0
            if each is last_change:
                return 4, gaps[each]
            return (3 if each.reason == "anchor" else 1), gaps[each]

        return sorted(self.store.kept, key=worth)


def _order(snapshot: Snapshot) -> tuple[int, int]:
    return snapshot.step, snapshot.events
