"""The card of suspect samples: tick some, drop them, and perhaps train again without them."""

from concurrent.futures import Future
from html import escape
from typing import Any

import ipywidgets

from ..core.present.legible import legible
from ..core.present.text import count_text
from ..core.record import Record
from . import going_back
from .kit import Kit, Widget, set_class, set_shown, set_text, set_usable
from .sender import Sender

SHOWN = 24


class SuspectsCard:
    """``button`` opens ``box``. The tiles are made when they are first needed."""

    def __init__(self, kit: Kit, record: Record, sender: Sender) -> None:
        self._kit, self._record, self._send = kit, record, sender
        self._asked: Future[Any] | None = None
        self._rows: list[int] = []
        self._tiles: list[Widget] = []
        self.button = kit.button("Suspects", self._ask)
        self.box = kit.box("tw-suspects tw-hidden")

    def _ask(self) -> None:
        self._asked = self._send.once("suspects", shown=SHOWN) or self._asked

    def _build(self) -> None:
        kit = self._kit
        self._title, self._grid = kit.text("tw-suspects-title"), kit.box("tw-suspects-grid")
        self._drop = kit.button("Drop", self._drop_ticked)
        self._retrain = kit.button("Drop and retrain", self._drop_and_retrain)
        buttons = [kit.button("Tick all", self._tick_all), self._drop, self._retrain]
        buttons.append(kit.button("Close", self._close))
        self.box.children = (kit.box("tw-suspects-head", [self._title, *buttons]), self._grid)

    def _show(self, found: dict[str, Any]) -> None:
        if not self.box.children:
            self._build()
        kit, count = self._kit, len(found["portraits"])
        while len(self._tiles) < count:
            tick = kit.make(ipywidgets.Checkbox, "tw-tick", indent=False)
            tick.observe(lambda _: self._send.refuse(""), "value")  # which asks for a refresh
            face = kit.make(ipywidgets.HTML, "tw-suspect-face")
            self._tiles.append(kit.box("tw-suspect", [face, tick]))
        self._rows = found["index"][:count]
        for place, (row, tile) in enumerate(zip(self._rows, self._tiles, strict=False)):
            face, tick = tile.children
            face.value, tick.value, tick.description = _face(found, place), False, f"{row}"
        self._grid.children = tuple(self._tiles[:count])
        set_class(self._grid, "tw-wordy", any("text" in each for each in found["portraits"]))
        total = count_text(len(found["index"]), "sample")
        set_text(self._title, f"The {count} most suspect of {total}. Tick those that are wrong.")
        set_shown(self.box, True)

    def _close(self) -> None:
        set_shown(self.box, False)

    def _ticks(self) -> list[tuple[int, Widget]]:
        return [(row, x.children[1]) for row, x in zip(self._rows, self._tiles, strict=False)]

    def _ticked(self) -> list[int]:
        return [row for row, tick in self._ticks() if tick.value and not tick.disabled]

    def _tick_all(self) -> None:
        for _, tick in self._ticks():
            tick.value = True

    def _dropped(self) -> set[int]:
        drops = (each for each in self._record.events[:] if each["kind"] == "drop_samples")
        return {row for each in drops for row in each["indices"]}

    def _drop_ticked(self) -> None:
        self._send("drop_samples", indices=self._ticked())
        self._send.train_on()

    def _drop_and_retrain(self) -> None:
        """Rewind, drop all the samples at the start, and repeat the other changes on the way."""
        rows = [*self._dropped(), *self._ticked()]

        def go_on(rewound: Future[Any]) -> None:
            if not rewound.cancelled() and rewound.exception() is None:
                self._send("drop_samples", indices=rows)
                self._send("resume")
                self._close()

        if rewound := self._send.once("rewind", step=self._record.earliest or 0, repeat=True):
            rewound.add_done_callback(go_on)

    def refresh(self) -> None:
        record, asked = self._record, self._asked
        if asked and asked.done():
            self._asked = None
            if not asked.cancelled() and asked.exception() is None:
                self._show(asked.result())
        commands = record.commands
        set_shown(self.button, "suspects" in commands)
        set_usable(self.button, commands.get("suspects"), "Show the samples that seem mislabelled")
        if not self._rows:
            return
        dropped = self._dropped()
        for row, tick in self._ticks():
            tick.disabled = row in dropped
        idle = None if (ticked := self._ticked()) else "Tick a sample first."
        hint = f"Train on without {count_text(len(ticked), 'sample')}. Undo brings them back"
        set_usable(self._drop, commands.get("drop_samples") or idle, hint)
        hint = f"Go back to step {record.earliest or 0:,}, and train without all that are dropped"
        set_usable(self._retrain, commands.get("rewind") or (None if dropped else idle), hint)
        set_shown(self._retrain, going_back.has_control(record, "rewind"))


def _face(found: dict[str, Any], place: int) -> str:
    """A tile's HTML: the sample, its label and the model's answer."""
    portrait, lines = found["portraits"][place], []
    if "png" in portrait:
        picture = f'<img alt="" src="data:image/png;base64,{escape(portrait["png"])}">'
    elif "series" in portrait:
        picture = _sparkline(portrait["series"])
    else:
        picture = _element("tw-suspect-text", portrait["text"])
    for word, column in (("label", "label"), ("model", "predicted")):
        if (value := found[column][place]) is not None:
            lines.append(_element("tw-suspect-word", f"{word} {_words(value, found['classes'])}"))
    return picture + "".join(lines)


def _element(kind: str, text: str) -> str:
    safe = escape(legible(text))
    return f'<div class="{kind}" title="{safe}">{safe}</div>'


def _words(value: Any, classes: list[str]) -> str:
    if isinstance(value, list):
        named = [name for name, on in zip(classes, value, strict=False) if on]
        return ", ".join(named if classes else [_words(each, []) for each in value]) or "none"
    if isinstance(value, int):
        return classes[value] if 0 <= value < len(classes) else str(value)
    return f"{value:.4g}"


def _sparkline(values: list[float]) -> str:
    low, span = min(values), (max(values) - min(values)) or 1
    points = " ".join(f"{i},{100 - 100 * (x - low) / span:.0f}" for i, x in enumerate(values))
    box = f'viewBox="0 -4 {len(values) - 1} 108" preserveAspectRatio="none"'
    return f'<svg {box}><polyline points="{points}"/></svg>'
