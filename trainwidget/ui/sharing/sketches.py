"""Whole curves in fewer points than the dashboard's, for where there are many of them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...core.history import Values
from ...core.present.axes import Window
from ...core.present.charts import Line, blown_up, points_at, taken_back
from ...core.present.groups import Member, mean_curve
from ...core.present.thinning import Indices
from ...core.record import Record
from ..curves import Piece, piece_of, thinned

POINT_BYTES = 24  # its step, its value, and its value smoothed


def sketch(
    record: Record, line: Line, window: Window, most: int, run: str, *, smooth_only: bool = False
) -> Piece:
    series = (history := record.history)[line.name]
    at = thinned(history, series, line, window)
    at = at[fewer(series.values[at], most)]
    steps, raw, smooth = points_at(series, line, at, taken_back(record.events))
    return piece_of(f"{run}//{line.name}", steps, smooth if smooth_only else raw, smooth)


def mean_sketch(
    runs: Sequence[Member], line: Line, window: Window, most: int, group: str
) -> list[Piece]:
    """A group's mean and the two edges of its band, with places on the axis for their steps."""
    if (curve := mean_curve(runs, line, window, most)) is None:
        return []
    places, mean, spread = curve
    with np.errstate(all="ignore"):
        band = {"@low": mean - spread, "@high": mean + spread} if len(runs) > 1 else {}
    parts = {"": mean} | band
    return [
        piece_of(f"{group}//{line.name}{part}", places, x[0], x[1]) for part, x in parts.items()
    ]


def wild_curves(runs: Iterable[tuple[str, Record]], lines: Iterable[Line]) -> list[str]:
    """The names of the sketches that must not set a chart's range."""
    named = {record.history: run for run, record in runs}
    return [f"{named[each]}//{ln.name}" for ln in lines for each in blown_up([*named], ln.name)]


def fewer(values: Values, most: int) -> Indices:
    """At most that many indices, or four: both ends, and the extremes of each stretch between."""
    if len(values) <= max(most, 4):
        return np.arange(len(values))
    width = -(-len(values) // max(most // 2 - 1, 1))
    rows = (
        np.arange(len(values) + -len(values) % width).clip(max=len(values) - 1).reshape(-1, width)
    )
    # To argmax a NaN is the highest, so none is lost.
    table, each = values[rows], np.arange(len(rows))
    lowest = np.where(np.isnan(table), np.inf, table).argmin(1)
    ends = [0, len(values) - 1]
    return np.unique(np.concatenate([ends, rows[each, lowest], rows[each, table.argmax(1)]]))


def share_of(counts: Iterable[int], total: int) -> int:
    """The most that a curve may have, if the short ones are whole and all fit in ``total``."""
    ranked = sorted(counts)
    for done, count in enumerate(ranked):
        if count > (share := total // (len(ranked) - done)):
            return share
        total -= count
    return max(ranked, default=0)


def fitted(headers: list[dict[str, Any]], points: bytes, size: int) -> list[Piece]:
    """A frame's whole curves, within ``size`` bytes."""
    most = share_of((header["count"] for header in headers), size // POINT_BYTES)
    numbers, pieces = np.frombuffer(points, "<f8"), []
    for header in headers:
        own, numbers = np.split(numbers, [3 * header["count"]])
        rows = own.reshape(3, -1)
        kept = rows[:, fewer(rows[1], most)]
        pieces.append((header | {"count": kept.shape[1]}, kept.tobytes()))
    return pieces
