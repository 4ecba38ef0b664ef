"""Controls that hold a value: the learning rate, the knobs and the speed limit.

Each follows the run, except while the user's hand is on it or their change is on its way.
"""

import math
import secrets
from collections.abc import Callable, Set
from concurrent.futures import Future
from typing import Any

import ipywidgets

from ..core.checks import Scalar
from ..core.facts import KnobStatus
from ..core.present.legible import legible
from ..core.present.text import knob_text, rate_text
from .kit import Kit, Widget, set_usable
from .sender import Sender

Submit = Callable[[Any], Future[Any] | None]

SPEED_LIMITS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
# A logarithmic slider has ten notches to a power of ten. Each stands for a round number.
_ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_NOTCH = 1 / len(_ROUND)
_RATE_POWERS = (-6, 0)  # the rate's slider goes further only while the rate does


def _round_at(notch: float) -> float:
    power, place = divmod(round(math.log10(notch) / _NOTCH), len(_ROUND))
    return float(f"{_ROUND[place]}e{power}")


def _round_step(length: float) -> float:
    """A step such as 0.01 or 0.05 that cuts a slider into 25 to 125 notches."""
    power = 10.0 ** math.floor(math.log10(length / 25))
    return 5 * power if 5 * power <= length / 25 else power


def _number_in(text: str) -> float:
    try:
        return float(text.replace("−", "-"))
    except ValueError:
        return math.nan


class Input:
    """Tells the user's changes to a widget from our own."""

    def __init__(self, widget: Widget, changed: Callable[[Any], None]) -> None:
        self.widget, self._changed, self._known = widget, changed, widget.value
        self._quiet = False
        # The browser reports this class while the pointer or the keyboard is on the widget.
        self._hand = f"tw-hand-{secrets.token_hex(4)}"
        widget.add_class(self._hand)
        widget.observe(self._observe, "value")

    def show(self, value: Any, hands: Set[str], **traits: Any) -> None:
        """``traits`` are those that limit the value, such as a slider's ends."""
        if self._hand in hands:
            return
        self._quiet = any(getattr(self.widget, name) != new for name, new in traits.items())
        if self._quiet:
            for name, new in traits.items():
                setattr(self.widget, name, new)
            self._quiet = False
        self._known = self.widget.value = value

    def _observe(self, change: Any) -> None:
        if change.new != self._known and not self._quiet:
            self._known = change.new
            self._changed(change.new)


class Field:
    """A label and the widgets for one value."""

    def __init__(self, kit: Kit, label: str, submit: Submit, hint: str) -> None:
        self._submit, self._hint = submit, hint
        self._sent: tuple[Future[Any], Any] | None = None
        self._parts: dict[Widget, str] = {}
        self._label = kit.text("tw-label", label)
        self._obstacle: str | None = ""
        self.box = kit.box("tw-field")

    def _lay_out(self, parts: dict[Widget, str], *extras: Widget) -> None:
        self._parts = parts
        self.box.children = (self._label, *parts, *extras)

    def _send(self, value: Any) -> None:
        future = self._submit(value)
        self._sent = None if future is None else (future, value)

    def _on_its_way(self) -> tuple[Any] | None:
        sent = self._sent
        return None if sent is None or sent[0].done() else (sent[1],)

    def show(self, value: Any, obstacle: str | None, hands: Set[str]) -> None:
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            for widget, hint in self._parts.items():
                set_usable(widget, obstacle, hint)
        if not self._on_its_way():
            self._show(value, hands)

    def _show(self, value: Any, hands: Set[str]) -> None:
        raise NotImplementedError


class RateField(Field):
    """A slider for the rough size, a box for an exact rate, and halving and doubling."""

    def __init__(
        self, kit: Kit, label: str, submit: Submit, now: Callable[[], float], sender: Sender
    ) -> None:
        super().__init__(kit, label, submit, "Drag to set the rate of the next step")
        self._now, self._sender = now, sender
        slider = kit.make(
            ipywidgets.FloatLogSlider,
            "tw-slider",
            min=_RATE_POWERS[0],
            max=_RATE_POWERS[1],
            step=_NOTCH,
            readout=False,
            continuous_update=False,
        )
        box = kit.make(ipywidgets.Text, "tw-number", continuous_update=False)
        self._slider = Input(slider, lambda rate: self._send(_round_at(rate)))
        self._box = Input(box, self._typed)
        self._lay_out(
            {
                slider: self._hint,
                box: "Type an exact rate, such as 3e-4, and press Enter",
                kit.button("÷2", lambda: self._scale(0.5), "tw-small tw-again"): "Halve the rate",
                kit.button("×2", lambda: self._scale(2), "tw-small tw-again"): "Double the rate",
            },
        )
        self.box.add_class("tw-rate")

    def _typed(self, text: str) -> None:
        if 0 <= (rate := _number_in(text)) < math.inf:
            self._send(rate)
        else:
            self._sender.refuse(f"“{text}” is not a rate. Type a number of 0 or more, as in 3e-4.")

    def _scale(self, factor: float) -> None:
        # Two quick clicks must both count, though the first has not been applied yet.
        (rate,) = self._on_its_way() or (self._now(),)
        self._send(rate * factor)

    def _show(self, value: float, hands: Set[str]) -> None:
        self._box.show(exact_rate_text(value), hands)
        low, high = _RATE_POWERS
        power = min(max(math.log10(value), -12), 12) if value > 0 else low
        low, high = min(low, math.floor(power)), max(high, math.ceil(power))
        notch = min(max(round(power / _NOTCH) * _NOTCH, low), high)
        self._slider.show(10**notch, hands, min=low, max=high)


