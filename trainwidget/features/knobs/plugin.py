"""The plugins that set a run's knobs, by command or by schedule, and restore them at its end."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ...core import checks, history
from ...core.checks import Scalar
from ...core.commands import Command, CommandError
from ...core.control.control import Control
from ...core.control.handlers import Handler
from ...core.replay import ScheduledCommand
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...torchutil.randomness import Randomness
from .bindings import KnobBinding, UserKnob
from .knob import PhaseSchedule


class KnobSet(Plugin):
    """Serves ``set_knob``. Its state is the value of each knob that has been set."""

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
        self.by_hand: set[str] = set()  # their schedules are suspended
        self._is_restored = False  # the run has ended, and the knobs have their original values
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
        """Set a knob for a schedule, with no event in the journal."""
        self._turned[name] = value
        self._bindings[name].write(value)

    def publish(self) -> None:
        """Show the present values, which a schedule or the user's code may have moved."""
        if not self._is_restored:
            shown = (replace(each.view, value=each.read()) for each in self._bindings.values())
            self._control.record.knobs = tuple(shown)

    def setup(self) -> None:
        for binding in self._bindings.values():
            binding.remember()

    def on_start(self) -> None:
        if self._is_restored:
            self._is_restored = False
            self.setup()
            with self._randomness.untouched():
                self._set_all(self._turned)

    def put_back(self) -> None:
        """Restore the original values. The record goes on showing the last ones."""
        self._is_restored = True
        with ExitStack() as stack:  # each is restored even if another raises
            for name in self._turned:
                stack.callback(self._bindings[name].put_back)

    @contextmanager
    def final_values(self) -> Iterator[None]:
        """After the end, the user's knobs have the run's values again for the block."""
        with ExitStack() as stack:
            for name, value in self._turned.items() if self._is_restored else ():
                if isinstance(knob := self._bindings[name], UserKnob):
                    stack.callback(self._write_keeping_rng, knob, knob.read())
                    self._write_keeping_rng(knob, value)
            yield

    def _write_keeping_rng(self, knob: KnobBinding, value: Scalar) -> None:
        with self._randomness.untouched():
            knob.write(value)

    def _set_all(self, turned: Mapping[str, Scalar]) -> None:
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
        self._set_all(state["turned"])


class KnobSchedules(Plugin):
    """Sets the scheduled knobs between steps. Doing so twice at one step is harmless."""

    key = "knob_schedules"

    def __init__(self, loop: Loop, knobs: KnobSet, bindings: Mapping[str, KnobBinding]) -> None:
        self._loop, self._record, self._knobs = loop, loop.record, knobs
        self._bindings = {name: each for name, each in bindings.items() if each.schedule}
        # By knob: the phase of its schedule (None for the run), its first step and its length.
        self._begun: dict[str, tuple[str | None, int, int | None]] = {}

    def setup(self) -> None:
        phases = [phase.name for phase in self._record.plan]
        for name, binding in self._bindings.items():
            unknown = [each for each in binding.schedule if each not in (None, *phases)]
            if unknown and phases:
                self._record.warn(
                    f'Knob "{name}" has a schedule for the phase {unknown[0]!r}, but the phases '
                    f"are {phases}."
                )

    def on_phase_start(self) -> None:
        self.on_boundary()

    def on_boundary(self) -> None:
        progress = self._record.progress
        for name, binding in self._bindings.items():
            phase = None if None in binding.schedule else progress.phase
            if phase not in binding.schedule:
                continue
            if begins := (name not in self._begun or self._begun[name][0] != phase):
                self._begun[name] = phase, progress.step, self._loop.steps_left()
                self._knobs.by_hand.discard(name)
            if name in self._knobs.by_hand:
                continue
            previous, value = binding.read(), self._value(name, binding.schedule[phase])
            self._knobs.put(name, value)
            if begins:
                self._record.note("set_knob", "schedule", name=name, value=value, previous=previous)

    def _value(self, name: str, schedule: PhaseSchedule) -> Scalar:
        binding, (phase, first, length) = self._bindings[name], self._begun[name]
        done, view = self._record.progress.step - (0 if phase is None else first), binding.view
        if isinstance(schedule, tuple):
            start, end = schedule
            if length is None:
                raise ValueError(
                    f'Knob "{name}" needs to know how long "{phase}" is, to go from {start} to '
                    f"{end}. Give the phase a length, or the knob a function of the step."
                )
            share = done / max(length - 1, 1)
            between = start * (end / start) ** share if view.log else start + (end - start) * share
            value: Scalar = end if share >= 1 else between
        else:
            value = checks.scalar(schedule(done)) if callable(schedule) else schedule
        if view.kind == "slider":
            value = min(max(checks.finite(name, value), view.low), view.high)
        return binding.checked(value)

    def on_step_end(self, loss: object, target: object) -> None:
        for name, binding in self._bindings.items():
            if not isinstance(value := binding.read(), str):
                step = self._record.progress.step
                history.extend(self._record.history, f"knob/{name}", [step], [float(value)])

    def state_dict(self) -> dict[str, Any]:
        return {"begun": dict(self._begun), "by_hand": sorted(self._knobs.by_hand)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._begun, self._knobs.by_hand = dict(state["begun"]), set(state["by_hand"])
