"""Where a rate leads under the run's own schedule, and whether it is clearly better than another.

The rest of the phase is played out, unseen. If that would take long, its schedule is squeezed into
a few steps, and a constant rate is cooled down. Otherwise a lower rate would look better than it
is, by removing noise that goes later anyway (Wu et al. 2018, arXiv 1803.02021).
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...loop.loop import Loop
from ...loop.protocols import RateSweep, Settings, Trials
from ..alarms.weight_checks import is_dead

SECONDS_TO_PLAY_OUT, _STEPS_TO_PLAY_OUT = 5.0, 2000  # at most, for each candidate
_COOLING, _MEASURING = 0.25, 0.12  # in steps, as shares of the trial's
# What is asked beyond the noise. Under a decay, some of the bias outlasts a short trial.
_LEAST_GAIN, _LEAST_TO_LOWER = 0.02, 0.05
_LEAST_OF_FIRST_LOSS = 0.01  # a smaller gain in the training loss says nothing of new data
_VOTES = 6  # on whether the network is dead, since a few samples may still get through


@dataclass(frozen=True)
class Forecast:
    """What the optimizer will be set to in each step, if nothing is changed."""

    settings: list[Settings]
    is_whole: bool  # or else it is squeezed
    decays: bool
    measuring: int  # the steps that then measure the loss

    @property
    def peak(self) -> float:
        return float(max((each["lr"] for each in self.settings), default=0.0))

    def with_peak(self, rate: float) -> "Forecast":
        old = self.peak
        scaled = [x | {"lr": rate * (x["lr"] / old if old else 1)} for x in self.settings]
        return replace(self, settings=scaled)


def forecast(
    loop: Loop, trials: Trials, steps: int, seconds: float, *, taken: bool
) -> Forecast | None:
    """For a trial of that many ``steps``, which may be ``taken`` already, at ``seconds`` each.

    None while the rate rises by a schedule that cannot be read.
    """
    left, cooling = loop.steps_left(), trials.longest_trial(math.ceil(_COOLING * steps))
    most = min(_STEPS_TO_PLAY_OUT, SECONDS_TO_PLAY_OUT / max(loop.agree(seconds), 1e-6))
    count = cooling + (0 if taken else steps)
    if is_whole := left is not None and trials.longest_trial(left) == left <= max(most, count):
        count = left or 0
    settings = loop.settings_ahead([each * (left or count) // count for each in range(count)])
    if settings is None:
        if (trend := _trend_of(loop)) > 0:
            return None
        shares = np.linspace(1, 0 if trend else 1, count, endpoint=False).tolist()
        settings = [{"lr": loop.record.lr * each} for each in shares]
    rates = [each["lr"] for each in settings]
    decays = bool(rates) and rates[-1] < max(rates) / 4
    for place, each in enumerate([] if is_whole or decays else settings[: -cooling - 1 : -1], 1):
        each["lr"] *= place / (cooling + 1)
    return Forecast(settings, is_whole, decays, max(round(_MEASURING * steps), 3))


def _trend_of(loop: Loop) -> int:
    """1 if the rate has risen in each of the last steps, -1 if it has fallen, and otherwise 0."""
    history = loop.record.history
    signs = set(np.sign(np.diff(history["lr"].values[-3:] if "lr" in history else [])))
    return int(signs.pop()) if len(signs) == 1 else 0


@dataclass
class Outlook:
    rate: float
    tip: Sequence[float] = ()  # the training losses at the trial's end
    measured: list[float] = field(default_factory=list)  # those after the forecast's steps
    valid: dict[str, float] = field(default_factory=dict)  # likewise
    forecast: Forecast | None = None
    has_diverged: bool = False
    _deaths: deque[bool] = field(default_factory=lambda: deque(maxlen=_VOTES))

    def play(self, loop: Loop, trials: Trials, forecast: Forecast) -> None:
        """Train as forecast, measure, and put everything back."""

        def steps() -> RateSweep:
            losses, count = list[float](), len(forecast.settings)
            for settings in forecast.settings + [{"lr": 0.0}] * forecast.measuring:
                loss = yield settings
                if loss is None or is_stopped(loop):
                    self.has_diverged = True
                    return
                losses.append(loss)
                if count - _VOTES < len(losses) <= count:
                    self.check_gradients(loop)
            if forecast.is_whole or not len(self.tip):
                self.tip = losses[count * 3 // 5 : count if forecast.is_whole else count * 4 // 5]
            self.measured, self.valid = losses[count:], trials.validate()

        self.forecast = forecast
        trials.sweep(steps(), same_batches=forecast.is_whole)

    def check_gradients(self, loop: Loop) -> None:
        self._deaths.append(bool(is_dead(loop.model)))

    @property
    def loss(self) -> float:
        """NaN if it has diverged, or the network has died."""
        losses = self.measured or self.tip
        is_ruined = self.has_diverged or 2 * sum(self._deaths) >= _VOTES
        return math.nan if is_ruined or not len(losses) else float(np.mean(losses))


def is_stopped(loop: Loop) -> bool:
    loop.control.collect(0)
    return loop.control.stop_is_queued()


def first_loss(loop: Loop) -> float:
    history, name = loop.record.history, loop.log.loss or "train/loss"
    return abs(float(next(iter(history[name].values if name in history else ()), 0.0)))


def objection(new: Outlook, old: Outlook, gain: float, first_loss: float) -> str:
    """Why the new one is not clearly better. ``gain`` is the share by which it has won."""
    ahead, before = new.forecast, old.forecast
    if not math.isfinite(old.loss):
        return ""
    is_exact = bool(ahead and ahead.is_whole and new.valid)  # the run will end just so
    least = _LEAST_GAIN
    if ahead and before and not is_exact:
        if ahead.peak == before.peak and not ahead.is_whole and new.rate != old.rate:
            return "the schedule takes both to the same rates, so that lead may not last"
        if not new.valid and old.loss - new.loss < _LEAST_OF_FIRST_LOSS * first_loss:
            return "so small a gain on the training data says little about new data"
        if ahead.decays and not ahead.is_whole:
            least = 0.0 if new.rate > old.rate else _LEAST_TO_LOWER
        elif not ahead.decays and len(new.tip) and len(old.tip):
            # No schedule will remove the noise that a constant rate has at the tip.
            at_tip = float(np.mean(old.tip) - np.mean(new.tip)) / (abs(np.mean(old.tip)) or 1.0)
            if gain > least >= (gain := (gain + at_tip) / 2 if gain > 0 else gain):
                return "its training loss is no lower for as long as the rate stays up"
    if gain <= least:
        return f"that gain is under the {least:.0%} which a change has to bring"
    noise = 0 if is_exact else _noise(new.measured or new.tip, old.measured or old.tip)
    if gain <= least + noise:
        return f"their difference varies by {noise:.0%} with the batches, so that may be luck"
    return ""


def _noise(new: Sequence[float], old: Sequence[float]) -> float:
    """The standard error of the difference on the same batches, as a share of the loss."""
    # A loop that logs now and then repeats its last loss.
    differences = np.unique([a - b for a, b in zip(new, old, strict=False)])
    if len(differences) < 2 or not (size := abs(float(np.mean(old)))):
        return 0.0
    return float(differences.std(ddof=1)) / math.sqrt(len(differences)) / size
