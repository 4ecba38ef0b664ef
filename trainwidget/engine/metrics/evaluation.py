"""Running the model without training it, and without leaving a trace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ...data.passes import empty_pass
from ...data.sources import Source
from ...forward.objective import Objective
from ...torchutil.modes import evaluating
from ...torchutil.randomness import Randomness
from ..trainer_config import TrainerConfig
from .meter import Meter
from .readings import Reading, fetched

_BATCHES_A_TRANSFER = 64


@contextmanager
def looking(config: TrainerConfig, generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    """Eval mode and no gradients. The modes and the random state are put back."""
    randomness = Randomness(config.home, generators)
    with randomness.untouched(), evaluating(config.model), torch.no_grad():
        yield


def evaluate(
    config: TrainerConfig,
    objective: Objective,
    meter: Meter,
    source: Source,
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

    with looking(config, source.generators):
        for batch in source:
            waiting.append(meter.read(objective(config.model, batch, forward), curve=False))
            batches += 1
            if batches % _BATCHES_A_TRANSFER == 0:
                count(waiting)
            if not go_on():
                return None
        count(waiting)
        if not batches:
            raise ValueError(empty_pass("The validation data", source))
        return meter.means()
