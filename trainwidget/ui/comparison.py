"""A comparison's frames, and its widget. A page asks for each frame, and says what it has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import cycle
from typing import Any

from ..core.display import AXES, Display
from ..core.present.axes import STEPS, Window, scale_of
from ..core.present.charts import COLORS, DASHES, PALETTE, Chart, Line, charts_of, unknown_series
from ..core.present.curves import mean_curve
from ..core.present.table import Look, Table, config_text
from ..core.present.text import value_text
from ..core.present.thinning import BUCKETS
from ..core.record import Record
from . import bundle, curves
from .curves import Frame, Piece
from .kit import PicturedWidget

STYLES = ("dashboard", "panes", "controls", "charts", "comparison")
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
) -> tuple[Frame, list[Piece]]:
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
    most = curves.points_each(lengths, MAX_POINTS)
    stale = [i for i, version in enumerate(versions) if list(known[i : i + 1]) != [version]]
    draw = _group_pieces if group_by else _run_pieces
    pieces = [piece for i in stale for piece in draw(rows[i], str(i), lines, window, most, axes)]
    undrawn = unknown_series(names, display.charts)
    if not undrawn and len(names) > len(lines):
        undrawn = f"{len(names) - len(lines):,} more series are in each run's history."
    named = [(str(i), run) for i, row in enumerate(rows) for run in row]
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
        "wild": curves.wild_curves(named, lines),
        "undrawn": undrawn,
        "skipped": list(skipped.values()),
        "live": not all(record.ended for record in records.values()),
        "versions": versions,
        "stale": stale,
        "curves": [],  # unless there are pieces
    }
    return frame, pieces


def _run_pieces(
    runs: list[Record], row: str, lines: list[Line], window: Window, most: int, axes: Sequence[str]
) -> list[Piece]:
    (run,) = runs
    scales = {x: scale_of(run, x) for x in axes}
    span = (scales[axes[0]] or STEPS).steps_in(window)
    pieces = curves.whole_curves(run, row, lines, span, most)
    return pieces + curves.scale_pieces(scales, f"{row}//")


def _group_pieces(
    runs: list[Record], row: str, lines: list[Line], window: Window, most: int, axes: Sequence[str]
) -> list[Piece]:
    """A group's means and bands. Each axis has its own, since the runs align differently on it."""
    pieces, most = [], min(max(most, 4), BUCKETS)
    for x in axes:
        scaled = [(run, scale_of(run, x)) for run in runs]
        for line in lines:
            if curve := mean_curve(scaled, line, window, most):
                band = {"@low": curve.low, "@high": curve.high} if len(runs) > 1 else {}
                for part, (raw, smooth) in {"": curve.mean, **band}.items():
                    name = f"{row}@{x}//{line.name}{part}"
                    pieces.append(curves.piece_of(name, curve.places, raw, smooth))
        pieces += curves.scale_pieces({x: STEPS}, f"{row}@{x}//")
    return pieces


def _columns(table: Table) -> list[str]:
    """The figures, the config values that differ, the status and last the date."""
    all_train = all(row.get("trainable") == row.get("parameters") for row in table.rows.values())
    differing = [name for name in table.differing if name != "trainable" or not all_train]
    columns = [*table.figures, *differing, *sorted(table.status, key=lambda name: name == "state")]
    return sorted(columns, key=lambda name: name == "date")


def _charts(names: list[str], display: Display) -> list[Chart]:
    """A chart for each series, since colour tells the runs apart. Chosen ones differ by dashes."""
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
    """A row's cells, each as its text and the number that it sorts by."""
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


class ComparisonWidget(PicturedWidget):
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
                frame, pieces = frame_of(
                    *self._look(), span, known, group_by=by, display=self._display, axes=[x]
                )
                frame |= {"view": message["view"], "number": 0, "answer": True, "asked": [x, span]}
                self.send(*curves.packed(frame, pieces))
