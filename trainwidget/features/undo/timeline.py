"""The commands that go back: undo, rewind and switch."""

from collections.abc import Callable
from functools import partial

from ...core import branches, journal
from ...core.commands import SUPERSEDED, Command, CommandError
from ...core.control.handlers import Handler
from ...core.facts import Branch, Notice
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from .replay_queue import ReplayQueue
from .rewinder import Destination, Rewinder
from .rollback import RollBack
from .snapshots import SnapshotKeeper


class Timeline(Plugin):
    def __init__(
        self,
        loop: Loop,
        state: LoopState,
        snapshots: SnapshotKeeper,
        replays: ReplayQueue,
        roll_back: RollBack | None,
    ) -> None:
        self._loop, self._state, self._snapshots, self.replays = loop, state, snapshots, replays
        self._record, self._control, self._roll_back = loop.record, loop.control, roll_back
        self.rewinder = Rewinder(loop, state, snapshots, replays)
        self._undoable = journal.Undoable()

    def commands(self) -> dict[str, Handler]:
        return {
            "undo": Handler(self._undo, self._cannot_undo, after_end=True),
            "rewind": Handler(self._rewind, self.cannot_rewind, self._check_step, after_end=True),
            "switch": Handler(self._switch, self._cannot_switch, self._check_switch, True),
            "drop_batch": Handler(self._drop_batch),
        }

    def on_start(self) -> None:
        if not self._record.ended:  # it may have been resumed from a folder
            self.replays.line_up()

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

    # What can be reached.

    def _cannot_go_back(self) -> str | None:
        if self._loop.superseded:
            return SUPERSEDED
        return self._snapshots.why_none if self._record.earliest is None else None

    def cannot_rewind(self) -> str | None:
        return self._cannot_go_back() or self._snapshots.obstacle() or None

    def _undo_target(self) -> tuple[int, int] | None:
        """A step and a length of the journal: before the last change, or else an alarm."""
        record, events = self._record, self._record.events
        if (index := self._undoable.last_in(events)) is not None:
            return events[index]["step"], index
        alarms = [each for each in events if "healthy" in each] if record.diverged else []
        if not alarms or record.earliest is None:
            return None
        return (step := max(alarms[-1]["healthy"], record.earliest)), journal.cut_at(events, step)

    def _cannot_undo(self) -> str | None:
        if (target := self._undo_target()) is None:
            return "There is nothing to undo: no intervention has changed the training."
        return self._cannot_go_back() or self._out_of_reach(*target)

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
        if reason := self._cannot_go_back() or self._out_of_reach(
            step, journal.cut_at(self._record.events, sent.args["step"])
        ):
            raise CommandError(reason)

    # Going back on this branch.

    def _undo(self, sent: Command) -> None:
        target = self._undo_target()
        assert target is not None
        for undone in self._record.events[target[1] : target[1] + 1]:
            if undone["source"] == "replay":
                made = undone["step"], undone["kind"]
                self.replays.strike(lambda *each, made=made: each == made, last_only=True)
        self.go_back(sent, *target)

    def _rewind(self, sent: Command) -> None:
        if sent.args.get("repeat"):
            self.replays.repeat_changes()
        self.go_back(
            sent, sent.args["step"], journal.cut_at(self._record.events, sent.args["step"])
        )

    def _drop_batch(self, sent: Command) -> None:
        self._loop.position.dropping = True
        self._control.note(sent)

    def go_back(
        self,
        sent: Command,
        step: int,
        cut: int,
        then: Callable[[], None] = lambda: None,
        line: Branch | None = None,
    ) -> None:
        """On the current branch, or on ``line`` if that is another."""
        record = self._record
        other = next((x for x in record.branches if line and x.number == line.number), None)
        curves = other.whole if other and other.whole else record.history
        events = other.journal if other and other.journal is not None else record.events

        def regraft() -> None:
            if other:
                branches.switch(record, other)
                record.history, record.events = curves, events
            branches.fork(record, step, cut)

        elsewhere = (curves, events) if other else None
        if (snapshot := self._snapshots.readable(step, cut, elsewhere)) is None:
            raise CommandError(self._out_of_reach(step, cut) or "No snapshot is left.")
        if not (obstacle := self._snapshots.obstacle(snapshot)):
            arrival = {**sent.args, "kind": sent.kind, "source": sent.source}
            self.rewinder.go(
                Destination(snapshot, curves, events, step, cut, arrival), regraft, then
            )
        elif self._roll_back and sent.kind != "rewind":
            self._roll_back.to(snapshot, sent.source)
            text = (
                "This undo is not exact: it is a roll-back. The weights are those of step "
                f"{snapshot.step:,}, and the data goes on from step {record.progress.step:,}. "
                + " ".join([obstacle, *self._state.caveats()])
            )
            if (sent.kind, sent.source) == ("undo", "control"):
                record.notice = Notice("warning", text)
            elif sent.kind == "undo" or record.way_back != "roll back":  # a rescue has its words
                record.warn(text)
            then()
        else:
            raise CommandError(obstacle)

    # Going to another.

    def _cannot_switch(self) -> str | None:
        if not self._record.branches:
            return "The run has no other branch. Undo, rewind and try_out make them."
        return self.cannot_rewind()

    def _check_switch(self, sent: Command) -> None:
        names = [each.name for each in (*self._record.branches, branches.current(self._record))]
        if sent.args["name"] not in names:
            raise ValueError(f"There is no branch {sent.args['name']!r}. Use one of {names}.")

    def _switch(self, sent: Command) -> None:
        for branch in self._record.branches:
            if branch.name == sent.args["name"]:
                self.switch_to(branch, sent.source)
                return
        self._control.pause()

    def switch_to(
        self, branch: Branch, source: str, then: Callable[[], None] = lambda: None
    ) -> None:
        curves, events = branch.whole, branch.journal
        if curves is None or events is None:
            raise CommandError(
                f'Only the curves of "{branch.name}" were saved, by an older version.'
            )
        ends = [series.steps[-1] for series in curves.values() if len(series)]
        tip = int(max(branch.step, *ends, *(event["step"] for event in events[-1:]), 0))
        snapshot = self._snapshots.readable(tip, len(events), (curves, events))
        if snapshot is None:
            raise CommandError(f'No snapshot of "{branch.name}", or of its way there, is left.')
        if obstacle := self._snapshots.obstacle(snapshot):
            raise CommandError(obstacle)
        arrival = {"kind": "switch", "source": source, "name": branch.name}
        to = Destination(snapshot, curves, events, tip, len(events), arrival)
        self.rewinder.go(to, partial(branches.switch, self._record, branch), then)
