"""Trainer's loop. ``step/stepper.py`` has the step, and ``plan_runner.py`` what lies between."""

from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

from ..core.checks import Rate
from ..core.commands import Command
from ..core.control import waiting
from ..core.control.handlers import Handler
from ..core.every import due
from ..core.host import Host
from ..core.timing import PERIODS_ON_A_DEVICE
from ..features.capabilities import LoopCapabilities
from ..loop.loop import Action, Loop
from ..loop.ranks.peers import Peers
from ..torchutil.devices import take_thread
from .callback import Callback
from .capabilities import capabilities_of
from .commands import PlanCommands
from .hooks import Hooks
from .plan_runner import PlanRunner
from .schedule.rates import check_plateau_mode
from .schedule.schedulers import ready_scheduler
from .state import TrainState
from .step.stepper import Step
from .validator import Validator


class TrainerLoop(Loop):
    """The client of the lifecycle that takes its steps itself, on a thread of its own."""

    def __init__(
        self, state: TrainState, callbacks: list[Callback], host: Host, peers: Peers | None = None
    ) -> None:
        parts = state.model, host, state.record, state.timing, state.randomness
        super().__init__(*parts, paused=state.fit.paused, peers=peers)
        self.state = state
        self.position, self.log = state.position, state.log
        self.batches_a_step = state.config.accumulate
        self.hooks = self._new_hooks(callbacks)
        self.validator = Validator(self, state, self.hooks.call)
        self._plan_runner = PlanRunner(self, state, self.hooks, self.validator)
        check_plateau_mode(ready_scheduler(state.current.phase.scheduler), state.goal.mode)

    def _new_hooks(self, callbacks: list[Callback]) -> Hooks:
        return Hooks(self, self.state, callbacks)

    def start(self) -> None:
        """Have ``run`` called on the training thread."""
        try:
            self.state.take_seed()
        except BaseException as error:
            self.control.abandon(error)
            raise
        self.control.mailbox.start_reader(trains=True)
        if self.state.fit.paused or self.state.fit.folder is not None:
            try:
                with self.control.hold():  # granted once the run stands where it begins
                    pass
            except KeyboardInterrupt:  # a click may have set it going already
                waiting.pause_for_interrupt(self.control)
                raise

    def run(self) -> None:
        with self.host.training():
            try:
                self.open()
                self.between_steps()
                while self.control.boundary():
                    try:
                        self._step()
                    except Exception as error:
                        self.control.give_up(error)  # it raises, unless the run was retraining
            except BaseException as error:
                self.fail(error)
            self.record.activity, self.record.lr_ahead = "", ()
            self.shut_down()

    def _step(self) -> None:
        """Take one step, record it, and tick the schedule."""
        state, at = self.state, self.position
        if (at.dropping or not at.epoch_open) and not self._prepare_step():
            self.between_steps()
            return
        data, further = state.data, state.further_rates.read() if state.further_rates else ()
        assert data is not None
        began = perf_counter()
        step = state.stepper.step(data, state.step_metrics.meter, self.hooks)
        self.timing.add_batches(step.batches, (now := perf_counter()) - began)
        if step.nonfinite_source:
            self.pause_guard.has_trained = True
            state.step_metrics.flush()  # the alarm asks whether the losses before were calm
            self.plugins.on_skipped_batch(step.nonfinite_source)
            self.between_steps()
            return
        self.count_step()
        state.show_progress()
        state.step_metrics.add_step(at.step, state.rates.largest(), step)
        for name, rate in further:
            self.log.add_point(name, at.step, rate)
        if not step.overflowed:
            state.rates.after_step()
        if state.config.average:
            state.config.average.update(state.model)
        # Most steps end here, with nothing due.
        is_due = at.step >= self.plugins.next_step or now >= self.timing.clock.publish_at
        if is_due or self.hooks.listening or data.exhausted():
            self._after_step(step)

    def _prepare_step(self) -> bool:
        """Begin an epoch, or pass over batches that are to be dropped. False if no step follows."""
        at = self.position
        if not at.epoch_open:
            self._plan_runner.begin_epoch()
            if self.control.paused or self.control.ending or at.phase_cut:
                return False
        if not at.dropping:
            return True
        at.dropping, data = False, self.state.data
        for _ in range(self.batches_a_step):
            if data and not data.exhausted():
                data.next()
        return False

    def _after_step(self, step: Step) -> None:
        state, at = self.state, self.position
        at.validation_due = bool(state.valid) and due(state.fit.validate_every, step=at.step)
        self.plugins.on_update(0.0)  # only a watched loop has a schedule of its own to report
        self.plugins.on_step_end(step.loss, step.target)
        self.hooks.call("on_batch_end", step.last_readings)
        self.hooks.call("on_step_end", step.readings)
        self.between_steps()

    def between_steps(self) -> None:
        super().between_steps()
        # On several ranks a hook may speak to the others, so it cannot wait for a clock.
        due_step = self._plan_runner.next_due_step() if self.ranks == 1 else 0
        self.plugins.next_step = min(self.plugins.next_step, due_step)
        needs_no_wait = self.state.step_metrics.on_cpu or self.record.speed_limit
        if self.timing.clock.publish_is_due(1 if needs_no_wait else PERIODS_ON_A_DEVICE):
            self.report()

    def settle(self) -> None:
        self.plugins.wake()
        self._plan_runner.settle()
        self.log.close_step()

    # What it supplies to the lifecycle.

    def capabilities(self) -> LoopCapabilities:
        return capabilities_of(self, self.state)

    def commands(self) -> dict[str, Handler]:
        return super().commands() | PlanCommands(self, self.state).handlers()

    def setup(self) -> None:
        self.state.setup()
        self.scores, self.hooks.on_batch = self.state.scores, self.plugins.on_batch
        self.state.register_with({"callbacks": self.hooks, **self.plugins.stateful})

    def open(self) -> None:
        take_thread(self.state.config.home)
        self.state.freezer.open()  # as the user has left the model, before the run takes it back
        self.state.rates.open()
        super().open()

    def prepare_to_train(self) -> None:
        self.state.prepare_to_train()

    def end_phase(self) -> None:
        self.hooks.end_phase()

    def cleanups(self) -> list[Action]:
        def put_back() -> None:
            self.state.put_back(finished=self.control.ending == "finished")

        return [put_back, self.hooks.end_run, self.log.close_step]

    def release_generators(self) -> None:
        self.pause_guard.park(for_long=True)  # it may be lengthened, and then draws on from there

    def fail(self, error: BaseException, *, keep_frames: bool = False) -> None:
        super().fail(error, keep_frames=keep_frames)
        with suppress(Exception):
            self.state.stepper.clear_gradients()

    def update_record(self) -> None:
        self.state.publish()
        self.record.endless = self._is_endless()

    def _is_endless(self) -> bool:
        """Whether nothing but a command from outside could end the plan."""
        control, kinds = self.control, [each.command.kind for each in self.control.scheduled]
        if control.ending or control.until or self.hooks.callbacks or "stop" in kinds:
            return False
        if self.state.fit.max_time is not None:
            return False
        ahead = self.state.plan.entries[max(self.state.position.phase, 0) :]
        unbounded = sum(not (entry.epochs or entry.steps or entry.phase.until) for entry in ahead)
        return unbounded > kinds.count("next_phase")

    def refuse_to_hang(self) -> None:
        if self.control.paused:
            raise RuntimeError(
                "fit(paused=True) would never return, since no control can reach the run here. "
                "Use start(paused=True), and then resume() or advance()."
            )
        if self.record.endless:
            raise RuntimeError(waiting.ENDLESS)

    def steps_left(self) -> int | None:
        return self.state.steps_left()

    def settings_ahead(self, offsets: Sequence[int]) -> list[dict[str, Any]] | None:
        return self.state.settings_ahead(offsets)

    def datasets(self) -> dict[str, Any]:
        return {"train": self.state.trained_on, **self.state.valid_sets}

    def finish(self) -> None:
        state, at = self.state, self.position
        state.plan.entries, at.phase_cut = state.plan.entries[: at.phase + 1], True

    def groups(self) -> list[dict[str, Any]]:
        return self.state.config.optimizer.param_groups

    def lend_model(self) -> None:
        self.validator.suspend()
        super().lend_model()

    def reclaim_model(self) -> None:
        super().reclaim_model()
        self.validator.resume()

    def set_rate(self, rate: Rate, *, peak: bool) -> None:
        planned = self.state.rates_ahead(steered=False) if peak else []
        self.state.rates.set(rate, max((each for _, each in planned), default=0.0))
        self.state.project_rate()

    def before_change(self, command: Command) -> None:
        if self.validator.was_abandoned and self.control.ending == "stopped":
            # A replay of that stop would have finished the validation, so do that first.
            self.control.reopen()
            self.settle()
            self.control.end(self.control.ending or "stopped")
        super().before_change(command)
