"""The buttons and fields. Only those appear that the run supports and the display asks for."""

from collections.abc import Callable, Iterable, Set
from concurrent.futures import Future
from functools import partial
from typing import Any

import ipywidgets

from ..core.present.text import count_text
from ..core.record import Record
from . import going_back
from .fields import Field, RateField, knob_field, speed_field
from .kit import Kit, Widget, set_class, set_shown, set_text, set_usable
from .sender import Sender

# Reset, Try 3 and the speed limit are under More unless they are asked for.
USUAL = ("pause", "step", "next_phase", "undo", "cool_down", "stop", "why", "lr", "knobs", "more")
UNITS = {"batch": "steps", "epoch": "epochs"}
TRY_LENGTHS = [("steps", n) for n in (20, 50, 100, 200, 500, 1000, 5000)]
TRY_LENGTHS += [("epochs", n) for n in (1, 2, 5)]

Arguments = Callable[[], dict[str, Any]]

HINTS = {
    "pause": "Pause after this step",
    "resume": "Go on training",
    "advance": "Go on by one batch or epoch, then pause",
    "next_phase": "End this phase now",
    "try_out": "Train at a third of the rate, the rate and three times it. Keep one that is better",
    "rewind": "Go back to step 0",
    "cool_down": "Let the rate fall to zero and finish, which usually lowers the loss",
    "stop": "End the run, and keep the weights",
    "find_lr": "Try a range of rates from the present weights, and leave no trace",
    "diagnose": "Look for what keeps the run from learning, and leave no trace",
    "add_epochs": "Train for longer",
}


def wanted_controls(record: Record) -> Set[str]:
    display = record.display
    if display.controls is not None:
        return set(display.controls)
    return {*USUAL, *(["speed"] if display.speed_limit else [])}


