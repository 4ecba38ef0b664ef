"""The commands that go back: undo, rewind and switch."""

from collections import deque
from collections.abc import Callable, Collection

import numpy as np

from ...core import branches, history, journal
from ...core.commands import SUPERSEDED, Command, CommandError
from ...core.control.handlers import Handler
from ...core.control.state import Pace, RunUntil
from ...core.facts import Branch, Notice
from ...core.history import History
from ...core.journal import Event
from ...core.replay import ScheduledCommand, read_replay, scheduled_from
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...torchutil import memory_budget
from .repeats import UNKNOWN_CAUSE
from .rollback import RollBack
from .snapshots import SnapshotKeeper
from .store import Snapshot

# The attributes of the record that a rewind replaces.
_REWOUND = ("history", "events", "branches", "branch_number", "notice", "error", "error_text")


class Timeline(Plugin):
    """Moves the run to an earlier step or to another branch, and keeps ``replay=`` in step."""

    def __init__(
        self,
        loop: Loop,
        state: LoopState,
        snapshots: SnapshotKeeper,
        replay: list[ScheduledCommand],
        roll_back: RollBack | None,
    ) -> None:
        self._loop, self._state, self._snapshots, self._replay = loop, state, snapshots, replay
        self._record, self._control, self._roll_back = loop.record, loop.control, roll_back
        self._undoable = journal.Undoable()

    def commands(self) -> dict[str, Handler]:
        return {
            "undo": Handler(self._undo, self._cannot_undo, after_end=True),
            "rewind": Handler(self._rewind, self.cannot_rewind, self._check_step, after_end=True),
            "switch": Handler(self._switch, self._cannot_switch, self._check_name, after_end=True),
            "drop_batch": Handler(self._drop_batch),
        }

    def on_start(self) -> None:
        if not self._record.ended:  # it may have been resumed from a folder
            self._schedule_replay()

    def publish(self) -> None:
        index = self._undoable.last_in(events := self._record.events)
        self._record.undo_to = None if index is None else events[index]

    def teardown(self) -> None:
        if self._control.ending == "finished" and self._control.scheduled and not self._roll_back:
            first = self._control.scheduled[0]
            self._record.warn(
                f"The run finished at step {self._record.progress.step:,}, before the replay's "
                f"{first.command.kind} at step {first.step:,}. Are the data and the plan the same?"
            )

    # The replay.

    def _schedule_replay(self) -> None:
        """Schedule the replay's commands that are still to come from where the run stands."""
        step = self._record.progress.step
        done = sum(e["step"] == step and e["source"] == "replay" for e in self._record.events)
        self._control.scheduled = deque([c for c in self._replay if c.step >= step][done:])

    def drop_from_replay(self, kinds: Collection[str], first_step: int, last_step: int) -> None:
        """Keep the replay from sending such commands again when those steps are retrained."""
        self._replay = [
            each
            for each in self._replay
            if not (each.command.kind in kinds and first_step <= each.step <= last_step)
        ]

    # Why a command cannot apply.

    def _cannot_go_back(self) -> str | None:
        if self._loop.superseded:
            return SUPERSEDED
        return self._snapshots.why_none if self._record.earliest is None else None

    def cannot_rewind(self) -> str | None:
        return self._cannot_go_back() or self._state.obstacle() or None

    def _cannot_undo(self) -> str | None:
        if (target := self._undo_target()) is None:
            return "There is nothing to undo: no intervention has changed the training."
        return self._cannot_go_back() or self._out_of_reach(*target)

    def _cannot_switch(self) -> str | None:
        if not self._record.branches:
            return "The run has no other branch. Undo, rewind and try_out make them."
        return self.cannot_rewind()

    def _out_of_reach(self, step: int, cut: int) -> str | None:
        if self._snapshots.latest(step, cut):
            return None
        if any(event["kind"] == "reopen" for event in self._record.events[cut:]):
            return (
                "That was before the run was resumed, and its folder has no snapshot from then. "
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
        cut = journal.cut_at(self._record.events, step)
        if reason := self._cannot_go_back() or self._out_of_reach(step, cut):
            raise CommandError(reason)

    def _check_name(self, sent: Command) -> None:
        names = [each.name for each in (*self._record.branches, branches.current(self._record))]
        if sent.args["name"] not in names:
            raise ValueError(f"There is no branch {sent.args['name']!r}. Use one of {names}.")

    # The commands.

    def _undo_target(self) -> tuple[int, int] | None:
        """The step and the journal's length before the last change, or else before an alarm."""
        record, events = self._record, self._record.events
        if (index := self._undoable.last_in(events)) is not None:
            return events[index]["step"], index
        alarms = [each for each in events if "healthy" in each] if record.diverged else []
        if not alarms or record.earliest is None:
            return None
        step = max(alarms[-1]["healthy"], record.earliest)
        return step, journal.cut_at(events, step)

    def _undo(self, sent: Command) -> None:
        target = self._undo_target()
        assert target is not None
        step, cut = target
        events = self._record.events
        if cut < len(events) and events[cut]["source"] == "replay":  # it must not be sent again
            undone = events[cut]["step"], events[cut]["kind"]
            same = [each for each in self._replay if (each.step, each.command.kind) == undone]
            self._replay = [each for each in self._replay if each not in same[-1:]]
        self.go_back(sent, step, cut)

    def _rewind(self, sent: Command) -> None:
        step, events = sent.args["step"], self._record.events
        if sent.args.get("repeat"):  # the same training again, on other samples
            made = read_replay(events)
            changes = [each for each in made if each.command.kind not in ("stop", "drop_samples")]
            self._replay = [*changes, *self._control.scheduled]
        self.go_back(sent, step, journal.cut_at(events, step))

    def _switch(self, sent: Command) -> None:
        for branch in self._record.branches:
            if branch.name == sent.args["name"]:
                self.switch_to(branch, sent.source)
                return
        self._control.pause()

    def _drop_batch(self, sent: Command) -> None:
        self._loop.position.dropping = True
        self._control.note(sent)

    # Going back.

    def go_back(
        self,
        sent: Command,
        step: int,
        cut: int,
        then: Callable[[], None] = lambda: None,
        branch: Branch | None = None,
    ) -> None:
        """Return to ``step`` with ``cut`` events of the journal, by default on this branch."""
        record = self._record
        other = next((x for x in record.branches if branch and x.number == branch.number), None)
        if (snapshot := self._snapshots.latest_readable(step, cut, other)) is None:
            raise CommandError(self._out_of_reach(step, cut) or "No snapshot is left.")
        if not (obstacle := self._state.obstacle(snapshot.place)):
            event = {**sent.args, "kind": sent.kind, "source": sent.source}
            self.rewind(snapshot, step, cut, then, event, other)
            return
        if self._roll_back is None or sent.kind == "rewind":
            raise CommandError(obstacle)
        self._roll_back.to(snapshot, sent.source)
        text = (
            "This undo is not exact: it is a roll-back. The weights are those of step "
            f"{snapshot.step:,}, and the data goes on from step {record.progress.step:,}. "
            + " ".join([obstacle, *self._state.caveats()])
        )
        if (sent.kind, sent.source) == ("undo", "control"):
            record.notice = Notice("warning", text)
        elif sent.kind == "undo" or record.way_back != "roll back":  # a rescue has its own notice
            record.warn(text)
        then()

    def switch_to(
        self, branch: Branch, source: str, then: Callable[[], None] = lambda: None
    ) -> None:
        """Rewind to the end of another branch, which becomes the current one."""
        curves, events = branch.whole, branch.journal
        if curves is None or events is None:
            raise CommandError(
                f'Only the curves of "{branch.name}" were saved, by an older version.'
            )
        ends = [series.steps[-1] for series in curves.values() if len(series)]
        tip = int(max(branch.step, *ends, *(event["step"] for event in events[-1:]), 0))
        if (snapshot := self._snapshots.latest_readable(tip, len(events), branch)) is None:
            raise CommandError(f'No snapshot of "{branch.name}", or of its way there, is left.')
        if obstacle := self._state.obstacle(snapshot.place):
            raise CommandError(obstacle)
        event = {"kind": "switch", "source": source, "name": branch.name}
        self.rewind(snapshot, tip, len(events), then, event, branch, fork=False)

    def rewind(
        self,
        snapshot: Snapshot,
        step: int,
        cut: int,
        then: Callable[[], None],
        event: Event | None = None,
        other: Branch | None = None,
        *,
        fork: bool = True,
    ) -> None:
        """Load ``snapshot``, retrain up to ``step``, pause and call ``then``.

        The first ``cut`` events of the journal stay, and ``event`` follows them. The step lies on
        the ``other`` branch, or else on this one. With ``fork``, what came after it stays as a
        branch. If the rewind fails or is cancelled, everything is as it was.
        """
        record, control = self._record, self._control
        curves, events = (other.whole, other.journal) if other else (record.history, record.events)
        assert curves is not None and events is not None
        kept = events[:cut]
        if event:
            kept.append(event | {"step": step, "from_step": record.progress.step})
        cancel = self._prepare_cancel()
        try:
            state = self._snapshots.store.state_of(snapshot)
            if other:
                branches.switch(record, other)
            if fork:
                record.history, record.events = curves, events
                branches.fork(record, step, cut)
            record.notice, record.error, record.error_text = None, None, ""
            record.history = history.head(curves, snapshot.reach, timed_until=step)
            record.events = events[: snapshot.events]
            control.reopen()
            self._state.load_state_dict(state)
            self._snapshots.current = snapshot
            memory_budget.release()
        except Exception as error:
            cancel()
            raise CommandError(f"The run cannot go back, and is as it was: {error!r}") from error
        control.scheduled = deque(
            scheduled_from(kept[i], kept[i]["source"])
            for i in range(snapshot.events, cut)
            if journal.must_repeat(kept, i)
        )

        def has_arrived() -> bool:
            return record.progress.step >= step and not control.scheduled

        def finish() -> None:
            record.activity, record.retraining = "", None
            if record.sweep and record.sweep.step != step:
                record.sweep = None
            if has_arrived():
                record.events = journal.as_retraced(kept, record.events)
                self._check_losses_repeat(curves, snapshot.step)
            elif event:  # a callback's stop or an alarm came first
                record.events = [*record.events, kept[-1] | {"step": record.progress.step}]
            self._schedule_replay()
            if record.progress.step > snapshot.step:
                self._snapshots.take("automatic")
            if record.progress.step >= step:
                then()
            if event and not record.in_trial:
                self._snapshots.warn_of_caveats(event["source"])

        if step > snapshot.step:
            record.activity, record.retraining = "retraining", (snapshot.step, step)
        control.resume(RunUntil(has_arrived, finish, cancel, Pace.RETRAINING))

    def _prepare_cancel(self) -> Callable[[], None]:
        """Save the run as it is now, and return the function that restores it."""
        record, control, backup = self._record, self._control, self._snapshots.backup()
        before = {name: getattr(record, name) for name in _REWOUND}
        scheduled, ending = control.scheduled, control.ending

        def cancel() -> None:
            vars(record).update(before, activity="", retraining=None)
            control.scheduled = scheduled
            self._state.load_state_dict(backup)
            self._snapshots.current = None
            if ending:
                control.end(ending)
            else:
                control.reopen()

        return cancel

    def _check_losses_repeat(self, old: History, start: int) -> None:
        """Warn if the steps retrained from ``start`` gave other losses than the ``old`` ones."""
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
            self._record.doubt(f"{text}, so the rewind is not exact. {UNKNOWN_CAUSE}")
