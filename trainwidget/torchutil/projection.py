"""A torch scheduler's rates at a later tick, without moving it."""

import copy
from bisect import bisect_right
from types import SimpleNamespace
from typing import Any

from torch.optim import lr_scheduler

from . import compat

_DIRECT = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


def can_project(scheduler: Any) -> bool:
    """False where the rate depends on the way there, as with ``ReduceLROnPlateau``."""
    if stages := compat.stages_of(scheduler):
        return all(can_project(each) for _, each in stages)
    return isinstance(scheduler, _DIRECT) or compat.has_closed_form(scheduler)


def groups_at(scheduler: Any, tick: int) -> list[dict[str, Any]]:
    """The parameter groups as the scheduler would leave them at that ``last_epoch``."""
    if stages := compat.stages_of(scheduler):
        start, stage = stages[bisect_right(stages, tick, key=lambda each: each[0]) - 1]
        return groups_at(stage, tick - start)
    groups = [dict(each) for each in scheduler.optimizer.param_groups[: len(scheduler.base_lrs)]]
    shadow = copy.copy(scheduler)
    shadow.optimizer, shadow.last_epoch = SimpleNamespace(param_groups=groups), tick
    rates = compat.rates_of(shadow)
    return [{**group, "lr": rate} for group, rate in zip(groups, rates, strict=True)]


def momentum_of(group: dict[str, Any]) -> dict[str, Any]:
    """That of a group whose scheduler cycles it, as one-cycle does. Otherwise it is empty."""
    return {
        key: group[key] for key in ("momentum", "betas") if key in group and "max_momentum" in group
    }
