"""Where a rate leads under the run's own schedule, and whether it is clearly better than another.

A rollout trains the rest of the phase in a trial. If that would take long, the schedule is
compressed into a few steps, and a constant rate is cooled down. Otherwise a lower rate would look
better than it is, by removing noise that goes later anyway (Wu et al. 2018, arXiv 1803.02021).
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ...loop.loop import Loop
from ...loop.protocols import Settings, Trials
from ..activity import is_stopping
from ..alarms.weight_checks import is_dead

MAX_SECONDS, _MAX_STEPS = 5.0, 2000  # of one rollout
_COOLING, _EVALUATING = 0.25, 0.12  # in steps, as shares of the trial's
# The gain that is asked beyond the noise. Under a decay, some of the bias outlasts a short trial.
_MIN_GAIN, _MIN_GAIN_TO_LOWER = 0.02, 0.05
_MIN_SHARE_OF_FIRST_LOSS = 0.01  # a smaller gain in the training loss says nothing of new data
_VOTES = 6  # on whether the network is dead, since a few samples may still get through


@dataclass(frozen=True)
class RolloutSchedule:
    """The optimizer's settings for each step of a rollout."""

    settings: list[Settings]
    is_whole: bool  # it is the rest of the phase step for step, and is not compressed
    decays: bool
    eval_steps: int  # taken afterwards at a rate of zero, to measure the loss

    @property
    def peak(self) -> float:
        return float(max((each["lr"] for each in self.settings), default=0.0))

    def with_peak(self, rate: float) -> "RolloutSchedule":
        old = self.peak
        scaled = [x | {"lr": rate * (x["lr"] / old if old else 1)} for x in self.settings]
        return replace(self, settings=scaled)


