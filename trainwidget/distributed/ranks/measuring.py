"""Losses and metrics over all ranks, with the fillers left out."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...forward.objective import Forward, Loaded, Objective, Outcome
from ...loop.ranks.peers import Peers
from ...trainer.metrics.meter import Meter
from ...trainer.metrics.readings import Reading, add_up, fetched
from .shards import Filler

MAX_READINGS = 62


class ShardObjective(Objective):
    """Runs a filler like any batch, and gives it a count of zero."""

    def __call__(
        self,
        model: Callable[..., Any],
        batch: Any,
        forward: Forward | None,
        loaded: Loaded = lambda: None,
    ) -> Outcome:
        if not isinstance(batch, Filler):
            return super().__call__(model, batch, forward, loaded)
        return replace(super().__call__(model, batch.batch, forward, loaded), count=0, filler=True)


class ShardMeter(Meter):
    """A meter whose means are over all ranks. It has torchmetrics sync through our own group."""

    def connect(self, peers: Peers | None, *, sums_are_shared: bool) -> "ShardMeter":
        self._peers, self._sums_are_shared = peers, sums_are_shared
        for parts in self._stateful_parts().values():
            for part in parts:
                part.sync_on_compute = part._to_sync = peers is not None  # noqa: SLF001
                part.dist_sync_fn = self._gather
        return self

    def _gather(self, tensor: Any, group: object = None) -> list[Any]:
        assert self._peers is not None
        return [each.to(tensor.device) for each in self._peers.gather(tensor)]

    def read(self, outcome: Outcome, *, curve: bool = True) -> list[Reading]:
        if not outcome.filler:
            return super().read(outcome, curve=curve)
        objects, whole, self._objects, self._whole = self._objects, self._whole, {}, {}
        try:
            names = [reading[0] for reading in super().read(outcome, curve=curve)]
        finally:
            self._objects, self._whole = objects, whole
        return [(name, 0.0, 0.0, True) for name in [*names, *objects]]

    def means(self) -> dict[str, float]:
        if self._peers is not None and not self._sums_are_shared:
            everyones = self._peers.gather(self._sums)
            self._sums = {}
            for sums in everyones:
                self.add([(name, total, weight, True) for name, (total, weight) in sums.items()])
            for name, own in self._parts.items():
                self._parts[name] = [part for parts in self._peers.gather(own) for part in parts]
        return super().means()


class Tally:
    """One step's readings and two more numbers, laid out to be summed over the ranks."""

    # It is fixed, since a collective cannot tell that its ranks disagree about it.
    WIDTH = 2 * MAX_READINGS + 3

    def __init__(self, readings: list[Reading], counted: float, mail: bool) -> None:
        sums = {reading[0]: [0.0, 0.0] for reading in readings}
        add_up(fetched([readings])[0], sums)
        self._order = list(sums)
        self._names = sorted(sums, key=lambda name: (name != "loss", name))
        if len(sums) > MAX_READINGS:
            raise ValueError(
                f"On several ranks a step has at most {MAX_READINGS} metrics. Log fewer."
            )
        self._checksum = zlib.crc32("\0".join(self._names).encode()) % 997
        numbers = [number for name in self._names for number in sums[name]]
        padding = [0.0] * (2 * MAX_READINGS - len(numbers))
        self.numbers = [*numbers, *padding, counted, mail, self._checksum]

    def read(self, totals: list[float], ranks: int) -> tuple[list[Reading], float, bool]:
        counted, mail, checksums = totals[-3:]
        # A rank whose loss is not finite reads fewer metrics, and the step is left out anyway.
        if round(checksums) != self._checksum * ranks and math.isfinite(totals[0]):
            raise ValueError(
                f"The ranks' steps gave different metrics. Return {self._names} on every one."
            )
        shared = {name: (totals[2 * i], totals[2 * i + 1]) for i, name in enumerate(self._names)}
        return [(name, *shared[name], True) for name in self._order], counted, bool(mail)
