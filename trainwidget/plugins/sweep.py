"""Finding a learning rate: train at rising rates from the present weights, then put all back."""

from collections.abc import Callable

import numpy as np

from ..core.commands import Command, CommandError
from ..core.control.handlers import Handler
from ..core.facts import Sweep
from .plugin import Plugin
from .protocols import AnyLoop, Restorable, Trials

RATES = np.geomspace(1e-6, 10, 100).tolist()
_MEMORY = 0.8  # of the smoothed loss


class Sweeper(Plugin):
    def __init__(self, loop: AnyLoop, state: Restorable, trials: Trials) -> None:
        self._loop, self._state, self._trials = loop, state, trials

    def commands(self) -> dict[str, Handler]:
        return {"find_lr": Handler(self._find_lr, self._refusal)}

    def _refusal(self) -> str | None:
        if self._state.repeatable:
            return None
        return "The training data is a generator, and a sweep would use it up."

    def _find_lr(self, command: Command) -> Sweep:
        loop, record = self._loop, self._loop.record
        record.activity = "sweeping the rate"
        record.announce()
        loop.timing.clock.stop()
        try:
            with self._trials.steps() as step_at:
                losses = self._losses(step_at)
        except Exception as error:
            raise CommandError(f"The sweep failed, and nothing has changed: {error!r}") from error
        finally:
            loop.timing.clock.start()
            record.activity = ""
        rates = tuple(RATES[: len(losses)])
        record.sweep = Sweep(record.progress.step, _offer(losses), rates, tuple(losses))
        loop.control.note(command, lr=record.sweep.lr)
        return record.sweep

    def _losses(self, step_at: Callable[[float], float | None]) -> list[float]:
        """The smoothed loss at each rate, until it runs away."""
        losses: list[float] = []
        mean, control = 0.0, self._loop.control
        for rate in RATES:
            try:
                loss = step_at(rate)
            except RuntimeError:  # some losses refuse the NaN of a network that has diverged
                if len(losses) < len(RATES) / 2:
                    raise
                break
            control.collect(0)
            if loss is None or control.stop_is_queued():
                break
            mean = _MEMORY * mean + (1 - _MEMORY) * loss
            losses.append(mean / (1 - _MEMORY ** (len(losses) + 1)))
            level = max(losses[:10])
            if len(losses) > 10 and losses[-1] > level + 2 * abs(level):
                break
        return losses


def _offer(losses: list[float]) -> float | None:
    """A tenth of the highest rate whose loss is as good as the lowest: training breaks down there.

    From trained weights the curve is flat until then, and its lowest point is only noise.
    """
    settled = 10
    if len(losses) <= settled:
        return None
    noise = np.ptp(losses[settled // 2 : 3 * settled])  # at rates too small to matter
    good = np.flatnonzero(np.array(losses) <= min(losses[settled:]) + noise)
    return float(f"{RATES[good[-1]] / 10:.1e}")
