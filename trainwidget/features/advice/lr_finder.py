"""Finding a learning rate: train at rising rates from the present weights, then put all back.

The rate that the sweep suggests is offered only if the run then ends better than it would anyway.
"""

import math
from time import perf_counter

import numpy as np

from ...core.commands import Command, CommandError
from ...core.control.handlers import Handler
from ...core.facts import Sweep
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.protocols import Trials
from ..activity import activity, is_stopping
from .cool_down import CoolDown
from .rollout import Rollout, first_loss, reason_to_reject, schedule_ahead

RATES = np.geomspace(1e-6, 10, 100).tolist()
_SMOOTHING = 0.8  # the decay of the loss's moving average
_TRIAL_STEPS = 100


class LRFinder(Plugin):
    def __init__(self, loop: Loop, trials: Trials, cool_down: CoolDown) -> None:
        self._loop, self._trials, self._cool_down = loop, trials, cool_down

    def commands(self) -> dict[str, Handler]:
        return {"find_lr": Handler(self._find_lr, self._cool_down.obstacle)}

    def _find_lr(self, command: Command) -> Sweep:
        loop, record = self._loop, self._loop.record
        if reason := self._trials.prepare():
            raise CommandError(reason)
        try:
            with activity(loop, "sweeping the rate"):
                began, losses = perf_counter(), self._sweep()
                offer = self._offer(losses, (perf_counter() - began) / max(len(losses), 1))
        except Exception as error:
            raise CommandError(f"The sweep failed, and nothing has changed: {error!r}") from error
        rates = tuple(RATES[: len(losses)])
        record.sweep = Sweep(record.progress.step, offer, rates, tuple(losses))
        loop.control.note(command, lr=offer)
        return record.sweep

    def _sweep(self) -> list[float]:
        """The smoothed loss of one step at each rate, until it runs away."""
        losses, average = list[float](), 0.0
        with self._trials.trial() as take_step:
            for rate in RATES:
                if not math.isfinite(loss := take_step({"lr": rate})) or is_stopping(self._loop):
                    break
                average = _SMOOTHING * average + (1 - _SMOOTHING) * loss
                losses.append(average / (1 - _SMOOTHING ** (len(losses) + 1)))
                level = max(losses[:10])
                if len(losses) > 10 and losses[-1] > level + 2 * abs(level):
                    break
        return losses

    def _offer(self, losses: list[float], step_seconds: float) -> float | None:
        """The sweep's suggestion, if the run ends better with that as its schedule's peak."""
        loop, trials, rate = self._loop, self._trials, _suggestion(losses)
        if rate is None or not (steps := trials.longest_trial(_TRIAL_STEPS)) or is_stopping(loop):
            return None
        ahead = schedule_ahead(loop, trials, steps, step_seconds, taken=False)
        if ahead is None or not ahead.settings or ahead.peak / 1.5 < rate < ahead.peak * 1.5:
            return None
        new, old = Rollout(rate), Rollout(ahead.peak)
        new.run(loop, trials, ahead.with_peak(rate))
        if not math.isfinite(new.loss):
            return None
        old.run(loop, trials, ahead)
        name = next((x for x in old.valid if x.endswith("/loss") and x in new.valid), "")
        new_loss, old_loss = (each.valid[name] if name else each.loss for each in (new, old))
        gain = (old_loss - new_loss) / (abs(old_loss) or 1.0)
        is_rejected = reason_to_reject(new, old, gain, first_loss(loop) or abs(losses[0]))
        return None if is_rejected or is_stopping(loop) else rate


def _suggestion(losses: list[float]) -> float | None:
    """A tenth of the highest rate whose loss is as good as the lowest: training breaks down there.

    From trained weights the curve is flat until then, and its lowest point is only noise.
    """
    settled = 10
    if len(losses) <= settled:
        return None
    noise = np.ptp(losses[settled // 2 : 3 * settled])  # at rates too small to matter
    good = np.flatnonzero(np.array(losses) <= min(losses[settled:]) + noise)
    return float(f"{RATES[good[-1]] / 10:.1e}")
