"""A comparison's frames, and its widget. A page asks for each frame, and says what it has."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...core.present.charts import Chart, Line, charts_of
from ...core.present.legible import legible
from ...core.present.table import Table, config_text
from ...core.present.text import value_text
from ...core.record import Record
from .. import bundle
from ..curves import Window
from ..kit import Pictured
from ..views import PALETTE
from .sketches import share_of, sketch, wild_curves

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
) -> tuple[Frame, bytes]:
    """The table, and the curves of each run whose version is not the ``known`` one."""
    versions = [f"{id(record)}.{record.version}" for record in records.values()]
    runs = {str(index): record for index, record in enumerate(records.values())}
    table, histories = Table(records), [record.history for record in records.values()]
    names = list(dict.fromkeys(name for history in histories for name in history))
    drawn = _drawn(names)
    curves = [(i, h, line) for i, h in enumerate(histories) for _, line in drawn if line.name in h]
    most = share_of((len(history[line.name]) for _, history, line in curves), MAX_POINTS)
    stale = [i for i, version in enumerate(versions) if list(known[i : i + 1]) != [version]]
    pieces = [
        sketch(runs[str(i)], line, window, most, str(i)) for i, _, line in curves if i in stale
    ]
    columns = _columns(table)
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
        "series": [
            {"name": line.name, "percent": chart.percent, "strip": chart.strip, "dots": line.dots}
            for chart, line in drawn
        ],
        "wild": wild_curves(runs, [line for _, line in drawn]),
        "undrawn": len(names) - len(drawn),
        "skipped": list(skipped.values()),
        "live": not all(record.ended for record in records.values()),
        "versions": versions,
        "stale": stale,
        "curves": [header for header, _ in pieces],
    }
    return frame, b"".join(numbers for _, numbers in pieces)


def _columns(table: Table) -> list[str]:
    """What says least comes last, or not at all."""
    all_train = all(row.get("trainable") == row.get("parameters") for row in table.rows.values())
    differing = [name for name in table.differing if name != "trainable" or not all_train]
    return sorted([*table.figures, *differing, "step", "state"], key=lambda name: name == "date")


def _drawn(names: list[str]) -> list[tuple[Chart, Line]]:
    """Colour tells the runs apart, so each series has a chart of its own."""
    lines = [(chart, line) for chart in charts_of(names, {}) for line in chart.lines]
    strips = [each for each in lines if each[0].strip]
    return [each for each in lines if not each[0].strip][:MAX_CHARTS] + strips[:2]


def _first(table: Table, name: str) -> Any:
    return next(row[name] for row in table.rows.values() if name in row)


def _cells(table: Table, row: Mapping[str, Any], columns: list[str]) -> list[list[Any]]:
    """Each has its text, and the number that it sorts by."""
    cells = []
    for name in columns:
        value = row.get(name)
        is_figure = name in table.figures and value is not None
        text = value_text(name, row[name]) if is_figure else config_text(name, value)
        is_number = isinstance(value, int | float) and abs(value) < math.inf
        cells.append([text[:MAX_CELL], value if is_number else None])
    return cells


class ComparisonWidget(Pictured):
    _esm = bundle.script("comparison.js")
    _css = bundle.styles(*STYLES)

    def __init__(self, look: Look, picture_id: str) -> None:
        super().__init__(options={"pictureId": picture_id})
        self._look = look
        self.on_msg(self._received)

    def _received(self, _widget: Any, message: Any, _buffers: Any) -> None:
        match message:
            case {"type": "ask", "view": view, "window": window, "known": list(known)}:
                span = (window[0], window[1]) if window else None
                frame, points = frame_of(*self._look(), span, known)
                frame |= {"view": view, "number": 0, "answer": True, "span": window}
                self.send(legible(frame), [points] if points else [])
