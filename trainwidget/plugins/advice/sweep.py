"""Finding a learning rate: train at rising rates from the present weights, then put all back.

The rate that the sweep suggests is offered only if it then beats the present one in a trial.
"""

import math
from collections.abc import Callable

import numpy as np

from ...core.commands import Command, CommandError
from ...core.control.handlers import Handler, Later
from ...core.facts import Sweep
from ..plugin import Plugin
from ..protocols import AnyLoop, RateSweep, Restorable, Trials
from ..undo.snapshots import SnapshotKeeper
from .outlook import Outlook, is_clearly_better, will_decay

RATES = np.geomspace(1e-6, 10, 100).tolist()
_MEMORY = 0.8  # of the smoothed loss
_TRIAL_STEPS = 100


class Sweeper(Plugin):
    def __init__(
        self, loop: AnyLoop, state: Restorable, snapshots: SnapshotKeeper, trials: Trials
    ) -> None:
        self._loop, self._state, self._snapshots, self._trials = loop, state, snapshots, trials

    def commands(self) -> dict[str, Handler]:
        return {"find_lr": Handler(self._find_lr, self._refusal)}

    def _refusal(self) -> str | None:
        if self._state.repeatable:
            return self._snapshots.obstacle() or None
        return "The training data is a generator, and a sweep would use it up."

    def _find_lr(self, command: Command) -> Later:
        loop, record, losses = self._loop, self._loop.record, list[float]()
        ahead = [rate for step, rate in record.lr_ahead if step > record.progress.step]
        old, decays = Outlook(max([record.lr, *ahead, *loop.planned_peak()])), will_decay(record)

        def tell(offer: float | None) -> None:
            loop.timing.clock.start()
            rates, record.activity = tuple(RATES[: len(losses)]), ""
            record.sweep = Sweep(record.progress.step, offer, rates, tuple(losses))
            loop.control.note(command, lr=offer)

        def try_suggestion() -> None:
            rate = _suggestion(losses)
            if (
                rate is None
                or loop.control.stop_is_queued()
                or old.rate / 1.5 < rate < old.rate * 1.5
            ):
                return tell(None)
            new = Outlook(rate)

            def judge() -> None:
                tell(rate if self._is_better(new, old, decays) else None)

            return sweep(self._trial(new), lambda: sweep(self._trial(old), judge))

        def sweep(rates: RateSweep, then: Callable[[], None]) -> None:
            self._trials.sweep(rates, origin, then)

        origin, record.activity = self._snapshots.backup(), "sweeping the rate"
        record.announce()
        loop.timing.clock.stop()
        try:
            sweep(self._rates(losses), try_suggestion)
        except Exception as error:
            loop.timing.clock.start()
            record.activity = ""
            raise CommandError(f"The sweep failed, and nothing has changed: {error!r}") from error
        return Later(lambda: record.sweep)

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

    def _trial(self, outlook: Outlook) -> RateSweep:
        losses = []
        for _ in range(_TRIAL_STEPS):
            if (loss := (yield outlook.rate)) is None or self._is_stopped():
                outlook.has_diverged = True
                return
            losses.append(loss)
        outlook.tip = losses[-_TRIAL_STEPS // 4 :]
        yield from outlook.cool(_TRIAL_STEPS, self._trials)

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
