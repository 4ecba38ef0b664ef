"""The ways to say how the rate moves within a phase."""

from collections.abc import Callable
from typing import Any, Literal

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from ...core import checks
from ...torchutil import compat
from ...torchutil.optimizers import write_rate

NAMED = ("one_cycle", "cosine", "linear")
Make = Callable[[Optimizer, Any], LRScheduler]


class Schedule:
    """A torch scheduler that advances ``every`` "step" or "epoch".

    ``make(optimizer, total)`` builds it as the phase begins. ``total`` is the phase's length in
    that unit, or None if it has none. For a single phase, ``make`` may be a ready scheduler.
    A ``ReduceLROnPlateau`` advances at each validation, on the monitored metric.

    ``warmup`` is a number of steps, or a fraction of the phase below 1. The rate rises in a line
    and reaches its full value at the last warm-up step. A step-wise schedule that the phase builds
    starts after the warm-up, and any other runs under it. With ``"one_cycle"``, ``warmup`` sets the
    length of the rise. A named schedule and a fraction need a phase of known length.

    ``add_epochs`` stretches a named schedule over the new length, so the rate moves to the longer
    curve. Any other schedule holds its last rate past its planned end, with a warning if that is
    under a twentieth of the phase's rate.
    """

    def __init__(self, make: Make | LRScheduler, every: Literal["step", "epoch"] = "step") -> None:
        checks.choice("every", every, ("step", "epoch"))
        if isinstance(make, type) or not (callable(make) or isinstance(make, LRScheduler)):
            raise TypeError(
                f"Schedule got {make!r}. Give a function, such as "
                "lambda optimizer, total: StepLR(optimizer, total // 3)."
            )
        self._make, self._every = make, every
        self._gives_rates = False  # it does not start from the phase's rate

    @classmethod
    def by_epoch(cls, rate: Callable[[int], float]) -> "Schedule":
        """``rate(epoch)`` is the largest group's rate. Epochs count from 0 in the phase."""
        if not callable(rate):
            raise TypeError(f"by_epoch got {rate!r}. Give a function from the epoch to the rate.")

        def make(optimizer: Optimizer, total: int | None) -> LRScheduler:
            largest = max(float(group["lr"]) for group in optimizer.param_groups)
            for group in optimizer.param_groups:
                write_rate(group, float(group["lr"]) / largest if largest else 1.0)
            return lr_scheduler.LambdaLR(
                optimizer, lambda epoch: checks.amount(f"by_epoch({epoch})", rate(epoch))
            )

        schedule = cls(make, "epoch")
        schedule._gives_rates = True
        return schedule

    def __repr__(self) -> str:
        return f"Schedule({self._make!r}, every={self._every!r})"


SchedulerLike = str | Schedule | LRScheduler


def schedule_of(scheduler: object) -> str | Schedule | None:
    if scheduler is None or isinstance(scheduler, Schedule):
        return scheduler
    if isinstance(scheduler, str):
        checks.choice("scheduler", scheduler, NAMED)
        return scheduler
    if not isinstance(scheduler, LRScheduler):
        raise TypeError(
            f"scheduler={scheduler!r} is unknown. Give {', '.join(map(repr, NAMED))}, a torch "
            "scheduler, tw.Schedule(make) or tw.Schedule.by_epoch(function)."
        )
    by_step = lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR
    unclear = lr_scheduler.LambdaLR | lr_scheduler.MultiplicativeLR
    inner = compat.inner_schedulers(scheduler)
    if isinstance(scheduler, unclear) or any(isinstance(each, unclear | by_step) for each in inner):
        raise ValueError(
            f"scheduler: a {type(scheduler).__name__} may count steps or epochs. Say which: "
            'tw.Schedule(scheduler, every="step") or every="epoch".'
        )
    return Schedule(scheduler, "step" if isinstance(scheduler, by_step) else "epoch")


def check_unit(schedule: str | Schedule | None, epochs: int | None, steps: int | None) -> None:
    """One that advances by epoch and is as long as the steps would hardly move."""
    ready = ready_scheduler(schedule)
    length = getattr(ready, "T_max", getattr(ready, "total_iters", None))
    if steps and length == steps != epochs and unit_of(schedule) == "epoch":
        raise ValueError(
            f"scheduler: this {type(ready).__name__} is {steps:,} long, as many as the steps, but "
            'would advance once an epoch. Give tw.Schedule(scheduler, every="step").'
        )


def ready_scheduler(schedule: object) -> LRScheduler | None:
    make = schedule._make if isinstance(schedule, Schedule) else None
    return make if isinstance(make, LRScheduler) else None


def unit_of(schedule: str | Schedule | None) -> str:
    return schedule._every if isinstance(schedule, Schedule) else "step"


def build(schedule: str | Schedule, optimizer: Optimizer, total: int | None, rise: int) -> Any:
    """The torch scheduler. ``rise`` is the length of one-cycle's first part, or 0 for the usual."""
    if isinstance(schedule, Schedule):
        make = schedule._make
        made = make if isinstance(make, LRScheduler) else make(optimizer, total)
        if not isinstance(made, LRScheduler):
            raise TypeError(f"Schedule's function returned {made!r}. Return a torch scheduler.")
        return made
    assert total is not None
    if schedule == "cosine":
        return lr_scheduler.CosineAnnealingLR(optimizer, total)
    if schedule == "linear":
        return lr_scheduler.LambdaLR(optimizer, lambda step: (total - step) / total)
    return lr_scheduler.OneCycleLR(
        optimizer,
        [float(group["lr"]) for group in optimizer.param_groups],
        total_steps=total,
        pct_start=min(max(rise, 2), total - 1) / total if rise and total > 2 else 0.3,
        cycle_momentum=not {"momentum", "betas"}.isdisjoint(optimizer.defaults),
    )
