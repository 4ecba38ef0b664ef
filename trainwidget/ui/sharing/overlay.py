"""``Display(compare=...)``: other runs, as further lines on the dashboard's charts."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ...core.present.axes import Window, scale_of
from ...core.present.charts import UNDER_COLORS, Chart, Line
from ...core.record import Record
from ...core.run import record_of
from ..curves import Piece, scale_pieces, window_on
from .sketches import sketch, wild_curves

MAX_POINTS = 2400  # of a series, in all the runs
REDRAW_SECONDS = 1.0


class Overlay:
    """Remembers what one view has of them."""

    def __init__(self, record: Record) -> None:
        self._others = {name: record_of(run) for name, run in record.compared.items()}
        self._sent: dict[str, tuple[int, float]] = {}
        self._lines: list[Line] = []
        self._record = record
        self.wild: list[str] = []

    def names(self) -> list[list[str]]:
        return [list(other.history) for other in self._others.values()]

    def laid_under(self, charts: list[Chart]) -> list[Chart]:
        self._lines, self._sent = [line for chart in charts for line in chart.lines], {}
        return [replace(chart, lines=self._lines_on(chart)) for chart in charts]

    def _lines_on(self, chart: Chart) -> tuple[Line, ...]:
        theirs = [
            replace(
                line,
                name=f"{name}//{line.name}",  # no series can be named so
                label=f"{name} {line.label}".strip(),
                color=UNDER_COLORS[index % len(UNDER_COLORS)],
                noisy=False,
                dots=False,
            )
            for index, (name, other) in enumerate(self._others.items())
            for line in chart.lines
            if line.name in other.history
        ]
        # The planned rate takes its colour from the strip's first line.
        return (*chart.lines, *theirs) if chart.strip else (*theirs, *chart.lines)

    def news(self, window: Window, axes: Sequence[str], *, reset: bool) -> list[Piece]:
        pieces, now = [], time.monotonic()
        for name, other in self._others.items():
            version, at = self._sent.get(name, (None, -REDRAW_SECONDS))
            due = other.state != "running" or now - at >= REDRAW_SECONDS
            if reset or (version != other.version and due):
                self._sent[name], history = (other.version, now), other.history
                most = MAX_POINTS // len(self._others)
                scales = {x: scale_of(other, x) for x in axes}
                span = window_on(scales[axes[0]], self._record, axes[0], window)
                pieces += [
                    sketch(other, line, span, most, name, smooth_only=True)
                    for line in self._lines
                    if line.name in history
                ]
                pieces += scale_pieces(scales, f"{name}//")
        if pieces:
            self.wild = wild_curves([("", self._record), *self._others.items()], self._lines)
        return pieces
