"""A run's knobs, for any loop: turning them, showing them, and putting back what they changed."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ...core import checks
from ...core.checks import Scalar
from ...core.commands import Command, CommandError
from ...core.control.control import Control
from ...core.control.handlers import Handler
from ...core.record import KnobView
from .knob import Knob, fitted


class Dial:
    """A knob as wired to one run. Only ``checked`` is called off the loop's thread."""

    view: KnobView  # its value is ignored

    def checked(self, value: Scalar) -> Scalar:
        return fitted(self.view, value)

    def read(self) -> Scalar:
        raise NotImplementedError

    def write(self, value: Scalar) -> None:
        raise NotImplementedError

    def turn(self, value: Scalar) -> None:
        """A command's ``write``, as against one that restores a state."""
        self.write(value)

    def remember(self) -> None:
        """Note how things are, for ``put_back``."""
        self._found = self.read()

    def put_back(self) -> None:
        self.write(self._found)


class KnobDial(Dial):
    def __init__(self, knob: Knob, note: str = "") -> None:
        self._knob, self.view = knob, replace(knob._view, note=note)

    def read(self) -> Scalar:
        return checks.scalar(self._knob.value)

    def write(self, value: Scalar) -> None:
        self._knob._set(value)


def by_name(dials: Iterable[Dial]) -> dict[str, Dial]:
    named: dict[str, Dial] = {}
    for dial in dials:
        if named.setdefault(dial.view.name, dial) is not dial:
            raise ValueError(f"Two knobs are called {dial.view.name!r}. Give each its own name.")
    return named


def checked_turn(dials: Mapping[str, Dial], command: Command) -> Scalar:
    name = command.args["name"]
    if not dials:
        raise ValueError(f"The run has no knob {name!r}. Give it one with knobs=[...].")
    checks.choice("name", name, dials)
    return dials[name].checked(command.args["value"])


class KnobSet:
    """Registers "set_knob" and keeps ``record.knobs``. Its state is the turns that are in force."""

    def __init__(self, control: Control, dials: Mapping[str, Dial]) -> None:
        self._control, self._dials = control, dials
        self._turned: dict[str, Scalar] = {}
        self._put_away = False
        for dial in dials.values():
            dial.remember()
        refusal = None if dials else "The run has no knobs. Give it some with knobs=[...]."
        control.register("set_knob", Handler(self._set, lambda: refusal, self._checked))
        self.show()

    def _checked(self, command: Command) -> Scalar:
        return checked_turn(self._dials, command)

    def _set(self, command: Command) -> None:
        name, value = command.args["name"], self._checked(command)
        dial = self._dials[name]
        previous = dial.read()
        try:
            dial.turn(value)
        except Exception as error:
            with suppress(Exception):
                dial.write(previous)
            raise CommandError(f"{name} stays at {previous}: {error!r}") from error
        self._turned[name] = value
        self._control.note(command, value=value, previous=previous)
        self.show()

    def show(self) -> None:
        """Bring the record up to date: a schedule or the user's code may have moved a value."""
        if not self._put_away:
            views = (replace(dial.view, value=dial.read()) for dial in self._dials.values())
            self._control.record.knobs = tuple(views)

    def put_back(self) -> None:
        """At the run's end. The record goes on showing the last values."""
        self._put_away = True
        with ExitStack() as stack:  # each is put back, whatever became of the others
            for name in self._turned:
                stack.callback(self._dials[name].put_back)

    def take_up(self) -> None:
        """An ended run goes on."""
        if self._put_away:
            self._put_away = False
            for dial in self._dials.values():
                dial.remember()
            self._go_to(self._turned)

    def user_values(self) -> dict[str, Scalar]:
        """Those of the user's own knobs, which the data may read."""
        return {n: dial.read() for n, dial in self._dials.items() if isinstance(dial, KnobDial)}

    @contextmanager
    def as_of(self, values: Mapping[str, Scalar]) -> Iterator[None]:
        """Earlier ``user_values``, for the length of the block."""
        with ExitStack() as stack:
            for name, now in self.user_values().items():
                if values.get(name, now) != now:
                    stack.callback(self._dials[name].write, now)
                    self._dials[name].write(values[name])
            yield

    def _go_to(self, turned: Mapping[str, Scalar]) -> None:
        for name in self._turned.keys() - turned.keys():
            self._dials[name].put_back()
        self._turned = dict(turned)
        for name, value in turned.items():
            self._dials[name].write(value)
        self.show()

    def state_dict(self) -> dict[str, Any]:
        return {"turned": dict(self._turned)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := sorted(state["turned"].keys() - self._dials.keys()):
            raise ValueError(f"The run had turned the knob {missing[0]!r}. Give it in knobs=[...].")
        self._go_to(state["turned"])
