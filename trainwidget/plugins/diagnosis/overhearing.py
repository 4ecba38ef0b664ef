"""What every run overhears by itself, and the certain faults that it names in its first steps."""

import math
import warnings
from contextlib import suppress
from typing import Any

from ...core.facts import Notice
from ...torchutil import compat
from ...torchutil.optimizers import layers_of
from ..base_loop import BaseLoop
from ..plugin import Plugin
from ..protocols import Restorable
from .case import Case
from .examination import FIRST, examine
from .listener import Heard, Listener
from .modes import Modes

ROOM = 32 * 2**20
_FIRST_STEPS = 3
# A loop of the user's cannot be made to take steps once it has ended, so more of them are kept.
_STEPS_TO_KEEP, _MOST_KEPT, _SPACING = 16, 40, 1.25
_SECONDS_APART = 0.5  # of the later ones, on average. Each costs about a millisecond
_COMPILED = "The steps of a compiled model are overheard only while the run can go back."


class Overhearing(Plugin):
    """It begins after the first step, by when lazy layers are made and a compiler has shown."""

    def __init__(self, loop: BaseLoop, state: Restorable, *, ours: bool) -> None:
        self._loop, self._state, self._ours = loop, state, ours
        self.heard, self.why_deaf = list[Heard](), ""
        self.data: dict[str, Any] = {}
        self.modes = Modes(loop.model)
        self._listener: Listener | None = None
        self._due, self._room, self._has_judged = math.inf, ROOM, False
        self._first_step: int | None = None

    def optimizers(self) -> list[Any]:
        return [[*layers_of(each)][-1] for each in self._state.weights.optimizers]

    def case(self, **more: Any) -> Case:
        own: dict[str, Any] = {"heard": self.heard, "why_deaf": self.why_deaf, "modes": self.modes}
        loop = self._loop
        return Case(
            model=loop.model, optimizers=self.optimizers(), record=loop.record, **own | more
        )

    def look_for_data(self) -> None:
        with suppress(Exception):
            self.data |= self._loop.datasets()

    def phase_began(self) -> None:
        self.modes.look_again()

    def due(self, step: int) -> float:
        # The user's loop may switch modes after any step.
        if self._listener or (self.modes.layers and not self._ours):
            return step + 1
        return self._due if self._has_time() else math.inf

    def updated(self, scheduled: float) -> None:
        self.modes.updated(self._loop.position.step)

    def saw_validation(self) -> None:
        if not self.why_deaf:
            self.modes.validated(self._loop.position.step)

    def between_steps(self) -> None:
        step = self._loop.position.step
        self.modes.between_steps(step)
        if self._first_step is None:
            self._first_step, self._due, self._compiled = step, step + 1, compat.compilations()
        if listener := self._listener:
            if not listener.is_on:
                self.stop_listening()
            elif not self._has_judged and len(listener.heard) >= self._enough():
                self._judge([*self.heard, *listener.heard])
        elif step >= self._due and self._has_time() and not self._loop.control.ending:
            self._listen()

    def _has_time(self) -> bool:
        later = len(self.heard) - _STEPS_TO_KEEP + 1
        return later * _SECONDS_APART <= self._loop.timing.clock.now()

    def _enough(self) -> int:
        return _FIRST_STEPS * len(self._state.weights.optimizers)

    def _listen(self) -> None:
        loop, optimizers = self._loop, self.optimizers()
        if not self._has_judged:
            self.look_for_data()
            if compat.compilations() > self._compiled or compat.has_compiled_parts(loop.model):
                self.why_deaf = _COMPILED
            if loop.ranks > 1:
                self.why_deaf = "On several ranks only the gradients are overheard."
        wanted = _FIRST_STEPS if self._ours or self.why_deaf else _STEPS_TO_KEEP
        steps, self._due = max(wanted - len(self.heard) // len(optimizers), 1), math.inf
        with suppress(Exception):  # an optimizer may take no hooks
            self._listener = Listener(
                loop.model, optimizers, steps, self._room, gradients_only=bool(self.why_deaf)
            )

    def stop_listening(self) -> None:
        self.modes.close()
        listener, self._listener = self._listener, None
        if listener is None:
            return
        listener.close()
        self.heard += listener.heard
        self._room -= sum(each.size() for each in listener.heard)
        step, count = self._loop.position.step, len(self.heard)
        if listener.failure:
            self.why_deaf = f"The loop could not be overheard: {listener.failure}"
        elif count < self._enough():
            self._due = step
        elif not (self._ours or self.why_deaf) and self._room > 0 and count < _MOST_KEPT:
            age = step - (self._first_step or 0)
            self._due = step + (age * (_SPACING - 1) if count >= _STEPS_TO_KEEP else 0)
        if not self._has_judged and count >= self._enough():
            self._judge(self.heard)

    def _judge(self, heard: list[Heard]) -> None:
        self._has_judged, record = True, self._loop.record
        if not (report := examine(self.case(heard=heard), FIRST)) or self._loop.rank:
            return
        if not record.notice:
            record.notice = Notice("info", report[0].text)
        if not self._loop.host.has_controls():
            warnings.warn(report[0].text, RuntimeWarning, stacklevel=1)
        record.announce()

    def resting(self) -> None:
        self.stop_listening()

    def ending(self) -> None:
        self.stop_listening()

    def superseded(self) -> None:
        self.heard, self.data = [], {}
