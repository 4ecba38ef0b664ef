"""Somebody else's loop as a client of the lifecycle. All three integrations drive this one class.

Optimizer hooks only apply rates and count steps: one that blocked or raised could leave a gradient
scaler, or an accumulation window, half done. Commands are served by ``Boundaries``.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..core.checks import Rate
from ..core.commands import Command, CommandError, command
from ..core.control.state import Stage
from ..core.failure import run_each
from ..core.host import Host
from ..core.record import Record
from ..core.timing import Timing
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
from .boundaries import Boundaries
from .driver import LoopInfo
from .interrupts import Interrupts
from .progress import ProgressTracker, goal_of
from .ranks import SharedValues, peers_if_any
from .resuming import Seeker, WatchedJob
from .stack.frames import standing
from .stack.scope import Bindings
from .state import WatchedState
from .subject import WatchedSubject


class Stopped(BaseException):
    """Carries a stop out of the user's loop, past any ``except Exception``."""


class WatchedLoop(Loop):
    """After ``launch``, an integration calls ``open``, ``boundaries.reach`` and ``close``."""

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
        self.job = WatchedJob(self.state, dict(optimizers), info, self._on_folder_loaded)
        self.record.monitor, self.seeker = self.scores.goal.name, Seeker(self, self.state, self.job)
        self.state.rank, self.job.ranks = self.rank, self.ranks
        self._shared: SharedValues | None = None
        if self.peers and isinstance(self.control, SharedControl):
            self._shared = SharedValues(self.peers, self.control, self.log)
            self.tracker.share_values = self._shared.share
        self.job.has_model = self.state.variables.is_on = self.given_model is not None
        self.attached = ExitStack()  # our hooks and patches, for as long as the loop runs
        self.interrupts = Interrupts()
        self.boundaries = Boundaries(
            self,
            self.state,
            self.tracker,
            self.interrupts,
            self._shared,
            self.write_last_checkpoint,
        )
        self.thread_id: int | None = None  # of the thread that runs the loop, while it does
        self.function: object = None  # the user's loop, if it is we who call it
        self.edits_at_start = 0  # to the weights, to tell if the loop loads a checkpoint of its own
        self._updated = set(self.rates)  # the optimizers that have stepped in this step

    # The start.

    def setup(self) -> None:
        """Start the position where the record or the framework stands, and register the state."""
        at, info = self.position, self.info
        begun = max(self.record.progress, info.begun, key=lambda progress: progress.step)
        at.step, at.epoch = begun.step, begun.epoch
        self.tracker.begin(info.epochs, info.steps)
        own: Any = {"logged": self.log, "scores": self.scores, "plan": self.tracker.plan}
        own = {**self.plugins.stateful, **own, "timing": self.timing}
        self.state.register_with(at, own, self.randomness, self.tracker.show)

    def _on_folder_loaded(self, state: dict[str, Any] | None) -> None:
        """Go on from the folder's history, and seek ``state`` unless the loop has its own."""
        self.setup()
        if state is not None:
            self.state.awaited = state
            self.control.enter(Stage.RESUMING)

    def prepare_to_train(self) -> None:
        self.plugins.wake()
        self.thread_id, self._updated = threading.get_ident(), set(self.rates)
        tick = self.attached.enter_context(self.host.waiting())
        self.boundaries.tick = self.interrupts.guarded(tick)
        if self.record.folder and self.given_model is not None and not self.peers:
            self.attached.enter_context(self.interrupts.deferred())
        for rate in self.rates:
            rate.attach(self.attached, self._before_update, self._after_update)

    def open(self) -> None:
        """Begin, on the loop's own thread. A loop that we iterate starts at its first batch."""
        state, variables = self.state, self.state.variables
        self.control.mailbox.become_reader()
        super().open()
        if self.state.is_restarted:
            variables.begin_again()
        else:
            state.driver.opened()
        self.state.served_step, self.edits_at_start = self.position.step, self.job.edits()
        with self.state.standing_at("log"):
            assert variables.at is not None
            variables.at_start = standing(variables.at)
            state.is_iterated = self.info.is_framework or self._calls_an_iterator()
            self.seeker.begin()
        if not (state.is_iterated or self.peers):
            self.boundaries.reach("log")

    def _calls_an_iterator(self) -> bool:
        """Whether the loop's code mentions ``run.steps``, ``run.batches`` or ``run.enumerate``."""
        scope = self.state.variables.scope()
        if self.function is not None:
            scope.add_function(self.function)
        return not scope.names.methods.isdisjoint({"steps", "batches", "enumerate"})

    def try_again(self, info: LoopInfo) -> None:
        """Close the open epoch, since the loop has begun anew with the weights as they are."""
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
            self.boundaries.reach("log")
        self.state.weights.frozen.before_training()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        """Clear the gradients, if the step that is under way is to be left out."""
        if self.boundaries.dropped:
            self.boundaries.dropped.drop_gradients()

    def _after_update(self, rate: SteeredRate, lr: float) -> None:
        """Count the step. With several optimizers, a step ends when one of them updates again."""
        if self.control.ending or self.control.is_resuming:
            return
        if rate in self._updated:
            self.state.is_iterated = self.state.driver.is_iterating()
            self._updated.clear()
            self.count_step()
            self.tracker.plan.saw_rate(lr, typed=rate.is_typed)
            if self.position.step >= self.plugins.next_step:
                self.plugins.on_update(max(rate.scheduled))
            else:
                for on_update in self.plugins.on_every_update:
                    on_update(max(rate.scheduled))
            self.job.keeps_latest = False
        self._updated.add(rate)
        self.log.add_point(rate.name, self.position.step, lr)

    def log_value(self, name: str, value: Any, count: float = 1, at: int | None = None) -> None:
        is_dropped = self.boundaries.dropped and self.log.series(name).startswith("train/")
        if is_dropped or self.control.is_resuming:
            return
        if self._shared:
            self._shared.add(self.position.step, name, value, count, at)
        else:
            self.log.add(name, value, count, at)

    # Between two steps.

    def write_last_checkpoint(self) -> None:
        """Write a checkpoint, since this is the last place that the loop could resume from."""
        self.tracker.share_values()
        if self.state.variables.is_on:
            self.state.variables.look()
        self.checkpoint()
        self.job.keeps_latest = True

    def postpones(self, sent: Command) -> bool:
        return self.boundaries.postpones(sent)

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
        return self.boundaries.tick()

    def lend_model(self) -> None:
        if not self.record.ended:
            super().lend_model()
            self.state.variables.before_others()

    def reclaim_model(self) -> None:
        if not self.record.ended:
            self.state.variables.after_others()
        super().reclaim_model()

    @contextmanager
    def generators_lent(self) -> Iterator[None]:
        self.state.variables.before_others()
        with super().generators_lent():
            yield
        self.state.variables.after_others()

    # The end.

    def close(self, error: BaseException | None = None, *, keep_frames: bool = True) -> None:
        """End the run once the loop has been left, perhaps by ``error``, and remove our hooks.

        ``keep_frames`` is for a loop on the user's stack, where a failure to close is raised too.
        """
        control, variables = self.control, self.state.variables
        control.mailbox.become_reader()
        # The loop may have caught the interrupt, and ended there.
        was_caught = self.interrupts.raised_at == self.position.step
        if error is None and not was_caught:
            run_each([self.state.driver.leave], control.fail)
        self.thread_id = None
        run_each([self.end_trial], control.fail)
        variables.at_start, self.state.bindings = {}, Bindings(self.function)
        variables.before_others()
        # On several ranks even an interrupt is a failure, since the others are in mid-step.
        if isinstance(error, Exception) or (error and self.peers):
            self.fail(error, keep_frames=keep_frames)
        conclude = partial(self._conclude, KeyboardInterrupt() if was_caught else error)
        flush = partial(self.log.flush, whole=True)
        self.shut_down(self.tracker.show, conclude, self.publish, flush, self.attached.close)
        failure = self.record.error
        if not self.state.is_restarted:  # or else the control's own thread is serving it
            control.release()
            self.record.await_notification()
        is_lost = isinstance(failure, RankLostError)
        if failure is not None and keep_frames and (error is None or is_lost):
            raise failure
        if self.interrupts.is_pending and error is None:  # the loop has ended first
            raise KeyboardInterrupt

    def end_trial(self) -> None:
        """Wind up a trial that the loop ends in, so that its code goes on with the best value."""
        control = self.control
        if control.busy:
            control.enter(Stage.LEAVING)
            with self.state.standing_at(None):
                while control.busy:
                    control.pause()
            control.enter(Stage.RUNNING)
            control.resume()

    def _conclude(self, error: BaseException | None) -> None:
        """Decide how the run has ended: finished, or stopped by an interrupt or an exit."""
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
            self.job.keeps_latest = True  # the present state may be of half a step
            self.job.note_cut_short()

    def cleanups(self) -> list[Action]:
        return [self._restore_best] if self.options.restore_best else []

    def _restore_best(self) -> None:
        if not (self.record.ended and self.record.way_back == "roll back"):
            self.scores.restore_best(finished=self.control.ending == "finished")

    def release_generators(self) -> None:
        self.pause_guard.has_trained = True
        self.pause_guard.let_go()

    def run(self) -> None:
        """Serve a command on the ended run. One that goes back calls the user's loop again."""
        self.pause_guard.take()
        if self.state.restart:
            self.scores.restore_last()
        run_each([self.plugins.on_start, self.control.serve], self.control.fail)
        if self.control.ending or not self.state.restart:
            self.shut_down(self.publish)
            return
        self.control.enter(Stage.RESUMING)
        self.job.keeps_latest, self.state.is_restarted = False, True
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
        """True if it has epochs, or has had no chance to say so before its first step."""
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
        is_at_its_end = self.state.point == "tail" and self.position.epoch_open
        return self.position.epoch + 1 if is_at_its_end else self.position.epoch

    def refuse_to_hang(self) -> None:
        if self.control.paused:
            raise RuntimeError(f"paused=True cannot be used here. {refusals.STUCK}")

    def settings_ahead(self, offsets: Sequence[int]) -> list[dict[str, Any]] | None:
        """Project the loop's own scheduler. Its ticks so far show if it counts steps or epochs."""
        rate, at, per_epoch = self.rates[0], self.position, self.tracker.plan.steps_per_epoch
        may_count_steps = at.step or not self.info.schedules_by_epoch
        for each in self.state.variables.named(lambda x: issubclass(type(x), LRScheduler)).values():
            if may_count_steps and each.last_epoch in (at.step, at.step_in_phase):
                ticks = offsets
            elif per_epoch and each.last_epoch in (at.epoch, at.epoch_in_phase):
                done = at.step_in_epoch if at.epoch_open else 0
                ticks = [(done + offset) // per_epoch for offset in offsets]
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
        return {name: each for name, each in given.items() if each is not None}

    def lasting_variables(self) -> dict[str, Any]:
        found = () if self.info.is_framework else self.state.variables.scope().variables.values()
        return {each.name: each.value for each in found if each.is_carried}

    def groups(self) -> list[dict[str, Any]]:
        return list(self.rates[0].optimizer.param_groups)

    def can_pause(self) -> bool:
        blocks = threading.current_thread() is threading.main_thread()
        goes_on = self.thread_id is not None and (not blocks or self.host.has_controls())
        return goes_on and super().can_pause()

    def unsupported(self, kind: str) -> str:
        return refusals.unsupported(kind)