class Controls:
    """``bar`` goes above the charts, and ``more`` under More. One thread at a time may refresh."""

    def __init__(self, kit: Kit, record: Record, sender: Sender) -> None:
        self._kit, self._record, self._send = kit, record, sender
        self._wanted = wanted_controls(record)
        self._by_command: list[tuple[str, Widget]] = []  # each widget with the command it serves
        self._knobs: dict[str, Field] = {}

        self._rate = RateField(
            kit, "Learning rate", lambda lr: sender("set_lr", lr=lr), lambda: record.lr, sender
        )
        self._speed = speed_field(kit, sender)
        self._toggle = kit.button("Pause", self._pause_or_resume, "tw-toggle", HINTS["pause"])
        self._redo = kit.button("Redo", self._switch_back)
        self._by_command += [("set_lr", self._rate.box), ("set_speed_limit", self._speed.box)]
        self._by_command += [("pause", self._toggle), ("switch", self._redo)]
        self._irreversible = kit.text("tw-irreversible")
        buttons = {
            "pause": self._toggle,
            "step": self._step(),
            "next_phase": self._button("Next phase", "next_phase"),
            "undo": self._button("Undo", "undo", classes="tw-undo"),
            "reset": self._button("Reset", "rewind", lambda: {"step": 0}),
            "cool_down": self._button("Cool down", "cool_down", lambda: {"steps": None}),
            "stop": self._button("Stop", "stop"),
            "try_out": self._try_three(),
            "why": self._button("Why?", "diagnose"),
        }
        self._knob_row = kit.box("tw-knobs")
        # An alarm or a cure can pause any run, so a way out of the pause is always there.
        way_out = set() if "pause" in self._wanted else {"pause", "stop"} - self._wanted
        self._only_in_a_pause = [buttons[name] for name in way_out]
        chosen = [buttons[name] for name in buttons if name in self._wanted | way_out]
        if {"undo", "reset"} & self._wanted:
            chosen.append(self._redo)  # it comes and goes, so it stands where it moves no other
        fields = {"speed": self._speed.box, "lr": self._rate.box}
        shown = [field for name, field in fields.items() if name in self._wanted]
        bar = [kit.box("tw-buttons", chosen), *shown, self._knob_row, self._irreversible]
        self.bar = kit.box("tw-controls", bar)
        spare = {"try_out": buttons["try_out"], "reset": buttons["reset"], "speed": self._speed.box}
        self.more = [self._button("Find rate", "find_lr"), self._add_epochs()]
        self.more += [widget for name, widget in spare.items() if name not in self._wanted]

    def _button(self, name: str, kind: str, args: Arguments = dict, classes: str = "") -> Widget:
        """A button that sends a command. Only Step sends another while its last is pending."""
        send = self._send if kind == "advance" else self._send.once
        button = self._kit.button(name, lambda: send(kind, **args()), classes, HINTS.get(kind, ""))
        self._by_command.append((kind, button))
        return button

    def _pair(self, kind: str, button: Widget, label: str, choice: Widget) -> Widget:
        """A button joined to the input that says how far it goes."""
        kit = self._kit
        pair = kit.box("tw-field tw-pair", [button, kit.text("tw-label", label), choice])
        self._by_command += [(kind, pair), (kind, choice)]
        return pair

    def _step(self) -> Widget:
        unit = self._unit = self._menu(UNITS, "batch", HINTS["advance"])
        button = self._button("Step", "advance", lambda: {UNITS[unit.value]: 1}, "tw-again")
        return self._pair("advance", button, "Step by", unit)

    def _add_epochs(self) -> Widget:
        count = self._kit.make(
            ipywidgets.BoundedIntText, "tw-number", HINTS["add_epochs"], value=5, min=1, max=10**6
        )
        button = self._button("Add epochs", "add_epochs", lambda: {"epochs": count.value})
        return self._pair("add_epochs", button, "Epochs to add", count)

    def _try_three(self) -> Widget:
        lengths = {count_text(count, unit[:-1]): {unit: count} for unit, count in TRY_LENGTHS}
        length = self._menu(lengths, "100 steps", HINTS["try_out"])

        def args() -> dict[str, Any]:
            rate = self._record.lr
            rates = [float(f"{rate / 3:.3g}"), rate, float(f"{rate * 3:.3g}")]
            return {"name": "lr", "values": rates, **lengths[length.value]}

        button = self._button("Try 3", "try_out", args)
        return self._pair("try_out", button, "Length of each try", length)

    def _menu(self, names: Iterable[str], value: str, hint: str) -> Widget:
        return self._kit.make(ipywidgets.Dropdown, "tw-menu", hint, options=(*names,), value=value)

    def _switch_back(self) -> None:
        if branch := going_back.just_left(self._record):
            self._send.once("switch", name=branch.name)

    def _pause_or_resume(self) -> None:
        # By the label, not the state: a run that has just paused itself must not be resumed.
        self._send(self._toggle.description.lower())

    def _obstacle(self, kind: str) -> str | None:
        """Why the control for a command is disabled, or None."""
        record = self._record
        obstacle = record.commands.get(kind, "This run does not support it.")
        if kind == "rewind" and obstacle is None and record.earliest:
            return f"This run can go back only as far as step {record.earliest:,}."
        if kind == "try_out" and obstacle is None and not record.lr > 0:
            return "The rate is 0, so all three would be the same."
        if kind == "set_knob" and self._send.epochs_to_add():
            return None
        return obstacle

    def _turn(self, name: str, value: object) -> Future[Any] | None:
        self._send.train_on()
        return self._send("set_knob", name=name, value=value)

    def refresh_buttons(self) -> None:
        record = self._record
        if self._unit.options != (units := tuple(UNITS) if record.has_epochs else ("batch",)):
            self._unit.options = units
            self._unit.value = "batch"
        hints, is_paused = HINTS | {"undo": going_back.undo_text(record)}, record.state == "paused"
        idle = [] if is_paused else [*self._only_in_a_pause]
        if record.state != "running" and (left := going_back.just_left(record)):
            hints["switch"] = f"Return to the end of “{left.name}”"
        else:
            idle.append(self._redo)
        for kind, widget in self._by_command:
            with widget.hold_sync():
                set_shown(widget, going_back.has_control(record, kind) and widget not in idle)
                if widget is self._toggle:
                    kind = "resume" if is_paused else "pause"
                    widget.description = kind.capitalize()
                    set_class(widget, "tw-primary", is_paused)
                if widget.has_trait("disabled"):
                    set_usable(widget, self._obstacle(kind), hints.get(kind, ""))

    def refresh_fields(self, hands: Set[str]) -> None:
        """Follow the run's values, except in the inputs that ``hands`` says the user is at."""
        record = self._record
        self._rate.show(record.lr, self._obstacle("set_lr"), hands)
        can_change = self._wanted & {"lr", "knobs", "next_phase"} and not record.ended
        set_text(self._irreversible, record.irreversible if can_change else "")
        self._speed.show(record.speed_limit, self._obstacle("set_speed_limit"), hands)
        knobs = [
            knob
            for knob in record.knobs
            if "set_knob" in record.commands
            and ("lr" if knob.kind == "rate" else "knobs") in self._wanted
        ]
        for knob in knobs:
            if knob.name not in self._knobs:
                now, turn = partial(self._knob_value, knob.name), partial(self._turn, knob.name)
                self._knobs[knob.name] = knob_field(self._kit, knob, now, turn, self._send)
            self._knobs[knob.name].show(knob.value, self._obstacle("set_knob"), hands)
        self._knob_row.children = tuple(self._knobs[knob.name].box for knob in knobs)

    def _knob_value(self, name: str) -> object:
        return next(knob.value for knob in self._record.knobs if knob.name == name)
