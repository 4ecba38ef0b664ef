"""Rescue by evidence: each cure is tried until one gets the run past the point of failure."""

from collections import deque

from ...core import branches
from ...core.commands import LENGTHENINGS, Command, command
from ...core.facts import Branch, Notice
from ...core.journal import Event, is_undoable
from ...core.replay import scheduled_from
from ...loop.loop import Loop
from ..undo.timeline import Timeline
from . import cures
from .cures import Cure, Trouble

_LEAST_PROBATION = 50  # steps beyond the failure, for which a cure has to hold
_SKIPS_IN_A_ROW = 3  # after these, the data is not the cause
_LOWERINGS = 3
_BY_HAND = ("code", "control")


class Rescuer:
    """The button and ``rescue=True`` both end in ``rescue``."""

    def __init__(self, loop: Loop, timeline: Timeline | None) -> None:
        self._loop, self._record, self._timeline = loop, loop.record, timeline
        self.cures: list[Cure] = []  # those that are yet to be tried
        self.was_asked = False  # by the button, which stands for the further cures too
        self._tried: list[Cure] = []
        self._failed_at = self._until = -1
        self._line: Branch | None = None  # on which it failed first
        self._journal: object = None  # of the last cure
        self._is_onward = False  # the next cure builds on the last

    def is_on_trial(self, trouble: Trouble) -> bool:
        """Whether this is the trouble that the last cure was for, and not another bad batch."""
        record = self._record
        if (
            not self._tried
            or record.events is not self._journal
            or record.progress.step > self._until
        ):
            return False
        if self._tried[-1].kind == "go on":
            return record.progress.step <= self._failed_at + 2 * trouble.held_back
        return not (trouble.batch and trouble.batch > self._failed_at + 2)

    def consider(self, trouble: Trouble, level: float) -> None:
        record, size = self._record, self._loop.batches_a_step
        loss, earliest = self._loop.log.loss or "train/loss", record.earliest
        can_go_back = earliest is not None and (trouble.since is None or earliest <= trouble.since)
        batch = cures.leaving_out(record, trouble, size)
        lower = [cures.lowering(record, trouble, loss, level)] * can_go_back
        self._reason = trouble.reason
        if not self.is_on_trial(trouble):
            changes = cures.taking_back(record, trouble) * can_go_back
            # A batch that never reached the weights costs nothing to go on from.
            first = batch + changes if trouble.left_out else changes + batch
            self.cures, self._tried, self._is_onward = first + lower, [], False
            self._line, self._failed_at = (
                branches.current(record),
                trouble.batch or record.progress.step,
            )
            self._knobs, self._rate = record.knobs, record.lr
            return
        kinds = [each.kind for each in self._tried]
        if kinds[-1] in ("batch", "go on") and batch and kinds.count(kinds[-1]) < _SKIPS_IN_A_ROW:
            others = [each for each in self.cures if each.kind != batch[0].kind]
            self.cures, self._is_onward = batch + others, True
        elif not self.cures and kinds.count("rate") < _LOWERINGS:
            self.cures, self._is_onward = lower, True

    def refusal(self) -> str | None:
        return None if self.cures else "No alarm is waiting for an answer."

    def rescue(self, sent: Command) -> None:
        record, control, cure = self._record, self._loop.control, self.cures.pop(0)
        is_onward, self._is_onward = self._is_onward, False
        until = control.until if sent.source == "rescue" else None  # an advance goes on
        self._until = max(self._until, record.progress.step + _LEAST_PROBATION)
        self.was_asked = sent.source != "rescue" or (self.was_asked and bool(self._tried))
        text = f"{self._reason} Rescued: {cure.words}."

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
        line = self._line if not is_onward and self._line else branches.current(record)
        undone = (line.journal or [])[cure.cut :]
        if cure.kind != "batch":
            kinds = {"set_lr", undone[0]["kind"]} if cure.kind == "change" else {"set_lr"}
            self._timeline.replays.strike(
                lambda at, kind: kind in kinds and cure.step <= at <= self._failed_at
            )
        return self._timeline.go_back(sent, cure.step, cure.cut, go_on, line)

    def _apply(self, cure: Cure, undone: list[Event]) -> None:
        """Sound changes that the way back has passed are made again."""
        record, control = self._record, self._loop.control
        self._loop.publish()
        is_rolled_back = bool(record.events) and record.events[-1]["kind"] == "roll_back"
        culprit = undone[0].get("name") if cure.kind == "change" else None
        for event in undone:
            if event["kind"] in LENGTHENINGS and is_undoable(event) and event["source"] != "replay":
                control.apply(scheduled_from(event, "rescue").command)
            elif (
                event["kind"] == "next_phase" and event["source"] in _BY_HAND and not is_rolled_back
            ):
                ahead = [*control.scheduled, scheduled_from(event, "rescue")]
                control.scheduled = deque(sorted(ahead, key=lambda each: each.step))
        by_hand = {e.get("name") for e in record.events + undone if e["source"] in _BY_HAND}
        for then, now in zip(self._knobs, record.knobs, strict=True):
            if then != now and then.name != culprit and (is_rolled_back or then.name in by_hand):
                control.apply(command("set_knob", "rescue", name=then.name, value=then.value))
        if cure.kind == "rate":
            control.apply(command("set_lr", "rescue", lr=cure.lr))
        elif cure.kind == "batch" and not is_rolled_back:
            control.apply(command("drop_batch", "rescue"))
        elif cure.kind == "batch" and self._rate != record.lr:
            control.apply(command("set_lr", "rescue", lr=self._rate))
