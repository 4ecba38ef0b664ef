"""Somebody else's loop as a client of the lifecycle. All three integrations drive this one class.

Optimizer hooks only apply rates and count steps: one that blocked or raised could leave a gradient
scaler, or an accumulation window, half done. Commands are served in ``boundary``.
"""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..core.checks import Rate
from ..core.commands import Command, CommandError, command
from ..core.control.ending import each_regardless
from ..core.control.state import Stage
from ..core.facts import Notice
from ..core.host import Host
from ..core.record import Record
from ..core.timing import PERIODS_ON_A_DEVICE, PUBLISH_SECONDS, Clock, Timing
from ..features.diagnosis.datasets import is_data
from ..features.knobs.bindings import UserKnobs
from ..features.options import RunOptions
from ..loop.best import Scores
from ..loop.loop import Action, Loop
from ..loop.metrics import MetricLog
from ..loop.position import Position
from ..loop.ranks.control import SharedControl
from ..loop.ranks.peers import RankLostError
from ..loop.rates import SteeredRate, SteeredRates
from ..torchutil.randomness import Randomness
from . import refusals
from .driver import LoopInfo, Point
from .dropping import DroppedStep
from .interrupts import Interrupts
from .progress import ProgressTracker, goal_of
from .ranks import SharedValues, peers_if_any
from .resuming import WatchedJob
from .stack.frames import standing
from .stack.scope import Bindings
from .state import WatchedState
from .subject import WatchedSubject

# When no step has come for this long, Stop no longer waits for one.
STALL_SECONDS = 2.0
_SKIPPED_STEPS = 3  # in a row, for losses that are not finite: the weights are the cause
_PERIODS_ON_RANKS = 5  # sharing the values fetches them from the device
GOING_BACK = frozenset({"undo", "rewind", "rescue", "switch", "try_out"})
_COOLED = "Cooled down. Resume ends the loop here, and Undo trains on from before the cool-down."
_RESTARTED = (
    "The weights and the optimizer are those of step {:,}, but the loop starts again from its own "
    "beginning, so this resume is not exact. Loop over run.steps(n) or run.batches(loader)."
)


class Stopped(BaseException):
    """Carries a stop out of the user's loop, past any ``except Exception``."""


