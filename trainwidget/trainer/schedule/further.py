"""The rates of the optimizers after the first. Each is a knob and a curve, and has no schedule."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ...core import checks, history
from ...core.checks import Scalar
from ...core.facts import KnobStatus
from ...core.record import Record
from ...plugins.knobs.bindings import KnobBinding
from ...plugins.plugin import Plugin
from ...torchutil.optimizers import write_rate
from ...torchutil.steering import Steering


class FurtherRate(KnobBinding):
    def __init__(self, name: str, optimizer: Optimizer) -> None:
        self.name, self._optimizer, self.view = name, optimizer, KnobStatus(name, "rate", 0.0)
        self._at_start = self._present()
        self._at_end: list[float] = []

    def _present(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def _put(self, rates: list[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=False):
            write_rate(group, rate)

    def checked(self, value: Scalar) -> Scalar:
        return checks.amount(self.name, value)

    def read(self) -> float:
        return max(self._present())

    def turn(self, value: Scalar) -> None:
        ratios = self._present() if self.read() else self._at_start
        self._put(Steering().spread(float(value), ratios))

    def write(self, value: Scalar) -> None:
        """The optimizer's own state has the rate, which the user's scheduler may have moved."""

    def put_back(self) -> None:
        """As for ``write``. The run's end is ``close``."""

    def open(self) -> None:
        self._at_start = self._present()
        self._put(self._at_end)

    def close(self) -> None:
        self._at_end = self._present()
        self._put(self._at_start)


class FurtherRates(Plugin):
    def __init__(self, optimizers: Mapping[str, Optimizer], record: Record) -> None:
        self.knobs = [FurtherRate(name, each) for name, each in optimizers.items()]
        self._record = record
        self._in_use: list[float] = []

    def saw_batch(self, batch: Any) -> None:
        self._in_use = [each.read() for each in self.knobs]

    def stepped(self, loss: Tensor | None, target: Any) -> None:
        record = self._record
        for knob, rate in zip(self.knobs, self._in_use, strict=True):
            history.extend(record.history, knob.name, [record.progress.step], [rate])
