"""The points of a frame. A view is sent each curve once, thinned, and then only what is new."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..core.charts import Chart, Line, ghosts_of, lead_of
from ..core.history import History, Series, Values
from ..core.record import Record
from ..core.thinning import BUCKETS, Thinner, index_range, smoothed

Window = tuple[float, float] | None
Piece = tuple[dict[str, Any], Values]  # a header, and rows of step, value and smoothed value

MAX_POINTS = 5 * BUCKETS  # a curve that has grown past this in a view is thinned afresh

_thinners: WeakKeyDictionary[History, dict[str, Thinner]] = WeakKeyDictionary()


@dataclass
class _Sent:
    stop: int
    points: int


class Curves:
    """What one view has of the curves."""

    def __init__(self) -> None:
        self._source: object = None
        self._sent: dict[str, _Sent] = {}

    def news(self, record: Record, charts: list[Chart], window: Window) -> tuple[bool, list[Piece]]:
        """Whether the view must drop all it has, and the pieces that bring it up to date."""
        history, ghosts = record.history, [branch.history for branch in ghosts_of(record)]
        lines = [line for chart in charts for line in chart.lines]
        pieces = []
        if reset := (history, ghosts, window) != self._source:
            self._source, self._sent = (history, ghosts, window), {}
            for age, ghost in enumerate(reversed(ghosts), start=1):
                pieces += [
                    _ghost(ghost, history, line, window, age)
                    for line in lines
                    if line.name in ghost
                ]
        for line in lines:
            if line.name in history and (piece := self._live(history, line, window)):
                pieces.append(piece)
        return reset, pieces

    def _live(self, history: History, line: Line, window: Window) -> Piece | None:
        series, sent = history[line.name], self._sent.get(line.name)
        start, stop = index_range(series, window)
        if sent and sent.stop == stop:
            return None
        if sent is None or sent.points > MAX_POINTS or 2 * (stop - sent.stop) > stop - start:
            rows = _rows(history, series, line, start, stop, BUCKETS)
            self._sent[line.name] = _Sent(stop, len(rows))
            return {"name": line.name, "age": 0, "append": False}, rows
        buckets = -(-BUCKETS * (stop - sent.stop) // (stop - start))
        rows = _rows(history, series, line, sent.stop, stop, buckets)
        sent.stop, sent.points = stop, sent.points + len(rows)
        return {"name": line.name, "age": 0, "append": True}, rows


def _ghost(ghost: History, history: History, line: Line, window: Window, age: int) -> Piece:
    series, lead = ghost[line.name], lead_of(ghost, history, line.name)
    rows = _rows(ghost, series, line, *index_range(series, window), BUCKETS, lead)
    return {"name": line.name, "age": age, "append": False}, rows


def _rows(
    history: History, series: Series, line: Line, start: int, stop: int, buckets: int, lead: int = 0
) -> Values:
    thinners = _thinners.setdefault(history, {})
    if line.name not in thinners:
        thinners[line.name] = Thinner()
    at = thinners[line.name].pick(series.values, start, stop, buckets)
    rows = np.empty((len(at), 3))
    rows[:, 0], rows[:, 1] = series.steps[at], series.values[at]
    rows[:, 2] = smoothed(series.values, at, lead=lead) if line.noisy else rows[:, 1]
    return rows
