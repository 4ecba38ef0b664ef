"""The cures for a diverged run: take a change back, leave a batch out, or lower the rate."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...core import history, journal
from ...core.journal import Event, is_undoable
from ...core.present.text import event_text, rate_text
from ...core.record import Record

LEAP = 5  # a callback that raises the rate by less may be warming it up
SKIPS = frozenset({"batch", "go on"})  # the kinds of cure that leave a batch out
_LOOK_BACK = 200
_MARGIN = 10


@dataclass(frozen=True)
class Anomaly:
    """What an alarm is about. The names of the fields are stored in checkpoints."""

    reason: str
    batch: int | None  # the step whose data may be the cause
    finite: bool = True
    left_out: bool = False  # the batch was skipped before the update
    held_back: bool = False  # its update was zeroed on the device, and later steps have followed
    since: int | None = None  # the weights were healthy at this step, if that is known
    in_trial: bool = False  # so the alarm sounds only if the run trains on from there


@dataclass(frozen=True)
class Cure:
    """Go back to ``step``, keeping the first ``cut`` events. The kind "go on" does not go back."""

    kind: Literal["change", "batch", "rate", "go on"]
    text: str
    step: int = 0
    cut: int = 0
    lr: float = 0.0


def _earliest_step(record: Record, since: int) -> int:
    """The earliest step worth going back to, for harm that came after ``since``."""
    starts = (phase.start for phase in record.plan if phase.start and phase.start <= since)
    rolled_back = (each["step"] for each in record.events if each["kind"] == "roll_back")
    return max([record.earliest or 0, *starts, *rolled_back])


def _is_raise(event: Event) -> bool:
    """Whether the event raised the learning rate. After ``peak=True`` the new rate is "now"."""
    if event["kind"] != "set_lr":
        return False
    factor = 1 if is_undoable(event) else LEAP
    return bool(np.max(event.get("now") or event["lr"]) > factor * event["previous"])


def rate_leap(record: Record, since: int) -> int | None:
    """The first step after ``since`` at which the rate leapt far above all its earlier values."""
    if not (rates := record.history.get("lr")):
        return None
    highest = np.maximum.accumulate(rates.values)[:-1]
    leaps = rates.steps[:-1][(rates.values[1:] > LEAP * highest) & (highest > 0)]
    return next(
        (int(step) for step in leaps if step > max(since, _earliest_step(record, since))), None
    )


def undo_cures(record: Record, anomaly: Anomaly) -> list[Cure]:
    """Undo the latest raise of the rate, then all recent ones, then the latest turn of a knob."""
    since = record.progress.step if anomaly.since is None else anomaly.since
    first, events = max(_earliest_step(record, since), since - _LOOK_BACK), record.events
    recent = [i for i, e in enumerate(events) if e["step"] >= first and e["source"] != "rescue"]
    raises = [i for i in recent if _is_raise(events[i])]
    turns = [i for i in recent if events[i]["kind"] == "set_knob" and is_undoable(events[i])]
    # A slider sends many changes at one step.
    steps = {events[i]["step"]: i for i in reversed(raises)}
    chosen = [*list(steps.values())[:1], *raises[:1], *turns[-1:]]
    return [_undo_cure(events[i], i) for i in dict.fromkeys(chosen)]


def _undo_cure(event: Event, index: int) -> Cure:
    if event["kind"] == "set_lr":
        before = f"at rate {rate_text(event['previous'])}"
    else:
        before = f"before: {event_text(event)}"
    return Cure("change", f"back to step {event['step']:,}, {before}", event["step"], index)


def skip_batch_cure(record: Record, anomaly: Anomaly, batches_a_step: int) -> Cure | None:
    """Train on without the batch that may be the cause, if there is one and that is possible."""
    if anomaly.batch is None:
        return None
    if anomaly.left_out or (anomaly.held_back and record.earliest is None):
        return Cure("go on", "go on without it at the same rate")
    if record.earliest is None or anomaly.batch <= record.earliest:
        return None
    step, batch = anomaly.batch - 1, batch_text(record, anomaly.batch, batches_a_step)
    cut = next((i for i, e in enumerate(record.events) if e["step"] > step), len(record.events))
    return Cure("batch", f"back to before {batch}, and on without it at the same rate", step, cut)


def lower_rate_cure(record: Record, anomaly: Anomaly, loss: str, level: float) -> Cure:
    """Go back to a little before the last ordinary loss, and use a tenth of the rate."""
    since = record.progress.step if anomaly.since is None else anomaly.since
    step = max(
        min(_last_calm_step(record, loss, level) - _MARGIN, since), _earliest_step(record, since)
    )
    rates = record.history.get("lr")
    after = np.empty(0) if rates is None else rates.values[rates.steps > step]
    lr = float(next((each for each in after if each), record.lr)) / 10
    cut = journal.cut_at(record.events, step, keep_plan=True)
    return Cure("rate", f"back to step {step:,} at rate {rate_text(lr)}", step, cut, lr)


def _last_calm_step(record: Record, loss: str, level: float) -> int:
    if not (losses := record.history.get(loss)):
        return 0
    steps = losses.steps[-_LOOK_BACK:]
    values = np.nan_to_num(losses.values[-_LOOK_BACK:], nan=np.inf)
    if len(losses) <= _LOOK_BACK and np.median(values) > values[0]:
        return 0  # it has gone wrong from its start, so its usual loss is no sign of health
    usual = min(float(np.median(values)), level)
    calm = steps[values <= usual + abs(usual) / 2]
    return int(calm[-1] if len(calm) else steps[0]) - 1


def batch_text(record: Record, step: int, batches_a_step: int) -> str:
    """Name the batches of ``step``, as in "batch 13 of epoch 2". Skipped batches count too."""
    rows = [row for row in history.epochs_since(record.history, 0) if row["step"] < step]
    start, epoch = (rows[-1]["step"], rows[-1]["epoch"] + 1) if rows else (0, 1)
    skips = [e for e in record.events if e["kind"] in ("skip_batch", "drop_batch")]
    number = step - start + sum(start <= each["step"] < step for each in skips)
    if batches_a_step == 1:
        return f"batch {number:,} of epoch {epoch}"
    first, last = (number - 1) * batches_a_step + 1, number * batches_a_step
    return f"batches {first:,} to {last:,} of epoch {epoch}"
