"""What to do: the checked arguments of ``start`` and ``fit``."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core import checks
from ..core.every import Every, interval
from ..features.options import RunOptions
from .schedule.phase import Phase, Plateau
from .schedule.schedulers import SchedulerLike

BATCH_SIZE = 32


@dataclass(frozen=True, eq=False, kw_only=True)
class FitConfig(RunOptions):
    train: Any
    valid: Any
    epochs: int | None
    steps: int | None
    phases: Sequence[Phase] | None
    scheduler: SchedulerLike | None
    warmup: int | float | None
    until: Plateau | None
    batch_size: int
    shuffle: bool
    collate_fn: Callable[[list[Any]], Any] | None
    seed: int | None
    validate_every: Every
    log_every: Every | None
    processes: int | None
    has_callbacks: bool = False  # so the monitor may be a number that one of them logs

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "batch_size", checks.whole("batch_size", self.batch_size))
        if self.collate_fn is not None and not callable(self.collate_fn):
            raise TypeError(f"collate_fn={self.collate_fn!r} cannot be called. Give a function.")
        if self.processes is not None:
            checks.whole("processes", self.processes)
        if self.seed is not None:
            object.__setattr__(self, "seed", checks.whole("seed", self.seed, least=0))
        interval("validate_every", self.validate_every)
        if self.log_every is not None:
            interval("log_every", self.log_every)

    def plan(self) -> list[Phase]:
        single: dict[str, Any] = {n: getattr(self, n) for n in ("scheduler", "warmup", "until")}
        lengths = {n: count for n in ("epochs", "steps") if (count := getattr(self, n)) is not None}
        if len(lengths) + (self.phases is not None) != 1:
            raise ValueError("Give one of epochs and phases, or else steps, as in epochs=10.")
        if self.phases is None:
            single |= {unit: checks.whole(unit, length) for unit, length in lengths.items()}
            return [Phase("train", **single)]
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
