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
from ...core.record import KnobStatus
from .knob import Knob, fitted


class KnobBinding:
    """A knob as wired to one run. Only ``checked`` is called off the loop's thread."""

    view: KnobStatus  # its value is ignored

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


class UserKnob(KnobBinding):
    def __init__(self, knob: Knob, note: str = "") -> None:
        self._knob, self.view = knob, replace(knob._view, note=note)

    def read(self) -> Scalar:
        return checks.scalar(self._knob.value)

    def write(self, value: Scalar) -> None:
        self._knob._set(value)


def by_name(bindings: Iterable[KnobBinding]) -> dict[str, KnobBinding]:
    named: dict[str, KnobBinding] = {}
    for binding in bindings:
        if named.setdefault(binding.view.name, binding) is not binding:
            raise ValueError(f"Two knobs are called {binding.view.name!r}. Give each its own name.")
    return named


def checked_turn(bindings: Mapping[str, KnobBinding], command: Command) -> Scalar:
    name = command.args["name"]
    if not bindings:
        raise ValueError(f"The run has no knob {name!r}. Give it one with knobs=[...].")
    checks.choice("name", name, bindings)
    return bindings[name].checked(command.args["value"])


class KnobSet:
    """Registers "set_knob" and keeps ``record.knobs``. Its state is the turns that are in force."""

    def __init__(self, control: Control, bindings: Mapping[str, KnobBinding]) -> None:
        self._control, self._bindings = control, bindings
        self._turned: dict[str, Scalar] = {}
        self._put_away = False
        for binding in bindings.values():
            binding.remember()
        refusal = None if bindings else "The run has no knobs. Give it some with knobs=[...]."
        control.register("set_knob", Handler(self._set, lambda: refusal, self._checked))
        self.show()

    def _checked(self, command: Command) -> Scalar:
        return checked_turn(self._bindings, command)

    def _set(self, command: Command) -> None:
        name, value = command.args["name"], self._checked(command)
        binding = self._bindings[name]
        previous = binding.read()
        try:
            binding.turn(value)
        except Exception as error:
            with suppress(Exception):
                binding.write(previous)
            raise CommandError(f"{name} stays at {previous}: {error!r}") from error
        self._turned[name] = value
        self._control.note(command, value=value, previous=previous)
        self.show()

    def show(self) -> None:
        """Bring the record up to date: a schedule or the user's code may have moved a value."""
        if not self._put_away:
            views = (
                replace(binding.view, value=binding.read()) for binding in self._bindings.values()
            )
            self._control.record.knobs = tuple(views)

    def put_back(self) -> None:
        """At the run's end. The record goes on showing the last values."""
        self._put_away = True
        with ExitStack() as stack:  # each is put back, whatever became of the others
            for name in self._turned:
                stack.callback(self._bindings[name].put_back)

    def take_up(self) -> None:
        """An ended run goes on."""
        if self._put_away:
            self._put_away = False
            for binding in self._bindings.values():
                binding.remember()
            self._go_to(self._turned)

    def user_values(self) -> dict[str, Scalar]:
        """Those of the user's own knobs, which the data may read."""
        return {
            n: binding.read()
            for n, binding in self._bindings.items()
            if isinstance(binding, UserKnob)
        }

    @contextmanager
    def as_of(self, values: Mapping[str, Scalar]) -> Iterator[None]:
        """Earlier ``user_values``, for the length of the block."""
        with ExitStack() as stack:
            for name, now in self.user_values().items():
                if values.get(name, now) != now:
                    stack.callback(self._bindings[name].write, now)
                    self._bindings[name].write(values[name])
            yield

    def _go_to(self, turned: Mapping[str, Scalar]) -> None:
        for name in self._turned.keys() - turned.keys():
            self._bindings[name].put_back()
        self._turned = dict(turned)
        for name, value in turned.items():
            self._bindings[name].write(value)
        self.show()

    def state_dict(self) -> dict[str, Any]:
        return {"turned": dict(self._turned)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := sorted(state["turned"].keys() - self._bindings.keys()):
            raise ValueError(f"The run had turned the knob {missing[0]!r}. Give it in knobs=[...].")
        self._go_to(state["turned"])
