"""Finding a learning rate: train at rising rates from the present weights, then put all back.

The rate that the sweep suggests is offered only if it then beats the present one in a trial.
"""

import math

import numpy as np

from ...core.commands import Command, CommandError
from ...core.control.handlers import Handler
from ...core.facts import Sweep
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.protocols import RateSweep, Trials
from .outlook import Outlook, is_clearly_better, will_decay

RATES = np.geomspace(1e-6, 10, 100).tolist()
_MEMORY = 0.8  # of the smoothed loss
_TRIAL_STEPS = 100


class Sweeper(Plugin):
    def __init__(self, loop: Loop, trials: Trials) -> None:
        self._loop, self._trials = loop, trials

    def commands(self) -> dict[str, Handler]:
        return {"find_lr": Handler(self._find_lr)}

    def _find_lr(self, command: Command) -> Sweep:
        loop, record, losses = self._loop, self._loop.record, list[float]()
        if reason := self._trials.prepare():
            raise CommandError(reason)
        record.activity = "sweeping the rate"
        record.announce()
        loop.timing.clock.stop()
        try:
            self._trials.sweep(self._rates(losses))
            offer = self._offer(_suggestion(losses))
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

    def _offer(self, rate: float | None) -> float | None:
        """The rate, if it beats the present one in a trial."""
        loop, record = self._loop, self._loop.record
        ahead = [each for step, each in record.lr_ahead if step > record.progress.step]
        present = max([record.lr, *ahead, *loop.planned_peak()])
        steps = self._trials.longest_trial(_TRIAL_STEPS)
        if rate is None or not steps or self._is_stopped() or present / 1.5 < rate < present * 1.5:
            return None
        new, old = Outlook(rate), Outlook(present)
        for each in (new, old):
            self._trials.sweep(self._trial(each, steps))
        return rate if self._is_better(new, old, will_decay(record)) else None

    def _is_stopped(self) -> bool:
        self._loop.control.collect(0)
        return self._loop.control.stop_is_queued()

    def _rates(self, losses: list[float]) -> RateSweep:
        """It gathers the smoothed loss at each, until that runs away."""
        mean = 0.0
        for rate in RATES:
            if (loss := (yield rate)) is None or self._is_stopped():
                return
            mean = _MEMORY * mean + (1 - _MEMORY) * loss
            losses.append(mean / (1 - _MEMORY ** (len(losses) + 1)))
            level = max(losses[:10])
            if len(losses) > 10 and losses[-1] > level + 2 * abs(level):
                return

    def _trial(self, outlook: Outlook, steps: int) -> RateSweep:
        losses = []
        for _ in range(steps):
            if (loss := (yield outlook.rate)) is None or self._is_stopped():
                outlook.has_diverged = True
                return
            losses.append(loss)
        outlook.tip = losses[-steps // 4 :]
        yield from outlook.cool(steps, self._trials)

    def _is_better(self, new: Outlook, old: Outlook, decays: bool) -> bool:
        name = next(
            (each for each in old.valid if each.endswith("/loss") and each in new.valid), ""
        )
        now, then = (each.valid[name] if name else each.loss for each in (new, old))
        gain = (then - now) / (abs(then) or 1.0)
        return math.isfinite(new.loss) and is_clearly_better(new, old, gain, decays=decays)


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
