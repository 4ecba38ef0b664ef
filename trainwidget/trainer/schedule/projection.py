"""A torch scheduler's rates at a later tick, without moving it."""

import copy
from types import SimpleNamespace
from typing import Any

from torch.optim import lr_scheduler

from ...torchutil import compat

_DIRECT = (lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


def can_project(scheduler: Any) -> bool:
    """False where the rate depends on the way there, as with ``ReduceLROnPlateau``."""
    return isinstance(scheduler, _DIRECT) or compat.has_closed_form(scheduler)


def groups_at(scheduler: Any, tick: int) -> list[dict[str, Any]]:
    """The parameter groups as the scheduler would leave them at that ``last_epoch``."""
    groups = [dict(each) for each in scheduler.optimizer.param_groups[: len(scheduler.base_lrs)]]
    shadow = copy.copy(scheduler)
    shadow.optimizer, shadow.last_epoch = SimpleNamespace(param_groups=groups), tick
    rates = compat.rates_of(shadow)
    return [{**group, "lr": rate} for group, rate in zip(groups, rates, strict=True)]
