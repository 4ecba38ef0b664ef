"""Running the model without training it, and without leaving a trace."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from ...data.passes import empty_pass
from ...data.sources import Source
from ...forward.objective import Objective
from ..trainer_config import TrainerConfig
from .meter import Meter
from .readings import Reading, fetched

_BATCHES_A_TRANSFER = 64


def by_curve(splits: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    return {f"{split}/{name}": x for split, means in splits.items() for name, x in means.items()}


def evaluate(
    config: TrainerConfig,
    objective: Objective,
    meter: Meter,
    source: Source,
    look: AbstractContextManager[None],
    go_on: Callable[[], bool] = lambda: True,
) -> dict[str, float] | None:
    """The exact means over the source, or None if ``go_on`` said no between two batches."""
    meter.reset()
    waiting: list[list[Reading]] = []
    batches, forward = 0, config.valid_forward or config.forward

    def count(readings: Any) -> None:
        for each in fetched(readings):
            meter.add(each)
        readings.clear()

    with look:
        for batch in source:
            outcome = objective(config.model, batch, forward, partial(source.samples_in, batches))
            waiting.append(meter.read(outcome, curve=False))
            batches += 1
            if batches % _BATCHES_A_TRANSFER == 0:
                count(waiting)
            if not go_on():
                return None
        count(waiting)
        if not batches:
            raise ValueError(empty_pass("The validation data", source))
        return meter.means()
