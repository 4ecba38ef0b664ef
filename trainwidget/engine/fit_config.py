"""What to do: the checked arguments of ``start`` and ``fit``."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from ..core import checks
from ..core.display import Display, display_of
from ..core.every import Every, interval
from ..core.replay import ScheduledCommand
from ..plugins.knobs.knob import Knob
from .schedule.phase import Mode, Phase, Plateau
from .schedule.schedulers import SchedulerLike

RESCUES = 5


@dataclass(frozen=True, kw_only=True)
class Snapshots:
    """For undo: how often the state is copied within an epoch, and the memory for all copies."""

    every: Every = Every(steps=200)  # noqa: RUF009  (it is frozen)
    megabytes: float = 256

    def __post_init__(self) -> None:
        if interval("every", self.every).steps is None:
            raise ValueError("Snapshots: each epoch has one already. Give every=Every(steps=...).")
        checks.amount("megabytes", self.megabytes)


@dataclass(frozen=True, kw_only=True)
class MemoryWatch:
    """Limits on the autograd graph, in nodes. None is no limit. A steady graph only warns."""

    warn_at: int | None = 25_000
    limit: int | None = 50_000
    on_limit: Literal["pause", "detach"] = "pause"
    warn: bool = True

    def __post_init__(self) -> None:
        for name in ("warn_at", "limit"):
            if getattr(self, name) is not None:
                checks.whole(name, getattr(self, name))
        checks.choice("on_limit", self.on_limit, ("pause", "detach"))


@dataclass(frozen=True, eq=False)
class FitConfig:
    train: Any
    valid: Any = None
    _: KW_ONLY
    epochs: int | None = None
    phases: Sequence[Phase] | None = None
    scheduler: SchedulerLike | None = None
    warmup: int | float | None = None
    until: Plateau | None = None
    batch_size: int = 32
    shuffle: bool = True
    seed: int | None = None
    validate_every: Every = Every(epochs=1)  # noqa: RUF009
    log_every: Every | None = None
    monitor: str = "valid/loss"
    monitor_mode: Mode | None = None
    restore_best: bool = False
    paused: bool = False
    show: bool | Display = True
    name: str | None = None
    folder: str | os.PathLike[str] | None = None
    if_exists: Literal["error", "resume", "new"] = "error"
    checkpoint_every: Every | None = None
    replay: Iterable[ScheduledCommand | Mapping[str, Any]] | None = None
    rescue: bool | int = False
    views: Sequence[Any] = ()
    knobs: Sequence[Knob | str] = ()
    processes: int | None = None
    snapshots: Snapshots = Snapshots()
    memory: MemoryWatch = MemoryWatch()

    def __post_init__(self) -> None:
        object.__setattr__(self, "batch_size", checks.whole("batch_size", self.batch_size))
        if self.processes is not None:
            checks.whole("processes", self.processes)
            if self.views:
                raise ValueError(
                    "views need the model in this process. Leave out views or processes."
                )
        if self.seed is not None:
            object.__setattr__(self, "seed", checks.whole("seed", self.seed, least=0))
        interval("validate_every", self.validate_every)
        if self.log_every is not None:
            interval("log_every", self.log_every)
        if self.checkpoint_every is not None:
            interval("checkpoint_every", self.checkpoint_every)
        if self.folder is None and self.if_exists in ("resume", "new"):
            raise ValueError(f"if_exists={self.if_exists!r} needs a folder. Give folder=... too.")
        checks.choice("monitor_mode", self.monitor_mode, (None, "min", "max"))
        checks.choice("if_exists", self.if_exists, ("error", "resume", "new"))
        display_of(self.show)
        self.rescues()
        kinds = {"monitor": str, "snapshots": Snapshots, "memory": MemoryWatch}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name}={value!r} cannot be used. Give a {kind.__name__}.")

    def plan(self) -> list[Phase]:
        single: dict[str, Any] = {n: getattr(self, n) for n in ("scheduler", "warmup", "until")}
        if (self.epochs is None) == (self.phases is None):
            raise ValueError("Give one of epochs and phases, as in epochs=10.")
        if self.phases is None:
            return [Phase("train", epochs=checks.whole("epochs", self.epochs), **single)]
        for name, value in single.items():
            if value is not None:
                raise ValueError(f"With phases, {name} belongs to a phase: tw.Phase(..., {name}=).")
        given: Any = self.phases
        phases = list(given) if isinstance(given, Iterable) else [given]
        if not phases or not all(isinstance(phase, Phase) for phase in phases):
            raise ValueError(f"phases={phases!r} cannot be used. Give a list of tw.Phase.")
        return phases

    def monitored(self) -> str:
        unvalidated = self.valid is None and self.monitor == "valid/loss"
        return "train/loss" if unvalidated else self.monitor

    def rescues(self) -> int:
        if isinstance(self.rescue, bool):
            return RESCUES if self.rescue else 0
        return checks.whole("rescue", self.rescue, least=0)
