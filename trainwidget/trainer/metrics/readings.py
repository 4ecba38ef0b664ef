"""What is read from a batch. Some of it becomes a number only later, for many batches at once."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import eq
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...forward.losses import Number
from ...torchutil.transfers import as_floats

# A name, a value and a weight; then whether the value is a sum, and not a mean, over that weight.
Reading = tuple[str, Any, Number, bool]


class Hits(NamedTuple):
    """How many of a few rows have their highest score at their label. It is counted later."""

    scores: Tensor
    labels: list[int]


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


def fetched(batches: list[list[Reading]]) -> list[list[Reading]]:
    """The same readings as plain numbers, with one transfer from the device for them all."""
    later = [x for each in batches for r in each for x in r[1:3] if isinstance(x, (Tensor, Hits))]
    if not later:
        return batches
    values = iter(as_floats([each for each in later if isinstance(each, Tensor)]))
    hits = _counted([each for each in later if isinstance(each, Hits)])

    def plain(x: Any) -> Any:
        return next(hits) if type(x) is Hits else next(values) if isinstance(x, Tensor) else x

    return [[(name, plain(v), plain(w), s) for name, v, w, s in each] for each in batches]


def _counted(batches: list[Hits]) -> Iterator[int]:
    for _, alike in groupby(batches, lambda each: each.scores.shape[1]):
        scores, labels = zip(*alike, strict=True)
        guesses = iter(torch.cat(scores).argmax(1).tolist())
        yield from (sum(map(eq, each, guesses)) for each in labels)
