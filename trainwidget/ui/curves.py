"""The curves of a frame: the run's own, its abandoned branches', and those of other runs.

A page is sent each curve thinned and smoothed, and after that the new points as they are. It thins
and smooths those itself (``js/curve.js``), which halves what a frame costs the kernel.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np

from ..core.history import Series
from ..core.present.axes import Scale, Window, scale_of
from ..core.present.charts import UNDER_COLORS, Chart, Line, ghosts_of, taken_back
from ..core.present.curves import blown_up, curve_of
from ..core.present.legible import legible
from ..core.present.thinning import BUCKETS, WIDEST_MEAN, Spans, after_each, index_range
from ..core.record import Record
from ..core.run import record_of

Frame = dict[str, Any]
# A curve's header (``Piece`` in js/types.d.ts) and its numbers, binary because JSON has no NaN.
Piece = tuple[dict[str, Any], bytes]

# Past these limits, or at twice its length, a curve is sent whole again.
MAX_NEW_POINTS = 2000
MAX_ADDITIONS = 600

OVERLAY_POINTS = 2400  # of a series, in all the other runs together
OVERLAY_SECONDS = 1.0  # between two updates of another run that is still training


@dataclass
class _Sent:
    """How much of a growing curve a page has."""

    stop: int  # the index after its last point
    whole: int  # how many points it stood for when it was last sent whole
    additions: int = 0

    def can_add(self, start: int, stop: int) -> bool:
        return (
            stop - self.stop <= MAX_NEW_POINTS
            and self.additions < MAX_ADDITIONS
            and stop - start <= 2 * max(self.whole, 2 * BUCKETS)
        )


class Curves:
    """Remembers what one page has of the run's curves and its branches'."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._source: object = None
        self._sent: dict[str, _Sent] = {}
        self._scales: list[Piece] = []

    def changes(
        self, lines: list[Line], window: Window, axes: Sequence[str], rolled_back: Spans
    ) -> tuple[bool, list[Piece]]:
        """Whether the page must drop all it has, and the pieces that bring it up to date.

        It gets the scales of all ``axes``, and is zoomed on the first.
        """
        record = self._record
        history, ghosts = record.history, ghosts_of(record)
        curves, scales = [], []
        source = (history, [each.history for each in ghosts], window, axes, rolled_back)
        if reset := source != self._source:
            self._source, self._sent, self._scales = source, {}, []
            for age, branch in enumerate(reversed(ghosts), start=1):
                theirs = {x: scale_of(record, x, branch.whole) for x in axes}
                span = _window_on(theirs[axes[0]], record, axes[0], window)
                for line in (line for line in lines if line.name in branch.history):
                    curve = curve_of(branch.history, line, span, forked_from=history)
                    curves.append(piece_of(line.name, *curve, age))
                scales += scale_pieces(theirs, age=age)
        for line in (line for line in lines if line.name in history):
            series, sent = history[line.name], self._sent.get(line.name)
            start, stop = index_range(series, window)
            if sent is None or (sent.stop != stop and not sent.can_add(start, stop)):
                self._sent[line.name] = _Sent(stop, stop - start)
                curve = curve_of(history, line, window, rolled_back, series=series)
                curves.append(piece_of(line.name, *curve))
            elif sent.stop != stop:
                curves.append(_addition(series, line, start, sent.stop, stop, rolled_back))
                sent.stop, sent.additions = stop, sent.additions + 1
        if (own := scale_pieces({x: scale_of(record, x) for x in axes})) != self._scales:
            self._scales = own
            scales += own
        return reset, curves + scales


