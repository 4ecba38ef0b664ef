"""Finding a learning rate: train at rising rates from the present weights, then put all back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..core.commands import Command, CommandError
from ..core.control.handlers import Handler
from ..core.record import Sweep
from ..data.passes import Pass
from ..data.sources import Batches, Source
from ..engine.state import TrainState
from ..torchutil.compat import apart
from ..torchutil.steering import Steering
from ..torchutil.tensors import copied

RATES = np.geomspace(1e-6, 10, 100).tolist()
_MEMORY = 0.8  # of the smoothed loss


class Sweeper:
    def __init__(self, loop: TrainState) -> None:
        self._loop = loop
        loop.control.register("find_lr", Handler(self._find_lr, self._refusal))

    def _refusal(self) -> str | None:
        if self._loop.current.source.repeatable:
            return None
        return "The training data is a generator, and a sweep would use it up."

    def _find_lr(self, command: Command) -> Sweep:
        loop, record = self._loop, self._loop.record
        pieces: tuple[Any, ...] = (loop.weights, loop.stepper, loop.randomness)
        saved = [copied(piece.state_dict()) for piece in pieces]
        record.activity = "sweeping the rate"
        record.announce()
        loop.timing.clock.stop()
        try:
            with _borrowed(loop.current.source):
                losses = self._losses()
        except Exception as error:
            raise CommandError(f"The sweep failed, and nothing has changed: {error!r}") from error
        finally:
            for piece, state in zip(pieces, saved, strict=True):
                piece.load_state_dict(state)
            loop.timing.clock.start()
            record.activity = ""
        rates = tuple(RATES[: len(losses)])
        record.sweep = Sweep(loop.position.step, _offer(losses), rates, tuple(losses))
        loop.control.note(command, lr=record.sweep.lr)
        return record.sweep

    def _losses(self) -> list[float]:
        """The smoothed loss at each rate, until it runs away."""
        loop, meter, present = self._loop, self._loop.new_meter(), self._loop.rates.present
        losses: list[float] = []
        mean = 0.0
        for rate, data in zip(RATES, self._passes(), strict=False):
            spread = Steering().spread(rate, present)
            for group, lr in zip(loop.config.optimizer.param_groups, spread, strict=True):
                group["lr"] = lr
            try:
                step = loop.stepper.step(data, meter)
            except RuntimeError:  # some losses refuse the NaN of a network that has diverged
                if len(losses) < len(RATES) / 2:
                    raise
                break
            loop.control.collect(0)
            if step.trouble or loop.control.stop_is_queued():
                break
            loss = loop.recorder.values_of(step.readings).get("train/loss", mean)
            mean = _MEMORY * mean + (1 - _MEMORY) * loss
            losses.append(mean / (1 - _MEMORY ** (len(losses) + 1)))
            level = max(losses[:10])
            if len(losses) > 10 and losses[-1] > level + 2 * abs(level):
                break
        return losses

    def _passes(self) -> Iterator[Pass]:
        epoch = self._loop.position.epoch
        while True:
            data = self._loop.pass_over(epoch := epoch + 1)
            while not data.exhausted():
                yield data


@contextmanager
def _borrowed(source: Source) -> Iterator[None]:
    if not isinstance(source, Batches):
        yield
        return
    own, source.iterable = source.iterable, apart(source.iterable)
    try:
        yield
    finally:
        source.iterable = own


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
