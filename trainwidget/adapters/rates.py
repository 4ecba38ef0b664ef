"""The rates of optimizers that somebody else steps.

A steered rate is in the groups only for the length of ``optimizer.step()``. So schedulers and
checkpoints never see it, and a rate that nobody has touched is never written at all.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..core import checks
from ..core.checks import Rate, Scalar
from ..core.facts import KnobStatus
from ..plugins.knobs.bindings import KnobBinding
from ..torchutil.optimizers import Optimizers as Optimizers
from ..torchutil.optimizers import by_rate_name
from ..torchutil.steering import Steering

_LR = itemgetter("lr")


def named_optimizers(given: object) -> dict[str, Optimizer]:
    """By the name of each one's rate: "lr" for the first, "lr/<name>" for the others."""
    named = {name: _unwrapped(each) for name, each in by_rate_name(given).items()}
    by_rate_name(named)  # two wrappers may hold the same one
    return named


def _unwrapped(optimizer: Any) -> Optimizer:
    """accelerate's and Lightning's wrappers take no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Give a torch optimizer, or a list or "
            "dict of them, as in tw.watch(optimizer, model=model)."
        )
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise ValueError(f"{type(optimizer).__name__} has no learning rate to steer. Give it lr=.")
    return optimizer


class SteeredRate(KnobBinding):
    """One optimizer's rate. ``on_step(self, rate)`` is called after each of its updates."""

    def __init__(
        self, name: str, optimizer: Optimizer, on_step: Callable[["SteeredRate", float], None]
    ) -> None:
        self.name, self.optimizer, self.view = name, optimizer, KnobStatus(name, "rate", 0.0)
        self._on_step, self._steering = on_step, Steering()
        # It meets the schedule at the next step, so it is exact wherever the scheduler is called.
        self._typed: list[float] | None = None
        self._scheduled: list[float] | None = None  # during a step
        self._in_use: list[float] = []
        self._before_update: Callable[[], None] = lambda: None
        self._hooks: list[RemovableHandle] = []

    def attach(self, before_update: Callable[[], None]) -> None:
        self._before_update = before_update
        # A compiled step would trace the hooks, and be compiled again as their state changes.
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._hooks = [
            self.optimizer.register_step_pre_hook(before),
            self.optimizer.register_step_post_hook(after),
        ]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._leave_step()

    def set(self, rate: Rate) -> None:
        self._typed = self._steering.spread(rate, self._present())

    @property
    def is_typed(self) -> bool:
        return self._steering.typed is not None

    def _present(self) -> list[float]:
        scheduled = self._scheduled or self._in_groups()
        if self._typed is not None:
            return self._typed + scheduled[len(self._typed) :]
        return self._steering.rates(scheduled)

    def _in_groups(self) -> list[float]:
        return list(map(float, map(_LR, self.optimizer.param_groups)))

    def _before_step(self, *_: object) -> None:
        if self._scheduled is not None:
            return  # a subclass's step has called its parent's
        self._before_update()
        scheduled = self._scheduled = self._in_use = self._in_groups()
        if self._typed is not None:
            self._steering.take(self._typed, scheduled)
            self._typed = None
        if self._steering.typed is not None:
            self._in_use = self._steering.rates(scheduled)
            self._put(self._in_use)

    def _after_step(self, *_: object) -> None:
        if self._scheduled is not None:
            self._leave_step()
            self._on_step(self, max(self._in_use))

    def _leave_step(self) -> None:
        scheduled, self._scheduled = self._scheduled, None
        if scheduled is not None and scheduled is not self._in_use:
            self._put(scheduled)

    def _put(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {"typed": self._typed, "steering": self._steering.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._typed = state["typed"]
        self._steering.load_state_dict(state["steering"])

    # As a knob, which the rate of each optimizer after the first is.

    def checked(self, value: Scalar) -> Scalar:
        return checks.amount(self.name, value)

    def read(self) -> float:
        return max(self._present())

    def write(self, value: Scalar) -> None:
        self.set(float(value))

    def put_back(self) -> None:
        """The groups have held their own rates all along."""