def _addition(
    series: Series, line: Line, start: int, first: int, stop: int, rolled_back: Spans
) -> Piece:
    """The points from ``first`` on of a curve that is shown from ``start``.

    Before them go as many earlier values as their smoothing needs.
    """
    fresh = max((each for each in after_each(series, rolled_back) if each <= first), default=0)
    before = min(first - fresh, WIDEST_MEAN - 1) if line.noisy else 0
    buckets = -(-BUCKETS * (stop - first) // (stop - start))
    steps, values = series.steps[first:stop], series.values[first - before : stop]
    added = {"first": first, "before": before, "buckets": buckets, "noisy": line.noisy}
    header = {"name": line.name, "age": 0, "count": stop - first, "added": added}
    return header, steps.astype("<f8").tobytes() + values.astype("<f8", copy=False).tobytes()


class Overlay:
    """Remembers what one page has of the other runs that ``Display(compare=...)`` names."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._others = {name: record_of(run) for name, run in record.compared.items()}
        self._sent: dict[str, tuple[int, float]] = {}  # by run, its version and the time
        self.wild: list[str] = []

    def names(self) -> list[list[str]]:
        return [list(other.history) for other in self._others.values()]

    def add_to(self, charts: list[Chart]) -> list[Chart]:
        """The charts with a line for each other run's series. All are then sent again."""
        self._sent = {}
        return [replace(chart, lines=self._lines_on(chart)) for chart in charts]

    def _lines_on(self, chart: Chart) -> tuple[Line, ...]:
        theirs = [
            replace(
                line.of_run(name, color),
                name=f"{name}//{line.name}",  # no series can be named so
                noisy=False,
                dots=False,
            )
            for (name, other), color in zip(self._others.items(), cycle(UNDER_COLORS))
            for line in chart.lines
            if line.name in other.history
        ]
        # The planned rate takes its colour from the strip's first line.
        return (*chart.lines, *theirs) if chart.strip else (*theirs, *chart.lines)

    def changes(
        self, lines: list[Line], window: Window, axes: Sequence[str], *, reset: bool
    ) -> list[Piece]:
        """The whole curves, smoothed, of each run that has changed."""
        pieces, now = [], time.monotonic()
        for name, other in self._others.items():
            version, at = self._sent.get(name, (None, -OVERLAY_SECONDS))
            is_due = other.state != "running" or now - at >= OVERLAY_SECONDS
            if reset or (version != other.version and is_due):
                self._sent[name] = (other.version, now)
                most = OVERLAY_POINTS // len(self._others)
                scales = {x: scale_of(other, x) for x in axes}
                span = _window_on(scales[axes[0]], self._record, axes[0], window)
                pieces += whole_curves(other, name, lines, span, most, smooth_only=True)
                pieces += scale_pieces(scales, f"{name}//")
        if pieces:
            self.wild = wild_curves([("", self._record), *self._others.items()], lines)
        return pieces


def _window_on(other: Scale | None, record: Record, x: str, window: Window) -> Window:
    """The steps of another run or branch that lie in a window of this run's steps."""
    own = scale_of(record, x) if window else None
    return other.steps_in(tuple(own.at(window))) if window and own and other else window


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


def whole_curves(
    record: Record,
    run: str,
    lines: list[Line],
    window: Window,
    most: int,
    *,
    smooth_only: bool = False,
) -> list[Piece]:
    """The curves of one run among many, named "run//series", in at most ``most`` points each."""
    history, rolled_back, pieces = record.history, taken_back(record.events), []
    for line in (line for line in lines if line.name in history):
        steps, raw, smooth = curve_of(history, line, window, rolled_back, most=most)
        values = smooth if smooth_only else raw
        pieces.append(piece_of(f"{run}//{line.name}", steps, values, smooth))
    return pieces


def wild_curves(runs: Iterable[tuple[str, Record]], lines: Iterable[Line]) -> list[str]:
    """The names of the curves that have blown up, and so must not set a chart's range."""
    named = {record.history: run for run, record in runs}
    return [f"{named[each]}//{ln.name}" for ln in lines for each in blown_up([*named], ln.name)]


def points_each(counts: Iterable[int], total: int) -> int:
    """The most points that a curve may have, if the short ones are whole and all fit ``total``."""
    ranked = sorted(counts)
    for done, count in enumerate(ranked):
        if count > (share := total // (len(ranked) - done)):
            return share
        total -= count
    return max(ranked, default=0)


def packed(frame: Frame, pieces: Sequence[Piece]) -> tuple[Frame, list[bytes]]:
    """A widget's message and its buffers."""
    if not pieces:
        return legible(frame), []
    headers, numbers = zip(*pieces, strict=True)
    return legible(frame | {"curves": headers}), [b"".join(numbers)]
