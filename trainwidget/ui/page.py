"""One file that needs no network and no kernel: a widget's own script, and one frame for it."""

import base64
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from html import escape
from typing import Any

import numpy as np

from ..core.display import AXES, Display
from ..core.present.report import html_of
from ..core.present.table import config_of, config_text
from ..core.present.text import count_text
from ..core.present.thinning import fewer
from ..core.record import Record
from . import bundle, comparison
from .curves import Piece, points_each
from .dashboard import STYLES, chart_options
from .frames import PANES, Framer

POINT_BYTES = 24  # its step, its value, and its value smoothed
MAX_BYTES = 1_900_000  # without the pictures
PART_BYTES = 250_000  # for each of the events, the epochs, the code, the config and the texts
PICTURE_BYTES = 20_000_000

_POLICY = "default-src 'none'; img-src data:; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>{styles}</style>
</head>
<body class="tw-page">
<header><h1>{title}</h1><span>trainwidget · as it stood on {date}</span></header>
<noscript>The charts need JavaScript.</noscript>
{body}
<script type="application/json" id="tw-data">{data}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def run_page(record: Record) -> str:
    framer = Framer(record)
    framer.axes, framer.panes = list(AXES), PANES
    frame, pieces = framer.next_frame()
    for key in ("events", "epochs"):
        frame[key]["rows"] = _within(frame[key]["rows"][::-1])[::-1]
    if len(frame["code"]) > PART_BYTES:
        frame["code"] = "# Too long for this page: see run.as_code()."
    frame["obstacles"] = {}  # a page can send no commands
    refusal = {"obstacle": "A page cannot switch."}
    frame["branches"] = _within(row | refusal for row in frame["branches"])
    frame.pop("samples", None)  # a frame has one for each name, and the page has many
    samples = _samples(record)
    body = '<div class="tw-dashboard"><div class="tw-live" id="tw-root"></div></div>'
    if problem := record.error_text or (record.notice.text if record.notice else ""):
        body += f'<pre class="tw-problem">{escape(problem[-5000:])}</pre>'
    if record.report is not None:
        body += f'<h2>Diagnosis</h2><div class="tw-findings">{html_of(record.report)}</div>'
    body += _config(record)
    pictures = sum(len(each.get("png", "")) for shown in samples.values() for each in shown)
    scenes = frame.get("scenes", ())
    pictures += sum(len(_json(each)) for each in scenes if each["kind"] in ("image", "boundary"))
    data = {"frame": frame, "options": chart_options(record, "", {"more"}), "samples": samples}
    return _page(record.name, body, "main.js", STYLES, data, pieces, pictures)


def comparison_page(
    records: Mapping[str, Record],
    skipped: Mapping[str, str],
    group_by: Sequence[str],
    display: Display,
) -> str:
    frame, pieces = comparison.frame_of(
        records, skipped, group_by=group_by, display=display, axes=AXES
    )
    frame["live"] = False
    title = f"Comparison of {count_text(len(records), 'run')}"
    body = '<div id="tw-root"></div>'
    data = {"frame": frame, "options": {"x": display.x}}
    return _page(title, body, "comparison.js", comparison.STYLES, data, pieces)


def _page(
    title: str,
    body: str,
    entry: str,
    styles: Iterable[str],
    data: dict[str, Any],
    pieces: list[Piece],
    pictures: int = 0,
) -> str:
    """The HTML. The curves get the room that the rest leaves, with ``pictures`` bytes uncounted."""
    script = bundle.script(entry).replace("export default", "const widget =")
    parts = {
        "policy": _POLICY,
        "title": escape(title),
        "date": datetime.now().isoformat(" ", "minutes"),
        "styles": bundle.styles(*styles, "page"),
        "body": body,
        "script": f"{script}{bundle.script('page.js')}showSaved(widget);",
    }
    headers = data["frame"]["curves"] = [header for header, _ in pieces]
    taken = len(_PAGE.format(data=_json(data), **parts).encode(errors="replace")) - pictures
    room = (MAX_BYTES - taken) * 3 // 4  # before base64
    most = points_each((header["count"] for header in headers), room // POINT_BYTES)
    points = bytearray()
    for header, numbers in pieces:
        rows = np.frombuffer(numbers, "<f8").reshape(3, -1)
        kept = fewer(rows[1], most)
        header["count"] = len(kept)
        points += rows[:, kept].tobytes()
    data["points"] = base64.b64encode(points).decode()
    return _PAGE.format(data=_json(data), **parts)


def _json(data: Any) -> str:
    """JSON with no "<" in it, so that no text can end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _within(items: Iterable[Any], size: int = PART_BYTES) -> list[Any]:
    """The first items, as many as fit in ``size`` bytes of JSON."""
    kept = []
    for item in items:
        if (size := size - len(_json(item))) < 0:
            break
        kept.append(item)
    return kept


def _config(record: Record) -> str:
    rows = _within(
        f"<div><dt>{escape(name)}</dt><dd>{escape(config_text(name, value))}</dd></div>"
        for name, value in config_of(record).items()
    )
    return f'<h2>Config</h2><dl class="tw-config">{"".join(rows)}</dl>' if rows else ""


def _samples(record: Record) -> dict[str, list[dict[str, Any]]]:
    """Each name's last sample, and as many of the others as fit its share, evenly spread."""
    kept, samples = record.samples.on(record.history), {}
    for name, all_steps in kept.items():
        room = (PICTURE_BYTES if all_steps[-1].kind == "png" else PART_BYTES) // len(kept)
        shown = [
            {"step": each.step, each.kind: text if each.kind == "png" else _cut(text, room)}
            for each in all_steps
            if (text := each.as_text()) is not None
        ]
        while len(shown) > 1 and len(_json(shown)) > room:
            shown = shown[::-2][::-1]
        if shown:
            samples[name] = shown
    return samples


def _cut(text: str, room: int) -> str:
    """Shorten a text that takes more than ``room``. A character takes up to 12 bytes of JSON."""
    return text if len(_json(text)) <= room else text[: room // 12] + "…"
