"""Going back: undo, rewind and rescue. A replay's cues follow the run wherever it goes."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ...core import branches, history, journal
from ...core.commands import SUPERSEDED, Command, CommandError, command
from ...core.control.handlers import Handler
from ...core.control.state import RunUntil
from ...core.history import History
from ...core.journal import Event
from ...core.replay import ScheduledCommand, scheduled_from
from ..needs import AnyLoop, Restorable
from ..plugin import Plugin
from .snapshots import Snapshot, SnapshotKeeper

INEXACT = (
    "Retraining up to step {step} did not repeat the first time's losses, so the rewind is not "
    "exact. Something outside the snapshots differs: another user of the random generators, a "
    "change made in a cell, or a callback without state_dict."
)


class Timeline(Plugin):
    def __init__(
        self,
        loop: AnyLoop,
        state: Restorable,
        snapshots: SnapshotKeeper,
        replay: list[ScheduledCommand],
    ) -> None:
        self._loop, self._state, self._snapshots, self._script = loop, state, snapshots, replay
        self._record, self._control = loop.record, loop.control
        self._undoable = journal.Undoable()

    def commands(self) -> dict[str, Handler]:
        blocked = self._cannot_go_back
        return {
            "undo": Handler(self._undo, self._cannot_undo, after_end=True),
            "rewind": Handler(self._rewind, blocked, self._check_step, after_end=True),
            "rescue": Handler(self._rescue, blocked, self._check_rescue, after_end=True),
        }

    def opened(self) -> None:
        if not self._record.ended:  # it may have been resumed from a folder
            self.schedule_replay()

    def schedule_replay(self) -> None:
        """Line up what the replay has still to do, given the journal so far."""
        step = self._record.progress.step
        done = sum(e["step"] == step and e["source"] == "replay" for e in self._record.events)
        ahead = [planned for planned in self._script if planned.step >= step]
        self._control.scheduled = deque(ahead[done:])

    def closing(self) -> None:
        if self._control.ending == "finished" and self._control.scheduled:
            first = self._control.scheduled[0]
            self._record.warn(
                f"The run finished at step {self._record.progress.step:,}, before the replay's "
                f"{first.command.kind} at step {first.step:,}. Are the data and the plan the same?"
            )

    def _cannot_go_back(self) -> str | None:
        if self._loop.superseded:
            return SUPERSEDED
        return self._snapshots.why_none if self._record.earliest is None else None

    def _cannot_undo(self) -> str | None:
        index = self._undoable.last_in(self._record.events)
        if index is None:
            return "There is nothing to undo: no intervention has changed the training."
        return self._cannot_go_back() or self._out_of_reach(
            self._record.events[index]["step"], index
        )

    def _out_of_reach(self, step: int, cut: int) -> str | None:
        if self._snapshots.latest(step, cut):
            return None
        if any(event["kind"] == "reopen" for event in self._record.events[cut:]):
            return (
                "That was before the run was resumed from its folder, which keeps no snapshots. "
                f"It can go back to step {self._record.earliest:,}."
            )
        return (
            f"The snapshots reach back to step {self._record.earliest:,}, and not to before the "
            f"changes at step {step:,}. A larger tw.Snapshots(megabytes=...) keeps more."
        )

    def _check_step(self, sent: Command) -> None:
        step, now = sent.args["step"], self._record.progress.step
        if step > now:
            raise ValueError(
                f"step={step} is ahead of the run, at step {now}. Give an earlier one."
            )
        if reason := self._cannot_go_back() or self._out_of_reach(step, self._cut_for(sent)):
            raise CommandError(reason)

    def _check_rescue(self, sent: Command) -> None:
        self._check_step(sent)
        self._state.check_lr(sent)

    def _cut_for(self, sent: Command) -> int:
        keeps_plan = sent.kind == "rescue"
        return journal.cut_at(self._record.events, sent.args["step"], keep_plan=keeps_plan)

    def _undo(self, sent: Command) -> None:
        cut = self._undoable.last_in(self._record.events)
        assert cut is not None
        undone = self._record.events[cut]
        if undone["source"] == "replay":
            same = (undone["step"], undone["kind"])
            scheduled = [
                planned for planned in self._script if (planned.step, planned.command.kind) == same
            ]
            self._script = [planned for planned in self._script if planned not in scheduled[-1:]]
        self._go_back(sent, undone["step"], cut)

    def _rewind(self, sent: Command) -> None:
        self._go_back(sent, sent.args["step"], self._cut_for(sent))

    def _rescue(self, sent: Command) -> None:
        span = range(sent.args["step"], self._record.progress.step + 1)
        self._script = [c for c in self._script if c.command.kind != "set_lr" or c.step not in span]

        def go_on_slower() -> None:
            if not self._control.ending:
                self._control.apply(command("set_lr", "rescue", lr=sent.args["lr"]))
                self._control.resume()

        self._go_back(sent, sent.args["step"], self._cut_for(sent), go_on_slower)

    def _go_back(
        self, sent: Command, step: int, cut: int, then: Callable[[], None] = lambda: None
    ) -> None:
        """Load the snapshot before ``step``, and retrain from it with the journal up to ``cut``."""
        record, control = self._record, self._control
        snapshot = self._snapshots.latest(step, cut)
        assert snapshot is not None
        old, events, from_step = record.history, record.events, record.progress.step
        arrival = {**sent.args, "step": step, "kind": sent.kind, "source": sent.source}
        kept = [*events[:cut], {**arrival, "from_step": from_step}]
        branches.fork(record, step, cut)
        self._load(snapshot, old, events)
        control.scheduled = deque(
            scheduled_from(kept[i], kept[i]["source"])
            for i in range(snapshot.events, cut)
            if journal.must_repeat(kept, i)
        )

        def is_there() -> bool:
            return record.progress.step >= step and not control.scheduled

        def arrive() -> None:
            record.activity = ""
            if is_there():
                record.events = journal.as_retraced(kept, record.events)
                self._check_repeated(old, snapshot.step)
            else:  # a stop or an alarm came first
                record.note(sent.kind, sent.source, from_step=from_step)
            self.schedule_replay()
            self._snapshots.take()
            if record.progress.step >= step:
                then()

        record.activity = "retraining"
        control.resume(RunUntil(is_there, arrive, retraining=True))

    def _load(self, snapshot: Snapshot, old: History, events: Sequence[Event]) -> None:
        record = self._record
        self._snapshots.drop_after(snapshot)
        record.notice, record.error, record.error_text = None, None, ""
        record.history = history.head(old, snapshot.reach)
        record.events = list(events[: snapshot.events])
        self._control.reopen()
        self._state.load_state_dict(snapshot.state)

    def _check_repeated(self, old: History, start: int) -> None:
        self._loop.publish()
        new, step = self._record.history, self._record.progress.step
        if step == start or "train/loss" not in new or "train/loss" not in old:
            return
        again = new["train/loss"].values
        first = old["train/loss"].values[: len(again)]
        tolerance = 0 if self._state.is_exact else 1e-2
        if first.shape != again.shape or not np.allclose(first, again, tolerance, tolerance / 10):
            self._record.warn(INEXACT.format(step=step))
