"""What is read from a batch. On a device it is fetched later, for many batches at once."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ...forward.losses import Number
from ...torchutil.transfers import as_floats

# A name, a value and a weight; then whether the value is a sum, and not a mean, over that weight.
Reading = tuple[str, Any, Number, bool]


def add_up(readings: Iterable[Any], sums: dict[str, list[float]]) -> None:
    for name, value, weight, summed in readings:
        if weight:  # a batch whose targets are all ignored has a loss of NaN
            pair = sums.setdefault(name, [0.0, 0.0])
            pair[0] += value if summed else value * weight
            pair[1] += weight


def means_of(readings: list[Reading]) -> dict[str, float]:
    sums: dict[str, list[float]] = {}
    add_up(readings, sums)
    return {name: total / weight for name, (total, weight) in sums.items()}


def mean_loss(readings: list[Any]) -> tuple[float, float]:
    """The loss over one step's batches, and how many targets it is a mean over."""
    total = targets = 0.0
    for name, value, weight, summed in readings:
        if name == "loss" and weight:
            total += value if summed else value * weight
            targets += weight
    return total / targets if targets else 0.0, targets


def fetched(batches: list[list[Reading]]) -> list[list[Reading]]:
    """The same readings as plain numbers, with one transfer from the device for them all."""
    numbers = (x for each in batches for _, value, weight, _ in each for x in (value, weight))
    if not (tensors := [x for x in numbers if isinstance(x, Tensor)]):
        return batches
    values = iter(as_floats(tensors))

    def plain(x: Any) -> Any:
        return next(values) if isinstance(x, Tensor) else x

    return [[(name, plain(v), plain(w), s) for name, v, w, s in each] for each in batches]