def exact_rate_text(rate: float) -> str:
    """All the digits of a rate that someone could have typed, and three of a scheduled one."""
    short = rate_text(rate)
    if not math.isfinite(rate) or float(short) == rate or float(f"{rate:.6g}") != rate:
        return short
    digits, exponent = f"{rate:.5e}".split("e")
    return f"{rate:.6g}" if rate >= 0.1 else f"{digits.rstrip('0')}e{int(exponent)}"


class SliderField(Field):
    """The box is ours, since a slider's own readout moves a typed value to a notch or an end."""

    def __init__(self, kit: Kit, knob: KnobStatus, submit: Submit, sender: Sender) -> None:
        super().__init__(kit, knob.name, submit, _knob_hint(knob))
        self._name, self._range, self._sender = knob.name, (knob.low, knob.high), sender
        self._whole = all(isinstance(each, int) for each in (knob.value, knob.low, knob.high))
        # Within one power of ten there are too few round numbers, and little to gain.
        self._log = knob.log and knob.high >= 10 * knob.low
        if self._log:
            low, high, step = math.log10(knob.low), math.log10(knob.high), _NOTCH
        else:
            low, high, step = knob.low, knob.high, _round_step(knob.high - knob.low)
            step = max(step, 1) if self._whole else step
        slider = kit.make(
            ipywidgets.FloatLogSlider if self._log else ipywidgets.FloatSlider,
            "tw-slider",
            # The notches are counted from the low end, so that must be round too.
            min=math.floor(round(low / step, 6)) * step,
            max=math.ceil(round(high / step, 6)) * step,
            step=step,
            readout=False,
            continuous_update=False,
        )
        box = kit.make(ipywidgets.Text, "tw-number", continuous_update=False)
        self._slider, self._box = Input(slider, self._dragged), Input(box, self._typed)
        self._lay_out({slider: self._hint, box: "Type a value, and press Enter"}, *_note(kit, knob))

    def _typed(self, text: str) -> None:
        (low, high), value = self._range, _number_in(text)
        if low <= value <= high and (value.is_integer() or not self._whole):
            self._send(round(value) if self._whole else value)
        else:
            wanted = f"a {'whole ' * self._whole}number from {low:g} to {high:g}"
            self._sender.refuse(f"{self._name} cannot be “{text}”. Type {wanted}.")

    def _dragged(self, value: float) -> None:
        low, high = self._range
        tidy = _round_at(value) if self._log else float(f"{value:.10g}")
        self._send(min(max(round(tidy) if self._whole else tidy, low), high))

    def _show(self, value: float, hands: Set[str]) -> None:
        small = self._log and not self._whole
        self._box.show(exact_rate_text(value) if small else f"{value:.7g}", hands)
        slider = self._slider.widget
        low, high = slider.min, slider.max
        if self._log:
            low, high = 10**low, 10**high
        self._slider.show(min(max(value, low), high), hands)


class SwitchField(Field):
    def __init__(self, kit: Kit, knob: KnobStatus, submit: Submit) -> None:
        super().__init__(kit, knob.name, submit, _knob_hint(knob))
        switch = kit.make(ipywidgets.Checkbox, "tw-switch", indent=False)
        self._switch = Input(switch, self._send)
        self._lay_out({switch: self._hint}, *_note(kit, knob))

    def _show(self, value: Scalar, hands: Set[str]) -> None:
        self._switch.show(bool(value), hands)


class MenuField(Field):
    """A value that the run holds but the menu lacks joins the menu."""

    def __init__(
        self,
        kit: Kit,
        label: str,
        submit: Submit,
        hint: str,
        options: tuple[Any, ...],
        name: Callable[[Any], str],
        *extras: Widget,
    ) -> None:
        super().__init__(kit, label, submit, hint)
        self._options, self._name = list(options), name
        menu = kit.make(ipywidgets.Dropdown, "tw-menu", options=self._entries())
        self._menu = Input(menu, lambda index: self._send(self._options[index]))
        self._lay_out({menu: hint}, *extras)

    def _entries(self) -> tuple[tuple[str, int], ...]:
        return tuple((legible(self._name(each)), i) for i, each in enumerate(self._options))

    def _show(self, value: Any, hands: Set[str]) -> None:
        if value not in self._options:
            self._options.append(value)
        self._menu.show(self._options.index(value), hands, options=self._entries())


def speed_field(kit: Kit, sender: Sender) -> Field:
    return MenuField(
        kit,
        "Speed limit",
        lambda limit: sender("set_speed_limit", limit=limit),
        "Slow the run down, to watch it",
        (None, *SPEED_LIMITS),
        lambda limit: "none" if limit is None else f"{limit:g} steps/s",
    )


def knob_field(
    kit: Kit, knob: KnobStatus, now: Callable[[], Any], submit: Submit, sender: Sender
) -> Field:
    if knob.kind == "rate":
        return RateField(kit, knob.name, submit, now, sender)
    if knob.kind == "menu":
        hint, notes = _knob_hint(knob), _note(kit, knob)
        return MenuField(kit, knob.name, submit, hint, knob.options, knob_text, *notes)
    if knob.kind == "switch":
        return SwitchField(kit, knob, submit)
    return SliderField(kit, knob, submit, sender)


def _knob_hint(knob: KnobStatus) -> str:
    return knob.note or "Takes effect at the next step"


def _note(kit: Kit, knob: KnobStatus) -> list[Widget]:
    return [kit.text("tw-note", knob.note)] if knob.note else []
