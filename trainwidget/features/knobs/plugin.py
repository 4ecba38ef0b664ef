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
from ...core.replay import ScheduledCommand
from ...loop.plugin import Plugin
from ...torchutil.randomness import Randomness
from .bindings import KnobBinding, UserKnob


class KnobSet(Plugin):
    """Its state is the turns that are in force."""

    key = "knobs"

    def __init__(
        self,
        control: Control,
        bindings: Mapping[str, KnobBinding],
        replay: Iterable[ScheduledCommand],
        randomness: Randomness,
    ) -> None:
        self._control, self._bindings, self._randomness = control, bindings, randomness
        self._turned: dict[str, Scalar] = {}
        self.by_hand: set[str] = set()  # taken from their schedules
        self._put_away = False
        for planned in replay:
            if planned.command.kind == "set_knob":
                self._checked(planned.command)

    def commands(self) -> dict[str, Handler]:
        refusal = None if self._bindings else "The run has no knobs. Give it some with knobs=[...]."
        return {"set_knob": Handler(self._set, lambda: refusal, self._checked)}

    def _checked(self, command: Command) -> Scalar:
        name = command.args["name"]
        if not self._bindings:
            raise ValueError(f"The run has no knob {name!r}. Give it one with knobs=[...].")
        checks.choice("name", name, self._bindings)
        return self._bindings[name].checked(command.args["value"])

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
        self.by_hand.add(name)
        self._control.note(command, value=value, previous=previous)
        self.publish()

    def put(self, name: str, value: Scalar) -> None:
        """A turn that is no command."""
        self._turned[name] = value
        self._bindings[name].write(value)

    def publish(self) -> None:
        """A schedule or the user's code may have moved a value."""
        if not self._put_away:
            shown = (replace(each.view, value=each.read()) for each in self._bindings.values())
            self._control.record.knobs = tuple(shown)

    def setup(self) -> None:
        for binding in self._bindings.values():
            binding.remember()

    def on_start(self) -> None:
        if self._put_away:
            self._put_away = False
            self.setup()
            with self._randomness.untouched():
                self._go_to(self._turned)

    def put_back(self) -> None:
        """The record goes on showing the last values."""
        self._put_away = True
        with ExitStack() as stack:  # each is put back, whatever became of the others
            for name in self._turned:
                stack.callback(self._bindings[name].put_back)

    @contextmanager
    def as_they_were_left(self) -> Iterator[None]:
        """After the end, the user's knobs have the run's values again for the block."""
        with ExitStack() as stack:
            for name, value in self._turned.items() if self._put_away else ():
                if isinstance(knob := self._bindings[name], UserKnob):
                    stack.callback(self._write_aside, knob, knob.read())
                    self._write_aside(knob, value)
            yield

    def _write_aside(self, knob: KnobBinding, value: Scalar) -> None:
        with self._randomness.untouched():
            knob.write(value)

    def _go_to(self, turned: Mapping[str, Scalar]) -> None:
        for name in self._turned.keys() - turned.keys():
            self._bindings[name].put_back()
        self._turned = dict(turned)
        for name, value in turned.items():
            self._bindings[name].write(value)
        self.publish()

    def state_dict(self) -> dict[str, Any]:
        return {"turned": dict(self._turned)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if missing := sorted(state["turned"].keys() - self._bindings.keys()):
            raise ValueError(f"The run had turned the knob {missing[0]!r}. Give it in knobs=[...].")
        self._go_to(state["turned"])
