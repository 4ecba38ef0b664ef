"""Detecting divergence from the loss: an explosion, or a setback after a raised rate."""

import copy
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import median, pstdev
from typing import Any

WARY_STEPS = 100  # after a raised rate, the threshold comes from the losses just before it
_BASELINE_STEPS = 10  # they set the level that later losses are compared with
_BASELINE_TARGETS = 24  # a loss over fewer can be tiny by luck, so the largest until then is taken
_STREAK = 8  # steps over the threshold, less those under it; one far over counts for several
_CALM_STEPS = 3

_BLOCK = 10  # steps
_BAD_BLOCKS = 3
_WINDOW = 200  # steps after the raise. A setback that begins later has another cause
_PROGRESS_LOST = 0.6  # of the way from the best block back to the first
_WORSE_THAN_START = 1.1  # times the first loss
_JOLT = 3  # times the highest loss before the raise


@dataclass(frozen=True)
class Onset:
    """The first step of a streak of losses over the threshold."""

    step: int
    excess: float  # its loss, in multiples of the threshold
    is_sudden: bool  # the steps before it were ordinary


class ExplosionDetector:
    """Finds a streak of losses far above any that was harmless."""

    def __init__(self) -> None:
        self.level = 0.0  # the usual loss, from the first steps
        self.armed = True  # False once the present streak has been reported
        self.peak = 0.0  # the highest loss over the threshold that turned out to be harmless
        self._highest = 0.0  # of the streak
        self.climbs = 0  # times that the peak has risen with no fall of the loss in between
        self.onset: Onset | None = None
        self.restart()

    def restart(self) -> None:
        """Measure the baseline again, since a new phase or a knob may rescale the loss."""
        self._steps, self._targets, self._first = 0, 0.0, 0.0  # of the baseline
        self.streak, self.wary_until, self._wary_threshold = 0, 0, 0.0
        self._last: deque[float] = deque(maxlen=_CALM_STEPS)
        self.setback = SetbackDetector()

    def rate_was_raised(self, step: int, recent: Sequence[float]) -> None:
        """Tighten the threshold for a while: a wrecked network's loss only returns to its start."""
        self._last.clear()
        if not self.peak or max(recent, default=0) < self.level:  # or it drifts up by itself
            self.setback.rate_was_raised(step, recent)
        if self._steps:  # what comes now must not count towards the baseline
            self._targets = max(self._targets, _BASELINE_TARGETS)
        if self._steps >= _BASELINE_STEPS and recent:
            threshold = max(3 * max(map(abs, recent)), self.level / 2)
            if step <= self.wary_until:
                threshold = min(threshold, self._wary_threshold)
            self.wary_until, self._wary_threshold = step + WARY_STEPS, threshold

    def is_wary(self, step: int) -> bool:
        """Whether the rate was raised shortly before ``step``."""
        raised_at = self.setback.raised_at
        return step <= (self.wary_until if raised_at is None else raised_at + WARY_STEPS)

    def is_calm(self, least: int = _CALM_STEPS) -> bool:
        """Whether the last losses, at ``least`` this many, were ordinary and not growing fast."""
        last = list(map(abs, self._last))
        growing = len(last) > 1 and last[-1] > 3 * max(last[:-1]) and last[-1] > self.level / 2
        return len(last) >= least and not self.streak and not growing

    def has_risen(self) -> bool:
        """Whether the last losses are well above any from just before the rate was raised."""
        return max(self._last, default=0) > 2 * self.setback.ceiling > 0

    def accept(self) -> None:
        """End the streak as harmless, and raise the threshold above its losses."""
        self.peak, self.streak, self.armed = max(self.peak, self._highest), 0, True
        self.climbs += 1

    def harmless_up_to(self, step: int) -> float:
        """The highest loss that would raise no suspicion, until a higher one or a command comes."""
        has_baseline = self._steps >= _BASELINE_STEPS and self._targets >= _BASELINE_TARGETS
        is_on_guard = step <= self.wary_until or self.setback.raised_at is not None
        if not has_baseline or is_on_guard or self.streak or not self.armed:
            return -math.inf
        return self._threshold()

    def _threshold(self) -> float:
        return max(1.0, 4 * self.level, 4 * self.peak)

    def update(self, step: int, loss: float, targets: float, span: int) -> bool:
        """Take the loss of the last ``span`` steps. True if it completes a streak."""
        if self._steps < _BASELINE_STEPS or self._targets < _BASELINE_TARGETS:
            if self._targets < _BASELINE_TARGETS:
                self._first = max(self._first, abs(loss))
            self._steps, self._targets = self._steps + span, self._targets + targets * span
            # A rate that is too high shows at once, and must not pass for the usual level.
            if abs(loss) <= 4 * max(self._first, 0.25):
                self.level = max(self.level, abs(loss))
        if loss < self.peak / 2:
            self.climbs = 0
        threshold = self._threshold()
        if step <= self.wary_until:
            threshold = min(threshold, self._wary_threshold)
        if loss <= threshold:
            self._last.append(loss)
            if 0 < self.streak <= span and self.armed and not self.is_wary(step):
                self.accept()
            self.streak = max(self.streak - span, 0)
            self.armed = self.armed or not self.streak
            return False
        if not self.streak and not (self.onset and step - self.onset.step <= _CALM_STEPS):
            self.onset = Onset(step, loss / threshold, span == 1 and self.is_calm())
        self._highest = max(loss, self._highest if self.streak else 0)
        weight = 4 if loss > 10 * threshold else 2 if loss > 3 * threshold else 1
        self.streak = min(self.streak + weight * min(span, _STREAK // 2), _STREAK)
        if self.streak < _STREAK or not self.armed:
            return False
        self.armed = False
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "peak": [self.peak, self._highest, self.climbs],
            "opening": [self._steps, self._targets, self._first],
            "wary": [self.wary_until, self._wary_threshold],
            "armed": self.armed,
            "streak": self.streak,
            "last": list(self._last),
            "setback": asdict(self.setback),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.level, self.armed, self.onset = state["level"], state["armed"], None
        self.streak = state.get("streak", 0)
        self.peak, self._highest, self.climbs = state.get("peak", (0.0, 0.0, 0))
        self._steps, self._targets, self._first = state["opening"]
        self.wary_until, self._wary_threshold = state["wary"]
        self._last = deque(state.get("last", ()), _CALM_STEPS)
        self.setback = SetbackDetector(**copy.deepcopy(state.get("setback", {})))


@dataclass
class SetbackDetector:
    """Finds that a raised rate has undone the learning, though the loss never gets large.

    A network that dies sits at the loss of chance, which is about where it began. So after a raise,
    the median loss of each block of steps is compared with those of the best block and the first.
    The names of the fields are stored in checkpoints.
    """

    first: float | None = None
    raised_at: int | None = None
    best: float | None = None
    latest: float = 0.0
    noise: float = 0.0  # the standard deviation in the best block
    ceiling: float = 0.0  # the highest loss just before the raise
    jolted: bool = False  # the loss leapt right after the raise
    bad: int = 0  # blocks in a row
    block: list[float] = field(default_factory=list)

    def rate_was_raised(self, step: int, recent: Sequence[float]) -> None:
        if self.first is None and self.block:
            self.first = median(self.block)
        if self.raised_at is None or not self.bad:
            self.raised_at, self.best, self.jolted, self.block = step, None, False, []
            self.ceiling = max(recent, default=0.0)
            if len(recent) > 2:
                self.best, self.noise = median(recent[-_BLOCK:]), pstdev(recent[-_BLOCK:])

    def update(self, step: int, loss: float, span: int) -> bool:
        """Take the loss of the last ``span`` steps. True if it completes enough bad blocks."""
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
        fell_back = now - self.best >= _PROGRESS_LOST * (self.first - self.best)
        beyond_doubt = self.jolted or now > self.best + 2 * self.noise
        # A pretrained model's loss cannot grow many times over, but it can pass where it began.
        lost_all = min(now, loss) > _WORSE_THAN_START * max(self.first, self.ceiling) > 0
        self.latest = now
        before, weight = self.bad, _BAD_BLOCKS if lost_all and self.raised_at is not None else 1
        self.bad = self.bad + weight if fell_back and beyond_doubt else 0
        return before < _BAD_BLOCKS <= self.bad
