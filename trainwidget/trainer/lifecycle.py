"""Around the loop: what it supplies to the plugins, and how each life of its thread goes."""

from contextlib import suppress
from functools import partial
from typing import Any

from ..core.commands import Command
from ..core.control import waiting
from ..core.control.control import Control
from ..core.control.ending import each_regardless
from ..core.host import Host
from ..data.sources import Samples
from ..features.capabilities import LoopCapabilities
from ..features.checkpoints.cadence import Cadence
from ..features.checkpoints.checkpointer import Checkpointer
from ..features.config import Origin
from ..features.knobs.batch_size import BatchSize
from ..features.knobs.bindings import by_name
from ..features.knobs.rates import RateKnob
from ..features.knobs.ready_made import bindings_of
from ..loop.loop import Loop
from ..torchutil.devices import take_thread
from .callback import Callback
from .commands import PlanCommands
from .hooks import Hooks
from .resuming import TrainerJob
from .schedule.phase import described_phase
from .schedule.rates import check_plateau_mode
from .schedule.schedulers import ready_scheduler
from .state import TrainState
from .trials import TrialSteps
from .validator import Validator


class Lifecycle(Loop):
    def __init__(self, state: TrainState, callbacks: list[Callback], host: Host) -> None:
        super().__init__(state.model, host, state.record, state.timing, state.randomness)
        self.state, self.control = state, Control(state.record, self, paused=state.fit.paused)
        self.position, self.log = state.position, state.log
        self.batches_a_step = state.config.accumulate
        self.hooks, self.validator = (
            Hooks(self, state, callbacks),
            Validator(self, state, lambda hook: self.hooks.call(hook)),
        )
        check_plateau_mode(ready_scheduler(state.current.phase.scheduler), state.goal.mode)

    def capabilities(self) -> LoopCapabilities:
        state, cadence = self.state, Cadence(self, self.state.fit.checkpoint_every)

        def counts() -> list[int]:
            return [e.source.count for e in state.plan.entries if isinstance(e.source, Samples)]

        def batch_size() -> BatchSize:
            return BatchSize(state.batching, counts, state.resizing_batches)

        data = [state.fit.train, *(entry.phase.data for entry in state.plan.entries)]
        optimizer, resizer = state.config.optimizer, batch_size if counts() else None
        fit = state.fit
        knobs = bindings_of(fit.knobs, self.model, optimizer, data, resizer)
        return LoopCapabilities(
            commands=PlanCommands(self, state).handlers(),
            knobs=by_name([*map(RateKnob, state.further_rates), *knobs.values()]),
            checkpointer=Checkpointer(self, state, TrainerJob(state, self.ranks), cadence),
            check_replayed=_check_replayed,
            origin=Origin(optimizer, fit.batch_size if counts() else fit.train, fit.seed),
            rates=[state.rates, *state.further_rates],
            subject=state,
            state=state,
            trials=TrialSteps(state),
            left_out=state.left_out,
        )

    def mount(self) -> None:
        self.state.mount(self.plugins.on_loss)
        self.scores = self.state.scores
        self.hooks.saw_batch = self.plugins.on_batch
        self.state.register({"callbacks": self.hooks, **self.plugins.stateful})

    def refuse_to_hang(self) -> None:
        if self.control.paused:
            raise RuntimeError(
                "fit(paused=True) would never return, since no control can reach the run here. "
                "Use start(paused=True), and then resume() or advance()."
            )
        if self.record.endless:
            raise RuntimeError(waiting.ENDLESS)

    def start(self) -> None:
        try:
            self.state.take_seed()
        except BaseException as error:
            self.control.abandon(error)
            raise
        self.control.mailbox.start_reader(trains=True)
        if self.state.fit.paused or self.state.fit.folder is not None:
            with self.control.hold():  # granted once the run stands where it begins
                pass

    def steps_left(self) -> int | None:
        return self.state.steps_left()

    def datasets(self) -> dict[str, Any]:
        return {"train": self.state.trained_on, **self.state.valid_sets}

    def finish(self) -> None:
        state, at = self.state, self.position
        state.plan.entries, at.phase_cut = state.plan.entries[: at.phase + 1], True

    def groups(self) -> list[dict[str, Any]]:
        return self.state.config.optimizer.param_groups

    def park(self) -> None:
        self.validator.stand_aside()
        super().park()

    def unpark(self) -> None:
        super().unpark()
        self.validator.come_back()

    def publish(self) -> None:
        self.state.publish()
        self.plugins.wake()
        self.plugins.publish()
        self.record.endless = self._is_endless()

    def _is_endless(self) -> bool:
        control, kinds = self.control, [each.command.kind for each in self.control.scheduled]
        if control.ending or control.until or self.hooks.callbacks or "stop" in kinds:
            return False
        ahead = self.state.plan.entries[max(self.state.position.phase, 0) :]
        unbounded = sum(not (entry.epochs or entry.steps or entry.phase.until) for entry in ahead)
        return unbounded > kinds.count("next_phase")

    def open(self) -> None:
        state = self.state
        take_thread(state.config.home)
        state.freezer.open()
        state.rates.open()
        self.unpark()
        state.take_up()
        self.plugins.on_start()

    def fail(self, error: BaseException) -> None:
        self.control.fail(error)
        with suppress(Exception):
            self.state.stepper.clear_gradients()

    def close(self) -> None:
        state, hooks, each = self.state, self.hooks, self.plugins.each
        self.record.activity, self.record.lr_ahead, state.closing = "", (), True
        stages = [self.give_way, *each("on_end"), hooks.end_phase, self.publish, *each("closing")]
        stages += [lambda: state.put_back(finished=self.control.ending == "finished")]
        stages += [hooks.end_run, *each("teardown")]
        each_regardless(stages, self.fail, self.randomness.untouched)
        state.closing = False
        park = partial(self.pause_guard.park, for_long=True)
        each_regardless([self.timing.clock.stop, park], self.fail)
        self.control.finish()


def _check_replayed(step: int, command: Command) -> None:
    if command.kind == "add_phase" and command.attachment is None:
        described_phase(command.args["phase"])