class WatchedLoop(Loop):
    """After ``launch`` come ``open``, the boundaries and ``close``."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        model: nn.Module | None,
        host: Host,
        options: RunOptions,
        info: LoopInfo,
    ) -> None:
        groups = [group for each in optimizers.values() for group in each.param_groups]
        trained = nn.ParameterList(parameter for group in groups for parameter in group["params"])
        self.given_model, self.device = model, trained[0].device
        model = trained if model is None else model
        parts = model, host, Record(), Timing(), Randomness(self.device)
        super().__init__(*parts, paused=options.paused, peers=peers_if_any())
        self.options, self.info, self.batches_a_step = options, info, info.batches_a_step
        self.position, self.rates = Position(), SteeredRates(optimizers)
        self.tracker = ProgressTracker(self, options)
        self.log = MetricLog(self.record, self.position, self.tracker)
        self.state = WatchedState(model, self.rates, info, self.control)
        self.knobs = UserKnobs(options.knobs)
        self.subject = WatchedSubject(model, optimizers["lr"], self.knobs, info.valid)
        self.scores = Scores(self.record, self.state.weights, goal_of(options))
        self.job = WatchedJob(self.state, dict(optimizers), info, self._take_folder)
        self.record.monitor, self.state.rank, self.job.ranks = (
            self.scores.goal.name,
            self.rank,
            self.ranks,
        )
        self._shared: SharedValues | None = None
        if self.peers and isinstance(self.control, SharedControl):
            self._shared = SharedValues(self.peers, self.control, self.log)
            self.tracker.share_values = self._shared.share
        self.job.has_model = self.state.variables.is_on = self.given_model is not None
        self.attached, self.interrupts = ExitStack(), Interrupts()  # for as long as it runs
        self.thread_id: int | None = None  # likewise
        self.function: object = None  # the user's, if we call it
        self.is_restarted = False  # that has been called again, to go back after the end
        self._tick: Callable[[], float] = lambda: PUBLISH_SECONDS
        self._device_clock = Clock()  # the controls are heard more often than a device is asked
        self._served_step = 0  # the last one after which commands had their turn
        self._updated = set(self.rates)  # the optimizers that have stepped in this step
        self._dropped: DroppedStep | None = None
        self._stalled = -1, 0.0  # at which step, and since when

    # The start.

    def mount(self) -> None:
        """Take up the record where it stands."""
        at, info = self.position, self.info
        begun = max(self.record.progress, info.begun, key=lambda progress: progress.step)
        at.step, at.epoch = begun.step, begun.epoch
        self.tracker.begin(info.epochs, info.steps)
        own: Any = {"logged": self.log, "scores": self.scores, "plan": self.tracker.plan}
        own = {**self.plugins.stateful, **own, "timing": self.timing}
        self.state.register_with(at, own, self.randomness, self.tracker.show)

    def _take_folder(self, state: dict[str, Any] | None) -> None:
        """The folder has filled the record. ``state`` is None if the loop has loaded its own."""
        self.mount()
        if state is not None:
            self.state.awaited = state
            self.control.enter(Stage.RESUMING)

    def take_up(self) -> None:
        self.plugins.wake()
        self.thread_id, self._updated = threading.get_ident(), set(self.rates)
        self._tick = self.interrupts.guarded(self.attached.enter_context(self.host.waiting()))
        if self.record.folder and self.given_model is not None and not self.peers:
            self.attached.enter_context(self.interrupts.deferred())
        for rate in self.rates:
            rate.attach(self.attached, self._before_update, self._after_update)

    def open(self) -> None:
        """On the thread that runs the loop. One that we iterate begins at its first batch."""
        state, variables = self.state, self.state.variables
        self.control.mailbox.become_reader()
        super().open()
        if self.is_restarted:
            variables.begin_again()
        else:
            state.driver.opened()
        self._served_step, self.edits_at_start = self.position.step, self.job.edits()
        with self.standing_at("log"):
            assert variables.at is not None
            variables.at_start = standing(variables.at)
            state.is_iterated = self.info.is_framework or self._calls_an_iterator()
            self._begin_resuming()
        if not (state.is_iterated or self.peers):
            self.boundary("log")

    def _calls_an_iterator(self) -> bool:
        scope = self.state.variables.scope()
        if self.function is not None:
            scope.add_function(self.function)
        return not scope.names.methods.isdisjoint({"steps", "batches", "enumerate"})

    @property
    def resuming(self) -> dict[str, Any] | None:
        """The state that the loop is on its way to."""
        return self.state.awaited if self.control.is_resuming else None

    def stop_resuming(self) -> None:
        self.state.awaited = None
        self.control.enter(Stage.STARTING)

    def _begin_resuming(self) -> None:
        """Lead the loop to the line of its checkpoint. Without one, load what can be loaded now."""
        state = self.state
        if (saved := self.resuming) is None:
            return
        if saved["place"]["site"]:
            state.is_iterated = True
            state.driver.seek(saved)
            return
        self.stop_resuming()
        self.job.is_complete = True
        state.variables.begin()
        state.roll_back(saved)
        for key in ("scores", "timing"):
            state.pieces[key].load_state_dict(saved[key])
        if saved["place"]["is_iterated"] and saved["place"]["has_finished"]:
            for key in ("plan", "position"):
                state.pieces[key].load_state_dict(saved[key])
            state.driver.end_state = saved
            self.control.end("finished")
        else:
            self.record.warn(_RESTARTED.format(self.position.step))

    def arrive(self, point: Point) -> None:
        """The loop has come to the line of its code at which its checkpoint was written."""
        if (saved := self.resuming) is None:
            return
        self.stop_resuming()
        with self.standing_at(point):
            self.state.variables.begin()
            self.state.load_state_dict(saved) if self.is_restarted else self.state.resume(saved)
        self._served_step = self.position.step
        if not self.is_restarted and (caveats := self.state.caveats()):
            self.record.warn(" ".join(["This resume is not exact.", *caveats]))

    def try_again(self, info: LoopInfo) -> None:
        """The loop has begun anew, with the weights as they are."""
        self.position.epoch_open &= self.position.step_in_epoch > 0
        self.tracker.end_epoch()
        self.batches_a_step = info.batches_a_step
        self.tracker.plan.expect(info.epochs, info.steps)

    # Within a step: the optimizer's hooks, and what the loop logs.

    def _before_update(self) -> None:
        if self.control.stage is Stage.STARTING:  # it does not iterate through us after all
            if self.peers:
                raise RuntimeError(refusals.NO_ITERATOR_ON_RANKS)
            self.state.is_iterated = False
            self.boundary("log")
        self.state.weights.frozen.before_training()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        if self._dropped:
            self._dropped.drop_gradients()

    def _after_update(self, rate: SteeredRate, lr: float) -> None:
        """With several optimizers, a new step begins when one of them makes a second update."""
        if self.control.ending or self.control.is_resuming:
            return
        if rate in self._updated:
            self.state.is_iterated = self.state.driver.is_iterating()
            self._updated.clear()
            self.count_step()
            self.tracker.plan.saw_rate(lr, typed=rate.is_typed)
            if self.position.step >= self.plugins.next_step:
                self.plugins.on_update(max(rate.scheduled))
            self.job.is_complete = False
        self._updated.add(rate)
        self.log.add_point(rate.name, self.position.step, lr)

    def log_value(self, name: str, value: Any, count: float = 1, at: int | None = None) -> None:
        is_dropped = self._dropped and self.log.series(name).startswith("train/")
        if is_dropped or self.control.is_resuming:
            return
        if self._shared:
            self._shared.add(self.position.step, name, value, count, at)
        else:
            self.log.add(name, value, count, at)

    # Between two steps.

    def boundary(self, point: Point) -> bool:
        """Call it as often as you like. False means that the loop is to end.

        Only the first call after a step serves commands, so that they never fall inside an
        accumulation window, and a replay applies them at the very same place. In a loop that we
        iterate, that is left to the iterator, where a rewind can return to.
        """
        control, state = self.control, self.state
        if point == "log" and state.is_iterated and perf_counter() < self.timing.clock.publish_at:
            return not self.notice_stop()  # the iterator that follows does the rest
        begins = point == "head" and not state.is_iterated  # which its code had not shown
        state.is_iterated |= begins
        if self._shared is None:
            is_due = self._has_work(point, begins=begins)
        else:
            is_due = point != "log" and self._any_rank_has_work(point, self._shared)
        if is_due and not control.ending:
            with self.standing_at(point):
                self._serve()
        # Our iterators end by themselves, so that the code after them runs.
        ends_here = point == "head" or self.info.is_framework or not state.is_iterated
        if ends_here and self.position.finishing and not control.ending:
            control.end("finished")
        return not self.notice_stop()

    def _has_work(self, point: Point, *, begins: bool) -> bool:
        """Whether plugins or commands are to be served here. It also reports, when that is due."""
        self.log.take_in()
        may_serve = self._may_serve(point) or begins
        if self.timing.clock.publish_is_due() or point == "outer":
            self._tick()
            is_free = self.device.type == "cpu" or self.record.speed_limit
            if is_free or self._device_clock.publish_is_due(PERIODS_ON_A_DEVICE):
                self.report()
            if not may_serve and self._stop_has_waited():
                self.control.serve_stop()
        if may_serve and self.interrupts.is_pending:
            self.control.put_first(
                command("pause", "interrupt")
            )  # it writes a checkpoint. See idle
        if may_serve and point in ("step", "log") and self._is_quiet():
            self.tracker.show()
            self._served_step = self.position.step
            return False
        return may_serve

    def _any_rank_has_work(self, point: Point, shared: SharedValues) -> bool:
        """The same on several ranks, where what one of them needs is done by all."""
        if self.control.is_resuming or self.control.ending:
            return False
        wants = point != "step" or self.timing.clock.publish_is_due(_PERIODS_ON_RANKS)
        if shared.any_wants_to_stop(wants=wants or not self._is_quiet()):
            self.report()
            return self._may_serve(point)
        if self._may_serve(point):
            self.tracker.show()
            self._served_step = self.position.step
        return False

    def _may_serve(self, point: Point) -> bool:
        control, has_stepped = self.control, self.position.step != self._served_step
        if control.is_resuming or (self.state.is_iterated and point == "log"):
            return False
        if self.state.is_iterated and point == "outer":
            has_arrived = control.until and not control.busy and control.until.done()
            return bool(has_arrived) or (control.has_postponed and self._stop_is_due())
        if self._dropped and self._dropped.end_batch(has_stepped=has_stepped):
            self._dropped = None
        if has_stepped or point == "outer":
            return True
        if point == "head" and self.state.driver.begins_lap():
            return True
        # A scaler skips the step of a loss that is not finite, and may then never take another.
        windows, into = divmod(self.log.bad_without_step, self.batches_a_step)
        if windows >= _SKIPPED_STEPS and not into:
            return True
        waits = control.stage is Stage.STARTING or control.paused or control.has_postponed
        return waits or bool(control.until and control.until.done())

    def _stop_is_due(self) -> bool:
        planned = self.control.scheduled
        return self.control.stop_is_queued() or bool(planned and planned[0].command.kind == "stop")

    def _stop_has_waited(self) -> bool:
        """True if Stop was asked for, and the loop has stood at this step for too long."""
        if self.position.step != self._stalled[0]:
            self._stalled = self.position.step, perf_counter()
        if perf_counter() - self._stalled[1] < STALL_SECONDS or self.control.busy:
            return False
        self.control.collect(0)
        return self.control.stop_is_queued()

    def _is_quiet(self) -> bool:
        """True if no plugin or command is due."""
        at = self.position
        is_unusual = self.log.bad_without_step or at.dropping or at.finishing
        return at.step < self.plugins.next_step and not (
            is_unusual or self.control.needs_attention()
        )

    def _serve(self) -> None:
        state, at, control = self.state, self.position, self.control
        state.variables.begin()
        self.tracker.show()
        if not (state.is_iterated and state.point == "outer"):
            if at.step != self._served_step:
                self.plugins.on_step_end(None, None)
            if control.stage is Stage.STARTING and not self.is_restarted:
                self.publish()
                self.plugins.on_phase_start()
            self.between_steps()
            if (
                at.finishing
                and self.agree(self.can_pause())
                and not (state.restart or control.busy)
            ):
                self.record.notice = Notice("info", _COOLED)
                control.pause()
        control.boundary()
        self._served_step, self.log.bad_without_step, self._stalled = at.step, 0, (-1, 0.0)
        state.variables.are_kept = False
        if control.ending:
            self.leave()
        elif at.dropping and not state.driver.skips_batches:
            at.dropping, self._dropped = False, DroppedStep(state.weights, self.batches_a_step)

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

    def notice_stop(self) -> bool:
        """After a stop that the loop cannot obey at once, a step that slips in moves nothing."""
        for rate in self.rates if self.control.ending else ():
            rate.forced = 0.0
        return self.control.ending is not None

    def leave(self) -> None:
        """This is the last place that the loop could resume from."""
        self.tracker.share_values()
        if self.state.variables.is_on:
            self.state.variables.look()
        self.checkpoint()
        self.job.is_complete = True

    def postpones(self, sent: Command) -> bool:
        state, notice = self.state, self.record.notice
        if not state.is_iterated:
            return False
        if state.point == "outer":
            return sent.kind in GOING_BACK and state.driver.has_more()
        # The epoch is whole, so it gets its validation and its row, in a replay too.
        is_orderly = sent.source != "system" and not (notice and notice.level == "alarm")
        return (
            sent.kind == "stop"
            and state.point == "tail"
            and self.position.epoch_open
            and is_orderly
        )

    def settle(self) -> None:
        self.plugins.wake()

    def idle(self) -> float | None:
        if threading.current_thread() is not threading.main_thread():
            return None
        if self.interrupts.is_pending:
            self.control.resume()  # in case that the loop catches it, and goes on
            self.interrupts.raise_at(self.position.step)
        # The loop blocks the main thread, so it has to be resumed from somewhere else.
        if not (
            self.host.has_controls() or self.record.folder or self.control.mailbox.may_get_mail()
        ):
            raise RuntimeError(refusals.STUCK)
        return self._tick()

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

    # The end.

    def close(self, error: BaseException | None = None, *, keep_frames: bool = True) -> None:
        """The loop has been left, perhaps by ``error``. Take away all that we added.

        ``keep_frames`` is for a loop on the user's stack, where a failure to close is raised too.
        """
        control, variables = self.control, self.state.variables
        control.mailbox.become_reader()
        # The loop may have caught the interrupt, and ended there.
        was_caught = self.interrupts.raised_at == self.position.step
        if error is None and not was_caught:
            each_regardless([self.state.driver.leave], control.fail)
        self.thread_id = None
        each_regardless([self.end_trial], control.fail)
        variables.at_start, self.state.bindings = {}, Bindings(self.function)
        variables.before_others()
        # On several ranks even an interrupt is a failure, since the others are in mid-step.
        if isinstance(error, Exception) or (error and self.peers):
            self.fail(error, keep_frames=keep_frames)
        conclude = partial(self._conclude, KeyboardInterrupt() if was_caught else error)
        flush = partial(self.log.flush, whole=True)
        self.shut_down(self.tracker.show, conclude, self.publish, flush, self.attached.close)
        failure = self.record.error
        if not self.is_restarted:  # or else the control's own thread is serving it
            control.release()
            self.record.await_notification()
        is_lost = isinstance(failure, RankLostError)
        if failure is not None and keep_frames and (error is None or is_lost):
            raise failure
        if self.interrupts.is_pending and error is None:  # the loop has ended first
            raise KeyboardInterrupt

    def end_trial(self) -> None:
        """The loop ends by itself in the middle of one. Its code is to go on with the best."""
        control = self.control
        if control.busy:
            control.enter(Stage.LEAVING)
            with self.standing_at(None):
                while control.busy:
                    control.pause()
            control.enter(Stage.RUNNING)
            control.resume()

    def _conclude(self, error: BaseException | None) -> None:
        control = self.control
        if control.ending != "failed":
            self.tracker.share_values()
        if control.ending is None and error is not None:  # an interrupt, or an exit
            source = "interrupt" if isinstance(error, KeyboardInterrupt) else "system"
            control.apply(command("stop", source))
        elif control.ending in (None, "finished"):
            control.end("finished")
            self.tracker.finish()
        if control.ending != "finished":
            self.job.is_complete = True  # a step may be half done
            self.job.note_cut_short()

    def putting_back(self) -> list[Action]:
        return [self._restore_best] if self.options.restore_best else []

    def _restore_best(self) -> None:
        if not (self.record.ended and self.record.way_back == "roll back"):
            self.scores.restore_best(finished=self.control.ending == "finished")

    def release_generators(self) -> None:
        self.pause_guard.has_trained = True
        self.pause_guard.let_go()

    def run(self) -> None:
        """For a command that an ended run still takes. One that goes back calls the loop again."""
        self.pause_guard.take()
        if self.state.restart:
            self.scores.restore_last()
        each_regardless([self.plugins.on_start, self.control.attend], self.control.fail)
        if self.control.ending or not self.state.restart:
            self.shut_down(self.publish)
            return
        self.control.enter(Stage.RESUMING)
        self.job.is_complete, self.is_restarted = False, True
        for rate in self.rates:
            rate.forced = None
        self.record.set_state("running")
        self.state.restart()

    # What it supplies to the lifecycle and the features.

    def update_record(self) -> None:
        self.record.lr = self.rates[0].read()
        if not self.record.ended:
            self.tracker.update_record()
            self.record.has_epochs = self._may_have_epochs()

    def _may_have_epochs(self) -> bool:
        """Before its first step, a loop that we do not iterate has had no chance to say."""
        at = self.position
        is_early = not self.state.is_iterated and at.step == self.log.first_step
        return bool(at.epoch or at.epoch_open or is_early)

    def check_advance(self, sent: Command) -> None:
        if "epochs" in sent.args and not self._may_have_epochs():
            raise CommandError(refusals.NO_EPOCHS)

    def set_rate(self, rate: Rate, *, peak: bool) -> None:
        self.rates[0].set(rate, peak=peak)

    def steps_left(self) -> int | None:
        steps = self.tracker.plan.steps_of(self.tracker.plan.phase)
        return steps and steps - self.position.step_in_phase

    def epochs_passed(self) -> int:
        return self.position.epoch + (self.state.point == "tail" and self.position.epoch_open)

    def refuse_to_hang(self) -> None:
        if self.control.paused:
            raise RuntimeError(f"paused=True cannot be used here. {refusals.STUCK}")

    def settings_ahead(self, offsets: Sequence[int]) -> list[dict[str, Any]] | None:
        """The ticks that the loop's scheduler has had show whether it counts steps or epochs."""
        rate, at, per_epoch = self.rates[0], self.position, self.tracker.plan.steps_per_epoch
        may_count_steps = at.step or not self.info.schedules_by_epoch
        for each in self.state.variables.named(lambda x: issubclass(type(x), LRScheduler)).values():
            if may_count_steps and each.last_epoch in (at.step, at.step_in_phase):
                ticks = offsets
            elif per_epoch and each.last_epoch in (at.epoch, at.epoch_in_phase):
                ticks = [(at.step_in_epoch * at.epoch_open + x) // per_epoch for x in offsets]
            else:
                continue
            with self.randomness.untouched(), suppress(Exception):  # it calls the user's code
                is_its_own = each.optimizer.param_groups[0] is self.groups()[0]
                if is_its_own and (found := rate.ahead(each, ticks)):
                    return found
        return None

    def finish(self) -> None:
        self.position.finishing = self.position.phase_cut = True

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

    def groups(self) -> list[dict[str, Any]]:
        return list(self.rates[0].optimizer.param_groups)

    def can_pause(self) -> bool:
        blocks = threading.current_thread() is threading.main_thread()
        goes_on = self.thread_id is not None and (not blocks or self.host.has_controls())
        return goes_on and super().can_pause()

    def unsupported(self, kind: str) -> str:
        return refusals.unsupported(kind)
