"""Draws one chart on its matplotlib axes."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from ..core.history import History, Values
from ..core.present import charts
from ..core.present.axes import STEPS, Scale, scale_of
from ..core.present.charts import Chart, Line
from ..core.present.curves import blown_up, calm_range, curve_of, mean_curve
from ..core.present.text import rate_text, value_text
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


class _Drawn(NamedTuple):
    places: Values
    raw: Values
    shown: Values  # smoothed, if that is asked for
    color: str


class Horizontal:
    """The horizontal axis that a figure's charts share. Time is in a unit to suit its ``end``."""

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
    """One chart. Call ``draw_alone`` or ``draw_together``, and then ``finish``.

    The phases' names, the legend and the title stand above the plot, so that none covers a curve.
    """

    def __init__(
        self, axes: Axes, chart: Chart, across: Horizontal, *, log: bool, smooth: bool
    ) -> None:
        self._axes, self.chart, self._across = axes, chart, across
        self._log, self._smooth = log, smooth
        self._lift = 5  # the points from the plot's top to the legend
        self._curves: list[_Drawn] = []
        self._ranged: list[Values] = []  # the values that set the range
        self._wild: set[History] = set()  # the runs that blew up, and so do not set it
        self._ghosts: list[tuple[Values, float]] = []  # the other branches' values and headroom
        self._rolled_back: list[tuple[int, int]] = []
        self._legend: list[tuple[Any, str]] = []

    def draw_alone(self, record: Record, *, name_phases: bool) -> None:
        """One run with its phases and other branches, over any runs that it is compared with."""
        scale = self._across.scale(record) or STEPS
        self._rolled_back = charts.taken_back(record.events[:])
        self._bands(record, scale, name_phases)
        keys = self._draw_ghosts(record, scale)
        style: dict[str, Any] = {"color": ALARM, "alpha": 0.1, "linewidth": 0, "zorder": 0}
        shades = [self._axes.axvspan(*scale.at(span), **style) for span in self._rolled_back]
        keys += [(shade, "rolled back") for shade in shades[:1]]
        others = {name: record_of(run) for name, run in record.compared.items()}
        self._wild = self._blown_up([record, *others.values()]) - {record.history}
        for (name, other), color in zip(others.items(), cycle(charts.UNDER_COLORS)):
            for line in self.chart.lines:
                self._line(other, line.of_run(name, color), "")
        for line in self.chart.lines:
            self._line(record, line, "o")
        # The branches are named on one chart only, where there is most room.
        if self.chart.strip or (name_phases and "lr" not in charts.names_of(record)):
            self._legend += keys
        self._marks(record, scale)
        self._best(record, scale, named=True)

    def draw_together(self, rows: Sequence[tuple[str, Sequence[Record]]]) -> None:
        """Each named row in a colour of its own: a run, or the mean of several."""
        self._wild = self._blown_up([record for _, runs in rows for record in runs])
        names = [name for name, _ in rows]
        for index, (given, runs) in enumerate(rows):
            name = given if names.count(given) == 1 else f"{given} {index + 1}"
            color = charts.COLORS[index % len(charts.COLORS)]
            marker = RUN_MARKERS[index % len(RUN_MARKERS)]
            for line in self.chart.lines:
                if len(runs) > 1:
                    self._mean(runs, line.of_run(name, color), marker)
                else:
                    self._line(runs[0], line.of_run(name, color), marker)
            if len(runs) == 1 and (scale := self._across.scale(runs[0])):
                self._marks(runs[0], scale, color)
                self._best(runs[0], scale, named=False)

    def _blown_up(self, records: Sequence[Record]) -> set[History]:
        histories = [] if self._log else [record.history for record in records]
        return {each for line in self.chart.lines for each in blown_up(histories, line.name)}

    def _line(self, record: Record, line: Line, marker: str) -> None:
        """A run's curve. With a ``marker`` the raw values lie faintly under the smoothed ones."""
        history, scale = record.history, self._across.scale(record)
        if line.name not in history or not scale:
            return
        steps, raw, smooth = curve_of(history, line, None, charts.taken_back(record.events[:]))
        if self._smooth and line.noisy and marker:
            self._axes.plot(scale.at(steps), raw, color=line.color, alpha=0.2, linewidth=0.7)
        if history not in self._wild:
            kept = np.ones(len(steps), bool)
            for start, end in self._rolled_back:  # often a blow-up
                kept &= (steps <= start) | (steps > end)
            self._ranged.append(raw[kept] if kept.any() else raw)
        self._stroke(scale.at(steps), raw, smooth if self._smooth else raw, line, marker)

    def _mean(self, runs: Sequence[Record], line: Line, marker: str) -> None:
        if curve := mean_curve([(run, self._across.scale(run)) for run in runs], line):
            row = 1 if self._smooth else 0
            mean, low, high = curve.mean[row], curve.low[row], curve.high[row]
            self._axes.fill_between(curve.places, low, high, color=line.color, alpha=0.15, lw=0)
            if not any(run.history in self._wild for run in runs):
                self._ranged += [low, high]
            self._stroke(curve.places, mean, mean, line, marker)

    def _stroke(self, places: Values, raw: Values, shown: Values, line: Line, marker: str) -> None:
        dotted = (line.dots and len(places) <= MAX_DOTS) or len(places) == 1
        marker = marker if dotted else ""
        handle = self._plot(places, shown, line, line.color, marker, lw=1.5, ms=3.5)
        self._curves.append(_Drawn(places, raw, shown, line.color))
        if line.label:
            self._legend.append((handle, line.label))

    def _draw_ghosts(self, record: Record, scale: Scale) -> list[tuple[Any, str]]:
        """Draw the other branches, and return their entries for a legend."""
        keys: list[tuple[Any, str]] = []
        style = {"alpha": 0.8, "lw": 1, "ms": 2.5}
        style["zorder"] = 1.9 if self.chart.strip else 2.1  # the run's own curves are at 2
        for branch in charts.ghosts_of(record):
            own, color = self._across.scale(record, branch.whole) or scale, charts.color_of(branch)
            for line in (line for line in self.chart.lines if line.name in branch.history):
                steps, raw, smooth = curve_of(
                    branch.history, line, None, self._rolled_back, forked_from=record.history
                )
                shown = smooth if self._smooth else raw
                self._ghosts.append((shown, charts.headroom_of(branch, record)))
                marker = "o" if len(steps) == 1 else ""
                self._plot(own.at(steps), shown, line, color, marker, **style)
            keys.append((Line2D([], [], color=color, linewidth=1), branch.name))
        return keys

    def _plot(self, x: Any, y: Values, line: Line, color: str, marker: str, **style: Any) -> Any:
        style["linestyle"] = (0, line.dash) if line.dash else "-"
        style["drawstyle"] = "steps-pre" if self.chart.strip else "default"
        return self._axes.plot(x, y, color=color, marker=marker, **style)[0]

    def _bands(self, record: Record, scale: Scale, named: bool) -> None:
        """Shade every other phase, if there are several."""
        if len(record.plan) < 2:
            return
        if not self.chart.strip:
            self._lift += LINE_POINTS
        reach = self._across.end
        bands = [band for band in charts.bands_of(record) if scale.at(band.start) < reach]
        for index, band in enumerate(bands):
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

    def _on_edge(self, places: Any, height: Any, marker: Any, color: str) -> None:
        """Markers at a ``height`` that is 0 on the plot's bottom edge and 1 on its top."""
        if len(places):
            along, heights = self._axes.get_xaxis_transform(), np.full(len(places), height)
            (marks,) = self._axes.plot(places, heights, ls="", color=color, transform=along)
            marks.set(marker=marker, markersize=4.5, clip_on=False, in_layout=False)

    def _marks(self, record: Record, scale: Scale, color: str = MUTED) -> None:
        """Mark the journal's events along the bottom edge."""
        steps: dict[str | None, set[int]] = {}
        for event in record.events[:]:
            steps.setdefault(charts.mark_of(event), set()).add(event["step"])
        self._on_edge(scale.at([*steps.get("tick", ())]), 0, 2, color)  # 2 is an upward tick
        along = self._axes.get_xaxis_transform()
        placed: list[tuple[float, float]] = []
        close, row = self._across.end / 60, 0.2 if self.chart.strip else 0.04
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
        if (best := record.best) and any(line.name == record.monitor for line in self.chart.lines):
            (star,) = self._axes.plot(scale.at(best.step), best.value, "*", color="#f5c518")
            star.set(markersize=11, mec=INK, mew=0.6, clip_on=False, in_layout=False)
            if named:
                value = value_text(record.monitor, best.value)
                when = f"epoch {best.epoch}" if best.epoch else f"step {best.step:,}"
                self._legend.append((star, f"best: {value}, {when}"))

    def _legend_shape(self) -> tuple[int, int, bool]:
        """The legend's columns and rows, and whether the title has room beside it."""
        grid = self._axes.get_gridspec()
        assert grid is not None
        width = self._axes.figure.bbox.width * 72 / self._axes.figure.dpi
        width = width / (1 if self.chart.strip else grid.ncols) - 45
        entries = [30 + _LETTER_POINTS * len(label) for _, label in self._legend]
        if sum(entries) <= width:
            return len(entries), 1, sum(entries) + 7 * len(self.chart.title) <= width
        rows = math.ceil(len(entries) / max(width // max(entries), 1))
        if len(entries) % len(self.chart.lines) == 0:  # keep each run's lines in one column
            rows += -rows % len(self.chart.lines)
        return math.ceil(len(entries) / rows), rows, False

    def title_height(self) -> float:
        """The points from the plot's top to a title that is clear of the legend."""
        _, rows, beside = self._legend_shape()
        return self._lift + 3 + (0 if beside else rows * LINE_POINTS)

    def finish(self, title_height: float) -> None:
        """Set the range, and add the levels, the labels and the legend."""
        axes, chart = self._axes, self.chart
        for level in chart.levels.values():
            axes.axhline(level, color=MUTED, linewidth=0.8, linestyle=(0, (6, 3)))
        self._log = self._log and any((each.raw > 0).any() for each in self._curves)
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
        """Name a level at the end, and on the side of its line, where the fewest curves pass."""
        to_axes = self._axes.transData + self._axes.transAxes.inverted()
        height = to_axes.transform((0, level))[1]

        def crowd(place: tuple[int, int]) -> int:
            steps = self._across.end * (np.linspace(0, 0.25, 20) + 0.75 * place[0])
            passing = (np.interp(steps, x.places, x.shown) for x in self._curves if len(x.places))
            heights = (to_axes.transform(np.column_stack([steps, y]))[:, 1] for y in passing)
            return sum(int((abs((y - height) * place[1] - 0.04) < 0.05).sum()) for y in heights)

        end, side = min([(1, 1), (0, 1), (1, -1), (0, -1)], key=crowd)
        offset = (-3 if end else 3, 3 if side > 0 else -10)
        self._note(name, (end, level), self._axes.get_yaxis_transform(), offset)

    def _fit_values(self) -> None:
        """Keep spikes from flattening the rest, and flag on the edge what is left out."""
        chart, axes = self.chart, self._axes

        def on_axis(values: Values) -> Values:
            with np.errstate(all="ignore"):
                return np.log10(values) if self._log else values

        levels = [np.array([level]) for level in chart.levels.values()]
        ranged = self._ranged or [values for values, _ in self._ghosts]
        curves = list(map(on_axis, [*ranged, *levels]))
        if limits := calm_range(curves):
            # A ghost may stretch the axis, unless it was ruined and would flatten the curve.
            (low, high), spread = limits, limits[1] - limits[0]
            for ghost, room in self._ghosts:
                if (span := calm_range([on_axis(ghost)])) and span[1] <= high + room * spread:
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
        for steps, raw, _, color in self._curves:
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
