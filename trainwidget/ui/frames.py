"""A frame: all that has changed since a page's last one. ``js/types.d.ts`` has its shape."""

import json
import math
import time
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np

from ..core.facts import Scene
from ..core.history import HIDDEN, EpochRow, Series, epoch_count, epochs_since
from ..core.journal import Event
from ..core.present import charts, text
from ..core.present.axes import Window
from ..core.present.thinning import smoothed_end
from ..core.record import Record
from ..core.replay import as_code
from ..core.samples.store import Sample
from . import going_back, status
from .curves import Curves, Frame, Overlay, Piece

PANES = ("Epochs", "Output", "More", "Branches", "System")  # those that cost something to fill
MAX_EVENTS = 2000
MAX_EPOCHS = 500
# Between two samples, however often they are logged: one that flickers cannot be read.
SAMPLE_SECONDS = 0.4


class Framer:
    """Makes the frames for one page, and remembers what that has been sent."""

    def __init__(self, record: Record) -> None:
        self.window: Window = None  # the page's zoom
        self.axes = ["step"]  # the page's horizontal one, or for a saved page all of them
        self.panes: Collection[object] = ()  # the open ones
        self.samples = SampleCards(record)
        self._record = record
        self._curves, self._overlay = Curves(record), Overlay(record)
        self._frame: Frame = {}
        self._known: dict[str, Any] = {}
        self._charts: list[charts.Chart] = []
        self._lines: list[charts.Line] = []
        self._scenes: dict[int, Scene] = {}
        self._rolled_back: list[tuple[int, int]] = []
        # How far each has been read. A branch replaces the journal and the history.
        self._events: tuple[object, int] = (None, 0)
        self._epochs: tuple[object, int] = (None, 0)
        self._output = 0

    def next_frame(self, halting: str = "") -> tuple[Frame, list[Piece]]:
        """The frame and its curves. Both are empty if nothing is new."""
        self._frame = {}
        self._add_status()
        self._update(halting=halting, **going_back.frame_fields(self._record))
        self._add_marks()
        self._add_events()
        self._add_scenes()
        if cards := self.samples.changes():
            self._frame["samples"] = cards
        self._add_panes()
        pieces = self._add_curves()
        self._add_latest()
        return self._frame, pieces

    def _has_changed(self, key: str, value: Any) -> bool:
        """Whether ``value`` differs from the last one under that key."""
        has_changed = key not in self._known or self._known[key] != value
        self._known[key] = value
        return has_changed

    def _update(self, **values: Any) -> None:
        """Put those in the frame that the page does not have yet."""
        for key, value in values.items():
            if self._has_changed(key, value):
                self._frame[key] = value

    def _add_status(self) -> None:
        record = self._record
        # Read first: all that came before the state is then in this frame too.
        state, bands = record.state, charts.bands_of(record)
        self._update(
            state=state,
            step=record.progress.step,
            position=status.position_text(record),
            pace=status.pace_text(record, bands),
            notice=record.notice.text if record.notice else "",
            reopen=f"tw.open_run({str(record.folder)!r})" if record.folder else "",
            hasEpochs=record.has_epochs,
            printed=record.output.written,
        )
        if self._has_changed("plan", (record.plan, bands, state)):
            self._frame["bands"] = [asdict(band) for band in bands]
            self._frame["phases"] = status.phase_bar(record, bands)

    def _add_marks(self) -> None:
        """What the charts show beside the curves: the best point, the planned rate and a sweep."""
        record, frame = self._record, self._frame
        best, sweep = record.best, record.sweep
        history, monitor = record.history, record.monitor
        validated = history[monitor] if monitor in history and "train/" not in monitor else None
        if self._has_changed("best", (best, len(validated or ()))):
            # A trial's validation is on the curve, but does not count: a replay would lack it.
            values = validated.values.tolist() if validated else []
            frame["best"] = best and vars(best) | {
                "name": monitor,
                "value": _finite(best.value),
                "beaten": any(record.beats(value, best.value) for value in values),
            }
        ahead = () if record.ended else record.lr_ahead
        if self._has_changed("ahead", ahead):
            frame["ahead"] = [point for point in ahead if math.isfinite(point[1])]
        if self._has_changed("sweep", sweep):
            frame["sweep"] = sweep and vars(sweep) | {"losses": list(map(_finite, sweep.losses))}
        self._update(peakShare=float(f"{_share_of_peak(record):.3g}") if sweep else 1)

    def _add_events(self) -> None:
        record = self._record
        events, (known, read) = record.events, self._events
        if reset := events is not known:
            read, self._rolled_back = 0, []
        fresh = events[read:]
        self._events = (events, read + len(fresh))
        if reset or fresh:
            self._frame["events"] = {"reset": reset, "rows": [*map(_event, fresh[-MAX_EVENTS:])]}
            self._rolled_back = self._rolled_back + charts.taken_back(fresh)
        ghosts = [(each.history, each.name, each.number) for each in charts.ghosts_of(record)]
        if self._has_changed("branches drawn", ghosts) or reset:
            self._update(ghosts=going_back.ghosts(record))

    def _add_scenes(self) -> None:
        """The views that have been drawn again, less a backdrop that the page has."""
        for index, scene in enumerate(self._record.views):
            sent, self._scenes[index] = self._scenes.get(index), scene
            if sent is not scene:
                fields = vars(scene) | {"index": index}
                if sent is not None and sent.backdrop is scene.backdrop:
                    del fields["backdrop"]
                self._frame.setdefault("scenes", []).append(fields)

    def _add_panes(self) -> None:
        record, frame = self._record, self._frame
        if "Epochs" in self.panes:
            history, (known, sent) = record.history, self._epochs
            reset = history is not known
            start = max(0 if reset else sent, epoch_count(history) - MAX_EPOCHS)
            rows = epochs_since(history, start)
            if reset or rows:
                self._epochs = (history, start + len(rows))
                frame["epochs"] = {"reset": reset, "rows": list(map(_epoch, rows))}
        if "Output" in self.panes:
            printed, self._output = record.output.since(self._output)
            if printed:
                frame["output"] = printed
        if "System" in self.panes:
            self._update(system=record.system)
        if "Branches" in self.panes:
            self._update(branches=going_back.branch_rows(record))
        if "More" in self.panes:
            self._update(facts=status.facts(record))
            if self._has_changed("journal", (record.history, len(record.events))):
                frame["code"] = as_code(record.events[:])

    def _add_curves(self) -> list[Piece]:
        record, window = self._record, self.window
        names = charts.names_of(record) or ["train/loss", "lr"]
        if self._has_changed("names", (names, self._overlay.names())):
            self._charts = charts.charts_of(names, record.display.reference, record.display.charts)
            self._lines = [line for chart in self._charts for line in chart.lines]
            self._frame["charts"] = [asdict(chart) for chart in self._overlay.add_to(self._charts)]
        if self._has_changed("missing", (names, record.ended, record.progress.epoch, record.best)):
            self._update(undrawn=charts.undrawn_text(record, names, self._charts))
        reset, pieces = self._curves.changes(self._lines, window, self.axes, self._rolled_back)
        pieces += self._overlay.changes(self._lines, window, self.axes, reset=reset)
        self._update(wild=self._overlay.wild)
        if reset:
            self._frame["window"] = window
        return pieces

    def _add_latest(self) -> None:
        """The numbers above the charts, where they are not the ends of the page's curves."""
        record, latest = self._record, {}
        for line in self._lines if self.window else ():
            if series := record.history.get(line.name):
                latest[line.name] = self._last_value(series, line)
        if record.state == "paused":  # the rates of the next step
            latest["lr"] = (record.lr, record.lr)
            for knob in (knob for knob in record.knobs if knob.kind == "rate"):
                latest[knob.name] = (float(knob.value), float(knob.value))
        # As text, because JSON has no NaN or infinity.
        self._update(latest={name: [*map(json.dumps, pair)] for name, pair in latest.items()})

    def _last_value(self, series: Series, line: charts.Line) -> tuple[float, float]:
        """A curve's last value, as it is and smoothed. One that was rolled back does not count."""
        start, end = self._rolled_back[-1] if self._rolled_back else (0, 0)
        if start < series.steps[-1] <= end:
            kept = series.values[: np.searchsorted(series.steps, start, "right")]
            last = float(kept[-1]) if len(kept) else math.nan
            return last, last
        last = float(series.values[-1])
        return last, smoothed_end(series, self._rolled_back) if line.noisy else last


