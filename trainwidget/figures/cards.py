"""The last picture of each view and sample, for where no dashboard runs."""

import base64
import io
import math
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure, SubFigure
from PIL import Image

from ..core.facts import Kind, Scene
from ..core.present.charts import COLORS, PALETTE
from ..core.present.legible import legible
from ..core.record import Record
from .panel import MUTED, PLAIN

MOST_CARDS = 9
_MARKERS = "o^sDv*XP><"
_SMALL: dict[str, Any] = {"fontsize": 8, **PLAIN}
_LINES = 14


def _scenes(record: Record) -> list[Scene]:
    """The views that have been drawn, and the last sample of each name."""
    scenes = [each for each in record.views if each.step is not None]
    for name, (*_, last) in record.samples.on(record.history).items():
        if (text := last.as_text()) is not None:
            kind: Kind = "image" if last.kind == "png" else "note"
            content = {"png" if kind == "image" else "text": text}
            scenes.append(Scene(kind, content, title=name, step=last.step))
    return [Scene(**legible(vars(each))) for each in scenes[:MOST_CARDS]]


def cards(record: Record, inches: float) -> Figure | None:
    """A figure ``inches`` wide with a card for each view and sample, or None if there is none."""
    if not (scenes := _scenes(record)):
        return None
    rows = math.ceil(len(scenes) / max(int(inches / 3.3), 1))
    columns = math.ceil(len(scenes) / rows)
    figure = Figure((inches, 3.1 * rows), dpi=100, layout="constrained", facecolor="white")
    FigureCanvasAgg(figure)
    places: Any = figure.subfigures(rows, columns, squeeze=False)
    letters = int(15 * inches / columns)
    for scene, place in zip(scenes, places.flat, strict=False):
        title = textwrap.shorten(scene.title, letters * 2 // 3, placeholder="…")
        head = f"{title} · step {scene.step:,}"
        place.suptitle(head, x=0.02, ha="left", fontsize=10, fontweight="bold", **PLAIN)
        if scene.caption:
            caption = textwrap.fill(scene.caption, letters)
            place.supxlabel(caption, x=0.02, ha="left", color=MUTED, **_SMALL)
        if draw := _DRAW.get(scene.kind):
            draw(place, scene)
        else:
            _words(place, str(scene.content.get("text")), letters)
    return figure


def _bare(axes: Axes) -> Axes:
    axes.set_axis_off()
    return axes


def _tidy(axes: Axes, names: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(MUTED)
    axes.tick_params(labelsize=8, colors=MUTED)
    axes.set_xlabel(names[0], color=MUTED, **_SMALL)
    axes.set_ylabel(names[1], color=MUTED, **_SMALL)


def _legend(axes: Axes, handles: list[Any], names: list[str]) -> None:
    for label in axes.legend(handles, names, fontsize=7, framealpha=0.7).get_texts():
        label.set(**PLAIN)


def _words(place: SubFigure, text: str, letters: int) -> None:
    lines = [part for line in text.splitlines() for part in textwrap.wrap(line, letters) or [""]]
    shown = "\n".join(lines if len(lines) <= _LINES else [*lines[: _LINES - 1], "…"])
    _bare(place.add_subplot()).text(0.01, 1, shown, va="top", in_layout=False, **_SMALL)


def _image(place: SubFigure, scene: Scene) -> None:
    image = Image.open(io.BytesIO(base64.b64decode(scene.content["png"])), formats=["PNG"])
    _bare(place.add_subplot(anchor="N")).imshow(image.convert("RGBA"))


def _boundary(place: SubFigure, scene: Scene) -> None:
    plane, size, axes = scene.backdrop or {}, scene.content["size"], place.add_subplot()
    behind = np.frombuffer(base64.b64decode(scene.content["behind"]), "<u2").reshape(size, size, -1)
    # The scores are interpolated, and not the colours, which keeps the border sharp.
    fine = [
        np.asarray(Image.fromarray(each).resize((300, 300), Image.Resampling.BILINEAR))
        for each in np.moveaxis(behind, 2, 0).astype(np.float32, order="C")
    ]
    tints = 0.75 + 0.25 * np.array([to_rgb(color) for color in PALETTE])
    (left, right), (bottom, top) = plane["spans"]
    axes.imshow(tints[np.argmin(fine, 0)], extent=(left, right, bottom, top), aspect="auto")
    x, y, labels = (np.array(plane[key], float) for key in ("x", "y", "labels"))
    dots = [
        axes.plot(x[labels == i], y[labels == i], _MARKERS[i], color=PALETTE[i], ms=2.5)[0]
        for i in range(len(plane["classes"]))
    ]
    _legend(axes, dots, plane["classes"])
    _tidy(axes, plane["axes"])


def _matrix(place: SubFigure, scene: Scene) -> None:
    counts, axes = np.array(scene.content["counts"]), place.add_subplot()
    names = [name[:12] for name in scene.content["classes"]]
    depth = 0.62 * np.sqrt(counts / np.maximum(scene.content["totals"], 1)[:, None])[..., None]
    tones = np.array([to_rgb(COLORS[1]), to_rgb(COLORS[0])])[np.eye(len(names), dtype=int)]
    axes.imshow(depth * tones + (1 - depth) * 0.97, aspect="auto")
    size = min(8, 80 / len(names))
    for row, column in np.argwhere(counts):
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=size)
    _tidy(axes, ["predicted", "true"])
    turn = 90 if max(map(len, names)) * len(names) > 36 else 0
    axes.set_xticks(range(len(names)), names, fontsize=size, rotation=turn, **PLAIN)
    axes.set_yticks(range(len(names)), names, fontsize=size, **PLAIN)


def _layers(place: SubFigure, scene: Scene) -> None:
    def cell(value: float | None, form: str) -> str:
        return "–" if value is None else format(value, form)

    lines = [f"{'layer':<14}{'gradient':>9}{'update':>9}{'dead':>6}"]
    for row in scene.content["rows"]:
        sizes = f"{cell(row['gradient'], '.1e'):>9}{cell(row['update'], '.1e'):>9}"
        middle = f"{'frozen':>18}" if row["frozen"] else sizes
        lines.append(f"{row['name'][-13:]:<14}{middle}{cell(row['dead'], '.0%'):>6}")
    style = {**PLAIN, "fontfamily": "monospace", "fontsize": min(8, 135 / len(lines))}
    _bare(place.add_subplot()).text(0.01, 1, "\n".join(lines), style, va="top", in_layout=False)


def _panels(place: SubFigure, scene: Scene) -> None:
    panels, small = scene.content["panels"], scene.content.get("small", False)
    columns = min(len(panels), 4 if len(panels) <= 12 else 8) if small else 1 + (len(panels) > 3)
    grid = place.add_gridspec(math.ceil(len(panels) / columns), columns)
    for index, panel in enumerate(panels):
        axes = place.add_subplot(grid[divmod(index, columns)])
        _panel(axes, panel, named=index == 0)
        if small:
            words = "\n".join(line[:16] for line in panel.get("lines", ()))
            _bare(axes).set_title(words, fontsize=26 / max(columns, 4), pad=2, **PLAIN)
        else:
            _tidy(axes, panel.get("axes", ["", ""]))


def _panel(axes: Axes, panel: Mapping[str, Any], *, named: bool) -> None:
    if image := panel.get("image"):
        rgba = np.frombuffer(base64.b64decode(image["rgba"]), np.uint8)
        axes.imshow(rgba.reshape(image["height"], image["width"], 4))
    elif text := panel.get("text"):
        axes.text(0.5, 0.5, text, ha="center", va="center", **_SMALL)
    drawn = {}
    for trace in panel.get("traces", ()):
        x, y = (np.array(trace[key], float) for key in "xy")
        color = MUTED if trace["color"] is None else PALETTE[trace["color"]]
        style = {"dots": ".", "dashed": "--"}.get(trace["style"], "-")
        drawn[trace["name"]] = axes.plot(x, y, style, color=color, ms=3, lw=1.2)[0]
    if span := panel.get("span"):
        axes.set_ylim(*span)
    if named and drawn and all(drawn):
        _legend(axes, list(drawn.values()), list(drawn))


_DRAW: dict[str, Callable[[SubFigure, Scene], None]] = {
    "image": _image,
    "boundary": _boundary,
    "matrix": _matrix,
    "layers": _layers,
    "panels": _panels,
}
