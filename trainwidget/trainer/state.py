"""What the loop works with: its pieces, and their joint state. It decides nothing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data.sources import Source
from ..forward.objective import Objective
from ..loop.best import Scores
from ..loop.state import LoopState
from ..torchutil.compat import plain_name
from ..torchutil.isolation import IsolatedEval
from ..torchutil.modes import Freezer
from ..torchutil.optimizers import OptimizerMode, in_training_mode
from ..torchutil.randomness import Randomness
from ..torchutil.weights import Weights
from .metrics.meter import Meter
from .metrics.steps import OnLoss, StepMetrics
from .setup import Setup
from .step.average import AveragedWeights
from .step.own import OwnStepper
from .step.stepper import Stepper


class TrainState(Setup, LoopState):
    """``mount`` takes over the model."""

    is_put_back = shows_best = False
    tokenizer: Any = None
    _suspended: dict[str, Any] | None = None

    def mount(self, on_loss: OnLoss) -> None:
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
        self.step_metrics = StepMetrics(
            record, self.log, self.new_meter(), fit.log_every, on_cpu, on_loss
        )
        self.valid_meter = self.new_meter()
        self.scores = Scores(record, self.weights, self.goal)
        self.show_progress()

    def register_with(self, others: dict[str, Any]) -> None:
        """``others`` are the callbacks and the plugins with state."""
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
        """Rivals, as in a GAN, are not at their best where the sum of their losses is lowest."""
        asked = self.fit.monitor == self.fit.monitored() or self.fit.restore_best
        return asked or not self.config.further or self.rates.follows_a_metric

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

    def trains(self, parameter: Tensor) -> bool:
        """As the latest phase has it. Once the run has ended, ``requires_grad`` is put back."""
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

    def take_up(self) -> None:
        """The run begins, or an ended one goes on."""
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