class SampleCards:
    """A card for each name of samples: its steps, and the one sample that the page shows."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._picks: dict[str, Any] = {}
        self._seen: object = None
        self._due = 0.0
        self._sent: dict[str, tuple[list[int], Sample]] = {}

    def pick(self, steps: Any) -> None:
        """Take the step that the page wants for each name. Without one, it gets the latest."""
        steps = steps if isinstance(steps, dict) else {}
        if steps != self._picks:
            self._picks, self._seen, self._due = steps, None, 0.0

    def changes(self) -> list[dict[str, Any]]:
        record, now = self._record, time.monotonic()
        if record.state == "running" and now < self._due:
            return []
        curves, kept = record.history, record.samples.kept
        seen = curves, kept, [len(curves.get(HIDDEN + name, ())) for name in kept]
        if seen == self._seen:
            return []
        self._seen, self._due, shown = seen, now + SAMPLE_SECONDS, record.samples.on(curves)
        gone = [name for name in self._sent if name not in shown]
        self._sent = {name: sent for name, sent in self._sent.items() if name in shown}
        cards = [self._card(name, samples) for name, samples in shown.items()]
        return [{"name": name, "steps": []} for name in gone] + [card for card in cards if card]

    def _card(self, name: str, samples: list[Sample]) -> dict[str, Any] | None:
        pick, steps = self._picks.get(name), [each.step for each in samples]
        sample = samples[-1]
        if isinstance(pick, int):  # it may have been thinned out, or left on another branch
            sample = min(samples, key=lambda each: abs(each.step - pick))
        before = self._sent.get(name)
        if before == (steps, sample):
            return None
        card: dict[str, Any] = {"name": name, "steps": steps}
        if not before or before[1] != sample:
            if (content := sample.as_text()) is None:
                return None
            card["shown"] = {"step": sample.step, sample.kind: content}
        self._sent[name] = steps, sample
        return card


def _finite(number: float) -> float | None:
    """JSON has no NaN or infinity."""
    return number if math.isfinite(number) else None


def _event(event: Event) -> dict[str, Any]:
    mark = charts.mark_of(event)
    return {
        "step": event["step"],
        "text": text.event_text(event),
        "kind": event["kind"],
        "source": event["source"],
        "mark": mark,
        "to": event["to"] if event["kind"] == "roll_back" else None,
        "symbol": charts.SYMBOLS[mark] if mark else "",
    }


def _epoch(row: EpochRow) -> dict[str, Any]:
    cells = {"phase": row["phase"], "step": f"{row['step']:,}", **text.value_texts(row)}
    return {"epoch": row["epoch"], "cells": {**cells, "seconds": f"{row['seconds']:.2f}"}}


def _share_of_peak(record: Record) -> float:
    """The present rate, as a share of the highest that the schedule will reach."""
    step = record.progress.step
    peak = max((rate for at, rate in record.lr_ahead if at > step), default=0.0)
    return record.lr / peak if peak > record.lr > 0 else 1