def schedule_ahead(
    loop: Loop, trials: Trials, steps: int, step_seconds: float, *, taken: bool
) -> RolloutSchedule | None:
    """The run's own schedule, fitted to a trial of ``steps``, which may be ``taken`` already.

    None while the rate rises by a schedule that cannot be read ahead.
    """
    left, cooling = loop.steps_left(), trials.longest_trial(math.ceil(_COOLING * steps))
    most = min(_MAX_STEPS, MAX_SECONDS / max(loop.agree(step_seconds), 1e-6))
    count = cooling + (0 if taken else steps)
    if is_whole := left is not None and trials.longest_trial(left) == left <= max(most, count):
        count = left or 0
    settings = loop.settings_ahead([each * (left or count) // count for each in range(count)])
    if settings is None:
        if (trend := _rate_trend(loop)) > 0:
            return None
        shares = np.linspace(1, 0 if trend else 1, count, endpoint=False).tolist()
        settings = [{"lr": loop.record.lr * each} for each in shares]
    rates = [each["lr"] for each in settings]
    decays = bool(rates) and rates[-1] < max(rates) / 4
    if not (is_whole or decays):
        for from_end, each in enumerate(settings[::-1][:cooling], 1):
            each["lr"] *= from_end / (cooling + 1)
    return RolloutSchedule(settings, is_whole, decays, max(round(_EVALUATING * steps), 3))


def _rate_trend(loop: Loop) -> int:
    """1 if the rate has risen in each of the last steps, -1 if it has fallen, and otherwise 0."""
    history = loop.record.history
    signs = set(np.sign(np.diff(history["lr"].values[-3:] if "lr" in history else [])))
    return int(signs.pop()) if len(signs) == 1 else 0


@dataclass
class Rollout:
    """What is known of one rate: the end of its trial and, after ``run``, of its schedule."""

    rate: float
    train_losses: Sequence[float] = ()  # of the last steps before the rate is cooled down
    eval_losses: list[float] = field(default_factory=list)  # on training batches, at the end
    valid: dict[str, float] = field(default_factory=dict)  # the validation figures at the end
    schedule: RolloutSchedule | None = None
    has_diverged: bool = False
    _dead_votes: deque[bool] = field(default_factory=lambda: deque(maxlen=_VOTES))

    def run(self, loop: Loop, trials: Trials, schedule: RolloutSchedule) -> None:
        """Train by the schedule, measure the result, and restore the run."""
        self.schedule, losses, count = schedule, list[float](), len(schedule.settings)
        with trials.trial(same_batches=schedule.is_whole) as take_step:
            for settings in schedule.settings + [{"lr": 0.0}] * schedule.eval_steps:
                losses.append(take_step(settings))
                if not math.isfinite(losses[-1]) or is_stopping(loop):
                    self.has_diverged = True
                    return
                if count - _VOTES < len(losses) <= count:
                    self.check_gradients(loop)
            if schedule.is_whole or not self.train_losses:
                end = count if schedule.is_whole else count * 4 // 5
                self.train_losses = losses[count * 3 // 5 : end]
            self.eval_losses, self.valid = losses[count:], trials.validate()

    def check_gradients(self, loop: Loop) -> None:
        self._dead_votes.append(bool(is_dead(loop.model)))

    @property
    def losses(self) -> Sequence[float]:
        return self.eval_losses or self.train_losses

    @property
    def loss(self) -> float:
        """The mean loss at the end. NaN if it has diverged, or the network has died."""
        is_ruined = self.has_diverged or 2 * sum(self._dead_votes) >= _VOTES
        return math.nan if is_ruined else mean(self.losses)


def mean(losses: Sequence[float]) -> float:
    return float(np.mean(losses)) if losses else math.nan


def first_loss(loop: Loop) -> float:
    """The size of the run's first training loss, or 0 if it has none."""
    history, name = loop.record.history, loop.log.loss or "train/loss"
    return abs(float(next(iter(history[name].values if name in history else ()), 0.0)))


def reason_to_reject(new: Rollout, old: Rollout, gain: float, first_loss: float) -> str:
    """Why ``new`` is not clearly better, though it leads by the share ``gain``. Empty if it is."""
    if not math.isfinite(old.loss):
        return ""
    schedule, min_gain = new.schedule, _MIN_GAIN
    is_exact = bool(schedule and schedule.is_whole and new.valid)  # the run will end just so
    if schedule and old.schedule and not is_exact:
        if schedule.peak == old.schedule.peak and not schedule.is_whole and new.rate != old.rate:
            return "the schedule takes both to the same rates, so that lead may not last"
        if not new.valid and old.loss - new.loss < _MIN_SHARE_OF_FIRST_LOSS * first_loss:
            return "so small a gain on the training data says little about new data"
        if schedule.decays and not schedule.is_whole:
            min_gain = 0.0 if new.rate > old.rate else _MIN_GAIN_TO_LOWER
        elif not schedule.decays and new.train_losses and old.train_losses and gain > 0:
            # No schedule will remove the noise of a constant rate, so the uncooled gain counts too.
            before, after = mean(old.train_losses), mean(new.train_losses)
            blended = (gain + (before - after) / (abs(before) or 1.0)) / 2
            if gain > min_gain >= blended:
                return "its training loss is no lower for as long as the rate stays up"
            gain = blended
    if gain <= min_gain:
        return f"that gain is under the {min_gain:.0%} which a change has to bring"
    noise = 0 if is_exact else _noise(new.losses, old.losses)
    if gain <= min_gain + noise:
        return f"their difference varies by {noise:.0%} with the batches, so that may be luck"
    return ""


def _noise(new: Sequence[float], old: Sequence[float]) -> float:
    """The standard error of the difference on the same batches, as a share of the loss."""
    # A loop that logs now and then repeats its last loss.
    differences = np.unique([a - b for a, b in zip(new, old, strict=False)])
    if len(differences) < 2 or not (size := abs(mean(old))):
        return 0.0
    return float(differences.std(ddof=1)) / math.sqrt(len(differences)) / size
