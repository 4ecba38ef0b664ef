"""Rescuing a run: cures are tried in turn until one gets it past the step where it failed."""

from collections import deque
from collections.abc import Sequence

from ...core import branches
from ...core.commands import LENGTHENINGS, Command, command
from ...core.facts import Branch, Notice
from ...core.journal import Event, is_undoable
from ...core.replay import scheduled_from
from ...loop.loop import Loop
from ..undo.timeline import Timeline
from .cures import SKIPS, Anomaly, Cure, lower_rate_cure, skip_batch_cure, undo_cures

_LEAST_PROBATION = 50  # steps beyond the failure, for which a cure has to hold
_SKIPS_IN_A_ROW = 3  # after these, the data is not the cause
_LOWERINGS = 3
_BY_HAND = ("code", "control")


class Rescuer:
    """Plans the cures for an anomaly and applies them, for the button and for ``rescue=True``."""

    def __init__(self, loop: Loop, timeline: Timeline | None) -> None:
        self._loop, self._record, self._timeline = loop, loop.record, timeline
        self.cures: list[Cure] = []  # those that are yet to be tried
        self.was_asked = False  # the button was pressed, which allows the further cures too
        self._tried: list[Cure] = []
        self._failed_at = self._probation_end = -1
        self._branch: Branch | None = None  # the branch on which the run failed first
        self._journal: object = None  # the list of events, as the last cure left it
        self._builds_on_last = False  # the next cure keeps what the last one did

    def is_recurrence(self, anomaly: Anomaly) -> bool:
        """Whether this is the anomaly that the last cure was for, and not another bad batch."""
        record = self._record
        on_probation = (
            record.events is self._journal and record.progress.step <= self._probation_end
        )
        if not (self._tried and on_probation):
            return False
        if self._tried[-1].kind == "go on":
            return record.progress.step <= self._failed_at + 2 * anomaly.held_back
        return not (anomaly.batch and anomaly.batch > self._failed_at + 2)

    def plan(self, anomaly: Anomaly, level: float) -> int:
        """Put the cures in order, given the usual ``level`` of the loss. Returns a healthy step."""
        record, earliest = self._record, self._record.earliest
        can_go_back = earliest is not None and (anomaly.since is None or earliest <= anomaly.since)
        skip = skip_batch_cure(record, anomaly, self._loop.batches_a_step)
        lower = lower_rate_cure(record, anomaly, self._loop.log.loss or "train/loss", level)
        tried, self._reason = [each.kind for each in self._tried], anomaly.reason
        if not self.is_recurrence(anomaly):
            undos = undo_cures(record, anomaly) if can_go_back else []
            # A batch that never reached the weights costs nothing to go on from.
            first = [skip, *undos] if anomaly.left_out else [*undos, skip]
            self.cures = [each for each in first if each]
            if can_go_back:
                self.cures.append(lower)
            self._tried, self._builds_on_last = [], False
            self._branch, self._knobs, self._rate = (
                branches.current(record),
                record.knobs,
                record.lr,
            )
            self._failed_at = anomaly.batch or record.progress.step
        elif skip and self._may_skip(anomaly, tried):
            others = [each for each in self.cures if each.kind != skip.kind]
            self.cures, self._builds_on_last = [skip, *others], True
        elif not self.cures and tried.count("rate") < _LOWERINGS:
            self.cures, self._builds_on_last = [lower] if can_go_back else [], True
        return lower.step

    def _may_skip(self, anomaly: Anomaly, tried: Sequence[str]) -> bool:
        """Whether to leave a batch out next, now that the anomaly has come again."""
        if tried[-1] in SKIPS:
            return tried.count(tried[-1]) < _SKIPS_IN_A_ROW
        # A NaN just after a raise is blamed on the rate at first. Now the rate is ruled out.
        planned = [*tried, *(each.kind for each in self.cures)]
        return not anomaly.finite and SKIPS.isdisjoint(planned)

    def refusal(self) -> str | None:
        return None if self.cures else "No alarm is waiting for an answer."

    def rescue(self, sent: Command) -> None:
        """Go back as far as the next cure needs, apply it, and resume."""
        record, control, cure = self._record, self._loop.control, self.cures.pop(0)
        builds_on_last, self._builds_on_last = self._builds_on_last, False
        until = control.until if sent.source == "rescue" else None  # an advance goes on
        self._probation_end = max(self._probation_end, record.progress.step + _LEAST_PROBATION)
        self.was_asked = sent.source != "rescue" or (self.was_asked and bool(self._tried))
        text = f"{self._reason} Rescued: {cure.text}."

        def go_on() -> None:
            self._tried.append(cure)
            if not control.ending:
                self._apply(cure, undone)
                control.resume(until)
            self._journal, record.notice = record.events, Notice("info", text)
            record.output.write(text + "\n")

        undone: list[Event] = []
        if cure.kind == "go on" or self._timeline is None:
            return go_on()
        branch = self._branch if not builds_on_last and self._branch else branches.current(record)
        undone = (branch.journal or [])[cure.cut :]
        if cure.kind != "batch":
            kinds = {"set_lr", undone[0]["kind"]} if cure.kind == "change" else {"set_lr"}
            self._timeline.drop_from_replay(kinds, cure.step, self._failed_at)
        return self._timeline.go_back(sent, cure.step, cure.cut, go_on, branch)

    def _apply(self, cure: Cure, undone: list[Event]) -> None:
        """Make the cure's change, and repeat the harmless ones among the ``undone`` events."""
        record, control = self._record, self._loop.control
        self._loop.publish()
        rolled_back = bool(record.events) and record.events[-1]["kind"] == "roll_back"
        culprit = undone[0].get("name") if cure.kind == "change" else None
        for event in undone:
            if event["kind"] in LENGTHENINGS and is_undoable(event) and event["source"] != "replay":
                control.apply(scheduled_from(event, "rescue").command)
            elif event["kind"] == "next_phase" and event["source"] in _BY_HAND and not rolled_back:
                ahead = [*control.scheduled, scheduled_from(event, "rescue")]
                control.scheduled = deque(sorted(ahead, key=lambda each: each.step))
        by_hand = {e.get("name") for e in record.events + undone if e["source"] in _BY_HAND}
        for then, now in zip(self._knobs, record.knobs, strict=True):
            if then != now and then.name != culprit and (rolled_back or then.name in by_hand):
                control.apply(command("set_knob", "rescue", name=then.name, value=then.value))
        if cure.kind == "rate":
            control.apply(command("set_lr", "rescue", lr=cure.lr))
        elif cure.kind == "batch" and not rolled_back:
            control.apply(command("drop_batch", "rescue"))
        elif cure.kind == "batch" and self._rate != record.lr:
            control.apply(command("set_lr", "rescue", lr=self._rate))
