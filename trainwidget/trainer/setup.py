"""A job as checked: its data, plan and goal, and where the run stands in them."""

import math
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..core.record import Record
from ..core.timing import Timing
from ..data.left_out import LeftOut
from ..data.named_sets import named_sets, splits_of
from ..data.passes import Pass, pass_over, workers_of
from ..data.sources import Batches, Batching, Source, source_of
from ..features.knobs.bindings import UserKnobs
from ..loop.best import Goal
from ..loop.metrics import MetricLog
from ..loop.position import Position
from ..loop.rates import SteeredRates
from ..torchutil.compat import apart
from ..torchutil.randomness import Randomness, generators_in, take_seed
from .fit_config import BATCH_SIZE, FitConfig
from .metrics.goals import goal_of
from .metrics.whole import WholeMetric
from .schedule.phase import Phase, Plateau
from .schedule.plan import PhaseState, Plan
from .schedule.rates import Rates
from .trainer_config import TrainerConfig

_BATCHED_ALREADY = (
    "has no effect, since the data comes in batches already. Give it to the DataLoader, or give "
    "the dataset itself."
)


class Setup:
    """Building one checks the job and changes nothing."""

    def __init__(self, config: TrainerConfig, fit: FitConfig) -> None:
        self.config, self.fit, self.model, self.schema = config, fit, config.model, config.schema
        self.valid_forward = config.valid_forward or config.forward
        self.record, self.position, self.timing = Record(), Position(), Timing()
        self.knobs = UserKnobs(fit.knobs)
        self.further_rates = SteeredRates(config.further)
        self.rates = Rates(config.optimizer, self.record.warn, lambda: self.current.phase)
        self.log = MetricLog(self.record, self.position)
        self.data: Pass | None = None
        self.batching = Batching(fit.batch_size, fit.shuffle, 0, config.join_single, fit.collate_fn)
        self._generators: list[torch.Generator] = []
        self._workers: list[Any] = []
        self._private = generators_in([fit.train, fit.collate_fn, *(x.data for x in fit.plan())])
        self.randomness = Randomness(config.home, self._generators, self._workers, self._private)
        self.train = self._source("train", fit.train, self.batching)
        self.left_out = LeftOut()
        self.left_out.follow(self.train)
        sets = named_sets(fit.valid, fit.train)
        self.splits = splits_of(list(sets))  # by each validation set's name
        self.valid_sets = {self.splits[name]: self._held_out(name, sets[name]) for name in sets}
        self.valid = next(iter(self.valid_sets.values()), None)  # the first, which views draw
        self.plan = Plan(config, fit.plan(), self._source_for)
        self.goal = goal_of(
            "monitor", fit.monitored(), fit.monitor_mode, config, *self._measuring()
        )
        self.record.monitor = self.goal.name
        self.log.measured = {"train/loss", *(f"{each}/loss" for each in self.valid_sets)}

    def take_seed(self) -> None:
        self.batching.seed = take_seed(self.fit.seed)

    def _warn_of_idle_options(self) -> None:
        size, trained = self.fit.batch_size, [entry.source for entry in self.plan.entries]
        sources = [*self.valid_sets.values(), *trained]
        whole = [n for n, each in self.config.metrics.items() if isinstance(each, WholeMetric)]
        if whole and not self.valid:
            self.record.warn(
                f"The metric {whole[0]!r} gets no curve, since it is measured on validation data. "
                "Give valid, or use run.evaluate(data)."
            )
        batched = [each for each in sources if isinstance(each, Batches)]
        if batched != sources or any(isinstance(each.given, IterableDataset) for each in batched):
            return
        if self.fit.collate_fn:
            self.record.warn(f"collate_fn {_BATCHED_ALREADY}")
        if size != BATCH_SIZE and not any(x.has_size(size) for x in batched):
            self.record.warn(f"batch_size={size} {_BATCHED_ALREADY}")

    def _source(self, name: str, data: Any, batching: Batching) -> Source:
        source = source_of(name, data, batching, self.config.home, self.config.dtype)
        self._generators += [g for g in source.generators if g not in self._generators]
        self._workers += [each for each in workers_of(source) if each not in self._workers]
        return source

    def _held_out(self, name: str, data: Any) -> Source:
        own = apart(data) if data is self.fit.train else data
        in_order = self.batching.in_order()
        source = self._source(f"valid[{name!r}]" if name else "valid", own, in_order)
        source.given = data
        return source

    def _source_for(self, phase: Phase) -> Source:
        if phase.until:
            self.goal_of(phase.until)
        return self.train if phase.data is None else self._source("data", phase.data, self.batching)

    def goal_of(self, until: Plateau) -> Goal:
        return goal_of("until", until.metric, until.mode, self.config, *self._measuring())

    def _measuring(self) -> tuple[dict[str, str], bool]:
        return self.splits, self.fit.has_callbacks

    def pass_over(self, epoch: int) -> Pass:
        return pass_over(self.current.source, epoch, self.randomness, self.record.warn, self.knobs)

    @property
    def current(self) -> PhaseState:
        return self.plan.entries[max(self.position.phase, 0)]

    def steps_left(self) -> int | None:
        """In this phase, if that is known."""
        at, entry, per_epoch = self.position, self.current, self.plan.steps_per_epoch(self.current)
        if entry.steps is not None:
            return entry.steps - at.step_in_phase
        if entry.epochs is None or per_epoch is None:
            return None
        done = at.step_in_epoch
        if at.epoch_open and self.data and (batches := self.data.left) is not None:
            done = per_epoch - math.ceil(batches / self.config.accumulate)  # its size may change
        return max((entry.epochs - at.epoch_in_phase) * per_epoch - done, 0)
