"""The learning rate: a phase's schedule and warm-up, steered by hand.

The scheduler only ever sees its own rates. Between its ticks the groups hold the steered ones.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from ...core.checks import Rate
from ...core.present.text import rate_text
from ...loop.objects import Objects
from ...loop.steering import Steering
from ...torchutil.optimizers import layers_of, peak_rates, write_rate
from ...torchutil.projection import can_project, groups_at, momentum_of
from ...torchutil.tensors import copied
from .phase import Phase
from .schedulers import Schedule, build, check_unit, ready_scheduler, schedule_of, unit_of

_LEFT_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
_MOMENTUM = ("momentum", "betas")
_MANAGED = ("lr", *_MOMENTUM, *_LEFT_BY_SCHEDULERS)
_LR = itemgetter("lr")
Settings = list[dict[str, Any]]


@dataclass
class _ScheduleState:
    """Where the phase's schedule is."""

    base: list[float] = field(default_factory=list)  # before any decay
    scheduled: list[float] = field(default_factory=list)  # the scheduler's own rates now
    before: Settings = field(default_factory=list)  # the groups before it was built
    total: int | None = None  # the ticks it was built for; it holds its rate after them
    ticks: int = 0
    steps: int = 0
    warmup: int = 0  # steps
    rise: int = 0  # one-cycle's own warm-up
    delay: int = 0  # steps before its first tick
    shift: int = 0  # ticks skipped, or taken back, when the batch size changed
    outlasted: bool = False  # the phase is longer than the schedule


