"""What the loop works with: its pieces, and their joint state. It decides nothing."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..core.commands import Command
from ..core.facts import Progress
from ..core.record import Record
from ..core.timing import Timing
from ..data.named_sets import named_sets, splits_of
from ..data.passes import Pass, pass_over
from ..data.sources import Batches, Batching, Source, source_of
from ..forward.objective import Objective
from ..loop.position import Position
from ..plugins.knobs.bindings import UserKnobs
from ..torchutil.compat import apart, plain_name
from ..torchutil.isolation import IsolatedEval, LazyModules
from ..torchutil.modes import Freezer
from ..torchutil.optimizers import OptimizerMode, in_training_mode
from ..torchutil.randomness import Randomness, take_seed
from ..torchutil.steering import check_groups
from ..torchutil.tensors import size_of
from ..torchutil.weights import Weights
from .fit_config import BATCH_SIZE, FitConfig
from .metrics.meter import Meter
from .metrics.recorder import OnLoss, Recorder
from .metrics.scores import Goal, Scores, goal_of
from .metrics.whole import WholeMetric
from .schedule.further import FurtherRates
from .schedule.phase import Phase, Plateau
from .schedule.plan import PhaseState, Plan
from .schedule.rates import Rates
from .step.average import AveragedWeights
from .step.own import OwnStepper
from .step.stepper import Stepper
from .trainer_config import TrainerConfig

# Up to this size the best weights are always kept, in case the run is saved later.
_SMALL_MODEL_BYTES = 64 * 2**20
_BATCHED_ALREADY = (
    "has no effect, since the data comes in batches already. Give it to the DataLoader, or give "
    "the dataset itself."
)


class TrainState:
    """Building one checks the job and changes nothing. ``mount`` takes over the model."""

    def __init__(self, config: TrainerConfig, fit: FitConfig) -> None:
        self.config, self.fit, self.model, self.schema = config, fit, config.model, config.schema
        self.valid_forward = config.valid_forward or config.forward
        self.record, self.position, self.timing = Record(), Position(), Timing()
        self.knobs = UserKnobs(fit.knobs)
        self.further_rates = FurtherRates(config.further, self.record)
        self.others: dict[str, Any] = {}  # the callbacks and the plugins with state, by key
        self.data: Pass | None = None
        self.closing = self.shows_best = False
        self.batching = Batching(fit.batch_size, fit.shuffle, 0, config.join_single, fit.collate_fn)
        self._generators: list[torch.Generator] = []
        self.randomness = Randomness(config.home, self._generators)
        self.train = self._source("train", fit.train, self.batching)
        sets = named_sets(fit.valid, fit.train)
        self.splits = splits_of(list(sets))  # by each validation set's name
        self.valid_sets = {self.splits[name]: self._held_out(name, sets[name]) for name in sets}
        self.valid = next(iter(self.valid_sets.values()), None)  # the first, which views draw
        self.plan = Plan(config, fit.plan(), self._source_for)
        self.goal = goal_of(
            "monitor", fit.monitored(), fit.monitor_mode, config, *self._measuring()
        )
        self.record.monitor = self.goal.name
        self._suspended: dict[str, Any] | None = None

    def take_seed(self) -> None:
        self.batching.seed = take_seed(self.fit.seed)

    def mount(self, on_loss: OnLoss) -> None:
        config, fit, record = self.config, self.fit, self.record
        config.move()
        self._warn_of_idle_options()
        self.plan.recount()
        self.plan.check_for_replaced_layers(record.warn)
        self.weights = self._new_weights()
        self.lazy = LazyModules(config.model)
        self.freezer = Freezer(config.model)
        self.rates = Rates(config.optimizer, record.warn)
        self.objective = Objective(config.model, config.loss, config.home, config.precision)
        self.objective.count_check.warn = record.warn
        self.optimizer_mode = OptimizerMode(config.optimizer)
        self.stepper = self._new_stepper()
        on_cpu = config.home.type == "cpu"
        self.recorder = Recorder(record, self.new_meter(), fit.log_every, on_cpu, on_loss)
        self.valid_meter = self.new_meter()
        small = size_of(list(config.model.parameters())) <= _SMALL_MODEL_BYTES
        keep_best = small or fit.restore_best or fit.folder is not None
        self.scores = Scores(record, config, self.weights, self.goal, keep_best)
        self.show_progress()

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
        return source

    def _held_out(self, name: str, data: Any) -> Source:
        own = apart(data) if data is self.fit.train else data
        in_order = replace(self.batching, shuffle=False)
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

    def new_meter(self) -> Meter:
        meter = Meter(self.config.metrics, self.objective.facts, self.config.home)
        meter.units = self.config.schema.target_units
        return meter

    def pass_over(self, epoch: int) -> Pass:
        return pass_over(self.current.source, epoch, self.randomness, self.record.warn, self.knobs)

    @property
    def current(self) -> PhaseState:
        return self.plan.entries[max(self.position.phase, 0)]

    @property
    def has_a_best(self) -> bool:
        """Rivals, as in a GAN, are not at their best where the sum of their losses is lowest."""
        asked = self.fit.monitor == self.fit.monitored() or self.fit.restore_best
        return asked or not self.config.further or self.rates.follows_a_metric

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

    @contextmanager
    def resizing_batches(self) -> Iterator[None]:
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

    @property
    def is_exact(self) -> bool:
        return self.config.home.type == "cpu"

    def check_lr(self, command: Command) -> None:
        check_groups(command.args["lr"], len(self.config.optimizer.param_groups))

    def drop_batch(self) -> None:
        self.position.dropping = True

    def trains(self, parameter: Tensor) -> bool:
        """As the latest phase has it. Once the run has ended, ``requires_grad`` is put back."""
        names, named = self.current.trainable, self.model.named_parameters()
        if names is None or not self.closing:
            return parameter.requires_grad
        return any(each is parameter and plain_name(name) in names for name, each in named)

    def looking(self, generators: Sequence[torch.Generator] = ()) -> IsolatedEval:
        config = self.config
        randomness = Randomness(config.home, [*self._generators, *generators])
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
        return self.looking() if differ else nullcontext()

    # Keeping the record current.

    def show_progress(self) -> None:
        at = self.position
        self.record.progress = Progress(
            at.step, at.epoch, self.current.phase.name, at.epoch_in_phase
        )

    def project_rate(self) -> None:
        at, per_epoch = self.position, self.plan.steps_per_epoch(self.current)
        ahead = []
        if self.rates.will_move:
            # A schedule is the user's code. Whatever it does, it does when its time comes.
            with self.randomness.untouched(), suppress(Exception):
                ahead = self.rates.ahead(self.steps_left() or 0, per_epoch, at.step_in_epoch)
        self.record.lr_ahead = tuple((at.step + offset, rate) for offset, rate in ahead)

    def publish(self) -> None:
        record, at = self.record, self.position
        self.recorder.flush()
        views = self.plan.views(at.phase, at.phase_open, self.batching.size)
        if at.phase_open and (left := self.steps_left()) is not None:
            views[at.phase] = replace(views[at.phase], steps=at.step_in_phase + left)
        record.plan = tuple(views)
        record.lr = (views[0].lr or 0.0) if at.phase < 0 else max(self.rates.present)
        record.times, record.speed = self.timing.times(), self.timing.clock.speed(at.step)

    # The beginning and the end of each life of the thread.

    def take_up(self) -> None:
        """The run begins, or an ended one goes on."""
        if self._suspended is not None:
            self.shows_best = False
            self.scores.restore_last()
            self.freezer.load_state_dict(self._suspended["freezer"])
            with self.randomness.untouched():
                self.rates.load_state_dict(self._suspended["rates"], self.current.phase)
            self.stepper.refresh()
        self.optimizer_mode.open()
        for rate in self.further_rates.knobs:
            rate.open()
        if self.config.average:
            self.config.average.set_aside = False

    def put_back(self, *, finished: bool) -> None:
        try:
            self._suspended = {
                "freezer": self.freezer.state_dict(),
                "rates": self.rates.state_dict(),
            }
        finally:
            self.freezer.put_back()
            self.rates.put_back()
            for rate in self.further_rates.knobs:
                rate.close()
            self.optimizer_mode.close()
            if self.data:
                self.data.close()
            if self.fit.restore_best:
                self.shows_best = True
                self.scores.restore_best(finished=finished)
                if self.config.average:
                    self.config.average.set_aside = self.record.best is not None

    # Everything that decides the future.

    def _pieces(self) -> dict[str, Any]:
        own = {
            "weights": self.weights,
            "plan": self.plan,
            "freezer": self.freezer,
            "stepper": self.stepper,
            "recorder": self.recorder,
            "scores": self.scores,
            "timing": self.timing,
        }
        return own | self.others

    def state_dict(self) -> dict[str, Any]:
        """It refers to live tensors: copy it, or write it out, before the next step."""
        return {
            **{key: piece.state_dict() for key, piece in self._pieces().items()},
            "position": asdict(self.position),
            "batching": self.batching.state_dict(),
            "rates": self.rates.state_dict(),
            "data": self.data and self.data.state_dict(),
            "random": self.randomness.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state is left as it is, and can be loaded again."""
        self.lazy.unmake_all_but(state["weights"]["model"])
        vars(self.position).update(state["position"])
        vars(self.batching).update(state["batching"])
        for key, piece in self._pieces().items():
            if key in state:
                piece.load_state_dict(state[key])
        self.rates.load_state_dict(state["rates"], self.current.phase)
        self.data = None  # its workers end before the next ones start
        if state["data"]:
            self.data = self.pass_over(state["data"]["epoch"])
            self.data.load_state_dict(state["data"])
        self.randomness.load_state_dict(state["random"])
        self.show_progress()
        self.project_rate()
