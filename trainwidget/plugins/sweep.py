"""Finding a learning rate: train at rising rates from the present weights, then put all back."""

import numpy as np

from ..core.commands import Command, CommandError
from ..core.control.handlers import Handler, Later
from ..core.facts import Sweep
from .plugin import Plugin
from .protocols import AnyLoop, RateSweep, Restorable, Trials
from .undo.snapshots import SnapshotKeeper

RATES = np.geomspace(1e-6, 10, 100).tolist()
_MEMORY = 0.8  # of the smoothed loss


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

        def tell() -> None:
            loop.timing.clock.start()
            rates, record.activity = tuple(RATES[: len(losses)]), ""
            record.sweep = Sweep(record.progress.step, _offer(losses), rates, tuple(losses))
            loop.control.note(command, lr=record.sweep.lr)

        origin, record.activity = self._snapshots.backup(), "sweeping the rate"
        record.announce()
        loop.timing.clock.stop()
        try:
            self._trials.sweep(self._rates(losses), origin, tell)
        except Exception as error:
            loop.timing.clock.start()
            record.activity = ""
            raise CommandError(f"The sweep failed, and nothing has changed: {error!r}") from error
        return Later(lambda: record.sweep)

    def _rates(self, losses: list[float]) -> RateSweep:
        """It gathers the smoothed loss at each, until that runs away."""
        mean, control = 0.0, self._loop.control
        for rate in RATES:
            loss = yield rate
            control.collect(0)
            if loss is None or control.stop_is_queued():
                return
            mean = _MEMORY * mean + (1 - _MEMORY) * loss
            losses.append(mean / (1 - _MEMORY ** (len(losses) + 1)))
            level = max(losses[:10])
            if len(losses) > 10 and losses[-1] > level + 2 * abs(level):
                return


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
