"""What Trainer's loop works with: its data, plan, stepper and metrics, and their joint state."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..core.record import Record
from ..core.timing import Timing
from ..data.left_out import LeftOut
from ..data.named_sets import named_sets, splits_of
from ..data.passes import Pass, pass_over, workers_of
from ..data.sources import Batches, Batching, Source, source_of
from ..features.knobs.bindings import UserKnobs
from ..forward.objective import Objective
from ..loop.best import Goal, Scores
from ..loop.metrics import MetricLog
from ..loop.position import Position
from ..loop.rates import SteeredRates
from ..loop.state import LoopState
from ..torchutil.compat import apart, plain_name
from ..torchutil.isolation import IsolatedEval
from ..torchutil.modes import Freezer
from ..torchutil.optimizers import OptimizerMode, in_training_mode
from ..torchutil.randomness import Randomness, generators_in, take_seed
from ..torchutil.weights import Weights
from .fit_config import BATCH_SIZE, FitConfig
from .metrics.goals import goal_of
from .metrics.meter import Meter
from .metrics.steps import StepMetrics
from .metrics.whole import WholeMetric
from .schedule.phase import Phase, Plateau
from .schedule.plan import PhaseState, Plan
from .schedule.rates import Rates
from .step.average import AveragedWeights
from .step.own import OwnStepper
from .step.stepper import Stepper
from .trainer_config import TrainerConfig

_BATCHED_ALREADY = (
    "has no effect, since the data comes in batches already. Give it to the DataLoader, or give "
    "the dataset itself."
)


class TrainState(LoopState):
    """Building one checks the job and changes nothing. ``setup`` then takes over the model."""

    is_put_back = shows_best = False
    tokenizer: Any = None
    _suspended: dict[str, Any] | None = None  # what ``put_back`` took away, in case it goes on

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
        """How many steps this phase has yet to take, if that is known."""
        at, entry, per_epoch = self.position, self.current, self.plan.steps_per_epoch(self.current)
        if entry.steps is not None:
            return entry.steps - at.step_in_phase
        if entry.epochs is None or per_epoch is None:
            return None
        done = at.step_in_epoch
        if at.epoch_open and self.data and (batches := self.data.left) is not None:
            done = per_epoch - math.ceil(batches / self.config.accumulate)  # its size may change
        return max((entry.epochs - at.epoch_in_phase) * per_epoch - done, 0)

    def setup(self) -> None:
        """Move the model to its device, and build the pieces that train it."""
        config, fit, record = self.config, self.fit, self.record
        config.move()
        self._warn_of_idle_options()
        self.plan.recount()
        self.weights = self._new_weights()
        self._hooks = ExitStack()
        self.freezer = Freezer(config.model)
        self.objective = Objective(config.model, config.loss, config.home, config.precision)
        self.objective.count_check.warn = record.warn
        self.optimizer_mode = OptimizerMode(config.optimizer)
        self.stepper = self._new_stepper()
        on_cpu = config.home.type == "cpu"
        self.step_metrics = StepMetrics(record, self.log, self.new_meter(), fit.log_every, on_cpu)
        self.valid_meter = self.new_meter()
        self.scores = Scores(record, self.weights, self.goal)
        self.show_progress()

    def register_with(self, others: dict[str, Any]) -> None:
        """Register the pieces of the state. ``others`` are the callbacks and the plugins."""
        config = self.config
        self.record.tracked = ("model", "optimizer", "scheduler", "callbacks")
        pieces = {
            "plan": self.plan,
            "freezer": self.freezer,
            "stepper": self.stepper,
            "recorder": self.step_metrics,
            "logged": self.log,
            "scores": self.scores,
            "timing": self.timing,
            **others,
            "further": self.further_rates,
            "rates": self.rates,
        }
        self.register(self.position, pieces, config.loss)

    def _new_weights(self) -> Weights:
        config = self.config
        parts = config.model, config.optimizer, config.loss, config.optimizers[1:]
        if config.average is None:
            return Weights(*parts)
        weights = AveragedWeights(*parts)
        weights.average = config.average
        return weights

    def _new_stepper(self) -> Stepper:
        parts = self.config, self.objective, self.weights
        return (
            OwnStepper(*parts, validates=bool(self.valid)) if self.config.step else Stepper(*parts)
        )

    def new_meter(self) -> Meter:
        meter = Meter(self.config.metrics, self.objective.facts, self.config.home)
        meter.units = self.config.schema.target_units
        return meter

    @property
    def has_a_best(self) -> bool:
        """False for rivals, as in a GAN, whose lowest sum of losses is not their best."""
        asked = self.fit.monitor == self.fit.monitored() or self.fit.restore_best
        return asked or not self.config.further or self.rates.follows_a_metric

    @contextmanager
    def resizing_batches(self) -> Iterator[None]:
        """The block changes the batch size. The schedule is then fitted to the new steps."""
        before = self.steps_left()
        yield
        if (left := self.steps_left()) and left != before:
            self.rates.refit(left)
            self.project_rate()

    # What the plugins ask.

    @property
    def trained_on(self) -> Source:
        return self.current.source

    @property
    def repeatable(self) -> bool:
        return self.current.source.repeatable

    def trains(self, parameter: Tensor) -> bool:
        """Whether the latest phase trains it, even after ``requires_grad`` has been put back."""
        names, named = self.current.trainable, self.model.named_parameters()
        if names is None or not self.is_put_back:
            return parameter.requires_grad
        return any(each is parameter and plain_name(name) in names for name, each in named)

    def isolated_eval(self, generators: Sequence[torch.Generator] = ()) -> IsolatedEval:
        config = self.config
        randomness = Randomness(config.home, [*self._generators, *generators], (), self._private)
        weights = self.weights
        stand_in = weights.averaged if isinstance(weights, AveragedWeights) else nullcontext
        return IsolatedEval(
            config.model,
            randomness,
            loss=config.loss,
            optimizer=config.optimizer,
            stand_in=stand_in,
        )

    def weights_to_use(self) -> AbstractContextManager[None]:
        """For the block, the model has the weights that are judged and saved."""
        differ = self.config.average or in_training_mode(self.config.optimizer)
        return self.isolated_eval() if differ else nullcontext()

    # Keeping the record current.

    def show_progress(self) -> None:
        self.record.progress = self.position.progress(self.current.phase.name)

    def settings_ahead(
        self, offsets: Sequence[int], *, steered: bool = True
    ) -> list[dict[str, Any]] | None:
        per_epoch, into_epoch = self.plan.steps_per_epoch(self.current), self.position.step_in_epoch
        if self.rates.will_move:
            # A schedule is the user's code. Whatever it does, it does when its time comes.
            with self.randomness.untouched(), suppress(Exception):
                return self.rates.ahead(offsets, per_epoch, into_epoch, steered=steered)
        return None

    def rates_ahead(self, *, steered: bool = True) -> list[tuple[int, float]]:
        """The largest rate at a few of the phase's remaining steps, counted from 1."""
        left = self.steps_left() or 0
        offsets = sorted({round(i * (left - 1) / 63) for i in range(64)}) if left > 1 else []
        found = self.settings_ahead(offsets, steered=steered) or []
        return [(offset + 1, each["lr"]) for offset, each in zip(offsets, found, strict=False)]

    def project_rate(self) -> None:
        """Write the rates to come to the record, for the chart."""
        step = self.position.step
        self.record.lr_ahead = tuple((step + offset, rate) for offset, rate in self.rates_ahead())

    def publish(self) -> None:
        record, at = self.record, self.position
        self.step_metrics.flush()
        views = self.plan.views(at.phase, at.phase_open, self.batching.size)
        if at.phase_open and (left := self.steps_left()) is not None:
            views[at.phase] = replace(views[at.phase], steps=at.step_in_phase + left)
        record.plan = tuple(views)
        record.lr = (views[0].lr or 0.0) if at.phase < 0 else max(self.rates.present)
        record.times, record.speed = self.timing.times(), self.timing.clock.speed(at.step)
        self.timing.note_time(record)

    # The beginning and the end of each life of the thread.

    def prepare_to_train(self) -> None:
        """Undo ``put_back``, if an ended run goes on, and switch the optimizers to training."""
        self.is_put_back = False
        if self._suspended is not None:
            self.shows_best = False
            self.scores.restore_last()
            self.freezer.load_state_dict(self._suspended["freezer"])
            with self.randomness.untouched():
                self.rates.load_state_dict(self._suspended["rates"])
            self.stepper.refresh()
        self.optimizer_mode.open()
        for rate in self.further_rates:
            rate.attach(self._hooks, lambda: None, lambda *_: None)
        if self.config.average:
            self.config.average.set_aside = False

    def put_back(self, *, finished: bool) -> None:
        """Give the user back the modes, ``requires_grad`` and rates that the run has changed."""
        self.is_put_back = True
        try:
            self._suspended = {
                "freezer": self.freezer.state_dict(),
                "rates": self.rates.state_dict(),
            }
        finally:
            self.freezer.put_back()
            self.rates.put_back()
            self._hooks.close()
            self.optimizer_mode.close()
            if self.data:
                self.data.close()
            if self.fit.restore_best:
                self.shows_best = True
                self.scores.restore_best(finished=finished)
                if self.config.average:
                    self.config.average.set_aside = self.record.best is not None

    def state_dict(self) -> dict[str, Any]:
        own = {"batching": self.batching.state_dict(), "data": self.data and self.data.state_dict()}
        return super().state_dict() | own | {"random": self.randomness.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.batching).update(state["batching"])
        super().load_state_dict(state)
        self.data = None  # its workers end before the next ones start
        if state["data"]:
            self.data = self.pass_over(state["data"]["epoch"])
            self.data.load_state_dict(state["data"])
        self.randomness.load_state_dict(state["random"])
        self.show_progress()
        self.project_rate()
