"""Cooling down: the rates fall in a line to zero, and the run finishes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...core.commands import LENGTHENINGS, Command
from ...core.control.handlers import Handler
from ...core.facts import Notice
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.protocols import HeldRate

_SHARE = 5  # by default, a fifth of the steps so far
_CALLED_OFF = "That has called off the cool-down, so the run goes on to the end of its plan."


class CoolDown(Plugin):
    key = "cool_down"

    def __init__(self, loop: Loop, rates: Sequence[HeldRate]) -> None:
        self._loop, self._record, self._rates = loop, loop.record, rates
        self._start = self._length = 0
        self._start_rates: list[list[float]] = []

    def commands(self) -> dict[str, Handler]:
        return {"cool_down": Handler(self._begin, self._refusal)}

    def obstacle(self) -> str | None:
        """Why other rates cannot be tried now, or None if no cool-down is under way."""
        return "The run is cooling down. Undo takes that back." if self._length else None

    def _refusal(self) -> str | None:
        return self.obstacle() or (None if self._record.lr > 0 else "The rate is 0 already.")

    def _begin(self, sent: Command) -> None:
        record, step = self._record, self._loop.position.step
        lengths = [each.steps for each in record.plan]
        asked = sent.args["steps"] or max(step // _SHARE, 1)
        left = asked if None in lengths else sum(each or 0 for each in lengths) - step
        self._start, self._length = step, max(min(asked, left), 1)
        self._start_rates = [each.present for each in self._rates]
        self._loop.control.note(sent, steps=self._length)
        self.on_update(0.0)
        if self._loop.control.paused:
            self._loop.control.resume()

    def before_change(self, command: Command) -> None:
        """Cancel the cool-down when the user sets a rate or lengthens the plan."""
        conflicts = command.kind == "set_lr" or command.kind in LENGTHENINGS
        if self._length and conflicts and command.source != "callback":
            self._release_rates()
            if command.source == "code":
                self._record.warn(_CALLED_OFF)
            else:
                self._record.notice = Notice("info", _CALLED_OFF)

    def due(self, step: int) -> float:
        return step + 1 if self._length else math.inf

    def on_update(self, scheduled: float) -> None:
        if not self._length:
            return
        if (left := self._start + self._length - self._loop.position.step) <= 0:
            self._release_rates()
            self._loop.finish()
            return
        for rate, first in zip(self._rates, self._start_rates, strict=True):
            rate.hold([each * (left / self._length) for each in first])

    def _release_rates(self) -> None:
        self._length, self._record.lr_ahead = 0, ()
        for each in self._rates:
            each.hold(None)

    def publish(self) -> None:
        """Show the projected rate and the plan as ending where the cool-down does."""
        record, at, end = self._record, self._loop.position, self._start + self._length
        if self._length and not record.ended:
            record.lr_ahead = ((record.progress.step + 1, record.lr), (end, 0.0))
            *earlier, phase = record.plan[: max(at.phase, 0) + 1]
            steps = at.step_in_phase + end - at.step
            epochs = phase.epochs and phase.steps and math.ceil(phase.epochs * steps / phase.steps)
            record.plan = (*earlier, replace(phase, steps=steps, epochs=epochs))

    def state_dict(self) -> dict[str, Any]:
        return {"start": self._start, "length": self._length, "from": self._start_rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start, self._length = state.get("start", 0), state.get("length", 0)
        self._start_rates = state.get("from", [])
