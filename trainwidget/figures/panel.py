"""One chart on its axes."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from ..core.facts import Branch
from ..core.history import History, Values
from ..core.present import charts
from ..core.present.axes import STEPS, Scale, scale_of
from ..core.present.charts import Chart, Line
from ..core.present.groups import mean_curve
from ..core.present.text import rate_text, value_text
from ..core.present.thinning import Thinner
from ..core.record import Record
from ..core.run import record_of

INK, MUTED, FAINT, ALARM = "#222222", "#666666", "#dddddd", "#c62828"
MARKERS = {"change": "D", "back": "<", "alarm": "X"}
RUN_MARKERS = "os^vDP"
MAX_DOTS = 60
_TIME_UNITS = (("h", 3600), ("min", 60), ("s", 1))
LINE_POINTS = 12  # the height of a line of small type
_LETTER_POINTS = 4.9  # and a generous width for one of its letters

# matplotlib's own font has no Chinese, Japanese or Korean. These come with common systems.
_WIDE_FONTS = {"Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"}
_FONTS = [*rcParams["font.family"], *sorted(_WIDE_FONTS & set(fontManager.get_font_names()))]
# For every text that may hold a user's words.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False, "fontfamily": _FONTS}


class Horizontal:
    """The axis that a figure's charts share. Time is in the unit that suits its ``end``."""

    def __init__(self, records: Sequence[Record], x: str) -> None:
        self._x, self._unit, self.label = x, 1, x
        ends = [(self.scale(each), each.progress.step, each.history) for each in records]
        for record in records:
            ends += [(self.scale(record, b.whole), 0, b.history) for b in charts.ghosts_of(record)]
        places = [own.at(max(step, charts.last_step(curves))) for own, step, curves in ends if own]
        self.end = float(max(places, default=0)) or 1.0
        if x == "time":
            name, self._unit = next(u for u in _TIME_UNITS if self.end >= 3 * u[1] or u[1] == 1)
            self.label, self.end = f"time of training ({name})", self.end / self._unit

    def scale(self, record: Record, branch: History | None = None) -> Scale | None:
        scale = scale_of(record, self._x, branch)
        return scale and Scale(scale.steps, scale.places / self._unit)


