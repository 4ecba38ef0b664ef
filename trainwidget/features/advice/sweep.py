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
from ...loop.protocols import RateSweep, Trials
from .cool_down import CoolDown
from .outlook import Outlook, first_loss, forecast, is_stopped, objection

RATES = np.geomspace(1e-6, 10, 100).tolist()
_MEMORY = 0.8  # of the smoothed loss
_TRIAL_STEPS = 100


class Sweeper(Plugin):
    def __init__(self, loop: Loop, trials: Trials, cool_down: CoolDown) -> None:
        self._loop, self._trials, self._cool_down = loop, trials, cool_down

    def commands(self) -> dict[str, Handler]:
        return {"find_lr": Handler(self._find_lr, self._cool_down.obstacle)}

    def _find_lr(self, command: Command) -> Sweep:
        loop, record, losses = self._loop, self._loop.record, list[float]()
        if reason := self._trials.prepare():
            raise CommandError(reason)
        record.activity = "sweeping the rate"
        record.announce()
        loop.timing.clock.stop()
        try:
            began = perf_counter()
            self._trials.sweep(self._rates(losses))
            offer = self._offer(losses, (perf_counter() - began) / max(len(losses), 1))
        except Exception as error:
            raise CommandError(f"The sweep failed, and nothing has changed: {error!r}") from error
        finally:
            loop.timing.clock.start()
            record.activity = ""
        record.sweep = Sweep(
            record.progress.step, offer, tuple(RATES[: len(losses)]), tuple(losses)
        )
        loop.control.note(command, lr=offer)
        return record.sweep

    def _offer(self, losses: list[float], seconds: float) -> float | None:
        """The sweep's suggestion, if the run ends better with that as its schedule's peak."""
        loop, trials, rate = self._loop, self._trials, _suggestion(losses)
        if rate is None or not (steps := trials.longest_trial(_TRIAL_STEPS)) or is_stopped(loop):
            return None
        ahead = forecast(loop, trials, steps, seconds, taken=False)
        if ahead is None or not ahead.settings or ahead.peak / 1.5 < rate < ahead.peak * 1.5:
            return None
        new, old = Outlook(rate), Outlook(ahead.peak)
        new.play(loop, trials, ahead.with_peak(rate))
        if not math.isfinite(new.loss):
            return None
        old.play(loop, trials, ahead)
        name = next((x for x in old.valid if x.endswith("/loss") and x in new.valid), "")
        now, then = (each.valid[name] if name else each.loss for each in (new, old))
        gain = (then - now) / (abs(then) or 1.0)
        is_worse = objection(new, old, gain, first_loss(loop) or abs(losses[0]))
        return None if is_worse or is_stopped(loop) else rate

    def _rates(self, losses: list[float]) -> RateSweep:
        """It gathers the smoothed loss at each, until that runs away."""
        mean = 0.0
        for rate in RATES:
            if (loss := (yield {"lr": rate})) is None or is_stopped(self._loop):
                return
            mean = _MEMORY * mean + (1 - _MEMORY) * loss
            losses.append(mean / (1 - _MEMORY ** (len(losses) + 1)))
            level = max(losses[:10])
            if len(losses) > 10 and losses[-1] > level + 2 * abs(level):
                return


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
