"""Knobs that move by themselves, with the step or with the phase."""

from collections.abc import Mapping
from typing import Any

from ...core import checks, history
from ...core.checks import Scalar
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from .bindings import KnobBinding
from .knob import Course
from .plugin import KnobSet


class KnobSchedules(Plugin):
    """A value depends on the step and on where its course began, so moving twice is harmless."""

    key = "knob_schedules"

    def __init__(self, loop: Loop, knobs: KnobSet, bindings: Mapping[str, KnobBinding]) -> None:
        self._loop, self._record, self._knobs = loop, loop.record, knobs
        self._bindings = {name: each for name, each in bindings.items() if each.schedule}
        # By knob: the phase of its course (None for the run), its first step and its length.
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

    def _value(self, name: str, course: Course) -> Scalar:
        binding, (phase, first, length) = self._bindings[name], self._begun[name]
        done, view = self._record.progress.step - (0 if phase is None else first), binding.view
        if isinstance(course, tuple):
            if length is None:
                raise ValueError(
                    f'Knob "{name}" needs to know how long "{phase}" is, to go from {course[0]} to '
                    f"{course[1]}. Give the phase a length, or the knob a function of the step."
                )
            (start, end), share = course, done / max(length - 1, 1)
            between = start * (end / start) ** share if view.log else start + (end - start) * share
            value: Scalar = end if share >= 1 else between
        else:
            value = checks.scalar(course(done)) if callable(course) else course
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