class Rates:
    """Builds each phase's scheduler, ticks it, and writes the steered rates to the groups."""

    def __init__(
        self, optimizer: Optimizer, warn: Callable[[str], None], phase: Callable[[], Phase]
    ) -> None:
        self._phase = phase
        # torch's schedulers refuse a wrapper that is no subclass. All share the same groups.
        subclasses = (each for each in layers_of(optimizer) if isinstance(each, Optimizer))
        self._optimizer, self._warn = next(subclasses, optimizer), warn
        self._tensors: dict[int, Tensor] = {}  # the rates that are held in one, by group
        self._steering, self._at = Steering(), _ScheduleState()
        self._schedule: str | Schedule | None = None
        self._scheduler: Any = None
        self._written: list[float] = []
        self._found: Settings = []
        self._objects = Objects(layers_of(optimizer))
        self._ready: tuple[Any, dict[str, Any]] | None = None

    @property
    def present(self) -> list[float]:
        return [float(group["lr"]) for group in self._optimizer.param_groups]

    def largest(self) -> float:
        return float(max(map(_LR, self._optimizer.param_groups)))

    @property
    def base(self) -> float:
        return max(self._at.base)

    @property
    def will_move(self) -> bool:
        return self._scheduler is not None or self._at.steps < self._at.warmup

    @property
    def follows_a_metric(self) -> bool:
        return isinstance(self._scheduler, ReduceLROnPlateau)

    def open(self) -> None:
        """Remember the groups as the user has left them, for ``put_back``."""
        self._tensors = {}
        for index, group in enumerate(self._optimizer.param_groups):
            if isinstance(rate := group["lr"], Tensor):
                shared = any(rate is each for each in self._tensors.values())
                self._tensors[index] = group["lr"] = rate.clone() if shared else rate
        self._found = self._settings()

    def put_back(self) -> None:
        self._apply(self._found)
        for group in self._optimizer.param_groups[len(self._found) :]:
            _strip(group)
        if self._ready:
            scheduler, state = self._ready
            self._objects.load_into(scheduler, state, "scheduler")

    def prepare(self, phase: Phase) -> None:
        """End the last phase's schedule and set this one's rate, before its ``on_begin``."""
        if self._written:
            self._notice_edits()
            at = self._at
            for group, before in zip(self._optimizer.param_groups, at.before, strict=False):
                if "max_momentum" in group:
                    group.update({key: before[key] for key in _MOMENTUM if key in before})
            self.write(self._steering.typed or at.base)
        self._steering.let_go()
        self._scheduler, self._written = None, []
        if isinstance(phase.lr, float) and ready_scheduler(phase.scheduler) is None:
            self.write(self._steering.spread(phase.lr, self.present))

    def begin(self, phase: Phase, epochs: int | None, steps: int | None) -> None:
        """Build the phase's scheduler, given the phase's length as far as that is known."""
        schedule = self._schedule = schedule_of(phase.scheduler)
        ready, by_step = ready_scheduler(schedule), unit_of(schedule) == "step"
        if isinstance(phase.lr, list) and ready is None:
            self.write(self._steering.spread(phase.lr, self.present))
        check_unit(schedule, epochs, steps)
        asked = phase.warmup or 0
        warmup = round(asked * (steps or 0)) if isinstance(asked, float) else asked
        at = self._at = _ScheduleState(base=self.present, before=self._settings())
        if schedule == "one_cycle":
            at.rise = warmup
        else:
            at.warmup = warmup
            at.delay = warmup if by_step and ready is None else 0
        at.total = (steps and max(steps - at.delay, 1)) if by_step else epochs
        self._build()
        if ready is not None:
            at.base = peak_rates(self._optimizer)
            if isinstance(ready, OneCycleLR):
                left = ready.total_steps - ready.last_epoch
                if at.total is None or at.total > left:
                    at.total, at.outlasted = left, True
        at.scheduled = self.present
        if isinstance(schedule, Schedule) and schedule._gives_rates:  # noqa: SLF001
            at.base = self.present
        if ready is not None and isinstance(phase.lr, float | list):
            typed = self._steering.spread(phase.lr, self.present)
            self._steering.take(typed, at.scheduled)
        self._steer()

    def _build(self) -> None:
        ready = ready_scheduler(self._schedule)
        if ready is None:
            for group in self._optimizer.param_groups:
                _strip(group)
        elif self._ready is None:
            self._ready = ready, self._state_of(ready)
        at, schedule = self._at, self._schedule
        self._scheduler = schedule and build(schedule, self._optimizer, at.total, at.rise)

    def _rebuild(self) -> None:
        with self._scheduled_groups():
            self._apply(self._at.before)
            self._build()

    @contextmanager
    def _scheduled_groups(self) -> Iterator[None]:
        """Hide the groups that were added since the scheduler was built, which would break it."""
        groups, known = self._optimizer.param_groups, len(self._at.before)
        added, groups[known:] = groups[known:], []
        try:
            yield
        finally:
            groups += added

    # Ticks.

    def after_step(self) -> None:
        at = self._at
        at.steps += 1
        by_step = self._scheduler is not None and self._ticks_on("step")
        if by_step or at.steps <= at.warmup:
            self._notice_edits(at.steps - 1)
            if by_step and at.steps > at.delay:
                self._tick()
            self._steer()

    def after_epoch(self) -> None:
        if self._ticks_on("epoch"):
            self._notice_edits()
            self._tick()
            self._steer()

    def after_validation(self, value: float, mode: str) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            check_plateau_mode(self._scheduler, mode)
            self._notice_edits()
            self._step_scheduler(value)
            self._steer()

    def _ticks_on(self, unit: str) -> bool:
        return (
            self._scheduler is not None
            and unit_of(self._schedule) == unit
            and not self.follows_a_metric
        )

    def _tick(self) -> None:
        at = self._at
        at.ticks += 1
        if at.total is None or at.ticks < at.total:
            self._step_scheduler()
        elif at.ticks == at.total and at.outlasted:
            self._warn_if_near_zero()

    def _step_scheduler(self, *metric: float) -> None:
        at = self._at
        self.write(at.scheduled)
        with self._scheduled_groups():
            self._scheduler.step(*metric)
        at.scheduled = self.present

    # Steering.

    def set(self, rate: Rate, highest: float = 0.0) -> None:
        """Use this rate from now on, or in place of the schedule's ``highest`` rate to come."""
        self._notice_edits()
        typed = self._steering.spread(rate, self.present)
        now = self._warmed(self._at.scheduled, self._at.steps)
        peak = [highest * (each / max(self._at.base)) for each in self._at.base if highest]
        self._steering.take(typed, peak if highest > max(now) else now)
        self._steer()

    def hold(self, rates: list[float] | None) -> None:
        self._notice_edits()
        self._steering.held = rates
        self._steer()

    def lengthen(self, steps: int | None) -> None:
        """Stretch a named schedule, since the phase has grown to this many steps."""
        at = self._at
        self._notice_edits()
        if not isinstance(self._schedule, str) or steps is None:
            at.outlasted = True
            if self._scheduler and at.total is not None and at.ticks >= at.total:
                self._warn_if_near_zero()
            return
        ended, steered = at.ticks >= (at.total or 0), self.present
        at.total = max(steps - at.delay + at.shift, at.ticks + 1)
        self._rebuild()
        self._scheduler.last_epoch = at.ticks
        self._apply(_managed(groups_at(self._scheduler, at.ticks)))
        at.scheduled = self.present
        if (typed := self._steering.typed) is not None:
            if ended:  # a rate typed near the schedule's zero must not rise with the schedule
                steered = list(map(min, self._rates_at(at.scheduled, at.steps), typed))
            self._steering.take(steered, self._warmed(at.scheduled, at.steps))
        self._steer()

    def refit(self, left: int) -> None:
        """Fit the rest of a named schedule into the ``left`` steps that the phase now has."""
        at = self._at
        if not self._ticks_on("step") or at.total is None or at.ticks >= at.total:
            return
        if not isinstance(self._schedule, str):
            at.outlasted = True
            self._warn(
                "The schedule counts steps, and keeps its length though the phase's has changed. "
                'A named one, such as scheduler="cosine", follows the batch size.'
            )
            return
        ahead = left - max(at.delay - at.steps, 0)
        pace = max(ahead, 1) / (at.total - at.ticks)
        ticks = round(at.ticks * pace)
        at.shift, at.ticks = at.shift + ticks - at.ticks, ticks
        at.rise, at.total = at.rise and max(round(at.rise * pace), 1), ticks + 1
        self.lengthen(at.steps + left)

    def _warn_if_near_zero(self) -> None:
        if (rate := max(self._rates_at(self._at.scheduled, self._at.steps))) < self.base / 20:
            self._warn(
                f"The schedule has ended, and the rate stays at {rate_text(rate)}, near zero. "
                "Raise it with set_lr, or add a phase with its own rate."
            )

    def _notice_edits(self, steps: int | None = None) -> None:
        """Take a rate written straight into a group as typed. A new group keeps its rate."""
        at, present = self._at, self.present
        if present == self._written:
            return
        known = len(at.scheduled)
        at.scheduled = at.scheduled + present[known:]
        at.base = at.base + present[known:]
        if present[:known] != self._written or self._steering.typed is not None:
            warmed = self._warmed(at.scheduled, at.steps if steps is None else steps)
            self._steering.take(present, warmed)
        self._written = present

    def _warmed(self, scheduled: list[float], steps: int) -> list[float]:
        warmup = self._at.warmup
        return [r * ((steps + 1) / warmup) for r in scheduled] if steps < warmup else scheduled

    def _rates_at(self, scheduled: list[float], steps: int) -> list[float]:
        return self._steering.rates(self._warmed(scheduled, steps))

    def _steer(self) -> None:
        self.write(rates := self._steering.follow(self._warmed(self._at.scheduled, self._at.steps)))
        self._written = self.present[: len(rates)] if self._tensors else rates  # a tensor rounds

    def ahead(
        self, offsets: Sequence[int], per_epoch: int | None, into_epoch: int, *, steered: bool
    ) -> Settings | None:
        """The largest rate, and a scheduled momentum, that many steps from now, if it can tell."""
        at, scheduler = self._at, self._scheduler
        steering = copy.copy(self._steering) if steered else Steering()
        by_step = unit_of(self._schedule) == "step"
        if not self.will_move:
            return None
        if scheduler and not (can_project(scheduler) and (by_step or per_epoch)):
            return None
        points = []
        for offset in offsets:
            later = self._optimizer.param_groups
            scheduled, step = at.scheduled, at.steps + offset
            tick = step - at.delay + at.shift if by_step else at.ticks
            tick += 0 if by_step else (into_epoch + offset) // (per_epoch or 1)
            if at.total is not None:
                tick = min(tick, at.total - 1)
            if scheduler and tick > at.ticks:
                later = groups_at(scheduler, scheduler.last_epoch + tick - at.ticks)
                scheduled = [group["lr"] for group in later]
            rate = max(steering.follow(self._warmed(scheduled, step)))
            points.append({"lr": rate} | momentum_of(later[0]))
        return points

    # The groups.

    def write(self, rates: list[float]) -> None:
        groups = self._optimizer.param_groups
        for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
            group["lr"] = self._tensors.get(index, group["lr"])  # a restore brings a copy
            write_rate(group, rate)

    def _settings(self) -> Settings:
        return _managed(self._optimizer.param_groups)

    def _apply(self, settings: Settings) -> None:
        for group, saved in zip(self._optimizer.param_groups, settings, strict=False):
            _strip(group)
            group.update({key: value for key, value in saved.items() if key != "lr"})
        self.write([float(saved["lr"]) for saved in settings])

    def _state_of(self, scheduler: object) -> Any:
        """A copy of a scheduler's state. One that it holds stays the live object."""
        return copied(self._objects.state_of(scheduler, "scheduler"))

    def state_dict(self) -> dict[str, Any]:
        return {
            "course": asdict(self._at),
            "steering": self._steering.state_dict(),
            "written": self._written,
            "groups": self._settings(),
            "scheduler": self._scheduler and self._state_of(self._scheduler),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = copied(state)
        self._schedule, self._at = (
            schedule_of(self._phase().scheduler),
            _ScheduleState(**state["course"]),
        )
        self._rebuild()
        if self._scheduler:
            self._objects.load_into(self._scheduler, state["scheduler"], "scheduler")
        self._apply(state["groups"])
        self._steering.load_state_dict(state["steering"])
        self._written = state["written"]


def check_plateau_mode(scheduler: object, mode: str) -> None:
    if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != mode:
        raise ValueError(
            f"scheduler: ReduceLROnPlateau has mode={scheduler.mode!r}, but the monitored metric "
            f"is best at its {mode}. Change its mode, or monitor=."
        )


def _managed(groups: Settings) -> Settings:
    return [{k: g[k] for k in _MANAGED if k in g} | {"lr": float(g["lr"])} for g in groups]


def _strip(group: dict[str, Any]) -> None:
    for key in _LEFT_BY_SCHEDULERS:
        group.pop(key, None)
