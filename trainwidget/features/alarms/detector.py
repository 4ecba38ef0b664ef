"""Noticing that the loss has leapt far above any that was harmless."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .setback import Setback

_OPENING_STEPS = 10  # they set the level that later losses are held against
_FIRST_TARGETS = 24  # a loss over fewer can be tiny by luck, so the largest until then is taken
_STREAK = 8  # steps over the threshold, less those under it; one far over counts for several
WARY_STEPS = 100  # after a raised rate, the threshold comes from the losses of the last steps
LATELY = 20
_CALM_STEPS = 3


@dataclass(frozen=True)
class Onset:
    """The first step over the threshold, and by how many times."""

    step: int
    excess: float
    out_of_the_blue: bool  # the steps before it were ordinary


class Detector:
    def __init__(self) -> None:
        self.level, self.armed = 0.0, True
        self.peak = 0.0  # the highest loss over the threshold that turned out to be harmless
        self._highest = 0.0  # of the streak
        self.climbs = 0  # times that the peak has risen with no fall of the loss in between
        self.onset: Onset | None = None
        self.begin_again()

    def begin_again(self) -> None:
        """A new phase or a knob may rescale the loss."""
        self._steps, self._targets, self._first = 0, 0.0, 0.0  # of the opening
        self.streak, self.wary_until, self._wary_of = 0, 0, 0.0
        self._last: deque[float] = deque(maxlen=_CALM_STEPS)
        self.setback = Setback()

    def rate_was_raised(self, step: int, lately: Sequence[float]) -> None:
        """That often wrecks a network by sending its loss back to where it began."""
        self._last.clear()
        if not self.peak or max(lately, default=0) < self.level:  # or it drifts up by itself
            self.setback.rate_was_raised(step, lately)
        if self._steps:  # what comes now must not pass for the usual level
            self._targets = max(self._targets, _FIRST_TARGETS)
        if self._steps >= _OPENING_STEPS and len(lately):
            threshold = max(3 * max(map(abs, lately)), self.level / 2)
            self._wary_of = min(threshold, self._wary_of) if step <= self.wary_until else threshold
            self.wary_until = step + WARY_STEPS

    def is_wary(self, step: int) -> bool:
        raised_at = self.setback.raised_at
        return step <= (self.wary_until if raised_at is None else raised_at + WARY_STEPS)

    def is_calm(self, least: int = _CALM_STEPS) -> bool:
        """The last steps were ordinary, and gave no sign of running away."""
        last = list(map(abs, self._last))
        growing = len(last) > 1 and last[-1] > 3 * max(last[:-1]) and last[-1] > self.level / 2
        return len(last) >= least and not self.streak and not growing

    def has_risen(self) -> bool:
        """The last losses are well above any from just before the rate was raised."""
        return max(self._last, default=0) > 2 * self.setback.ceiling > 0

    def accept(self) -> None:
        """The losses of the streak did no harm, so later ones are held against them."""
        self.peak, self.streak, self.armed = max(self.peak, self._highest), 0, True
        self.climbs += 1

    def see(self, step: int, loss: float, targets: float, span: int = 1) -> bool:
        """Whether this loss completes a streak. It stands for the last ``span`` steps."""
        if self._steps < _OPENING_STEPS or self._targets < _FIRST_TARGETS:
            if self._targets < _FIRST_TARGETS:
                self._first = max(self._first, abs(loss))
            self._steps, self._targets = self._steps + span, self._targets + targets * span
            # A rate that is too high shows at once, and must not pass for the usual level.
            if abs(loss) <= 4 * max(self._first, 0.25):
                self.level = max(self.level, abs(loss))
        if loss < self.peak / 2:
            self.climbs = 0
        threshold = max(1.0, 4 * self.level, 4 * self.peak)
        if step <= self.wary_until:
            threshold = min(threshold, self._wary_of)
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
        sounds = self.streak >= _STREAK and self.armed
        self.armed = self.armed and not sounds
        return sounds

    def state_dict(self) -> dict[str, Any]:
        return {
            "level": self.level,
            "peak": [self.peak, self._highest, self.climbs],
            "opening": [self._steps, self._targets, self._first],
            "wary": [self.wary_until, self._wary_of],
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
        self.wary_until, self._wary_of = state["wary"]
        self._last = deque(state.get("last", ()), _CALM_STEPS)
        self.setback = Setback(**copy.deepcopy(state.get("setback", {})))
