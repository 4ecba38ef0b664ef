"""Makes a dashboard's ipywidgets, alike on versions 7 and 8, and closes them all at its end.

Each change to a widget is a message to the page, so a widget is made with all that is known of it.
"""

import html
from collections.abc import Callable, Sequence
from typing import Any

import anywidget
import ipywidgets
import traitlets

from ..core.present.legible import legible

Widget = Any  # ipywidgets has no types


class PicturedWidget(anywidget.AnyWidget):
    """A widget for which a picture stands in the saved notebook. See ``js/saved.js``."""

    options = traitlets.Dict().tag(sync=True)
    picture = traitlets.Dict().tag(sync=True)


class Kit:
    def __init__(self) -> None:
        self.widgets: list[Widget] = []
        # Every widget would otherwise open comms for a layout and a style of its own.
        self._layout = ipywidgets.Layout()
        self._styles: dict[object, Widget] = {}

    def make(self, kind: Any, classes: str = "", hint: str = "", **traits: Any) -> Widget:
        """A widget of that class, with these CSS ``classes`` and ``hint`` as its tooltip."""
        if kind in self._styles:
            traits["style"] = self._styles[kind]
        if hint:
            traits[_tooltip_trait(kind)] = legible(hint)
        widget = kind(layout=self._layout, _dom_classes=classes.split(), **traits)
        if widget.has_trait("style"):
            self._styles[kind] = widget.style
        self.widgets.append(widget)
        return widget

    def box(self, classes: str, children: Sequence[Widget] = ()) -> Widget:
        return self.make(ipywidgets.Box, classes, children=tuple(children))

    def text(self, classes: str, text: str = "") -> Widget:
        """Plain text, hidden while it is empty.

        A Label or a description would typeset a ``$`` or, on version 7, markup.
        """
        classes = classes if text else f"{classes} tw-hidden"
        return self.make(ipywidgets.HTML, classes, value=html.escape(legible(text)))

    def button(
        self, name: str, click: Callable[[], object], classes: str = "", hint: str = ""
    ) -> Widget:
        button = self.make(ipywidgets.Button, classes, hint, description=name)
        button.on_click(lambda _: click())
        return button

    def close(self) -> None:
        for widget in [*reversed(self.widgets), *self._styles.values(), self._layout]:
            widget.close()
        self.widgets = []


def _tooltip_trait(widget: Widget) -> str:
    """On version 7 only buttons have a ``tooltip``."""
    return "tooltip" if hasattr(widget, "tooltip") else "description_tooltip"


def tooltip_of(widget: Widget) -> str:
    return getattr(widget, _tooltip_trait(widget)) or ""


def set_text(widget: Widget, text: str) -> None:
    """Change the text of a widget that ``Kit.text`` has made."""
    widget.value = html.escape(legible(text))
    set_shown(widget, text)


def set_shown(widget: Widget, is_shown: object) -> None:
    set_class(widget, "tw-hidden", not is_shown)


def set_class(widget: Widget, name: str, on: bool) -> None:
    if on:
        widget.add_class(name)
    else:
        widget.remove_class(name)


def set_usable(widget: Widget, obstacle: str | None, hint: str) -> None:
    """Disable a control if there is an obstacle, and put that or the hint in its tooltip."""
    disabled, tooltip = obstacle is not None, legible(obstacle or hint)
    if (widget.disabled, tooltip_of(widget)) != (disabled, tooltip):
        with widget.hold_sync():
            widget.disabled = disabled
            setattr(widget, _tooltip_trait(widget), tooltip)
