"""Noticing that a raised rate has undone the learning, though the loss never gets large.

A network that dies sits at the loss of chance, which is about where it began. So once the rate has
been raised by hand, each block of steps is held against the best one and the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median, pstdev

_BLOCK = 10
_BAD_BLOCKS = 3
_WINDOW = 200  # steps after the raise. A setback that begins later is not its doing
_GIVEN_BACK = 0.6  # of the way from the best block to the first
_BEYOND = 1.1  # times the loss at which it began
_JOLT = 3  # times the highest loss before the raise


@dataclass
class Setback:
    first: float | None = None
    raised_at: int | None = None
    best: float | None = None
    latest: float = 0.0
    noise: float = 0.0  # of the losses in the best block
    ceiling: float = 0.0  # of those before the raise
    jolted: bool = False
    bad: int = 0
    block: list[float] = field(default_factory=list)

    def rate_was_raised(self, step: int, lately: Sequence[float]) -> None:
        if self.first is None and self.block:
            self.first = median(self.block)
        if self.raised_at is None or not self.bad:
            self.raised_at, self.best, self.jolted, self.block = step, None, False, []
            self.ceiling = max(lately, default=0.0)
            if len(lately) > 2:
                self.best, self.noise = median(lately[-_BLOCK:]), pstdev(lately[-_BLOCK:])

    def see(self, step: int, loss: float, span: int = 1) -> bool:
        """Whether the loss has stayed back long enough, as of this step."""
        if self.raised_at is not None and step > self.raised_at + _WINDOW and not self.bad:
            self.raised_at = None
        if self.raised_at is None and self.first is not None:
            return False
        self.block += [loss] * min(span, _BLOCK)
        if self.raised_at is not None and step <= self.raised_at + _BLOCK:
            self.jolted = self.jolted or loss > _JOLT * self.ceiling > 0
        if len(self.block) < _BLOCK:
            return False
        block, self.block = self.block, []
        now = median(block)
        self.first = now if self.first is None else self.first
        if self.best is None or now < self.best:
            self.best, self.noise, self.bad, self.jolted = now, pstdev(block), 0, False
            return False
        fell_back = now - self.best >= _GIVEN_BACK * (self.first - self.best)
        beyond_doubt = self.jolted or now > self.best + 2 * self.noise
        # A pretrained model's loss cannot grow many times over, but it can pass where it began.
        lost_all = min(now, loss) > _BEYOND * max(self.first, self.ceiling) > 0
        self.latest = now
        before, weight = self.bad, _BAD_BLOCKS if lost_all and self.raised_at is not None else 1
        self.bad = self.bad + weight if fell_back and beyond_doubt else 0
        return before < _BAD_BLOCKS <= self.bad
