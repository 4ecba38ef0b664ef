"""The mean curve of several runs, such as seeds or folds, and their spread about it."""

from collections.abc import Sequence

import numpy as np

from ..history import Values
from ..record import Record
from .axes import Scale, Window
from .charts import Line, points_at, taken_back
from .thinning import BUCKETS, index_range

Member = tuple[Record, Scale | None]


def mean_curve(
    runs: Sequence[Member], line: Line, window: Window = None, most: int = BUCKETS
) -> tuple[Values, Values, Values] | None:
    """Places on the axis, and the mean and the standard deviation there, each raw and smoothed.

    It covers only the stretch in which every run has the curve. The places are the points of the
    run that has the fewest, and the others are interpolated there.
    """
    scaled = [(run, scale) for run, scale in runs if scale and run.history.get(line.name)]
    if len(scaled) < len(runs):
        return None
    curves = [(run.history[line.name], scale) for run, scale in scaled]
    ends = np.array([scale.at(series.steps[[0, -1]]) for series, scale in curves])
    low, high = ends[:, 0].max(), ends[:, 1].min()
    if low > high:
        return None
    series, scale = min(curves, key=lambda curve: len(curve[0]))
    start, stop = index_range(
        series, scale.steps_in(tuple(np.clip(window or (0, high), low, high)))
    )
    at = np.append(np.arange(start, stop, (stop - start) // most + 1), stop - 1)
    places = np.unique(scale.at(series.steps[at]).clip(low, high))
    table = np.array([_values_at(run, line, own.step_at(places)) for run, own in scaled])
    with np.errstate(all="ignore"):  # a run that diverged makes the mean NaN
        return places, table.mean(axis=0), table.std(axis=0, ddof=int(len(runs) > 1))


def _values_at(record: Record, line: Line, steps: Values) -> list[Values]:
    series = record.history[line.name]
    index = np.interp(steps, series.steps, np.arange(len(series), dtype=float))
    at = np.union1d(np.floor(index), np.ceil(index)).astype(np.intp)
    _, raw, smooth = points_at(series, line, at, taken_back(record.events))
    return [np.interp(index, at, raw), np.interp(index, at, smooth)]
