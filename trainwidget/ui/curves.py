"""The points of a frame.

A view is sent each curve thinned and smoothed, and after that the new points as they are. It thins
and smooths those itself (``js/curve.js``), which halves what a frame costs the kernel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..core.history import History, Series
from ..core.journal import Event
from ..core.present.axes import Scale, Window, scale_of
from ..core.present.charts import Chart, Line, ghosts_of, lead_of, points_at, taken_back
from ..core.present.thinning import (
    BUCKETS,
    WIDEST_MEAN,
    Indices,
    Thinner,
    after_each,
    index_range,
    smoothed_end,
)
from ..core.record import Record

Piece = tuple[dict[str, Any], bytes]  # ``Piece`` in js/types.d.ts, and its numbers

# Past these limits, or at twice its length, a curve is sent whole again.
MAX_NEW_POINTS = 2000
MAX_ADDITIONS = 600

_thinners: WeakKeyDictionary[History, dict[str, Thinner]] = WeakKeyDictionary()


@dataclass
class _Sent:
    stop: int
    whole: int  # how many points it stood for when it was last sent whole
    additions: int = 0

    def can_add(self, start: int, stop: int) -> bool:
        return (
            stop - self.stop <= MAX_NEW_POINTS
            and self.additions < MAX_ADDITIONS
            and stop - start <= 2 * max(self.whole, 2 * BUCKETS)
        )


class Curves:
    """What one view has of the curves."""

    def __init__(self) -> None:
        self._source: object = None
        self._sent: dict[str, _Sent] = {}
        self._scales: list[Piece] = []
        self._read: tuple[list[Event] | None, int] = None, 0
        self._taken_back: list[tuple[int, int]] = []  # smoothing begins afresh after each

    def _read_journal(self, events: list[Event]) -> None:
        start = self._read[1] if events is self._read[0] else 0
        self._read = events, (count := len(events))
        self._taken_back = (self._taken_back if start else []) + taken_back(events[start:count])

    def news(
        self, record: Record, charts: list[Chart], window: Window, axes: Sequence[str] = ("step",)
    ) -> tuple[bool, list[Piece]]:
        """Whether the view must drop all it has, and the pieces that bring it up to date.

        It gets the scales of all ``axes``, and is zoomed on the first.
        """
        history, ghosts = record.history, ghosts_of(record)
        lines = [line for chart in charts for line in chart.lines]
        pieces, placing = [], []
        self._read_journal(record.events)
        source = (history, [each.history for each in ghosts], window, axes, self._taken_back)
        if reset := source != self._source:
            self._source, self._sent, self._scales = source, {}, []
            for age, branch in enumerate(reversed(ghosts), start=1):
                ghost, scales = branch.history, {x: scale_of(record, x, branch.whole) for x in axes}
                span = window_on(scales[axes[0]], record, axes[0], window)
                for line in (line for line in lines if line.name in ghost):
                    series, lead = ghost[line.name], lead_of(ghost, history, line.name)
                    points = points_at(series, line, thinned(ghost, series, line, span), lead=lead)
                    pieces.append(piece_of(line.name, *points, age))
                placing += scale_pieces(scales, age=age)
        for line in lines:
            if line.name in history and (piece := self._live(history, line, window)):
                pieces.append(piece)
        if (own := scale_pieces({x: scale_of(record, x) for x in axes})) != self._scales:
            self._scales = own
            placing += own
        return reset, pieces + placing

    def last_of(self, history: History, line: Line) -> tuple[float, float]:
        """A curve's last value, as it is and smoothed."""
        last = float((series := history[line.name]).values[-1])
        for start, end in self._taken_back[-1:]:
            if start < series.steps[-1] <= end:  # it is of weights that are gone
                kept = series.values[: np.searchsorted(series.steps, start, "right")]
                return (last := float(kept[-1]) if len(kept) else np.nan), last
        return last, smoothed_end(series, self._taken_back) if line.noisy else last

    def _live(self, history: History, line: Line, window: Window) -> Piece | None:
        series, sent = history[line.name], self._sent.get(line.name)
        start, stop = index_range(series, window)
        if sent and sent.stop == stop:
            return None
        if sent is None or not sent.can_add(start, stop):
            self._sent[line.name] = _Sent(stop, stop - start)
            at = thinned(history, series, line, window)
            return piece_of(line.name, *points_at(series, line, at, self._taken_back))
        first, sent.stop, sent.additions = sent.stop, stop, sent.additions + 1
        buckets = -(-BUCKETS * (stop - first) // (stop - start))
        fresh = after_each(series, self._taken_back)
        since = first - max((each for each in fresh if each <= first), default=0)
        return _addition(series, line, first, stop, buckets, since)


def piece_of(name: str, steps: Any, values: Any, smooth: Any, age: int = 0) -> Piece:
    numbers = np.concatenate([steps, values, smooth], dtype="<f8")
    return {"name": name, "age": age, "count": len(steps)}, numbers.tobytes()


def scale_pieces(scales: Mapping[str, Scale | None], run: str = "", age: int = 0) -> list[Piece]:
    """A scale travels as a curve, named such as "@time". ``js/axis.js`` reads it."""
    return [
        piece_of(f"{run}@{x}", scale.steps, scale.places, scale.places, age)
        for x, scale in scales.items()
        if scale and x != "step"
    ]


def window_on(other: Scale | None, record: Record, x: str, window: Window) -> Window:
    """The steps of another run or branch that lie in a window of this run's steps."""
    own = scale_of(record, x) if window else None
    return other.steps_in(tuple(own.at(window))) if window and own and other else window


def thinned(history: History, series: Series, line: Line, window: Window) -> Indices:
    thinner = _thinners.setdefault(history, {}).setdefault(line.name, Thinner())
    return thinner.pick(series.values, *index_range(series, window))


def _addition(series: Series, line: Line, first: int, stop: int, buckets: int, since: int) -> Piece:
    before = min(since, WIDEST_MEAN - 1) if line.noisy else 0
    steps, values = series.steps[first:stop], series.values[first - before : stop]
    added = {"first": first, "before": before, "buckets": buckets, "noisy": line.noisy}
    header = {"name": line.name, "age": 0, "count": stop - first, "added": added}
    return header, steps.astype("<f8").tobytes() + values.astype("<f8", copy=False).tobytes()
