"""The points to draw for a run, a branch or a group of runs, and the range of values to show."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..facts import Sweep
from ..history import History, Series, Steps, Values
from ..record import Record
from .axes import Scale, Window
from .charts import Line, split_name, taken_back
from .thinning import BUCKETS, Indices, Spans, Thinner, after_each, fewer, index_range, smoothed

Curve = tuple[Steps, Values, Values]  # the steps, the values, and the values smoothed

_thinners: WeakKeyDictionary[History, dict[str, Thinner]] = WeakKeyDictionary()


def curve_of(
    history: History,
    line: Line,
    window: Window = None,
    rolled_back: Spans = (),
    *,
    forked_from: History | None = None,
    most: int | None = None,
    series: Series | None = None,
) -> Curve:
    """A series, thinned for the screen or further to ``most`` points, within a window of steps.

    Smoothing begins afresh after each span that was ``rolled_back``. An abandoned branch is
    smoothed as widely as the history that it ``forked_from`` is at the same step. Give ``series``
    if you have read it already, since the history may have grown meanwhile.
    """
    series = history[line.name] if series is None else series
    thinner = _thinners.setdefault(history, {}).setdefault(line.name, Thinner())
    at = thinner.pick(series.values, *index_range(series, window))
    if most is not None:
        at = at[fewer(series.values[at], most)]
    lead = 0
    if forked_from is not None and line.name in forked_from and len(series):
        lead = int(np.searchsorted(forked_from[line.name].steps, series.steps[0]))
    return _points_at(series, line, at, rolled_back, lead)


def _points_at(series: Series, line: Line, at: Indices, rolled_back: Spans, lead: int = 0) -> Curve:
    smooth = raw = series.values[at]
    if line.noisy:
        smooth = smoothed(series.values, at, lead=lead, fresh=after_each(series, rolled_back))
    return series.steps[at], raw, smooth


class MeanCurve(NamedTuple):
    """A group's mean, in a band of one standard deviation. Each has two rows: raw and smoothed."""

    places: Values  # on the horizontal axis
    mean: Values
    low: Values
    high: Values


def mean_curve(
    runs: Sequence[tuple[Record, Scale | None]],
    line: Line,
    window: Window = None,
    most: int = BUCKETS,
) -> MeanCurve | None:
    """The mean of several runs, such as seeds or folds, where all of them have the series.

    Its places are those of the run with the fewest points, and the others are interpolated there.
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
    shown = tuple(np.clip(window or (0, high), low, high))
    start, stop = index_range(series, scale.steps_in(shown))
    at = np.append(np.arange(start, stop, (stop - start) // most + 1), stop - 1)
    places = np.unique(scale.at(series.steps[at]).clip(low, high))
    table = np.array([_interpolated(run, line, own.step_at(places)) for run, own in scaled])
    with np.errstate(all="ignore"):  # a run that diverged makes the mean NaN
        mean, spread = table.mean(axis=0), table.std(axis=0, ddof=int(len(runs) > 1))
        return MeanCurve(places, mean, mean - spread, mean + spread)


def _interpolated(record: Record, line: Line, steps: Values) -> list[Values]:
    """A series' raw and smoothed values at steps that may lie between its own."""
    series = record.history[line.name]
    index = np.interp(steps, series.steps, np.arange(len(series), dtype=float))
    at = np.union1d(np.floor(index), np.ceil(index)).astype(np.intp)
    _, raw, smooth = _points_at(series, line, at, taken_back(record.events))
    return [np.interp(index, at, raw), np.interp(index, at, smooth)]


def sweep_range(sweep: Sweep) -> tuple[float, float] | None:
    """The losses to show, without the explosion at the end. ``sweepRange`` explains the rule."""
    losses, rates = np.array(sweep.losses), np.array(sweep.rates)
    finite = np.isfinite(losses)
    calm = losses[finite & (rates <= 10.5 * (sweep.lr or np.inf))]
    if not len(calm):
        return None
    low, high, top = float(losses[finite].min()), float(losses[finite].max()), float(calm.max())
    return low, min(high, 2 * top - low) if top > low else high


def blown_up(histories: Sequence[History], name: str) -> set[History]:
    """The runs in which that loss would flatten the others': it is far above where any began."""
    if not name.endswith("loss"):
        return set()
    highs = {}
    for each in (each for each in histories if name in each):
        if span := calm_range([each[name].values[:: len(each[name]) // 200 + 1]]):
            highs[each] = abs(span[1])
    trained = [each.get(f"train/{split_name(name)[0]}", each[name]) for each in highs]
    starts = sorted(abs(x) for series in trained for x in series.values[:1] if np.isfinite(x))
    # A run that logs seldom may have blown up before its first point.
    sane = [start for start in starts if start <= 100 * starts[0]]
    ceiling = 3 * max([min(highs.values(), default=0), *sane])
    return {each for each, high in highs.items() if high > ceiling}


def calm_range(curves: Sequence[Values]) -> tuple[float, float] | None:
    """The range of values to show, leaving out spikes that would flatten the rest.

    It holds each curve's start and its middle 70%, and its end unless that is far out. Whatever
    lies within as much again is shown too. ``calmRange`` in the dashboard follows the same rule.
    """
    finite = [kept for curve in curves if len(kept := curve[np.isfinite(curve)])]
    if not finite:
        return None
    core = []
    for curve in finite:
        ranked, margin = np.sort(curve), int(np.ceil(0.15 * (len(curve) - 1)))
        core += [curve[0], ranked[margin], ranked[-1 - margin]]
    low, high = float(min(core)), float(max(core))
    least, most = float(min(map(np.min, finite))), float(max(map(np.max, finite)))
    if low == high:
        return least, most
    ends = [float(curve[-1]) for curve in finite]
    near = [end for end in ends if low - 10 * (high - low) <= end <= high + 10 * (high - low)]
    low, high = min([low, *near]), max([high, *near])
    span = high - low
    return (
        least if least >= low - span else low - span / 4,
        most if most <= high + span else high + span / 4,
    )
