"""Thinning and smoothing, at a cost that does not grow with the length of the series."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..history import Series, Values

Indices = NDArray[np.intp]
Spans = Sequence[tuple[int, int]]  # of steps: after the first, up to the second

BUCKETS = 600  # about one for each pixel of a chart's width
WIDEST_MEAN = 128
_SMALLEST_BLOCK = 32
_FAN = 8
_FEW = 7  # among fewer points, one that outweighs the rest is no surprise
_BLOCKS_AT_ONCE = 1 << 13  # bounds the temporary arrays when a long history is first read


class Thinner:
    """Picks the points to draw from one growing series.

    Of each bucket it keeps the lowest point, the highest and a non-finite one, so no spike and
    no NaN is lost. The same three are remembered for blocks of 32, 256, 2048... points, so a pick
    reads a few thousand values however long its range is.
    """

    def __init__(self) -> None:
        self._levels: dict[int, tuple[NDArray[np.int32], int]] = {}

    def pick(self, values: Values, start: int, stop: int) -> Indices:
        """Ascending indices in ``start:stop``: both ends, and all of them if they are few."""
        if stop - start <= 2 * BUCKETS:
            return np.arange(start, stop)
        block = 1
        while (larger := max(block * _FAN, _SMALLEST_BLOCK)) * BUCKETS <= stop - start:
            block = larger
        candidates = self._candidates(values, start, stop, block)
        width = -(-len(candidates) // BUCKETS)
        padding = np.full(-len(candidates) % width, stop - 1)
        rows = np.concatenate([candidates, padding]).reshape(-1, width)
        return np.unique(np.concatenate([[start, stop - 1], _extremes(values, rows).ravel()]))

    def _candidates(self, values: Values, start: int, stop: int, block: int) -> Indices:
        """Indices that include the extremes of every whole block, and of what is left over."""
        if block < _SMALLEST_BLOCK:
            return np.arange(start, stop)
        first, last = -(-start // block), stop // block
        if first >= last:
            return self._candidates(values, start, stop, block // _FAN)
        before = self._candidates(values, start, first * block, block // _FAN)
        after = self._candidates(values, last * block, stop, block // _FAN)
        return np.concatenate([before, self._level(values, block)[first:last].ravel(), after])

    def _level(self, values: Values, block: int) -> NDArray[np.int32]:
        table, filled = self._levels.get(block) or (np.empty((0, 3), np.int32), 0)
        count = len(values) // block
        if count > len(table):
            table, old = np.empty((count + count // 4, 3), np.int32), table
            table[:filled] = old[:filled]
        for first in range(filled, count, _BLOCKS_AT_ONCE):
            last = min(first + _BLOCKS_AT_ONCE, count)
            rows = self._candidates(values, first * block, last * block, block // _FAN)
            table[first:last] = np.sort(_extremes(values, rows.reshape(last - first, -1)))
            self._levels[block] = (table, last)
        return table


def _extremes(values: Values, rows: Indices) -> Indices:
    """Of each row of indices: the lowest, the highest, and a non-finite one or else the lowest."""
    table = values[rows]
    finite = np.isfinite(table)
    if finite.all():
        lowest = third = table.argmin(1)
        highest = table.argmax(1)
    else:
        lowest = np.where(finite, table, np.inf).argmin(1)
        highest = np.where(finite, table, -np.inf).argmax(1)
        third = np.where(finite.all(1), lowest, finite.argmin(1))
    picked: Indices = rows[np.arange(len(rows)), np.array([lowest, highest, third])].T
    return picked


def fewer(values: Values, most: int) -> Indices:
    """Thin further, to at most ``most`` indices or four: the ends and each bucket's extremes."""
    if len(values) <= max(most, 4):
        return np.arange(len(values))
    width = -(-len(values) // max(most // 2 - 1, 1))
    padded = np.arange(len(values) + -len(values) % width).clip(max=len(values) - 1)
    rows = padded.reshape(-1, width)
    # To argmax a NaN is the highest, so none is lost.
    table, each = values[rows], np.arange(len(rows))
    lowest = np.where(np.isnan(table), np.inf, table).argmin(1)
    ends = [0, len(values) - 1]
    return np.unique(np.concatenate([ends, rows[each, lowest], rows[each, table.argmax(1)]]))


def smoothed(values: Values, at: Indices, *, lead: int = 0, fresh: Sequence[int] = ()) -> Values:
    """The mean of the finite values that lead up to each index, less one that outweighs the rest.

    The window grows with the index alone, so a smoothed point never moves once it is drawn, and a
    spike leaves no trace once it has left the window. ``lead`` counts the points that came before
    ``values`` began, for an abandoned branch. No window reaches back past an index in ``fresh``.
    """
    if not len(at):
        return np.empty(0)
    place = at + lead
    since = at - np.array([0, *fresh])[np.searchsorted(fresh, at, "right")]
    reach = np.minimum(np.minimum(place // 8, np.sqrt(place)), np.minimum(since, WIDEST_MEAN - 1))
    back = np.arange(int(reach.max()) + 1)
    table = values.take(at[:, None] - back, mode="clip")
    counted = (back <= reach[:, None]) & np.isfinite(table)
    sizes = np.where(counted, np.abs(table), 0)
    with np.errstate(all="ignore"):
        # Averaged in, one spike would be drawn as a plateau of the window's width.
        counted &= (2 * sizes <= sizes.sum(1, keepdims=True)) | (reach[:, None] < _FEW)
        means: Values = table.sum(1, where=counted) / counted.sum(1)
    return means


def after_each(series: Series, spans: Spans) -> list[int]:
    """The index of the first point after each span of steps."""
    return [int(np.searchsorted(series.steps, np.int32(end), "right")) for _, end in spans]


def smoothed_end(series: Series, rolled_back: Spans) -> float:
    """The smoothed value of a series' last point."""
    last = np.array([len(series) - 1])
    return float(smoothed(series.values, last, fresh=after_each(series, rolled_back))[0])


def index_range(series: Series, window: tuple[float, float] | None) -> tuple[int, int]:
    """The points within a window of steps, and one more on each side to carry the line out."""
    if window is None:
        return 0, len(series)
    # Bounds of another type would make NumPy convert the whole array.
    bounds = np.clip(window, 0, np.iinfo(np.int32).max).astype(np.int32)
    start, stop = np.searchsorted(series.steps, bounds, side="right")
    return max(int(start) - 1, 0), min(int(stop) + 1, len(series))
