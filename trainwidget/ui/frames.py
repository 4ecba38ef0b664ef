"""A frame: all that has changed since a view's last one. ``js/types.d.ts`` has its shape."""

import json
import math
from dataclasses import asdict
from typing import Any

from ..core.history import EpochRow, epoch_count, epochs_since
from ..core.journal import Event
from ..core.present import text
from ..core.present.axes import Window
from ..core.present.charts import (
    SYMBOLS,
    Chart,
    bands_of,
    charts_of,
    ghosts_of,
    mark_of,
    names_of,
    undrawn_text,
)
from ..core.record import Record
from ..core.replay import as_code
from . import going_back, status
from .curves import Curves
from .samples import Samples
from .sharing.overlay import Overlay
from .views import Scenes

Frame = dict[str, Any]

MAX_EVENTS = 2000
MAX_EPOCHS = 500


class Framer:
    """Remembers what one view has been sent."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._curves, self._scenes = Curves(), Scenes(record)
        self.samples = Samples(record)
        self.axes = ["step"]  # the view's own, or for a saved page all of them
        self._overlay = Overlay(record)
        self._sources: dict[str, Any] = {}
        self._charts: list[Chart] = []
        self._events: tuple[list[Event] | None, int] = (None, 0)
        self._epochs: tuple[object, int] = (None, 0)
        self._output = 0

    def news(self, window: Window, pane: str | None, halting: str) -> tuple[Frame, bytes]:
        """The frame and its points. Both are empty if nothing is new."""
        frame: Frame = {}
        self._add_status(frame)
        self._put(frame, "halting", halting)
        self._add_overlays(frame)
        for key, value in going_back.news(self._record, pane).items():
            self._put(frame, key, value)
        self._add_events(frame)
        if scenes := self._scenes.news():
            frame["scenes"] = scenes
        if samples := self.samples.news():
            frame["samples"] = samples
        if pane == "Epochs":
            self._add_epochs(frame)
        elif pane == "Output":
            self._add_output(frame)
        elif pane == "System":
            self._put(frame, "system", self._record.system)
        elif pane == "More":
            self._add_more(frame)
        points = self._add_curves(frame, window)
        self._add_latest(frame, window)
        return frame, points

    def _is_new(self, key: str, source: Any) -> bool:
        is_new = key not in self._sources or self._sources[key] != source
        self._sources[key] = source
        return is_new

    def _put(self, frame: Frame, key: str, value: Any) -> None:
        if self._is_new(key, value):
            frame[key] = value

    def _add_status(self, frame: Frame) -> None:
        record = self._record
        # Read first: all that came before the state is then in this frame too.
        state, bands = record.state, bands_of(record)
        self._put(frame, "state", state)
        self._put(frame, "step", record.progress.step)
        self._put(frame, "position", status.position_text(record))
        self._put(frame, "pace", status.pace_text(record, bands))
        self._put(frame, "notice", record.notice.text if record.notice else "")
        self._put(frame, "reopen", f"tw.open_run({str(record.folder)!r})" if record.folder else "")
        self._put(frame, "hasEpochs", record.has_epochs)
        self._put(frame, "printed", record.output.written)
        if self._is_new("plan", (record.plan, bands, state)):
            frame["bands"] = [asdict(band) for band in bands]
            frame["phases"] = status.phase_bar(record, bands)

    def _add_overlays(self, frame: Frame) -> None:
        record = self._record
        best, sweep, commands = record.best, record.sweep, record.commands
        validated = record.history.get(record.monitor) if "train/" not in record.monitor else None
        if self._is_new("best", (best, len(validated or ()))):
            # A trial's validation is on the curve, but does not count: a replay would lack it.
            values = validated.values.tolist() if validated else []
            beaten = best and any(record.beats(x, best.value) for x in values)
            own = {"name": record.monitor, "beaten": beaten}
            frame["best"] = best and own | _finite(asdict(best))
        ahead = () if record.ended else record.lr_ahead
        if self._is_new("ahead", ahead):
            frame["ahead"] = [point for point in ahead if math.isfinite(point[1])]
        self._put(frame, "earliest", record.earliest)
        kinds = [kind for kind in ("rewind", "set_lr") if going_back.has(record, kind)]
        self._put(frame, "obstacles", {kind: commands[kind] for kind in kinds})
        self._put(frame, "peakShare", float(f"{_share_of_peak(record):.3g}") if sweep else 1)
        if self._is_new("sweep", sweep):
            frame["sweep"] = sweep and {
                "step": sweep.step,
                "lr": sweep.lr,
                "rates": sweep.rates,
                "losses": [loss if math.isfinite(loss) else None for loss in sweep.losses],
            }

    def _add_events(self, frame: Frame) -> None:
        events, (known, sent) = self._record.events, self._events
        count, reset = len(events), events is not known
        if (
            self._is_new(
                "branches seen",
                [(each.history, each.name, each.number) for each in ghosts_of(self._record)],
            )
            or reset
        ):
            self._put(frame, "ghosts", going_back.ghosts(self._record))
        if reset or count != sent:
            self._events = (events, count)
            start = max(0 if reset else sent, count - MAX_EVENTS)
            frame["events"] = {"reset": reset, "rows": list(map(_event, events[start:count]))}

    def _add_epochs(self, frame: Frame) -> None:
        history, (known, sent) = self._record.history, self._epochs
        reset = history is not known
        start = max(0 if reset else sent, epoch_count(history) - MAX_EPOCHS)
        rows = epochs_since(history, start)
        if reset or rows:
            self._epochs = (history, start + len(rows))
            frame["epochs"] = {"reset": reset, "rows": list(map(_epoch, rows))}

    def _add_output(self, frame: Frame) -> None:
        printed, self._output = self._record.output.since(self._output)
        if printed:
            frame["output"] = printed

    def _add_more(self, frame: Frame) -> None:
        self._put(frame, "facts", status.facts(self._record))
        events = self._record.events
        if self._is_new("journal", (self._record.history, len(events))):
            frame["code"] = as_code(events[:])

    def _add_latest(self, frame: Frame, window: Window) -> None:
        """The numbers above the charts, where they are not the ends of the view's curves."""
        record, history = self._record, self._record.history
        lines = [line for chart in self._charts for line in chart.lines] if window else []
        lines = [line for line in lines if len(history.get(line.name, ()))]
        latest = {line.name: self._curves.last_of(history, line) for line in lines}
        if record.state == "paused":  # the rates of the next step
            latest["lr"] = (record.lr, record.lr)
            for knob in (knob for knob in record.knobs if knob.kind == "rate"):
                latest[knob.name] = (float(knob.value), float(knob.value))
        # As text, because JSON has no NaN or infinity.
        self._put(frame, "latest", {name: [*map(json.dumps, v)] for name, v in latest.items()})

    def _add_curves(self, frame: Frame, window: Window) -> bytes:
        record = self._record
        names = names_of(record) or ["train/loss", "lr"]
        if self._is_new("names", (names, self._overlay.names())):
            self._charts = charts_of(names, record.display.reference, record.display.charts)
            frame["charts"] = [asdict(chart) for chart in self._overlay.laid_under(self._charts)]
        if self._is_new("missing", (names, record.ended, record.progress.epoch, record.best)):
            self._put(frame, "undrawn", undrawn_text(record, names, self._charts))
        reset, pieces = self._curves.news(record, self._charts, window, self.axes)
        pieces += self._overlay.news(window, self.axes, reset=reset)
        self._put(frame, "wild", self._overlay.wild)
        if reset:
            frame["window"] = window
        if pieces:
            frame["curves"] = [header for header, _ in pieces]
        # Binary, because JSON has no NaN or infinity.
        return b"".join(numbers for _, numbers in pieces)


def _finite(numbers: dict[str, Any]) -> dict[str, Any]:
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


def _event(event: Event) -> dict[str, Any]:
    mark = mark_of(event)
    return {
        "step": event["step"],
        "text": text.event_text(event),
        "kind": event["kind"],
        "source": event["source"],
        "mark": mark,
        "to": event["to"] if event["kind"] == "roll_back" else None,
        "symbol": SYMBOLS[mark] if mark else "",
    }


def _epoch(row: EpochRow) -> dict[str, Any]:
    cells = {"phase": row["phase"], "step": f"{row['step']:,}"}
    for name, value in text.shown_values(row)[0].items():
        cells[name] = text.value_text(name, value)
    return {"epoch": row["epoch"], "cells": {**cells, "seconds": f"{row['seconds']:.2f}"}}


def _share_of_peak(record: Record) -> float:
    """The present rate, as a share of the highest that the schedule will reach."""
    step = record.progress.step
    peak = max((rate for at, rate in record.lr_ahead if at > step), default=0.0)
    return record.lr / peak if peak > record.lr > 0 else 1
