"""Where a rate leads, and whether one is clearly better than another.

At the tip of a short trial a lower rate looks better than it is, since it removes noise that the
schedule would have removed later anyway (Wu et al. 2018, arXiv 1803.02021). So each is cooled down,
unseen, and then measured on the same batches.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...core.record import Record
from ...loop.protocols import RateSweep, Trials

_COOLING, _MEASURING = 0.25, 0.12  # in steps, as shares of the trial's
# What is asked beyond the noise. Under a decay, some of the bias outlasts a short cooling.
_LEAST_GAIN, _LEAST_TO_RAISE, _LEAST_TO_LOWER = 0.02, 0.0, 0.05


@dataclass
class Outlook:
    rate: float
    tip: Sequence[float] = ()  # the training losses at the trial's end
    cooled: list[float] = field(default_factory=list)
    valid: dict[str, float] = field(default_factory=dict)  # once cooled
    has_diverged: bool = False

    def cool(self, steps: int, trials: Trials) -> RateSweep:
        count = trials.longest_trial(math.ceil(_COOLING * steps))
        falling = [self.rate * (count - each) / (count + 1) for each in range(count)]
        for rate in falling + [0.0] * max(round(_MEASURING * steps), 3):
            if (loss := (yield rate)) is None:
                self.has_diverged = True
                return
            self.cooled += [] if rate else [loss]
        self.valid = trials.validate()

    @property
    def loss(self) -> float:
        losses = self.cooled or self.tip
        return math.nan if self.has_diverged or not len(losses) else float(np.mean(losses))


def will_decay(record: Record) -> bool:
    """A loop of the user's does not tell its schedule, but a rate that moves has one."""
    if record.lr_ahead:
        return record.lr_ahead[-1][1] < max(rate for _, rate in record.lr_ahead) / 4
    rates = record.history["lr"].values[-2:] if "lr" in record.history else ()
    return len(set(rates)) > 1


def is_clearly_better(new: Outlook, old: Outlook, gain: float, *, decays: bool) -> bool:
    """``gain`` is the share by which the figure that decides has improved."""
    if not math.isfinite(old.loss):
        return True
    least, is_rate = _LEAST_GAIN, bool(new.cooled and old.cooled)
    if is_rate and decays:
        least = _LEAST_TO_RAISE if new.rate > old.rate else _LEAST_TO_LOWER
    elif is_rate and len(new.tip) and len(old.tip):  # no schedule will remove the noise at the tip
        before = float(np.mean(old.tip))
        at_tip = (before - float(np.mean(new.tip))) / (abs(before) or 1.0)
        gain = (gain + at_tip) / 2 if gain > 0 else gain
    return gain > least + _noise(new.cooled or new.tip, old.cooled or old.tip)


def _noise(new: Sequence[float], old: Sequence[float]) -> float:
    """The standard error of the difference on the same batches, as a share of the loss."""
    # A loop that logs now and then repeats its last loss.
    differences = np.unique([a - b for a, b in zip(new, old, strict=False)])
    if len(differences) < 2 or not (size := abs(float(np.mean(old)))):
        return 0.0
    return float(differences.std(ddof=1)) / math.sqrt(len(differences)) / size
