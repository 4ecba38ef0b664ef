"""A comparison's frames, and its widget. A page asks for each frame, and says what it has."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import cycle
from typing import Any

from ...core.display import AXES, Display
from ...core.present.axes import STEPS, Window, scale_of
from ...core.present.charts import COLORS, DASHES, Chart, Line, charts_of, unknown_series
from ...core.present.legible import legible
from ...core.present.table import Table, config_text
from ...core.present.text import value_text
from ...core.present.thinning import BUCKETS
from ...core.record import Record
from .. import bundle
from ..curves import Piece, scale_pieces
from ..kit import Pictured
from ..views import PALETTE
from .sketches import mean_sketch, share_of, sketch, wild_curves

Frame = dict[str, Any]
Look = Callable[[], tuple[Mapping[str, Record], Mapping[str, str]]]

STYLES = ("dashboard.css", "panes.css", "controls.css", "charts.css", "comparison.css")
MAX_POINTS = 100_000
MAX_CHARTS = 12
MAX_CELL = 200  # characters


def frame_of(
    records: Mapping[str, Record],
    skipped: Mapping[str, str],
    window: Window = None,
    known: Sequence[str] = (),
    *,
    group_by: Sequence[str] = (),
    display: Display | None = None,
    axes: Sequence[str] = ("step",),
) -> tuple[Frame, bytes]:
    """The table, and the curves of each row whose version is not the ``known`` one.

    They serve all ``axes``. The ``window`` is in the units of the first.
    """
    table, display = Table(records, group_by), display or Display()
    rows = list(table.members.values())
    versions = [" ".join(f"{id(run)}.{run.version}" for run in row) for row in rows]
    names = dict.fromkeys(name for record in records.values() for name in record.history)
    charts = _charts(list(names), display)
    lines = list({line.name: line for chart in charts for line in chart.lines}.values())
    lengths = (len(row[0].history.get(line.name, ())) for row in rows for line in lines)
    most = share_of(lengths, MAX_POINTS)
    stale = [i for i, version in enumerate(versions) if list(known[i : i + 1]) != [version]]
    draw = _group_pieces if group_by else _run_pieces
    pieces = [piece for i in stale for piece in draw(rows[i], str(i), lines, window, most, axes)]
    more = f"{len(names) - len(lines):,} more series are in each run's history."
    columns = [name for name in _columns(table) if name not in group_by]  # the rows' names say it
    frame = {
        "columns": columns,
        "figures": len(table.figures),
        "rows": [
            {"name": name, "color": PALETTE[i % len(PALETTE)], "cells": _cells(table, row, columns)}
            for i, (name, row) in enumerate(table.rows.items())
        ],
        "shared": [
            f"{name} {config_text(name, value)[:MAX_CELL]}"
            for name in table.config
            if name not in table.differing and (value := _first(table, name)) is not None
        ],
        "grouped": bool(group_by),
        "averaged": [name for name in table.averaged if name != "date"],
        "charts": [asdict(chart) for chart in charts],
        "wild": wild_curves([(str(i), run) for i, row in enumerate(rows) for run in row], lines),
        "undrawn": unknown_series(names, display.charts) or more * (len(names) > len(lines)),
        "skipped": list(skipped.values()),
        "live": not all(record.ended for record in records.values()),
        "versions": versions,
        "stale": stale,
        "curves": [header for header, _ in pieces],
    }
    return frame, b"".join(numbers for _, numbers in pieces)


def _run_pieces(
    runs: list[Record], row: str, lines: list[Line], window: Window, most: int, axes: Sequence[str]
) -> list[Piece]:
    (run,) = runs
    scales = {x: scale_of(run, x) for x in axes}
    span = (scales[axes[0]] or STEPS).steps_in(window)
    curves = [sketch(run, line, span, most, row) for line in lines if line.name in run.history]
    return curves + scale_pieces(scales, f"{row}//")


def _group_pieces(
    runs: list[Record], row: str, lines: list[Line], window: Window, most: int, axes: Sequence[str]
) -> list[Piece]:
    """Runs are averaged at the same step, epoch or time, so each axis has means of its own."""
    pieces, most = [], min(max(most, 4), BUCKETS)
    for x in axes:
        scaled = [(run, scale_of(run, x)) for run in runs]
        for line in lines:
            pieces += mean_sketch(scaled, line, window, most, f"{row}@{x}")
        pieces += scale_pieces({x: STEPS}, f"{row}@{x}//")
    return pieces


def _columns(table: Table) -> list[str]:
    """What says least comes last, or not at all."""
    all_train = all(row.get("trainable") == row.get("parameters") for row in table.rows.values())
    differing = [name for name in table.differing if name != "trainable" or not all_train]
    columns = [*table.figures, *differing, *sorted(table.status, key=lambda name: name == "state")]
    return sorted(columns, key=lambda name: name == "date")


def _charts(names: list[str], display: Display) -> list[Chart]:
    """Colour tells the runs apart, so series share a chart only if asked to, and then by dashes."""
    charts = []
    for chart in charts_of(names, display.reference, display.charts):
        if chart.title in display.charts:
            dashed = zip(chart.lines, cycle(DASHES))
            lines = tuple(replace(line, color=COLORS[-1], dash=dash) for line, dash in dashed)
            charts.append(replace(chart, lines=lines))
        else:
            alone = (replace(line, dash=()) for line in chart.lines)
            charts += [replace(chart, title=line.name, lines=(line,)) for line in alone]
    return [x for x in charts if not x.strip][:MAX_CHARTS] + [x for x in charts if x.strip][:2]


def _first(table: Table, name: str) -> Any:
    return next(row[name] for row in table.rows.values() if name in row)


def _cells(table: Table, row: Mapping[str, Any], columns: list[str]) -> list[list[Any]]:
    """Each has its text, and the number that it sorts by."""
    cells = []
    for name in columns:
        value = row.get(name)
        is_figure = name in table.figures and value is not None
        text = value_text(name, row[name]) if is_figure else config_text(name, value)
        if is_figure and math.isfinite(spread := row.get(f"{name}_std", math.nan)):
            text += f" ± {spread:.1%}" if text.endswith("%") else f" ± {spread:.2g}"
        is_number = isinstance(value, int | float) and abs(value) < math.inf
        cells.append([text[:MAX_CELL], value if is_number else None])
    return cells


class ComparisonWidget(Pictured):
    _esm = bundle.script("comparison.js")
    _css = bundle.styles(*STYLES)

    def __init__(
        self, look: Look, picture_id: str, group_by: Sequence[str], display: Display
    ) -> None:
        super().__init__(options={"pictureId": picture_id, "x": display.x})
        self._look, self._group_by, self._display = look, group_by, display
        self.on_msg(self._received)

    def _received(self, _widget: Any, message: Any, _buffers: Any) -> None:
        match message:
            case {"type": "ask", "window": window, "known": list(known), "x": x} if x in AXES:
                span, by = (window[0], window[1]) if window else None, self._group_by
                frame, points = frame_of(
                    *self._look(), span, known, group_by=by, display=self._display, axes=[x]
                )
                frame |= {"view": message["view"], "number": 0, "answer": True, "asked": [x, span]}
                self.send(legible(frame), [points] if points else [])
