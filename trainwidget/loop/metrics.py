"""From values to the history: the points of the curves, and a row for each epoch.

The values that are logged under a name for one step become one point, their mean. In a loop that
is not ours, a train series gets its point at its first value after a step, which ends the
accumulated batches. Any other series gets the mean of what was logged between two steps.

A step only appends its values to a list. They are worked through in batches, which is several
times quicker, and on a device saves a wait. A value that a plugin must see at once ends the batch.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from torch import Tensor

from ..core import history
from ..core.record import Record
from ..core.samples.checks import number, series_of
from ..torchutil.transfers import as_floats
from .position import Position

Entry = tuple[int, str, float | Tensor, float, int | None]  # step, series, value, count, at
MAX_CURVES = 10_000
_USUAL_BATCH = 8  # for the alarm, where the loop gives no count
_RATE_NAMES = ("train/lr", "train/learning_rate")


class Listener(Protocol):
    """A watched loop, which learns of its validations only from what is logged."""

    def on_held_out(self, series: str, step: int, mean: float) -> None:
        """``mean`` is that of the values so far. More may follow at the same step."""

    def on_unusual_value(self) -> None:
        """A value has been added that ``take_in`` should see before the next step."""


class MetricLog:
    """Collects logged values, and writes their points and epoch rows to the record's history."""

    def __init__(self, record: Record, position: Position, listener: Listener | None = None):
        self._record, self._position, self._listener = record, position, listener
        self.loss = ""  # the series that the alarm listens to
        # The alarm's hook: the step, its loss, and how many targets that is a mean over. NaN over
        # no targets is a step that was not finite, and was taken with no gradient.
        self.on_loss: Callable[[int, float, float], None] = lambda step, loss, targets: None
        self.loss_limit = -math.inf  # a loss up to this can reach ``on_loss`` some steps late
        self.bad_without_step = 0  # non-finite losses, as when a scaler skips every step
        self.measured: set[str] = set()  # the loop's own series, which no other name stands for
        self.latest: dict[str, float] = {}  # as an epoch's row would have them
        self._series: dict[str, str] = {}  # by the name that it is logged under
        self._named: set[str] = set()  # the series that have a name in ``_series``
        self._admitted: set[str] = set()  # the curves that count towards the limit
        self._is_full = False
        self._entries: list[Entry] = []
        self._has_tensors = False  # among the entries, still on their device
        self._points: dict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
        self._waiting: dict[str, list[float]] = {}  # the sums of each series' next point
        self._epoch: dict[str, list[float]] = {}  # each series' total and weight in this epoch
        self._fresh: set[str] = set()  # the series with a new point since ``take_fresh``
        self._last_step: dict[str, int] = {}
        self.first_step = self._now = 0

    def series(self, name: str) -> str:
        """The curve of what is logged under that name."""
        if name not in self._series:
            series = series_of(name)
            usual = history.usual_name(series)
            is_taken = usual in self._named or usual in self.measured
            if series not in self._record.history and not is_taken:
                series = usual
            if not self.has_room(series):
                return series
            self._named.add(series)
            is_loss = series.startswith("train/") and "loss" in series.lower()
            if series == "train/loss" or (is_loss and not self.loss):
                self.loss = series
            self._series[name] = series
        return self._series[name]

    def has_room(self, series: str) -> bool:
        """False for a new curve past the limit, unless the run itself depends on it."""
        if series in self._admitted:
            return True
        record, admitted = self._record, self._admitted
        if not admitted:  # a resumed run has curves already
            admitted.update(record.history)
        is_needed = series in ("lr", "train/loss", "valid/loss", record.monitor)
        if len(admitted) < MAX_CURVES or is_needed or series in record.history:
            admitted.add(series)
            return True
        if not self._is_full:
            self._is_full = True
            with suppress(Warning):  # where warnings are errors, it would cost the run
                record.warn(
                    f"{series!r} and any further new curves are left out: a run holds at most "
                    f"{MAX_CURVES:,}. Use a fixed set of names, with no step number in them."
                )
        return False

    def add(
        self,
        name: str,
        value: Any,
        count: float = 1,
        at: int | None = None,
        step: int | None = None,
    ) -> None:
        """Log a value with the weight ``count``.

        ``at`` is the step that the user has given for it, and ``step`` the one that it came at.
        """
        series = self._series.get(name) or self.series(name)
        if name not in self._series:  # there is no room for it
            return
        value = self.checked(name, value)
        if series not in _RATE_NAMES:  # the rate in use has its curve already
            step = self._position.step if step is None else step
            self._entries.append((step, series, value, count, at))
            if type(value) is not float:
                self._has_tensors = True
            elif self._listener and not self.can_wait(series, value):
                self._listener.on_unusual_value()
        if series == self._record.monitor:  # its weights may be kept
            self._take_entries()

    def can_wait(self, series: str, value: float) -> bool:
        """False for a held-out figure, a value that is not finite, or a loss over the limit.

        A loss cannot wait either if it completes a mean whose other values are already taken in.
        """
        if series == self.loss:
            return -math.inf < value <= self.loss_limit and series not in self._waiting
        return series.startswith("train/") and math.isfinite(value)

    @staticmethod
    def checked(name: str, value: Any) -> float | Tensor:
        """A number, or a tensor that stays on its device."""
        if isinstance(value, Tensor) and value.numel() == 1:
            # A copy, because the loop may go on to change it in place.
            return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()
        return value if type(value) is float else number(name, value)

    def is_of_training(self, name: str) -> bool:
        """Whether the name has a ``train/`` curve already."""
        return self._series.get(name, "").startswith("train/")

    def add_point(self, series: str, step: int, value: float) -> None:
        if series in self._admitted or self.has_room(series):
            steps, values = self._points[series]
            steps.append(step)
            values.append(value)

    def take_in(self) -> None:
        """Work through the waiting values, unless that would wait for a device."""
        if self._entries and not self._has_tensors:
            self._take_entries()

    def _take_entries(self) -> None:
        entries = fetched(self._entries) if self._has_tensors else self._entries
        self._entries, self._has_tensors = [], False
        for self._now, series, value, count, at in entries:
            self._take(self._place(series, at), series, float(value), count)

    def _place(self, series: str, at: int | None) -> int:
        """The step for a value: ``at`` if the curve has not passed it, or else the present."""
        if at is not None and series not in self._last_step:
            curves = self._record.history
            self._last_step[series] = int(curves[series].steps[-1]) if series in curves else -1
        last = self._last_step.get(series, 0)
        return max(self._now, last) if at is None or at < last else at

    def _take(self, step: int, series: str, value: float, count: float) -> None:
        """Add a value to its series' next point, and close that point if it is complete."""
        is_new = step > self._last_step.get(series, self.first_step)
        is_train, listener = series.startswith("train/"), self._listener
        if listener and is_new and not is_train and series in self._waiting:
            self._close(series)
        self._last_step[series] = step
        total, weight, _ = self._waiting.get(series) or (0.0, 0.0, 0.0)
        lone = math.nan if weight else value
        sums = self._waiting[series] = [total + value * count, weight + count, lone]
        if listener is None:
            return
        if not is_train:
            listener.on_held_out(series, step, _mean(sums))
        elif not math.isfinite(value) and "loss" in series.lower():
            self.bad_without_step = 0 if is_new else self.bad_without_step + 1
            self.on_loss(self._now if is_new else self._now + 1, value, count)
        if is_train and is_new:
            self._close(series)

    def _close(self, series: str) -> None:
        """Make a point of the series' waiting sums, and count it towards the epoch's row."""
        sums = self._waiting.pop(series)
        self.add_point(series, self._last_step[series], value := _mean(sums))
        self._fresh.add(series)
        if series.startswith("train/") and series in self._epoch:
            epoch = self._epoch[series]
            epoch[:] = epoch[0] + sums[0], epoch[1] + sums[1]
            self.latest[series] = epoch[0] / epoch[1]
        else:  # in an epoch's row, the last validation counts
            self._epoch[series], self.latest[series] = sums[:2], value
        if self._listener and series == self.loss and math.isfinite(value):
            self.on_loss(self._now, value, sums[1] if sums[1] > 1 else _USUAL_BATCH)

    def close_step(self) -> None:
        """Make a point at the present step of every value that waits."""
        if self._entries or self._waiting:
            self._take_entries()
            for series in list(self._waiting):
                self._last_step[series] = self._position.step
                self._close(series)

    def flush(self, *, whole: bool = False) -> None:
        """Write the complete points to the history, and with ``whole`` this step's validation."""
        self._take_entries()
        held_out = [name for name in self._waiting if not name.startswith("train/")]
        for series in held_out if self._listener else ():
            if whole or self._last_step[series] < self._position.step:
                self._close(series)
        points, self._points = self._points, defaultdict(lambda: ([], []))
        for series, (steps, values) in points.items():
            history.extend(self._record.history, series, steps, values)

    def take_fresh(self) -> dict[str, float]:
        """The latest value of each series that was logged since the last call."""
        self.close_step()
        names, self._fresh = self._fresh, set()
        return {name: self.latest[name] for name in names}

    def begin_epoch(self) -> None:
        """Start a new row. What was logged outside any epoch is on its curve, but in no row."""
        self.flush(whole=True)
        self._epoch = {}

    def add_epoch(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        self.flush(whole=True)
        row = {**columns, **{name: self.latest[name] for name in self._epoch}}
        if self._is_full:
            row = {n: x for n, x in row.items() if n in history.EPOCH_COLUMNS or self.has_room(n)}
        history.add_epoch(self._record.history, row)
        self._epoch = {}
        return row

    def state_dict(self) -> dict[str, Any]:
        own = {"epoch": self._epoch, "latest": self.latest, "fresh": sorted(self._fresh)}
        return own | {"waiting": self._waiting, "last": self._last_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._entries, self._last_step = [], dict(state.get("last", {}))
        self._points.clear()
        self._epoch = {name: list(sums) for name, sums in state["epoch"].items()}
        self._waiting = {name: list(sums) for name, sums in state.get("waiting", {}).items()}
        self.latest, self._fresh = dict(state["latest"]), set(state["fresh"])


def _mean(sums: list[float]) -> float:
    """The weighted mean. A lone value is kept as it is, since weighing it could round it."""
    total, weight, lone = sums
    return total / weight if math.isnan(lone) else lone


def fetched(entries: list[Entry]) -> list[Entry]:
    """The same entries as plain numbers, with one transfer for each device."""
    tensors = {i: entry[2] for i, entry in enumerate(entries) if isinstance(entry[2], Tensor)}
    if not tensors:
        return entries
    numbers = dict(zip(tensors, as_floats(list(tensors.values())), strict=True))
    return [(s, name, numbers.get(i, v), n, at) for i, (s, name, v, n, at) in enumerate(entries)]
