"""The rate finder in somebody else's loop, which takes steps that nothing else hears of."""

import math
from collections.abc import Callable
from typing import Any

from ..core.control.control import Control
from ..core.control.state import RunUntil
from ..loop.best import Goal
from ..loop.rates import SteeredRate
from ..plugins.protocols import RateSweep
from .state import WatchedState

_MOST_SILENT_STEPS = 200


class LoopSweep:
    is_on = False

    def __init__(self, control: Control, state: WatchedState, rate: SteeredRate, goal: Goal):
        self._control, self._state, self._rate, self._goal = control, state, rate, goal

    def sweep(self, rates: RateSweep, origin: dict[str, Any], then: Callable[[], None]) -> None:
        control = self._control
        if self._state.point != "tail" and self._state.is_last_chance():
            raise ValueError("the loop has no steps left")
        paused, until = control.paused, control.until

        def finish() -> None:
            self.is_on, self._rate.forced = False, None
            self._state.load_state_dict(origin)
            then()
            if not paused:
                control.resume(until)

        self.is_on, self._rate.forced, self._rates = True, next(rates), rates
        self._place = {key: x for key, x in origin.items() if key not in ("weights", "attributes")}
        self._losses, self._silent, self.has_stepped = list[float](), 0, False
        self.steps = 0  # since the loop last stood at the origin
        self._loss: float | None = None
        control.resume(RunUntil(lambda: self._rate.forced is None, finish, finish))

    def hear(self, loss: float) -> None:
        self._losses.append(loss)

    def at_boundary(self) -> None:
        """A loop that logs now and then keeps its last loss."""
        is_sound = all(map(math.isfinite, self._losses))
        if self.has_stepped or not is_sound:  # a scaler skips a step that is not finite
            if self._losses:
                self._loss = sum(self._losses) / len(self._losses)
            self._losses, self.has_stepped, self._silent = [], False, self._silent + 1
            self.steps += 1
            try:
                if self._loss is not None or self._silent > _MOST_SILENT_STEPS:
                    self._rate.forced = self._rates.send(self._loss if is_sound else None)
            except StopIteration:
                self._rate.forced = None

    def keep_going(self) -> None:
        self._state.driver.keep_sweeping(self._go_back)

    def _go_back(self) -> None:
        self.steps = 0
        self._state.load_state_dict(self._place)

    def higher_is_better(self) -> bool:
        return self._goal.mode == "max"

    def validate(self) -> dict[str, float]:
        return {}
