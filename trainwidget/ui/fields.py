"""Controls that hold a value: the learning rate, the knobs and the speed limit.

Each follows the run, except while the user is at it, or the run has yet to take their change.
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
from .kit import Kit, Widget, set_usable, tooltip_of
from .sender import Sender

Submit = Callable[[Any], Future[Any] | None]
OnChange = Callable[[Any], None]

SPEED_LIMITS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000)
# A logarithmic slider has ten notches to a power of ten. Each stands for a round number.
_ROUND = (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_NOTCH = 1 / len(_ROUND)
_RATE_POWERS = (-6, 0)  # the rate's slider goes further only while the rate does


def _round_at(notch: float) -> float:
    """The round number for which a notch of a logarithmic slider stands."""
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
    """A widget with a value. ``changed`` is called for the user's changes, and not for ours."""

    def __init__(
        self, kit: Kit, kind: Any, classes: str, hint: str, changed: OnChange, **traits: Any
    ) -> None:
        # The page lists this class in ``hands`` while the pointer or the focus is on the widget.
        self._hand = f"tw-hand-{secrets.token_hex(4)}"
        self.widget = kit.make(kind, f"{classes} {self._hand}", hint, **traits)
        self._changed, self._known, self._quiet = changed, self.widget.value, False
        self.widget.observe(self._observe, "value")

    def show(self, value: Any, hands: Set[str], **traits: Any) -> None:
        """Set the value, unless the user is at it. ``traits`` limit it, as a slider's ends do."""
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


def _slider(kit: Kit, hint: str, changed: OnChange, *, log: bool, **ends: float) -> Input:
    kind = ipywidgets.FloatLogSlider if log else ipywidgets.FloatSlider
    traits = {"readout": False, "continuous_update": False, **ends}
    return Input(kit, kind, "tw-slider", hint, changed, **traits)


def _text_box(kit: Kit, hint: str, changed: OnChange) -> Input:
    return Input(kit, ipywidgets.Text, "tw-number", hint, changed, continuous_update=False)


class Field:
    """A label, the widgets for one value, and perhaps a note."""

    _classes = "tw-field"

    def __init__(
        self, kit: Kit, label: str, submit: Submit, widgets: list[Widget], note: str = ""
    ) -> None:
        self._submit = submit
        self._sent: Future[Any] | None = None
        self._sent_value: Any = None
        self._hints = {widget: tooltip_of(widget) for widget in widgets}
        notes = [kit.text("tw-note", note)] if note else []
        self.box = kit.box(self._classes, [kit.text("tw-label", label), *widgets, *notes])

    def _send(self, value: Any) -> None:
        self._sent, self._sent_value = self._submit(value), value

    def _is_pending(self) -> bool:
        return (sent := self._sent) is not None and not sent.done()

    def show(self, value: Any, obstacle: str | None, hands: Set[str]) -> None:
        """Follow the run's value, and disable the widgets if there is an obstacle."""
        for widget, hint in self._hints.items():
            set_usable(widget, obstacle, hint)
        if not self._is_pending():
            self._show(value, hands)

    def _show(self, value: Any, hands: Set[str]) -> None:
        raise NotImplementedError


class RateField(Field):
    """A slider for the rough size, a box for an exact rate, and halving and doubling."""

    _classes = "tw-field tw-rate"

    def __init__(
        self, kit: Kit, label: str, submit: Submit, now: Callable[[], float], sender: Sender
    ) -> None:
        self._now, self._sender = now, sender
        hint, (low, high) = "Drag to set the rate of the next step", _RATE_POWERS
        self._slider = _slider(kit, hint, self._dragged, log=True, min=low, max=high, step=_NOTCH)
        self._box = _text_box(kit, "Type an exact rate, such as 3e-4, and press Enter", self._typed)
        halve = kit.button("÷2", lambda: self._scale(0.5), "tw-small tw-again", "Halve the rate")
        double = kit.button("×2", lambda: self._scale(2), "tw-small tw-again", "Double the rate")
        super().__init__(kit, label, submit, [self._slider.widget, self._box.widget, halve, double])

    def _dragged(self, rate: float) -> None:
        self._send(_round_at(rate))

    def _typed(self, text: str) -> None:
        if 0 <= (rate := _number_in(text)) < math.inf:
            self._send(rate)
        else:
            self._sender.refuse(f"“{text}” is not a rate. Type a number of 0 or more, as in 3e-4.")

    def _scale(self, factor: float) -> None:
        # Two quick clicks must both count, though the first has not been applied yet.
        self._send(factor * (self._sent_value if self._is_pending() else self._now()))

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
    """A slider and a box. The slider's own readout would move a typed value to a notch."""

    def __init__(self, kit: Kit, knob: KnobStatus, submit: Submit, sender: Sender) -> None:
        self._name, self._range, self._sender = knob.name, (knob.low, knob.high), sender
        self._whole = all(isinstance(each, int) for each in (knob.value, knob.low, knob.high))
        # Within one power of ten there are too few round numbers, and little to gain.
        self._log = knob.log and knob.high >= 10 * knob.low
        if self._log:
            low, high, step = math.log10(knob.low), math.log10(knob.high), _NOTCH
        else:
            low, high, step = knob.low, knob.high, _round_step(knob.high - knob.low)
            step = max(step, 1) if self._whole else step
        # The notches are counted from the low end, so that must be round too.
        low, high = math.floor(round(low / step, 6)) * step, math.ceil(round(high / step, 6)) * step
        ends = {"min": low, "max": high, "step": step}
        self._slider = _slider(kit, _knob_hint(knob.note), self._dragged, log=self._log, **ends)
        self._box = _text_box(kit, "Type a value, and press Enter", self._typed)
        super().__init__(kit, knob.name, submit, [self._slider.widget, self._box.widget], knob.note)

    def _typed(self, text: str) -> None:
        (low, high), value = self._range, _number_in(text)
        if low <= value <= high and (value.is_integer() or not self._whole):
            self._send(round(value) if self._whole else value)
        else:
            wanted = f"a {'whole ' if self._whole else ''}number from {low:g} to {high:g}"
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
        hint = _knob_hint(knob.note)
        self._switch = Input(kit, ipywidgets.Checkbox, "tw-switch", hint, self._send, indent=False)
        super().__init__(kit, knob.name, submit, [self._switch.widget], knob.note)

    def _show(self, value: Scalar, hands: Set[str]) -> None:
        self._switch.show(bool(value), hands)


class MenuField(Field):
    """A menu of values. One that the run holds but the menu lacks is added to it."""

    def __init__(
        self,
        kit: Kit,
        label: str,
        submit: Submit,
        hint: str,
        options: tuple[Any, ...],
        name: Callable[[Any], str],
        note: str = "",
    ) -> None:
        self._options, self._name = list(options), name
        kind = ipywidgets.Dropdown
        self._menu = Input(kit, kind, "tw-menu", hint, self._chosen, options=self._entries())
        super().__init__(kit, label, submit, [self._menu.widget], note)

    def _chosen(self, index: int) -> None:
        self._send(self._options[index])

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
        hint = _knob_hint(knob.note)
        return MenuField(kit, knob.name, submit, hint, knob.options, knob_text, knob.note)
    if knob.kind == "switch":
        return SwitchField(kit, knob, submit)
    return SliderField(kit, knob, submit, sender)


def _knob_hint(note: str) -> str:
    return note or "Takes effect at the next step"
