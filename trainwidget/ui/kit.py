"""Makes a dashboard's ipywidgets, alike on versions 7 and 8, and closes them all at its end."""

import html
from collections.abc import Callable, Sequence
from typing import Any

import anywidget
import ipywidgets
import traitlets

from ..core.present.legible import legible

Widget = Any  # ipywidgets has no types


class Pictured(anywidget.AnyWidget):
    """A widget for which a picture stands in the saved notebook. See ``js/saved.js``."""

    options = traitlets.Dict().tag(sync=True)
    picture = traitlets.Dict().tag(sync=True)


class Kit:
    def __init__(self) -> None:
        self.widgets: list[Widget] = []
        # Every widget would otherwise open comms for a layout and a style of its own.
        self._layout = ipywidgets.Layout()
        self._styles: dict[object, Widget] = {}

    def make(self, kind: Callable[..., Widget], classes: str = "", /, **traits: Any) -> Widget:
        if kind in self._styles:
            traits["style"] = self._styles[kind]
        widget = kind(layout=self._layout, _dom_classes=classes.split(), **traits)
        if widget.has_trait("style"):
            self._styles[kind] = widget.style
        self.widgets.append(widget)
        return widget

    def box(self, classes: str, children: Sequence[Widget] = ()) -> Widget:
        return self.make(ipywidgets.Box, classes, children=tuple(children))

    def text(self, classes: str, text: str = "") -> Widget:
        """Not a Label or a description: those would typeset a ``$`` or, on version 7, markup."""
        return self.make(ipywidgets.HTML, classes, value=html.escape(legible(text)))

    def button(self, name: str, click: Callable[[], object], classes: str = "") -> Widget:
        button = self.make(ipywidgets.Button, classes, description=name)
        button.on_click(lambda _: click())
        return button

    def close(self) -> None:
        for widget in [*reversed(self.widgets), *self._styles.values(), self._layout]:
            widget.close()
        self.widgets = []


def set_text(widget: Widget, text: str) -> None:
    """Show text in one of ``Kit.text``, which takes no room while it is empty."""
    widget.value = html.escape(legible(text))
    set_class(widget, "tw-hidden", not text)


def set_class(widget: Widget, name: str, on: bool) -> None:
    if on:
        widget.add_class(name)
    else:
        widget.remove_class(name)


def set_usable(widget: Widget, obstacle: str | None, hint: str) -> None:
    """Disable a control if there is an obstacle, and put that or the hint in its tooltip."""
    tooltip = "tooltip" if widget.has_trait("tooltip") else "description_tooltip"
    with widget.hold_sync():
        widget.disabled = obstacle is not None
        setattr(widget, tooltip, legible(obstacle or hint))
