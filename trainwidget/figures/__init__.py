"""The chart in matplotlib, for all that lasts: ``run.plot()`` and a saved notebook's picture.

Nothing here touches pyplot or math text: the first is the user's, and the second is not safe on
two threads.
"""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from PIL import Image

from ..core import checks
from ..core.display import AXES, Display
from ..core.facts import Sweep
from ..core.present import charts
from ..core.present.axes import scale_of
from ..core.present.charts import Chart
from ..core.present.curves import sweep_range
from ..core.present.legible import legible
from ..core.present.text import error_line, event_text, rate_text
from ..core.record import Record
from .cards import cards
from .panel import ALARM, INK, MARKERS, MUTED, PLAIN, Horizontal, Panel, label_axes

MAX_CAPTIONED = 6
PICTURE_BYTES = 140_000
_MISSING_GLYPHS = "ignore", re.compile("Glyph .* missing from"), Warning, re.compile(__name__), 0


class RunFigure(Figure):
    """A figure that shows as a cell's value even where pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=self.dpi)
        return file.getvalue()


def plot(
    records: Sequence[Record],
    *,
    log: bool = False,
    smooth: bool | None = None,
    x: str | None = None,
    rows: Mapping[str, Sequence[Record]] | None = None,
    display: Display | None = None,
) -> Figure:
    """One run with its phases, marks and ghosts, or several laid over each other.

    A comparison gives its ``rows``: by name a run, or a group of them to average.
    """
    first = records[0]
    display = display or first.display
    smooth = display.smooth if smooth is None else smooth
    checks.choice("x", x := display.x if x is None else x, AXES)
    across = Horizontal(records, x if any(scale_of(each, x) for each in records) else "step")
    names = dict.fromkeys(name for record in records for name in charts.names_of(record))
    shown = charts.charts_of(names or ["train/loss"], display.reference, display.charts)
    figure, all_axes = _lay_out(shown, across.label)
    if not names and first.sweep:  # a run that has done nothing else
        _draw_sweep(all_axes[0], first.sweep)
        return figure
    panels = []
    for index, (chart, axes) in enumerate(zip(shown, all_axes, strict=True)):
        panel = Panel(axes, chart, across, log=log and not chart.percent, smooth=smooth)
        if len(records) == 1 and not rows:
            panel.draw_alone(first, name_phases=index == 0)
        else:
            panel.draw_together([*rows.items()] if rows else [(x.name, [x]) for x in records])
        panels.append(panel)
    level = max((panel.title_height() for panel in panels if not panel.chart.strip), default=0)
    for panel in panels:
        panel.finish(panel.title_height() if panel.chart.strip else level)
    figure.set_figheight(figure.get_figheight() + level / 72)
    lines = [_caption(first)] if len(records) == 1 else []
    lines += textwrap.wrap(charts.undrawn_text(first, names, shown), 120)
    if unplaced := [each.name for each in records if not across.scale(each)]:
        lines.append(f"Not drawn, with no {x} yet: {', '.join(unplaced)}")
    if caption := "\n".join(lines).strip():
        figure.supxlabel(caption, x=0.01, ha="left", fontsize=8, color=MUTED, **PLAIN)
    if len(records) == 1 and first.error_text:
        failure = textwrap.shorten(error_line(first.error_text), 70, placeholder="…")
        words = f"Failed at step {first.progress.step:,}. {failure}"
        figure.suptitle(words, x=0.01, ha="left", fontsize=10, color=ALARM, weight="bold", **PLAIN)
    for text in figure.findobj(Text):
        text.set_text(legible(text.get_text()).replace("\r", " "))
    return figure


def picture(record: Record) -> bytes:
    """The chart over the views and samples, as a PNG that is small enough to keep in a notebook."""
    chart = plot([record])
    return _png_of(chart, cards(record, chart.get_figwidth()))


def picture_of_many(rows: Mapping[str, Sequence[Record]], display: Display) -> bytes:
    records = [record for row in rows.values() for record in row]
    return _png_of(plot(records or [Record()], rows=rows, display=display))


def _png_of(*figures: Figure | None) -> bytes:
    """The figures one above the other, with fewer colours and pixels until the file is small."""
    parts: list[Any] = [each.canvas for each in figures if each]
    # Nobody asked for this picture, so nobody wants to hear that its font lacks a letter.
    # catch_warnings would not be safe here, off the main thread.
    filters: Any = warnings.filters
    filters.insert(0, _MISSING_GLYPHS)
    try:
        for canvas in parts:
            canvas.draw()
    finally:
        with suppress(ValueError):  # a cell has reset the filters
            filters.remove(_MISSING_GLYPHS)
    image = Image.fromarray(np.vstack([each.buffer_rgba() for each in parts])).convert("RGB")
    colors = 256
    while True:
        file = io.BytesIO()
        image.quantize(colors, dither=Image.Dither.NONE).save(file, "PNG")
        if file.tell() < PICTURE_BYTES * len(parts):
            return file.getvalue()
        if colors > 16:
            colors //= 4
        else:
            image = image.resize((image.width * 4 // 5, image.height * 4 // 5))


def _lay_out(shown: Sequence[Chart], label: str) -> tuple[Figure, list[Axes]]:
    count = sum(not chart.strip for chart in shown)
    columns = 2 if count == 4 else min(max(count, 1), 3)
    rows = math.ceil(count / columns)
    heights = [3.0] * rows + [1.0] * (len(shown) - count)
    size = (7.0 if columns == 1 else 10.0, sum(heights) + 0.7)
    figure = RunFigure(figsize=size, dpi=100, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    cells = [grid[divmod(index, columns)] for index in range(count)] + [grid[-1, :]]
    all_axes = [figure.add_subplot(cell, facecolor="white") for cell in cells[: len(shown)]]
    all_axes[-1].set_xlabel(label, fontsize=9, color=MUTED)
    return figure, all_axes


def _draw_sweep(axes: Axes, sweep: Sweep) -> None:
    """The chart of Find rate: the loss against the rate."""
    axes.plot(sweep.rates, sweep.losses, color=INK, linewidth=1.5)
    axes.set_xscale("log")
    if (limits := sweep_range(sweep)) and limits[0] < limits[1]:
        margin = (limits[1] - limits[0]) * 0.08
        axes.set_ylim(limits[0] - margin, limits[1] + margin)
    verdict = "no rate lowered the loss"
    if sweep.lr is not None:
        verdict = f"{rate_text(sweep.lr)} is offered"
        axes.axvline(sweep.lr, color=MUTED, linewidth=0.8, linestyle="dotted")
    title = f"loss by rate, at step {sweep.step:,}: {verdict}"
    label_axes(axes, Chart(title, (), {}, percent=False, strip=False), 6)
    axes.set_xlabel("learning rate", fontsize=9, color=MUTED)
    axes.xaxis.set_major_locator(LogLocator())
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: rate_text(rate)))


def _caption(record: Record) -> str:
    """The first marked events in words, two to a line."""
    marked = [e for e in record.events[:] if charts.mark_of(e) in MARKERS]
    notes = [f"step {e['step']:,}: {event_text(e)[:44]}" for e in marked[:MAX_CAPTIONED]]
    if len(marked) > MAX_CAPTIONED:
        notes[-1] = f"and {len(marked) - MAX_CAPTIONED + 1:,} more"
    return "\n".join("   ·   ".join(notes[i : i + 2]) for i in range(0, len(notes), 2))
