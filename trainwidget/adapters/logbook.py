"""From logged values to the history, however often they are logged.

A train series gets a point at its first value after a step: the mean of its values since its last
point, which are those of the accumulated batches. Any other series, such as "valid/loss", gets the
mean of the values that were logged between two steps.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import checks, history
from ..core.facts import Best
from ..core.record import Record

Entry = tuple[int, str, float | Tensor, float, int | None]  # step, series, value, count, at
_USUAL_BATCH = 8  # for the alarm, where the loop gives no count
_NUMBER = "Log one number under each name, such as a loss or a mean."


@dataclass(slots=True)
class _Mean:
    total: float = 0.0
    count: float = 0.0

    def add(self, value: float, count: float) -> None:
        self.total += value * count
        self.count += count

    @property
    def value(self) -> float:
        return self.total / self.count


class Logbook:
    def __init__(
        self, record: Record, rate_names: list[str], on_loss: Callable[[int, float, float], None]
    ) -> None:
        self._record, self._on_loss = record, on_loss
        self._loss = ""  # the series that the alarm listens to
        self.bad_without_step = 0  # non-finite losses, as when a scaler skips every step
        self._series: dict[str, str] = {}  # by the name that it is logged under
        self._known = {*rate_names, *record.history}
        self._entries: list[Entry] = []
        self._waiting: dict[str, list[tuple[float, float]]] = defaultdict(list)  # for their point
        self._last_step: dict[str, int] = {}
        self._points: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        self._first_step = self._now = record.progress.step
        self._epoch = 0  # the one that began last, counted from 1
        self._train_means: dict[str, _Mean] = defaultdict(_Mean)  # in this epoch
        self._latest: dict[str, float] = {}  # likewise, of the other series

    def add(
        self, step: int, name: str, value: Any, count: float = 1, at: int | None = None
    ) -> None:
        """``at`` is the step that the user has given for the point."""
        series = self._series.get(name) or self._admit(name)
        if isinstance(value, Tensor):
            try:
                # A copy, because the loop may go on to change it in place.
                value = value.item() if value.is_cpu else value.detach().reshape(()).clone()
            except RuntimeError:
                if value.numel() == 1:
                    raise
                raise ValueError(f"{name} has the shape {tuple(value.shape)}. {_NUMBER}") from None
        elif type(value) is not float:
            value = _number(name, value)
        self._entries.append((step, series, value, count, at))

    def add_point(self, step: int, series: str, value: float) -> None:
        steps, values = self._points[series]
        steps.append(step)
        values.append(value)

    def _admit(self, name: str) -> str:
        if not isinstance(name, str) or not all(name.split("/")):
            raise ValueError(f'{name!r} cannot name a series. Use "loss" or "valid/loss".')
        if name.startswith("lr/"):
            raise ValueError(f"{name!r} is kept for an optimizer's rate, which is charted already.")
        series = name if "/" in name else f"train/{name}"
        usual = history.usual_name(series)
        if series not in self._known and usual not in self._series.values():
            series = usual
        if series not in self._known:
            history.check_room(series, len(self._known))
        is_loss = series.startswith("train/") and "loss" in series.lower()
        if series == "train/loss" or (is_loss and not self._loss):
            self._loss = series
        self._known.add(series)
        self._series[name] = series
        return series

    def take_in(self) -> None:
        """What is on the CPU already, so that an alarm comes at its own step."""
        if self._entries and all(type(entry[2]) is float for entry in self._entries):
            self._take_entries()

    def _take_entries(self) -> None:
        entries, self._entries = self._entries, []
        for self._now, series, value, count, at in _fetched(entries):
            self._take(self._place(series, at), series, float(value), count)

    def _place(self, series: str, at: int | None) -> int:
        """A curve never runs back."""
        if at is not None and series not in self._last_step:
            curves = self._record.history
            self._last_step[series] = int(curves[series].steps[-1]) if series in curves else -1
        last = self._last_step.get(series, 0)
        return max(self._now, last) if at is None or at < last else at

    def flush(self, *, whole: bool = False) -> None:
        """Write out the points that are complete. ``whole``: so is this step's validation."""
        self._take_entries()
        now = self._record.progress.step
        for series in [name for name in self._waiting if not name.startswith("train/")]:
            if whole or self._last_step[series] < now:
                self._close(series)
        points, self._points = self._points, defaultdict(lambda: ([], []))
        for series, (steps, values) in points.items():
            history.extend(self._record.history, series, steps, values)

    def _take(self, step: int, series: str, value: float, count: float) -> None:
        is_new = step > self._last_step.get(series, self._first_step)
        is_train = series.startswith("train/")
        if is_new and not is_train and series in self._waiting:
            self._close(series)
        self._last_step[series] = step
        if is_train:
            self._train_means[series].add(value, count)
        if is_train and not math.isfinite(value) and "loss" in series.lower():
            self.bad_without_step = 0 if is_new else self.bad_without_step + 1
            self._on_loss(self._now + (not is_new), value, count)
        if is_train and is_new and series not in self._waiting:  # the usual case
            self._add_logged(step, series, value, count)
            return
        self._waiting[series].append((value, count))
        if is_train and is_new:
            self._close(series)

    def _add_logged(self, step: int, series: str, value: float, count: float) -> None:
        self.add_point(step, series, value)
        if series == self._loss and math.isfinite(value):
            self._on_loss(self._now, value, count if count > 1 else _USUAL_BATCH)

    def _close(self, series: str) -> None:
        step, logged = self._last_step[series], self._waiting.pop(series)
        value = logged[0][0]
        if len(logged) > 1:
            value = sum(v * count for v, count in logged) / sum(count for _, count in logged)
        self._add_logged(step, series, value, sum(count for _, count in logged))
        if not series.startswith("train/"):
            self._latest[series] = value
        record = self._record
        if series == record.monitor and value < (record.best.value if record.best else math.inf):
            record.best = Best(self._epoch, step, value)

    def begin_epoch(self, number: int) -> None:
        """What was logged outside any epoch is on its curve, but in no row."""
        self.flush(whole=True)
        self._epoch = number
        self._train_means.clear()
        self._latest.clear()

    def epoch_values(self) -> Mapping[str, float]:
        self.flush(whole=True)
        return {**{name: mean.value for name, mean in self._train_means.items()}, **self._latest}

    def state_dict(self) -> dict[str, Any]:
        means = {name: [mean.total, mean.count] for name, mean in self._train_means.items()}
        own = {"waiting": dict(self._waiting), "last": self._last_step, "latest": self._latest}
        return own | {"means": means, "epoch": self._epoch, "best": self._record.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copy.deepcopy(state)
        self._entries, self._waiting = [], defaultdict(list, state["waiting"])
        self._points.clear()
        self._train_means = defaultdict(_Mean, {n: _Mean(*m) for n, m in state["means"].items()})
        self._last_step, self._latest = state["last"], state["latest"]
        self._epoch, self._record.best = state["epoch"], state["best"]


def _number(name: str, value: Any) -> float:
    if getattr(value, "size", 1) != 1:
        raise ValueError(f"{name} has the shape {getattr(value, 'shape', '?')}. {_NUMBER}")
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} is a {type(value).__name__}. {_NUMBER}")
    return float(value.item() if hasattr(value, "item") else value)


def checked_step(step: Any) -> int | None:
    """None for one that a curve cannot hold, such as a count of tokens."""
    number = int(step) if isinstance(step, int | Tensor) else _number("step", step)
    return int(number) if 0 <= number < 2**31 else None


def checked_count(count: Any) -> float:
    return count if type(count) is int and count > 0 else checks.amount("count", count, zero=False)


def _fetched(entries: list[Entry]) -> list[Entry]:
    """The same entries as plain numbers, with one transfer for each device and dtype."""
    places: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, (_, _, value, _, _) in enumerate(entries):
        if isinstance(value, Tensor):
            places[value.device, value.dtype][index] = value
    if not places:
        return entries
    numbers: dict[int, float] = {}
    for tensors in places.values():
        numbers.update(zip(tensors, torch.stack(list(tensors.values())).tolist(), strict=True))
    return [(s, name, numbers.get(i, v), n, at) for i, (s, name, v, n, at) in enumerate(entries)]
