"""From readings to the history: curves, epoch rows and log lines."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ...core import history
from ...core.every import Every, due
from ...core.present import text
from ...core.record import Record
from ..step.stepper import Step
from .meter import Meter
from .readings import Reading, fetched, means_of

OnLoss = Callable[[int, float, float], None]
logger = logging.getLogger("trainwidget")
_SOUND = "\0sound"  # it is fetched with the readings, under a name that no metric has


class Recorder:
    def __init__(
        self, record: Record, meter: Meter, log_every: Every | None, on_cpu: bool, on_loss: OnLoss
    ) -> None:
        self.meter, self._on_loss = meter, on_loss
        self.latest: dict[str, float] = {}  # of the last epoch and the last validation
        self._record, self._log_every, self.on_cpu = record, log_every, on_cpu
        record.logs_itself = log_every is not None
        self._waiting: list[tuple[int, float, list[Reading]]] = []
        self._points: list[tuple[int, float, dict[str, float]]] = []
        self._validated: dict[str, float] = {}  # in this epoch

    def add_step(self, number: int, lr: float, step: Step) -> None:
        readings = step.readings
        if step.grad_norm is not None:
            readings = [*readings, ("grad_norm", step.grad_norm, 1, False)]
        if step.sound is not None:
            readings = [*readings, (_SOUND, step.sound, 1, False)]
        self._waiting.append((number, lr, readings))
        if self.on_cpu:
            self._tell_loss(number, readings)
        if self._log_every and due(self._log_every, step=number):
            self._fetch()
            values = {**_named("train", self._points[-1][2]), "lr": lr}
            self._log(f"step {number:,} · {text.values_text(values)}")

    def _tell_loss(self, number: int, readings: list[Any]) -> None:
        total = targets = 0.0
        for name, value, weight, summed in readings:
            if name == "loss" and weight:
                total, targets = total + (value if summed else value * weight), targets + weight
        if targets:
            self._on_loss(number, total / targets, targets)

    def _fetch(self) -> None:
        waiting, self._waiting = self._waiting, []
        plain = fetched([readings for _, _, readings in waiting])
        for (number, lr, _), readings in zip(waiting, plain, strict=True):
            if readings[-1][0] == _SOUND and not readings.pop()[1]:
                self._points.append((number, lr, {}))
                self._on_loss(number, math.nan, 0)
                continue
            self._points.append((number, lr, self.meter.add(readings)))
            if not self.on_cpu:
                self._tell_loss(number, readings)

    def flush(self) -> None:
        self._fetch()
        points, self._points = self._points, []
        if not points:
            return
        steps, rates, _ = zip(*points, strict=True)
        curves: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        for number, _, values in points:
            for name, value in values.items():
                at, curve = curves[name]
                at.append(number)
                curve.append(value)
        history.extend(self._record.history, "lr", steps, rates)
        for name, (at, curve) in curves.items():
            history.extend(self._record.history, f"train/{name}", at, curve)

    def values_of(self, readings: list[Reading]) -> dict[str, float]:
        return _named("train", self.meter.finish(means_of(fetched([readings])[0])))

    def train_means(self) -> dict[str, float]:
        self.flush()
        means = self.meter.means()
        means.pop("grad_norm", None)
        return _named("train", means)

    def add_validation(self, step: int, means: Mapping[str, float]) -> None:
        self.flush()
        self._validated = dict(means)
        self.latest = {**self.latest, **self.train_means(), **self._validated}
        for name, value in self._validated.items():
            history.extend(self._record.history, name, [step], [value])

    def add_epoch(self, logged: Mapping[str, float], /, **columns: Any) -> None:
        means = self.train_means()
        self.latest = {**self.latest, **means}
        row = {**columns, **means, **self._validated, **logged}
        history.add_epoch(self._record.history, row)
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
        self._waiting, self._points = [], []
        self.meter.load_state_dict(state["meter"])
        self.latest, self._validated = dict(state["latest"]), dict(state["valid"])


def _named(split: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{split}/{name}": value for name, value in values.items()}
