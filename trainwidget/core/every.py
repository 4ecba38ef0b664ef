"""The one type for intervals."""

import math
from dataclasses import dataclass

from . import checks


@dataclass(frozen=True, kw_only=True)
class Every:
    """An interval: ``Every(steps=100)`` or ``Every(epochs=2)``. Both count across phases."""

    steps: int | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Every takes one of steps and epochs, as in Every(steps=100).")
        unit = "epochs" if self.steps is None else "steps"
        object.__setattr__(self, unit, checks.whole(unit, getattr(self, unit)))


def interval(name: str, value: object) -> Every:
    if not isinstance(value, Every):
        raise TypeError(
            f"{name}={value!r} has no unit. Write tw.Every(steps=...) or tw.Every(epochs=...)."
        )
    return value


def due(every: Every | None, *, step: int | None = None, epoch: int | None = None) -> bool:
    """Whether the interval falls on this completed step or epoch."""
    if every is None:
        return False
    length, count = (every.steps, step) if every.steps else (every.epochs, epoch)
    return bool(length and count and count % length == 0)


def next_multiple(step: int, apart: int | None) -> float:
    """The first after ``step``. Without an interval it never comes."""
    return step + apart - step % apart if apart else math.inf
