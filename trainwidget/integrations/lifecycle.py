"""Around somebody else's loop: what it gives the plugins, how it begins and how it ends."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..core import history
from ..core.commands import Command, CommandError, command
from ..core.control.ending import each_regardless
from ..core.control.handlers import Handler
from ..core.host import Host
from ..core.record import Record
from ..core.timing import PUBLISH_SECONDS, Timing
from ..features.capabilities import LoopCapabilities
from ..features.checkpoints.cadence import Cadence
from ..features.checkpoints.checkpointer import Checkpointer
from ..features.config import Origin
from ..features.diagnosis.datasets import is_data
from ..features.knobs.bindings import UserKnobs, by_name
from ..features.knobs.rates import RateKnob
from ..features.knobs.ready_made import bindings_of
from ..features.options import RunOptions
from ..loop.best import Goal, Scores, direction
from ..loop.loop import Loop
from ..loop.metrics import MetricLog
from ..loop.position import Position
from ..loop.rates import SteeredRates
from ..torchutil import memory_budget
from ..torchutil.randomness import Randomness
from . import refusals
from .control import WatchedControl
from .driver import CallbackState, LoopInfo, Point
from .interrupts import Interrupts
from .plan import TrackedPlan
from .resuming import WatchedJob
from .stack.scope import Bindings
from .state import WatchedState
from .subject import WatchedSubject
from .untracked import Untracked


class Lifecycle(Loop):
    control: WatchedControl
    thread_id: int | None = None  # while the loop runs
    is_restarted = False
    function: object = None  # the user's, if we call it
    _interrupted_at: int | None = None
    resuming: dict[str, Any] | None = None  # the state that the loop is on its way to

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        model: nn.Module | None,
        host: Host,
        options: RunOptions,
        info: LoopInfo,
    ) -> None:
        if model is None and (options.views or options.rescue or options.restore_best):
            what = "views" if options.views else "rescue" if options.rescue else "restore_best"
            raise ValueError(f"{what} {refusals.NEEDS_MODEL}")
        groups = [group for each in optimizers.values() for group in each.param_groups]
        trained = nn.ParameterList(parameter for group in groups for parameter in group["params"])
        self.given_model, self.device = model, trained[0].device
        model = trained if model is None else model
        super().__init__(model, host, Record(), Timing(), Randomness(self.device))
        self.options, self.info, self.batches_a_step = options, info, info.batches_a_step
        self.control = WatchedControl(self.record, self, self.show_progress, options.paused)
        self.position, self.rates = Position(), SteeredRates(optimizers)
        self.log = MetricLog(self.record, self.position, self)
        self.state, self.knobs = WatchedState(model, self.rates, info), UserKnobs(options.knobs)
        self.state.variables.is_on = self.given_model is not None
        self.subject = WatchedSubject(model, optimizers["lr"], self.knobs, info.valid)
        self.scores = Scores(
            self.record, self.state.weights, _goal(options), memory_budget.copied_to_disk
        )
        self.job = WatchedJob(self.state, dict(optimizers), info, self._take_up)
        self.record.monitor, self.job.has_model = (
            self.scores.goal.name,
            self.given_model is not None,
        )
        self.attached, self.interrupts = ExitStack(), Interrupts()
        self._tick: Callable[[], float] = lambda: PUBLISH_SECONDS

    def capabilities(self) -> LoopCapabilities:
        optimizer, data = self.rates[0].optimizer, self.info.data
        knobs = bindings_of(self.options.knobs, self.given_model, optimizer, [data])
        state = None if self.given_model is None else self.state
        cadence = Cadence(self, self.options.checkpoint_every, at_any_step=True)
        return LoopCapabilities(
            commands={"set_lr": Handler(self._set_lr, check=self.loop.check_lr)},
            knobs=by_name([*map(RateKnob, self.rates[1:]), *knobs.values()]),
            checkpointer=Checkpointer(self, state, self.job, cadence),
            check_replayed=self._check_replayed,
            origin=Origin(optimizer, data, scheduled="initial_lr" in optimizer.param_groups[0]),
            rates=self.rates,
            subject=self.subject if state else None,
            state=state,
            external=self.state,
            left_out=self.state.driver.left_out,
            plugins=[Untracked(self, self.state)] if state else [],
        )

    def epochs_passed(self) -> int:
        return self.position.epoch + (self.state.point == "tail" and self.position.epoch_open)

    def _check_replayed(self, step: int, sent: Command) -> None:
        kinds = [
            "set_lr",
            "set_knob",
            "cool_down",
            "stop",
            *["next_phase"] * (not self.info.is_framework),
        ]
        kinds += ["drop_samples"] * (self.given_model is not None)
        if sent.kind not in kinds + ["roll_back", "drop_batch"] * (self.given_model is not None):
            raise CommandError(f"replay, at step {step}: {refusals.unsupported(sent.kind)}")
        if sent.kind == "set_lr":
            self.loop.check_lr(sent)

    def _set_lr(self, sent: Command) -> None:
        previous = self.rates[0].read()
        self.rates[0].set(sent.args["lr"], peak="peak" in sent.args)
        self.control.note(sent, previous=previous)

    def mount(self) -> None:
        """Take up the record where it stands."""
        at, info = self.position, self.info
        begun = max(self.record.progress, info.begun, key=lambda progress: progress.step)
        at.step, at.epoch = begun.step, begun.epoch
        self.log.first_step = self._timed_step = at.step
        self._timed_seconds = 0.0
        self.plan = TrackedPlan(at, self._count_trainable)
        self.plan.expect(info.epochs, info.steps)
        own: Any = {
            "logged": self.log,
            "scores": self.scores,
            "plan": self.plan,
            "timing": self.timing,
        }
        self.state.register(
            at, {**self.plugins.stateful, **own}, self.randomness, self.show_progress
        )

    def _take_up(self, state: dict[str, Any] | None) -> None:
        """The folder has filled the record. ``state`` is None if the loop has loaded its own."""
        self.mount()
        self.resuming = state

    def take_bookmark(self) -> None:
        if bookmark := self.info.bookmark:
            self.rates.load_state_dict(bookmark["rates"])
            offered = {each.name for each in self.record.knobs}
            turned = {name: v for name, v in bookmark["knobs"].items() if name in offered}
            self.plugins.stateful["knobs"].load_state_dict({"turned": turned})
            self.plugins.stateful["samples"].load_state_dict(bookmark)
            while self.control.scheduled and self.control.scheduled[0].step < bookmark["step"]:
                self.control.scheduled.popleft()  # the checkpoint has its effect

    def bookmark(self) -> CallbackState:
        return {
            "version": 1,
            "step": self.position.step,
            "branch": self.record.branch_number,
            "events": len(self.record.events),
            "rates": self.rates.state_dict(),
            "knobs": self.plugins.stateful["knobs"].state_dict()["turned"],
            "dropped": self.plugins.stateful["samples"].state_dict()["dropped"],
        }

    def refuse_to_hang(self) -> None:
        if self.control.paused:
            raise RuntimeError(f"paused=True cannot be used here. {refusals.STUCK}")

    @contextmanager
    def standing_at(self, point: Point | None) -> Iterator[None]:
        """For the block, the variables are those of the frames that have called."""
        state, frame = self.state, inspect.currentframe()
        assert frame and frame.f_back
        before = state.point, state.variables.at
        state.point, state.variables.at = point, frame.f_back.f_back  # past contextlib
        try:
            yield
        finally:
            state.point, state.variables.at = before

    # What the metric log calls.

    def heard_loss(self, step: int, loss: float, count: float) -> None:
        self.plugins.on_loss(step, loss, count)

    def heard_held_out(self, series: str, step: int, mean: float) -> None:
        record, at = self.record, self.position
        self.plugins.on_validation()
        self.plugins.wake()
        is_default = self.options.monitor == record.monitor == "valid/loss"
        if is_default and series.startswith("valid_") and series.endswith("/loss"):
            record.monitor = record.monitor if record.best else series  # the first of several sets
        if series == record.monitor:
            self.scores.judge_so_far(mean, epoch=at.epoch + at.epoch_open, step=step)

    # The end.

    def close(self, error: BaseException | None = None, *, keep_frames: bool = True) -> None:
        """The loop has been left, perhaps by ``error``. Take away all that we added.

        ``keep_frames`` is for a loop on the user's stack, where a failure to close is raised too.
        """
        control = self.control
        control.mailbox.become_reader()
        if error is None and self._interrupted_at != self.position.step:
            each_regardless([self.state.driver.leave], control.fail)
        self.thread_id = None
        each_regardless([self.end_trial], control.fail)
        self.state.has_ended, self.state.variables.at_start = True, {}
        self.state.bindings = Bindings(self.function)
        self.state.variables.before_others()
        if isinstance(error, Exception):
            control.fail(error, keep_frames=keep_frames)
        self._finish(
            self.show_progress,
            self.give_way,
            partial(self._conclude, error),
            self.publish,
            partial(self.log.flush, whole=True),
            self.attached.close,
            self.timing.clock.stop,
        )
        failure = self.record.error
        if not self.is_restarted:  # or else the control's own thread is serving it
            control.release()
        if failure is not None and error is None and keep_frames:
            raise failure
        if self.interrupts.is_pending and error is None:  # the loop has ended first
            raise KeyboardInterrupt

    def end_trial(self) -> None:
        """The loop ends by itself in the middle of one. Its code is to go on with the best."""
        if self.control.busy:
            self.state.is_leaving = True
            self.plugins.left()
            with self.standing_at(None):
                while self.control.busy:
                    self.control.pause()
            self.state.is_leaving = False
            self.control.resume()

    def _conclude(self, error: BaseException | None) -> None:
        control = self.control
        # The loop may have caught the interrupt, and ended there.
        is_interrupted = (
            isinstance(error, KeyboardInterrupt) or self._interrupted_at == self.position.step
        )
        if control.ending is None and (error is not None or is_interrupted):
            source = "interrupt" if is_interrupted else "system"
            control.apply(command("stop", source))
        elif control.ending in (None, "finished"):
            control.end("finished")
            self.state.has_finished = True
            self.end_epoch()
            self.plan.end_phase()
            with suppress(Warning):
                self._warn_of_silence()
        if control.ending != "finished":
            self.job.is_complete = True  # a step may be half done
            self.job.note_cut_short()

    def _warn_of_silence(self) -> None:
        record = self.record
        if not self.position.step:
            record.warn(refusals.NO_STEP)
        elif self.options.monitor != "valid/loss" and record.monitor not in record.history:
            record.warn(
                f"The monitor {record.monitor!r} was never logged, so there is no best step. Use "
                f"one of {list(record.history)}."
            )

    def _finish(self, *first: Callable[[], object]) -> None:
        each, record = self.plugins.each, self.record
        stages = [*first, *each("on_end"), *each("closing")]
        if self.options.restore_best and not (record.ended and record.way_back == "roll back"):
            stages.append(
                lambda: self.scores.restore_best(finished=self.control.ending == "finished")
            )
        self.pause_guard.has_trained = True
        let_go = partial(self.pause_guard.let_go, for_long=True)
        each_regardless([*stages, *each("teardown"), let_go], self.control.fail)
        self.control.finish()

    def run(self) -> None:
        """For a command that an ended run still takes. One that goes back calls the loop again."""
        self.pause_guard.take()
        if self.state.restart:
            self.scores.restore_last()
        each_regardless([self.plugins.on_start, self.control.attend], self.control.fail)
        if self.control.ending or not self.state.restart:
            self._finish(self.publish)
            return
        self.resuming, self.job.is_complete = self.state.awaited, False
        self.state.has_ended = self.state.has_finished = False
        for rate in self.rates:
            rate.forced = None
        self.record.set_state("running")
        self.is_restarted = True
        self.state.restart()

    def settle(self) -> None:
        self.plugins.wake()

    def is_away(self) -> bool:
        return self.state.has_ended

    # Keeping the record current.

    def end_epoch(self) -> None:
        at, goal = self.position, self.scores.goal
        if not at.epoch_open or self.is_muted():
            return
        row: dict[str, Any] = at.end_epoch(self.plan.phase.name) | {
            "seconds": self.timing.end_epoch()
        }
        self.plan.steps_per_epoch = self.plan.steps_per_epoch if at.phase_cut else row["steps"]
        self.show_progress()
        self.plugins.wake()
        if goal.name in (row := self.log.add_epoch(row)) and goal.name.startswith("train/"):
            self.scores.judge(row[goal.name], epoch=at.epoch, step=at.step)

    def is_muted(self) -> bool:
        """What the loop does now is no part of the run."""
        return self.resuming is not None

    def show_progress(self) -> None:
        self.record.progress = self.position.progress(self.plan.phase.name)

    def planned_peak(self) -> list[float]:
        return self.rates[0].planned_peak()

    def finish(self) -> None:
        self.position.finishing = self.position.phase_cut = True

    def may_have_epochs(self) -> bool:
        """Before its first step, a loop that we do not iterate has had no chance to say."""
        at = self.position
        is_early = not self.state.is_iterated and at.step == self.log.first_step
        return bool(at.epoch or at.epoch_open or is_early)

    def steps_left(self) -> int | None:
        steps = self.plan.steps_of(self.plan.phase)
        return steps and steps - self.position.step_in_phase

    def _count_trainable(self) -> int:
        made = (each for each in self.model.parameters() if not nn.parameter.is_lazy(each))
        return sum(each.numel() for each in made if each.requires_grad)

    def graphs(self) -> dict[str, list[Tensor]]:
        return self.state.variables.graphs()

    def named_modules(self) -> dict[str, nn.Module]:
        return self.state.variables.named(lambda each: issubclass(type(each), nn.Module))

    def batch_loss(self) -> Callable[[Any], Tensor] | None:
        return self.info.batch_loss

    def datasets(self) -> dict[str, Any]:
        given = {"train": self.state.driver.data(), "valid": self.info.valid}
        found = {} if self.info.is_framework else self.state.variables.named(is_data)
        return found | {name: each for name, each in given.items() if each is not None}

    def publish(self) -> None:
        record, clock, step = self.record, self.timing.clock, self.position.step
        record.lr = self.rates[0].read()
        if not record.ended:
            self.show_progress()
            self.log.flush()
            self._timed_step = min(self._timed_step, step)
            if step > self._timed_step:
                now = clock.now()
                self.timing.add_batches(step - self._timed_step, now - self._timed_seconds)
                self._timed_step, self._timed_seconds = step, now
            record.plan, record.times = self.plan.views(), self.timing.times()
            self.timing.note_time(record)
            record.speed, record.has_epochs = clock.speed(step), self.may_have_epochs()
        self.plugins.publish()
        self.plugins.wake()

    def groups(self) -> list[dict[str, Any]]:
        return list(self.rates[0].optimizer.param_groups)

    def park(self) -> None:
        if not self.record.ended:
            super().park()
            self.state.variables.before_others()

    def unpark(self) -> None:
        if not self.record.ended:
            self.state.variables.after_others()
        super().unpark()

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.state.variables.before_others()
        with super().aside():
            yield
        self.state.variables.after_others()

    def can_pause(self) -> bool:
        blocks = threading.current_thread() is threading.main_thread()
        goes_on = self.thread_id is not None and (not blocks or self.host.has_controls())
        return goes_on and super().can_pause()

    def idle(self) -> float | None:
        if threading.current_thread() is not threading.main_thread():
            return None
        if self.interrupts.is_pending:
            self.interrupts.is_pending, self._interrupted_at = False, self.position.step
            self.control.resume()  # in case that the loop catches it, and goes on
            raise KeyboardInterrupt
        # The loop blocks the main thread, so it has to be resumed from somewhere else.
        if not (self.host.has_controls() or self.record.folder or self.control.may_get_mail()):
            raise RuntimeError(refusals.STUCK)
        return self._tick()

    def unsupported(self, kind: str) -> str:
        return refusals.unsupported(kind)


def _goal(options: RunOptions) -> Goal:
    """A bare name that does not say otherwise is a validation figure."""
    given = options.monitor
    name = history.usual_name(given if "/" in given else f"train/{given}")
    name = f"valid/{given}" if name == f"train/{given}" else name
    return Goal(name, options.monitor_mode or direction("monitor", name.partition("/")[2]))
