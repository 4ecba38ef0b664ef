"""What the loop works with: its pieces, their joint state, and setting up and putting back."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, TypeVar

import torch

from ..core.commands import Command
from ..core.control.control import Control
from ..core.control.handlers import Steered
from ..core.failure import record_failure
from ..core.host import Host
from ..core.record import Progress, Record
from ..core.run import Run
from ..core.timing import Timing
from ..data.passes import Pass, pass_over
from ..data.sources import Batching, Source, source_of
from ..forward.objective import Objective
from ..plugins.knobs.plugin import KnobSet
from ..plugins.plugin import Plugin
from ..torchutil.compat import apart
from ..torchutil.modes import Freezer
from ..torchutil.parking import Parking
from ..torchutil.randomness import Randomness, take_seed
from ..torchutil.tensors import size_of
from ..torchutil.weights import Weights
from .callback import Callback
from .fit_config import FitConfig
from .hooks import Hooks
from .metrics.meter import Meter
from .metrics.recorder import Recorder
from .metrics.scores import Goal, Scores, goal_of
from .position import Position
from .schedule.phase import Phase, Plateau
from .schedule.plan import PhaseState, Plan
from .schedule.rates import Rates
from .step.stepper import Stepper
from .trainer_config import TrainerConfig
from .validator import Validator

T = TypeVar("T")
# Up to this size the best weights are always kept, in case the run is saved later.
_SMALL_MODEL_BYTES = 64 * 2**20


class TrainState(Steered):
    """Building one checks the job and changes nothing. ``mount`` takes over the model."""

    rank, ranks = 0, 1
    handle: Run
    knobs: KnobSet
    on_bad_batch: Callable[[str], None]

    def __init__(
        self, config: TrainerConfig, fit: FitConfig, callbacks: list[Callback], host: Host
    ) -> None:
        self.config, self.fit, self.host = config, fit, host
        self.record, self.position, self.timing = Record(), Position(), Timing()
        self.control = self._new_control()
        self.hooks = Hooks(self, callbacks)
        self.parts: list[Plugin] = []
        self.data: Pass | None = None
        self.closing = False
        self.superseded = False  # a later run has trained the model
        self.batching = Batching(fit.batch_size, fit.shuffle, join_single=config.join_single)
        self._generators: list[torch.Generator] = []
        self.randomness = Randomness(config.home, self._generators)
        self.parking = Parking(config.model, self.randomness)
        self.train = self._source("train", fit.train, self.batching)
        in_order = replace(self.batching, shuffle=False)
        valid = apart(fit.valid) if fit.valid is fit.train else fit.valid
        self.valid = None if valid is None else self._source("valid", valid, in_order)
        self.plan = Plan(config, fit.plan(), self._source_for)
        self.goal = goal_of("monitor", fit.monitored(), fit.monitor_mode, config, bool(self.valid))
        self.record.monitor, self.record.attachable = self.goal.name, fit.folder is not None
        self._suspended: dict[str, Any] | None = None

    def _new_control(self) -> Control:
        return Control(self.record, self, paused=self.fit.paused)

    def agree(self, value: T) -> T:
        """Rank 0's value. What rests on a clock passes through here before it steers the loop."""
        return value

    def take_seed(self) -> None:
        self.batching.seed = take_seed(self.fit.seed)

    def mount(self) -> None:
        config, fit, record = self.config, self.fit, self.record
        config.move()
        self.plan.recount()
        self.plan.check_for_replaced_layers(record.warn)
        self.weights = Weights(config.model, config.optimizer, config.loss)
        self.freezer = Freezer(config.model)
        self.rates = Rates(config.optimizer, record.warn)
        self.objective = Objective(config.model, config.loss, config.home, config.precision)
        self.stepper = Stepper(config, self.objective, self.weights)
        self.recorder = Recorder(record, self.new_meter(), fit.log_every, config.home.type == "cpu")
        self.validator = Validator(self)
        small = size_of(list(config.model.parameters())) <= _SMALL_MODEL_BYTES
        keep_best = small or fit.restore_best or fit.folder is not None
        self.scores = Scores(record, config, self.weights, self.goal, keep_best)
        self.show_progress()

    def _source(self, name: str, data: Any, batching: Batching) -> Source:
        source = source_of(name, data, batching, self.config.home, self.config.dtype)
        self._generators += [g for g in source.generators if g not in self._generators]
        return source

    def _source_for(self, phase: Phase) -> Source:
        if phase.until:
            self.goal_of(phase.until)
        return self.train if phase.data is None else self._source("data", phase.data, self.batching)

    def goal_of(self, until: Plateau) -> Goal:
        return goal_of("until", until.metric, until.mode, self.config, bool(self.valid))

    def new_meter(self) -> Meter:
        meter = Meter(self.config.metrics, self.objective.facts, self.config.home)
        meter.units = self.config.meaning.target_units
        return meter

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

    # Keeping the record current.

    def show_progress(self) -> None:
        at = self.position
        self.record.progress = Progress(
            at.step, at.epoch, self.current.phase.name, at.epoch_in_phase
        )

    def project_rate(self) -> None:
        at, per_epoch = self.position, self.plan.steps_per_epoch(self.current)
        ahead = self.rates.ahead(self.steps_left() or 0, per_epoch, at.step_in_epoch)
        self.record.lr_ahead = tuple((at.step + offset, rate) for offset, rate in ahead)

    def publish(self) -> None:
        record, at = self.record, self.position
        self.recorder.flush()
        self.knobs.show()
        views = list(self.plan.views(at.phase, at.phase_open))
        if at.phase_open and (left := self.steps_left()) is not None:
            views[at.phase] = replace(views[at.phase], steps=at.step_in_phase + left)
        record.plan = tuple(views)
        record.lr = (views[0].lr or 0.0) if at.phase < 0 else max(self.rates.present)
        record.times, record.speed = self.timing.times(), self.timing.clock.speed(at.step)
        record.endless = self._is_endless()

    def _is_endless(self) -> bool:
        at, scheduled = self.position, [planned.command.kind for planned in self.control.scheduled]
        ahead = self.plan.entries[max(at.phase, 0) :]
        unbounded = sum(not (entry.epochs or entry.steps or entry.phase.until) for entry in ahead)
        if self.control.ending or self.control.until or self.hooks.callbacks or "stop" in scheduled:
            return False
        return unbounded > scheduled.count("next_phase")

    # What the control calls.

    def before_change(self, command: Command) -> None:
        for part in self.parts:
            part.before_change(command)

    def park(self) -> None:
        self.timing.clock.stop()
        for part in self.parts:
            part.resting()
        self.parking.park()

    def unpark(self) -> None:
        self.parking.unpark()
        self.timing.clock.start()

    # The beginning and the end of each life of the thread.

    def open(self) -> None:
        if self.config.home.type == "cuda":
            torch.cuda.set_device(self.config.home)  # it is set for each thread
        self.freezer.open()
        self.rates.open()
        self.unpark()
        if self._suspended is not None:
            self.scores.restore_last()
            self.freezer.load_state_dict(self._suspended["freezer"])
            with self.randomness.untouched():
                self.rates.load_state_dict(self._suspended["rates"], self.current.phase)
            self.stepper.refresh()
        for part in self.parts:
            part.opened()

    def fail(self, error: BaseException) -> None:
        if self.control.ending != "failed":
            record_failure(self.record, error)
            self.control.ending = "failed"
        self.stepper.clear_gradients()

    def close(self) -> None:
        self.record.activity, self.record.lr_ahead, self.closing = "", (), True
        # Each stage runs whatever became of the one before it.
        stages = [part.ending for part in self.parts]
        stages += [self.hooks.end_phase, self.publish, *(part.closing for part in self.parts)]
        stages += [self._put_back, self.hooks.end_run, *(part.closed for part in self.parts)]
        for stage in stages:
            try:
                with self.randomness.untouched():
                    stage()
            except BaseException as error:
                self.fail(error)
        self.closing = False
        self.timing.clock.stop()
        self.parking.park()
        self.control.finish()

    def _put_back(self) -> None:
        try:
            self._suspended = {
                "freezer": self.freezer.state_dict(),
                "rates": self.rates.state_dict(),
            }
        finally:
            self.freezer.put_back()
            self.rates.put_back()
            if self.data:
                self.data.close()
            if self.fit.restore_best:
                self.scores.restore_best(finished=self.control.ending == "finished")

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
            "callbacks": self.hooks,
        }
        return own | {part.key: part for part in self.parts if part.key}

    def state_dict(self) -> dict[str, Any]:
        """It refers to live tensors: copy it, or write it out, before the next step."""
        state = {
            **{key: piece.state_dict() for key, piece in self._pieces().items()},
            "position": asdict(self.position),
            "batching": asdict(self.batching),
            "rates": self.rates.state_dict(),
            "data": self.data and self.data.state_dict(),
            "random": self.randomness.state_dict(),
        }
        if before := self.validator.before:  # a validation under way is begun again
            state["random"], state["freezer"]["modes"] = before[0].state_dict(), before[1]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state is left as it is, and can be loaded again."""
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