class Panel:
    """Over the plot stand the phases' names, the legend and the title, so none covers a curve."""

    def __init__(
        self, axes: Axes, chart: Chart, across: Horizontal, *, log: bool, smooth: bool
    ) -> None:
        self._across = across
        self._axes, self._chart, self._log, self._smooth = axes, chart, log, smooth
        self._lift = 5  # the points from the plot's top to the legend
        self._curves: list[tuple[Any, Values, str]] = []
        self._drawn: list[tuple[Any, Values]] = []
        self._ranged: list[Values] = []  # the values that set the range
        self._wild: set[History] = set()
        self._ghosts: list[Values] = []
        self._headrooms: list[float] = []
        self._taken_back: list[tuple[int, int]] = []
        self._legend: list[tuple[Any, str]] = []

    def draw_alone(self, record: Record, *, name_phases: bool) -> None:
        scale = self._across.scale(record) or STEPS
        self._bands(record, scale, name_phases)
        keys = [*self._ghosts_of(record), *self._shade_taken_back(record, scale)]
        others = {name: record_of(run) for name, run in record.compared.items()}
        self._wild = self._blown_up([record, *others.values()]) - {record.history}
        for (name, other), color in zip(others.items(), cycle(charts.UNDER_COLORS)):
            for line in self._chart.lines:
                self._line(other, line, f"{name} {line.label}".strip(), color, "")
        for line in self._chart.lines:
            self._line(record, line, line.label, line.color, "o")
        # They are named once, where there is most room.
        if self._chart.strip or (name_phases and "lr" not in charts.names_of(record)):
            self._legend += keys
        self._marks(record, scale)
        self._best(record, scale, named=True)

    def draw_together(self, rows: Sequence[tuple[str, Sequence[Record]]]) -> None:
        self._wild = self._blown_up([record for _, runs in rows for record in runs])
        names = [name for name, _ in rows]
        for index, (given, runs) in enumerate(rows):
            name = given if names.count(given) == 1 else f"{given} {index + 1}"
            color = charts.COLORS[index % len(charts.COLORS)]
            marker = RUN_MARKERS[index % len(RUN_MARKERS)]
            for line in self._chart.lines:
                label = f"{name} {line.label}".strip()
                if len(runs) > 1:
                    self._mean(runs, line, label, color, marker)
                else:
                    self._line(runs[0], line, label, color, marker)
            if len(runs) == 1 and (scale := self._across.scale(runs[0])):
                self._marks(runs[0], scale, color)
                self._best(runs[0], scale, named=False)

    def _blown_up(self, records: Sequence[Record]) -> set[History]:
        histories = [] if self._log else [record.history for record in records]
        return {
            each for line in self._chart.lines for each in charts.blown_up(histories, line.name)
        }

    def _points(
        self, history: History, line: Line, taken_back: list[tuple[int, int]], lead: int = 0
    ) -> tuple[Any, Values, Values]:
        series = history[line.name]
        at = Thinner().pick(series.values, 0, len(series))
        steps, raw, smooth = charts.points_at(series, line, at, taken_back, lead)
        return steps, raw, smooth if self._smooth else raw

    def _line(self, record: Record, line: Line, label: str, color: str, marker: str) -> None:
        history, scale = record.history, self._across.scale(record)
        if line.name not in history or not scale:
            return
        steps, raw, calm = self._points(history, line, charts.taken_back(record.events[:]))
        if calm is not raw and marker:
            self._axes.plot(scale.at(steps), raw, color=color, alpha=0.2, linewidth=0.7)
        self._ranged += [] if history in self._wild else [self._standing(steps, raw)]
        self._stroke(scale.at(steps), raw, calm, line, label, color, marker)

    def _mean(
        self, runs: Sequence[Record], line: Line, label: str, color: str, marker: str
    ) -> None:
        if curve := mean_curve([(run, self._across.scale(run)) for run in runs], line):
            places, mean, spread = (
                curve[0],
                curve[1][int(self._smooth)],
                curve[2][int(self._smooth)],
            )
            with np.errstate(all="ignore"):
                low, high = mean - spread, mean + spread
            self._axes.fill_between(places, low, high, color=color, alpha=0.15, linewidth=0)
            self._ranged += [] if any(run.history in self._wild for run in runs) else [low, high]
            self._stroke(places, mean, mean, line, label, color, marker)

    def _stroke(
        self, steps: Any, raw: Values, calm: Values, line: Line, label: str, color: str, marker: str
    ) -> None:
        dotted = (line.dots and len(steps) <= MAX_DOTS) or len(steps) == 1
        drawn = self._plot(steps, calm, line, color, marker if dotted else "", lw=1.5, ms=3.5)
        self._curves.append((steps, raw, color))
        if len(steps):
            self._drawn.append((steps, calm))
        self._legend += [(drawn, label)] if label else []

    def _ghosts_of(self, record: Record) -> Iterator[tuple[Any, str]]:
        for branch in charts.ghosts_of(record):
            for line in self._chart.lines:
                if line.name in branch.history:
                    self._ghost(branch, record, line)
            yield Line2D([], [], color=charts.color_of(branch), linewidth=1), branch.name

    def _ghost(self, branch: Branch, record: Record, line: Line) -> None:
        ghost, scale = branch.history, self._across.scale(record, branch.whole)
        lead = charts.lead_of(ghost, record.history, line.name)
        steps, _, calm = self._points(ghost, line, self._taken_back, lead)
        self._ghosts.append(calm)
        self._headrooms.append(charts.headroom_of(branch, record))
        places = (scale or self._across.scale(record) or STEPS).at(steps)
        marker, above = "o" if len(steps) == 1 else "", 1.9 if self._chart.strip else 2.1
        style = {"alpha": 0.8, "zorder": above, "lw": 1, "ms": 2.5}  # curves are at 2
        self._plot(places, calm, line, charts.color_of(branch), marker, **style)

    def _plot(self, x: Any, y: Values, line: Line, color: str, marker: str, **style: Any) -> Any:
        style["linestyle"] = (0, line.dash) if line.dash else "-"
        style["drawstyle"] = "steps-pre" if self._chart.strip else "default"
        return self._axes.plot(x, y, color=color, marker=marker, **style)[0]

    def _shade_taken_back(self, record: Record, scale: Scale) -> list[tuple[Any, str]]:
        self._taken_back = charts.taken_back(record.events[:])
        style: dict[str, Any] = {"color": ALARM, "alpha": 0.1, "linewidth": 0, "zorder": 0}
        shades = [self._axes.axvspan(*scale.at(span), **style) for span in self._taken_back]
        return [(shade, "rolled back") for shade in shades[:1]]

    def _standing(self, steps: Any, values: Values) -> Values:
        """Without what was rolled back, which is often a blow-up."""
        kept = np.ones(len(steps), bool)
        for start, end in self._taken_back:
            kept &= (steps <= start) | (steps > end)
        return values[kept] if kept.any() else values

    def _bands(self, record: Record, scale: Scale, named: bool) -> None:
        reach = self._across.end
        self._lift += LINE_POINTS * (len(record.plan) > 1 and not self._chart.strip)
        bands = [band for band in charts.bands_of(record) if scale.at(band.start) < reach]
        for index, band in enumerate(bands if len(record.plan) > 1 else []):
            start = scale.at(band.start)
            end = reach if band.end is None else min(scale.at(band.end), reach)
            if index % 2:
                self._axes.axvspan(start, end, color="#f2f2f2", linewidth=0, zorder=0)
            if named and (letters := int(50 * (end - start) / reach)) > 1:
                name = band.name if len(band.name) <= letters else band.name[: letters - 1] + "…"
                self._note(name, (start, 1), self._axes.get_xaxis_transform(), (3, 5))

    def _note(self, text: str, at: tuple[float, float], axis: Any, offset: tuple[int, int]) -> None:
        style = {**PLAIN, "fontsize": 8, "color": MUTED, "ha": "right" if offset[0] < 0 else "left"}
        style["bbox"] = {"facecolor": "white", "alpha": 0.8, "linewidth": 0, "pad": 0.5}
        self._axes.annotate(
            text, at, offset, xycoords=axis, textcoords="offset points", **style
        ).set_in_layout(False)

    def _on_edge(self, steps: Any, height: Any, marker: Any, color: str) -> None:
        if len(steps):
            self._axes.plot(
                steps,
                np.full(len(steps), height),
                linestyle="",
                marker=marker,
                markersize=4.5,
                color=color,
                transform=self._axes.get_xaxis_transform(),
                clip_on=False,
                in_layout=False,
            )

    def _marks(self, record: Record, scale: Scale, color: str = MUTED) -> None:
        steps: dict[str | None, set[int]] = {}
        for event in record.events[:]:
            steps.setdefault(charts.mark_of(event), set()).add(event["step"])
        self._on_edge(scale.at([*steps.get("tick", ())]), 0, 2, color)  # 2 is an upward tick
        along = self._axes.get_xaxis_transform()
        placed: list[tuple[float, float]] = []
        close, row = self._across.end / 60, 0.2 if self._chart.strip else 0.04
        for kind, marker in MARKERS.items():
            if at := sorted(scale.at([*steps.get(kind, ())])):
                ink = ALARM if kind == "alarm" else color
                self._axes.vlines(at, 0, 1, ink, "dotted", linewidth=0.8, transform=along)
                # A sign that would cover one of another kind stands above it.
                heights = [
                    max((under + row for x, under in placed if abs(x - step) <= close), default=0)
                    for step in at
                ]
                self._on_edge(at, heights, marker, ink)
                placed += zip(at, heights, strict=True)

    def _best(self, record: Record, scale: Scale, *, named: bool) -> None:
        if (best := record.best) and any(line.name == record.monitor for line in self._chart.lines):
            (star,) = self._axes.plot(
                scale.at(best.step),
                best.value,
                "*",
                markersize=11,
                color="#f5c518",
                mec=INK,
                mew=0.6,
            )
            star.set(clip_on=False, in_layout=False)
            if named:
                value = value_text(record.monitor, best.value)
                when = f"epoch {best.epoch}" if best.epoch else f"step {best.step:,}"
                self._legend.append((star, f"best: {value}, {when}"))

    def _legend_shape(self) -> tuple[int, int, bool]:
        """Its columns and rows, and whether the title has room beside it."""
        grid = self._axes.get_gridspec()
        assert grid is not None
        width = self._axes.figure.bbox.width * 72 / self._axes.figure.dpi
        width = width / (1 if self._chart.strip else grid.ncols) - 45
        entries = [30 + _LETTER_POINTS * len(label) for _, label in self._legend]
        if sum(entries) <= width:
            return len(entries), 1, sum(entries) + 7 * len(self._chart.title) <= width
        rows = math.ceil(len(entries) / max(width // max(entries), 1))
        if len(entries) % len(self._chart.lines) == 0:  # keep each run's lines in one column
            rows += -rows % len(self._chart.lines)
        return math.ceil(len(entries) / rows), rows, False

    def title_height(self) -> float:
        """The points from the plot's top to a title that is clear of the legend."""
        _, rows, beside = self._legend_shape()
        return self._lift + 3 + (0 if beside else rows * LINE_POINTS)

    def finish(self, title_height: float) -> None:
        axes, chart = self._axes, self._chart
        for level in chart.levels.values():
            axes.axhline(level, color=MUTED, linewidth=0.8, linestyle=(0, (6, 3)))
        self._log = self._log and any((raw > 0).any() for _, raw, _ in self._curves)
        if self._log:
            axes.set_yscale("log", nonpositive="mask")
        axes.set_xlim(0, self._across.end * 1.01)
        self._fit_values()
        for name, level in chart.levels.items():
            self._name_level(name, level)
        label_axes(axes, chart, title_height)
        if self._legend:
            handles, labels = zip(*self._legend, strict=True)
            lifted = ScaledTranslation(0, self._lift / 72, axes.figure.dpi_scale_trans)
            legend = axes.legend(
                handles,
                ["x" * len(label) for label in labels],
                loc="lower right",
                bbox_to_anchor=(1, 1),
                bbox_transform=axes.transAxes + lifted,
                fontsize=8,
                ncols=self._legend_shape()[0],
                frameon=False,
                borderpad=0,
                borderaxespad=0,
                columnspacing=1,
                handletextpad=0.5,
            )
            legend.set_in_layout(False)
            # Set afterwards, since a legend drops labels that start with an underscore.
            for entry, label in zip(legend.get_texts(), labels, strict=True):
                entry.set(text=label, color=INK, **PLAIN)

    def _name_level(self, name: str, level: float) -> None:
        """At the end and on the side of its line where the fewest curves pass."""
        to_axes = self._axes.transData + self._axes.transAxes.inverted()
        height = to_axes.transform((0, level))[1]

        def crowd(place: tuple[int, int]) -> int:
            steps = self._across.end * (np.linspace(0, 0.25, 20) + 0.75 * place[0])
            passing = (np.interp(steps, *drawn) for drawn in self._drawn)
            heights = (to_axes.transform(np.column_stack([steps, y]))[:, 1] for y in passing)
            return sum(int((abs((y - height) * place[1] - 0.04) < 0.05).sum()) for y in heights)

        end, side = min([(1, 1), (0, 1), (1, -1), (0, -1)], key=crowd)
        offset = (-3 if end else 3, 3 if side > 0 else -10)
        self._note(name, (end, level), self._axes.get_yaxis_transform(), offset)

    def _fit_values(self) -> None:
        """Keep spikes from flattening the rest, and flag on the edge what is left out."""
        chart, axes = self._chart, self._axes
        levels = [np.array([level]) for level in chart.levels.values()]
        with np.errstate(all="ignore"):
            curves, ghosts = (
                [np.log10(curve) if self._log else curve for curve in each]
                for each in ([*(self._ranged or self._ghosts), *levels], self._ghosts)
            )
        limits = charts.calm_range(curves)
        if limits:
            # A ghost may stretch the axis, unless it was ruined and would flatten the curve.
            (low, high), spread = limits, limits[1] - limits[0]
            for ghost, room in zip(ghosts, self._headrooms, strict=True):
                if (span := charts.calm_range([ghost])) and span[1] <= high + room * spread:
                    least = span[0] if span[0] >= low - 2 * spread else low
                    limits = min(limits[0], least), max(limits[1], span[1])
        if chart.strip and limits:
            # All of the rates that were kept, whatever an abandoned branch was given.
            rates = np.concatenate([curve[np.isfinite(curve)] for curve in curves])
            least, most = float(rates.min()), float(rates.max())
            linear = (0, 1.1 * most or 1)
            axes.set_ylim((10 ** (least - 0.1), 10 ** (most + 0.1)) if self._log else linear)
        elif limits and limits[0] < limits[1] and not chart.percent:
            margin = (limits[1] - limits[0]) * 0.06
            low, high = limits[0] - margin, limits[1] + margin
            axes.set_ylim((10**low, 10**high) if self._log else (low, high))
        low, high = axes.get_ylim()
        for steps, raw, color in self._curves:
            finite = np.isfinite(raw)
            self._on_edge(steps[finite & (raw > high)], 1, "^", color)
            self._on_edge(steps[finite & (raw < low)], 0, "v", color)
            self._on_edge(steps[~finite], 1, "x", ALARM)


def label_axes(axes: Axes, chart: Chart, title_height: float) -> None:
    axes.set_title(
        chart.title, loc="left", pad=title_height, fontsize=10, color=INK, weight="bold", **PLAIN
    )
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.12g}"))
    low, high = axes.get_ylim()
    if axes.get_yscale() == "log" and high / low > 4:
        multiples = (1.0,) if high / low > (30 if chart.strip else 300) else (1.0, 3.0)
        axes.yaxis.set_major_locator(LogLocator(subs=multiples))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(3 if chart.strip else 7, steps=[1, 2, 5, 10]))
    percent = chart.percent and high <= 1.1

    def tick(value: float, _: object) -> str:
        if chart.strip:
            return rate_text(value)
        return f"{value * 100:.4g}%" if percent else f"{value:.6g}"

    axes.yaxis.set_major_formatter(FuncFormatter(tick))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.tick_params(which="both", labelsize=8, colors=MUTED, length=0, pad=5)
    axes.grid(axis="y", color=FAINT, linewidth=0.5)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color("#999999")
