"""The readings of the training steps, on their way to the metric log, and the lines of output."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from ...core.every import Every, due
from ...core.present import text
from ...core.record import Record
from ...loop.metrics import MetricLog
from ..step.stepper import Step
from .meter import Meter
from .readings import Reading, fetched, mean_loss, means_of

logger = logging.getLogger("trainwidget")
_IS_FINITE = "\0finite"  # it is fetched with the readings, under a name that no metric has


class StepMetrics:
    """Keeps the steps' readings, and hands them on in batches."""

    def __init__(
        self,
        record: Record,
        log: MetricLog,
        meter: Meter,
        log_every: Every | None,
        on_cpu: bool,
    ) -> None:
        self.meter, self._metric_log = meter, log
        self.latest: dict[str, float] = {}  # of the last epoch and the last validation
        self._record, self._log_every, self.on_cpu = record, log_every, on_cpu
        record.logs_itself = log_every is not None
        self._waiting: list[tuple[int, float, list[Reading]]] = []
        self._last: dict[str, float] = {}  # the values of the last step that was fetched
        self._validated: dict[str, float] = {}  # in this epoch

    def add_step(self, number: int, lr: float, step: Step) -> None:
        readings = step.readings
        if step.grad_norm is not None:
            readings = [*readings, ("grad_norm", step.grad_norm, 1, False)]
        if step.is_finite is not None:
            readings = [*readings, (_IS_FINITE, step.is_finite, 1, False)]
        self._waiting.append((number, lr, readings))
        if self.on_cpu and not -math.inf < mean_loss(readings)[0] <= self._metric_log.loss_limit:
            self._fetch()  # so that an alarm comes at its own step
        if self._log_every and due(self._log_every, step=number):
            self._fetch()
            values = _of_training(self._last) | {"lr": lr}
            self._log(f"step {number:,} · {text.values_text(values)}")

    def _fetch(self) -> None:
        """Turn the waiting readings into points of the curves, and tell the alarm of each loss."""
        waiting, self._waiting = self._waiting, []
        plain, add_point = fetched([each for _, _, each in waiting]), self._metric_log.add_point
        for (number, lr, _), readings in zip(waiting, plain, strict=True):
            add_point("lr", number, lr)
            if readings[-1][0] == _IS_FINITE and not readings.pop()[1]:
                self._metric_log.on_loss(number, math.nan, 0)
                continue
            self._last = self.meter.add(readings)
            for name, value in self._last.items():
                add_point(f"train/{name}", number, value)
            loss, targets = mean_loss(readings)
            if targets:
                self._metric_log.on_loss(number, loss, targets)
        self._metric_log.measured.update(_of_training(self._last))

    def flush(self) -> None:
        self._fetch()
        self._metric_log.flush()

    def values_of(self, readings: list[Reading]) -> dict[str, float]:
        """The metrics of those batches, by the names of their curves."""
        return _of_training(self.meter.finish(means_of(fetched([readings])[0])))

    def train_means(self) -> dict[str, float]:
        """The means of the epoch so far, by the names of their curves."""
        self.flush()
        means = self.meter.means()
        means.pop("grad_norm", None)
        return _of_training(means)

    def add_validation(self, step: int, means: Mapping[str, float]) -> None:
        self.flush()
        self._validated = dict(means)
        self.latest = {**self.latest, **self.train_means(), **self._validated}
        for name, value in self._validated.items():
            curve = self._record.history.get(name)
            if not (curve and curve.steps[-1] == step):  # a trial has validated this step
                self._metric_log.add_point(name, step, value)
        self._metric_log.measured.update(means)

    def add_epoch(self, columns: Mapping[str, Any]) -> None:
        means = self.train_means()
        self.latest = {**self.latest, **means}
        self._metric_log.close_step()
        row = self._metric_log.add_epoch({**columns, **means, **self._validated})
        self.meter.reset()
        self._validated = {}
        if due(self._log_every, epoch=row["epoch"]):
            self._record.output.write(text.epoch_line(row) + "\n")
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", text.epoch_line(row))

    def _log(self, line: str) -> None:
        self._record.output.write(line + "\n")
        logger.info("%s", line)

    def state_dict(self) -> dict[str, Any]:
        self.flush()
        return {"meter": self.meter.state_dict(), "latest": self.latest, "valid": self._validated}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = []
        self.meter.load_state_dict(state["meter"])
        self.latest, self._validated = dict(state["latest"]), dict(state["valid"])


def _of_training(values: Mapping[str, float]) -> dict[str, float]:
    return {f"train/{name}": value for name, value in values.items()}
