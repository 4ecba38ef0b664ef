"""Where a rescue goes back to, and how it goes on."""

import numpy as np

from ...core import history
from ...core.commands import Command, command
from ...core.present.text import rate_text
from ...core.record import Record

_LOOK_BACK = 200
_MARGIN = 10


def without_batch(step: int) -> Command:
    return command("rescue", "rescue", step=step - 1, lr=None)


def at_a_lower_rate(record: Record, level: float, since: int | None) -> Command:
    """Back to before the rate was raised, or else to the last healthy point."""
    now, events = record.progress.step, record.events
    floor = max(record.earliest or 0, *(phase.start or 0 for phase in record.plan))
    for index in reversed(range(len(events))):
        if (event := events[index])["step"] < max(
            floor, now - _LOOK_BACK if since is None else since
        ):
            break
        if event["kind"] == "roll_back":  # what came before it is no longer in the weights
            floor = event["step"]
            break
        if event["kind"] == "set_lr" and (lr := float(np.max(event["lr"]))) > event["previous"]:
            first = next(e for e in events if (e["step"], e["kind"]) == (event["step"], "set_lr"))
            before = min(first["previous"], event["previous"])
            return command("rescue", "rescue", step=event["step"], lr=min(before, lr / 10))
    step = max(_last_calm_step(record, level) - _MARGIN, floor)
    rates = record.history.get("lr")
    after = np.empty(0) if rates is None else rates.values[rates.steps > step]
    return command("rescue", "rescue", step=step, lr=(after[0] if len(after) else record.lr) / 10)


def _last_calm_step(record: Record, level: float) -> int:
    if not (losses := record.history.get("train/loss")):
        return 0
    steps, values = (
        losses.steps[-_LOOK_BACK:],
        np.nan_to_num(losses.values[-_LOOK_BACK:], nan=np.inf),
    )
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


def words(rescue: Command, batch: str) -> str:
    step, lr = rescue.args["step"], rescue.args["lr"]
    if lr is None:
        return f"back to before {batch}, and on without it at the same rate"
    return f"back to step {step:,} at rate {rate_text(lr)}"
