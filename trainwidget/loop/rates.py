"""The rates of optimizers that the user's code steps.

A steered rate is in the groups only for the length of ``optimizer.step()``. So schedulers and
checkpoints never see it, and a rate that nobody has touched is never written at all.
"""

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from operator import itemgetter
from typing import Any

import torch
from torch.optim import Optimizer

from ..core.checks import Rate
from ..torchutil.optimizers import layers_of, peak_rates, write_rate
from ..torchutil.projection import can_project, groups_at, momentum_of
from .steering import Steering

_LR = itemgetter("lr")


class SteeredRate:
    """One optimizer's rates, which hooks steer for the length of each step."""

    def __init__(self, name: str, optimizer: Optimizer) -> None:
        # A wrapper takes no hooks, and shares its groups with what it wraps.
        self.name, self.optimizer = name, [*layers_of(optimizer)][-1]
        self._steering, self._planned = Steering(), peak_rates(optimizer)
        # It meets the schedule at the next step, so it is exact wherever the scheduler is called.
        self._typed: list[float] | None = None
        self._just_typed: list[float] | None = None
        self._is_peak = False
        self._in_step = False
        self.scheduled: list[float] = []  # at the last step
        self._in_use: list[float] = []
        self.forced: float | None = None  # by a stop that cannot be obeyed yet

    def attach(
        self, hooks: ExitStack, before: Callable[[], None], after: Callable[[Any, float], None]
    ) -> None:
        """Hook the optimizer until ``hooks`` closes. ``after`` gets the largest rate in use."""

        def before_step() -> None:
            if not self._in_step:  # or else a subclass's step has called its parent's
                before()
                self._steer()

        def after_step() -> None:
            if self._in_step:
                self._leave_step()
                after(self, max(self._in_use))

        hooks.enter_context(self.optimizer.register_step_pre_hook(_uncompiled(before_step)))
        hooks.enter_context(self.optimizer.register_step_post_hook(_uncompiled(after_step)))
        hooks.callback(self._leave_step)

    def set(self, rate: Rate, *, peak: bool = False) -> None:
        """Use this rate at the next step, and scale the schedule by it from there."""
        self._typed, self._is_peak = self._steering.spread(rate, self.present), peak

    @property
    def is_typed(self) -> bool:
        return self._steering.typed is not None

    def read(self) -> float:
        """The largest rate of the next step."""
        return max(self.present)

    def hold(self, rates: list[float] | None) -> None:
        self._steering.held = rates

    def ahead(self, scheduler: Any, ticks: Iterable[int]) -> list[dict[str, Any]] | None:
        """The largest steered rate, and any scheduled momentum, that many ticks from now."""
        now, steering, found = self._in_groups(), copy.copy(self._steering), []
        if not can_project(scheduler):
            return None
        own = groups_at(scheduler, scheduler.last_epoch)
        if not math.isclose(own[0]["lr"], now[0], rel_tol=1e-3):  # something else moves it too
            return None
        if self._typed is not None:
            steering.take(self._typed, self._anchor(now, peak=self._is_peak))
        for tick in ticks:
            groups = groups_at(scheduler, scheduler.last_epoch + tick)
            rate = max(steering.follow(list(map(_LR, groups))))
            found.append({"lr": rate} | momentum_of(groups[0]))
        return found

    @property
    def present(self) -> list[float]:
        """Each group's rate, as steered."""
        scheduled = self.scheduled if self._in_step else self._in_groups()
        if self._typed is None or self._steering.held is not None:
            return self._steering.rates(scheduled)
        (ahead := Steering()).take(self._typed, self._anchor(scheduled, peak=self._is_peak))
        return ahead.rates(scheduled)

    def _anchor(self, scheduled: list[float], *, peak: bool) -> list[float]:
        """The scheduled rates that a typed rate stands for: the present ones, or their peak."""
        rises = peak and max(scheduled) > max(self.scheduled, default=-1)
        return list(map(max, scheduled, self._planned)) if rises else scheduled

    def _in_groups(self) -> list[float]:
        return list(map(float, map(_LR, self.optimizer.param_groups)))

    def _steer(self) -> None:
        """Write the steered rates into the groups, as the step begins."""
        scheduled = self._in_use = self._in_groups()
        if self._typed is not None:
            self._steering.take(self._typed, self._anchor(scheduled, peak=self._is_peak))
        self._just_typed, self._typed, self.scheduled = self._typed, None, scheduled
        self._in_step = True
        if self.forced is not None:
            self._in_use = Steering().spread(self.forced, scheduled)
        elif self._steering.typed is not None or self._steering.held is not None:
            self._in_use = self._steering.follow(scheduled)
        if self._in_use is not scheduled:
            self._put(self._in_use)

    def after_closure(self) -> None:
        """Steer again if the closure has written a rate, as Lightning's ``training_step`` may."""
        if self._in_step and self._in_groups() != self._in_use:
            self._typed = self._just_typed
            self._steer()

    def _leave_step(self) -> None:
        """Write the scheduled rates back."""
        if self._in_step and self._in_use is not self.scheduled:
            self._put(self.scheduled)
        self._in_step = False

    def _put(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            write_rate(group, rate)

    def state_dict(self) -> dict[str, Any]:
        own = {"typed": self._typed, "is_peak": self._is_peak, "scheduled": self.scheduled}
        return own | {"steering": self._steering.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._typed, self._is_peak = state["typed"], state.get("is_peak", False)
        self.scheduled = state.get("scheduled", [])
        self._steering.load_state_dict(state["steering"])


def _uncompiled(hook: Callable[[], None]) -> Any:
    """Keep the hook out of a compiled step, which would recompile as its state changes."""
    disabled = torch.compiler.disable(hook)  # type: ignore[no-untyped-call]
    return lambda *_: disabled() if torch.compiler.is_compiling() else hook()


class SteeredRates(list[SteeredRate]):
    """A ``SteeredRate`` for each optimizer, as one piece of the state."""

    def __init__(self, optimizers: Mapping[str, Optimizer]) -> None:
        super().__init__(SteeredRate(name, each) for name, each in optimizers.items())

    def read(self) -> list[tuple[str, float]]:
        return [(each.name, each.read()) for each in self]

    def state_dict(self) -> dict[str, Any]:
        return {each.name: each.state_dict() for each in self}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for each in self:
            each.load_state_dict(state.get(each.name) or each.state_dict())
