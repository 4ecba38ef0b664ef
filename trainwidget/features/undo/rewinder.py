"""Going to a point of any branch exactly: load a snapshot, and retrain from it if need be.

It arrives, or else everything is as it was.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...core import history, journal
from ...core.commands import CommandError
from ...core.control.state import Pace, RunUntil
from ...core.history import History
from ...core.journal import Event
from ...core.replay import scheduled_from
from ...loop.loop import Loop
from ...loop.state import LoopState
from ...torchutil import memory_budget
from .repeats import ELSEWHERE
from .replay_queue import ReplayQueue
from .snapshot import Snapshot
from .snapshots import SnapshotKeeper

_OF_THE_RECORD = ("history", "events", "branches", "branch_number", "notice", "error", "error_text")


@dataclass(frozen=True)
class Destination:
    """``step`` on the line with these curves and this journal, of which ``cut`` events stay."""

    snapshot: Snapshot
    curves: History
    events: list[Event]
    step: int
    cut: int
    arrival: Event | None  # for the journal


class Rewinder:
    def __init__(
        self, loop: Loop, state: LoopState, snapshots: SnapshotKeeper, script: ReplayQueue
    ) -> None:
        self._loop, self._state, self._snapshots, self._replays = loop, state, snapshots, script
        self._record, self._control = loop.record, loop.control

    def go(
        self, to: Destination, regraft: Callable[[], None], then: Callable[[], None] = lambda: None
    ) -> None:
        """``regraft`` rearranges the branches. On arrival the run pauses and calls ``then``."""
        record, control, snapshot = self._record, self._control, to.snapshot
        ends = {"step": to.step, "from_step": record.progress.step}
        arrival = [to.arrival | ends] if to.arrival else []
        kept, come_back = [*to.events[: to.cut], *arrival], self._way_back()
        try:
            state = self._snapshots.store.state_of(snapshot)
            regraft()
            record.notice, record.error, record.error_text = None, None, ""
            record.history = history.head(to.curves, snapshot.reach, timed_until=to.step)
            record.events = to.events[: snapshot.events]
            control.reopen()
            self._state.load_state_dict(state)
            self._snapshots.standing = snapshot
            memory_budget.release()
        except Exception as error:
            come_back()
            raise CommandError(f"The run cannot go back, and is as it was: {error!r}") from error
        control.scheduled = deque(
            scheduled_from(kept[i], kept[i]["source"])
            for i in range(snapshot.events, to.cut)
            if journal.must_repeat(kept, i)
        )

        def is_there() -> bool:
            return record.progress.step >= to.step and not control.scheduled

        def arrive() -> None:
            record.activity, record.retraining = "", None
            if record.sweep and record.sweep.step != to.step:
                record.sweep = None
            if is_there():
                record.events = journal.as_retraced(kept, record.events)
                self._check_repeated(to.curves, snapshot.step)
            elif arrival:  # a callback's stop or an alarm came first
                record.events = [*record.events, arrival[0] | {"step": record.progress.step}]
            self._replays.line_up()
            if record.progress.step > snapshot.step:
                self._snapshots.take("automatic")
            if record.progress.step >= to.step:
                then()
            if to.arrival and not record.in_trial:
                self._snapshots.warn_of_caveats(to.arrival["source"])

        if to.step > snapshot.step:
            record.activity, record.retraining = "retraining", (snapshot.step, to.step)
        control.resume(RunUntil(is_there, arrive, come_back, Pace.RETRAINING))

    def _way_back(self) -> Callable[[], None]:
        record, control, backup = self._record, self._control, self._snapshots.backup()
        before = {name: getattr(record, name) for name in _OF_THE_RECORD}
        scheduled, ending = control.scheduled, control.ending

        def come_back() -> None:
            vars(record).update(before, activity="", retraining=None)
            control.scheduled = scheduled
            self._state.load_state_dict(backup)
            self._snapshots.standing = None
            control.end(ending) if ending else control.reopen()

        return come_back

    def _check_repeated(self, old: History, start: int) -> None:
        self._loop.publish()
        new, step = self._record.history, self._record.progress.step
        if step == start or "train/loss" not in new or "train/loss" not in old:
            return
        again = new["train/loss"].values
        first = old["train/loss"].values[: len(again)]
        tolerance = 0 if self._state.is_exact else 1e-2
        same = first.shape == again.shape
        if not (same and np.allclose(first, again, tolerance, tolerance / 10, equal_nan=True)):
            text = f"Retraining up to step {step:,} did not repeat the first time's losses"
            self._record.doubt(f"{text}, so the rewind is not exact. {ELSEWHERE}")
