"""What may cure a run, in the order in which it is tried."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...core import history, journal
from ...core.journal import Event, is_undoable
from ...core.present.text import event_text, rate_text
from ...core.record import Record

LEAP = 5  # a callback that raises the rate by less may be warming it up
_LOOK_BACK = 200
_MARGIN = 10


@dataclass(frozen=True)
class Trouble:
    reason: str
    batch: int | None  # the step whose data may be the cause
    finite: bool = True
    left_out: bool = False  # the weights never saw it
    held_back: bool = False  # nor this one, but it counted as a step, and others have followed
    since: int | None = None  # the weights were sound at this step, if that is known
    in_trial: bool = False  # so the alarm sounds only if the run trains on from there


@dataclass(frozen=True)
class Cure:
    """It goes back to ``step``, with ``cut`` events. "go on" needs no going back."""

    kind: Literal["change", "batch", "rate", "go on"]
    words: str
    step: int = 0
    cut: int = 0
    lr: float = 0.0


def _floor(record: Record, since: int) -> int:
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
    return next((int(step) for step in leaps if step > max(since, _floor(record, since))), None)


def taking_back(record: Record, trouble: Trouble) -> list[Cure]:
    """The latest raise of the rate, then all of the recent ones, then the latest turn of a knob."""
    since = record.progress.step if trouble.since is None else trouble.since
    first, events = max(_floor(record, since), since - _LOOK_BACK), record.events
    recent = [i for i, e in enumerate(events) if e["step"] >= first and e["source"] != "rescue"]
    raises = [i for i in recent if _is_raise(events[i])]
    turns = [i for i in recent if events[i]["kind"] == "set_knob" and is_undoable(events[i])]
    # A slider sends many changes at one step.
    steps = {events[i]["step"]: i for i in reversed(raises)}
    chosen = [*list(steps.values())[:1], *raises[:1], *turns[-1:]]
    return [
        Cure(
            "change",
            f"back to step {events[i]['step']:,}, {_before(events[i])}",
            events[i]["step"],
            i,
        )
        for i in dict.fromkeys(chosen)
    ]


def _before(event: Event) -> str:
    is_rate = event["kind"] == "set_lr"
    return f"at rate {rate_text(event['previous'])}" if is_rate else f"before: {event_text(event)}"


def leaving_out(record: Record, trouble: Trouble, batches_a_step: int) -> list[Cure]:
    if trouble.batch is None:
        return []
    if trouble.left_out or (trouble.held_back and record.earliest is None):
        return [Cure("go on", "go on without it at the same rate")]
    if record.earliest is None or trouble.batch <= record.earliest:
        return []
    step, batch = trouble.batch - 1, batch_text(record, trouble.batch, batches_a_step)
    cut = next((i for i, e in enumerate(record.events) if e["step"] > step), len(record.events))
    return [Cure("batch", f"back to before {batch}, and on without it at the same rate", step, cut)]


def lowering(record: Record, trouble: Trouble, loss: str, level: float) -> Cure:
    """From a little before the last ordinary loss, at a tenth of the rate."""
    since = record.progress.step if trouble.since is None else trouble.since
    step = max(min(_last_calm_step(record, loss, level) - _MARGIN, since), _floor(record, since))
    rates = record.history.get("lr")
    after = np.empty(0) if rates is None else rates.values[rates.steps > step]
    lr = float(next((each for each in after if each), record.lr)) / 10
    cut = journal.cut_at(record.events, step, keep_plan=True)
    return Cure("rate", f"back to step {step:,} at rate {rate_text(lr)}", step, cut, lr)


def _last_calm_step(record: Record, loss: str, level: float) -> int:
    if not (losses := record.history.get(loss)):
        return 0
    steps, values = (
        losses.steps[-_LOOK_BACK:],
        np.nan_to_num(losses.values[-_LOOK_BACK:], nan=np.inf),
    )
    if len(losses) <= _LOOK_BACK and np.median(values) > values[0]:
        return 0  # it has gone wrong from its start, so its usual loss is no sign of health
    usual = min(float(np.median(values)), level)
    calm = steps[values <= usual + abs(usual) / 2]
    return int(calm[-1] if len(calm) else steps[0]) - 1


def batch_text(record: Record, step: int, batches_a_step: int) -> str:
    """The data of that step, counted from 1 as the epoch has handed it out."""
    rows = [row for row in history.epochs_since(record.history, 0) if row["step"] < step]
    start, epoch = (rows[-1]["step"], rows[-1]["epoch"] + 1) if rows else (0, 1)
    skips = [e for e in record.events if e["kind"] in ("skip_batch", "drop_batch")]
    number = step - start + sum(start <= each["step"] < step for each in skips)
    if batches_a_step == 1:
        return f"batch {number:,} of epoch {epoch}"
    first, last = (number - 1) * batches_a_step + 1, number * batches_a_step
    return f"batches {first:,} to {last:,} of epoch {epoch}"
