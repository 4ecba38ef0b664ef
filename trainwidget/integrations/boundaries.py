"""When a watched loop reports, calls its plugins and serves commands: between two of its steps."""

from collections.abc import Callable
from time import perf_counter

from torch import Tensor

from ..core.commands import Command, command
from ..core.control.state import Stage
from ..core.facts import Notice
from ..core.timing import PERIODS_ON_A_DEVICE, PUBLISH_SECONDS, Clock
from ..loop.loop import Action, Loop
from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from .driver import Point
from .interrupts import Interrupts
from .progress import ProgressTracker
from .ranks import SharedValues
from .state import WatchedState

GOING_BACK = frozenset({"undo", "rewind", "rescue", "switch", "try_out"})
STALL_SECONDS = 2.0  # when no step has come for this long, Stop no longer waits for one
_IN_A_PASS = ("step", "log")  # where only a plugin's ``due`` or a command makes work
_SKIPPED_STEPS = 3  # in a row, for losses that are not finite: the weights are the cause
_PERIODS_ON_RANKS = 5  # sharing the values fetches them from the device
_COOLED = "Cooled down. Resume ends the loop here, and Undo trains on from before the cool-down."


class DroppedStep:
    """Leaves out a batch in a loop that fetches its own: it takes that step without gradients."""

    def __init__(self, weights: Weights, batches: int) -> None:
        self._weights, self._batches_left = weights, batches
        self._buffers: list[Tensor] = copied([*weights.model.buffers()])

    def drop_gradients(self) -> None:
        for parameter in self._weights.parameters().values():
            parameter.grad = None

    def end_batch(self, *, has_stepped: bool) -> bool:
        """Take back what the forward pass wrote to the buffers. True if the step is over."""
        for live, saved in zip(self._weights.model.buffers(), self._buffers, strict=False):
            if live.shape == saved.shape and 0 not in live.stride():
                live.detach().copy_(saved)
        self._batches_left -= 1
        return has_stepped or not self._batches_left


class Boundaries:
    """The loop calls ``reach`` as often as it likes, and only the first call after a step serves.

    So commands never fall inside an accumulation window, and a replay applies them at the very same
    place. In a loop that we iterate, that is left to the iterator, where a rewind can return to.
    ``Point`` in ``driver.py`` explains "head", "tail" and the other places that call.
    """

    def __init__(
        self,
        loop: Loop,
        state: WatchedState,
        tracker: ProgressTracker,
        interrupts: Interrupts,
        shared: SharedValues | None,
        write_last_checkpoint: Action,
    ) -> None:
        self._loop, self._control, self._at = loop, loop.control, loop.position
        self._state, self._tracker, self._interrupts = state, tracker, interrupts
        self._shared, self._write_last_checkpoint = shared, write_last_checkpoint
        self.dropped: DroppedStep | None = None  # the step that is under way, if it must not count
        self.tick: Callable[[], float] = lambda: PUBLISH_SECONDS  # polls a blocked kernel
        self._device_clock = Clock()  # controls are polled more often than a device is asked
        self._stalled = -1, 0.0  # at which step, and since when

    def reach(self, point: Point) -> bool:
        """Do what is due at this point of the loop's code. False means that the loop is to end."""
        loop, control, state = self._loop, self._control, self._state
        if perf_counter() < loop.timing.clock.publish_at:  # most calls end in this block
            if point == "log" and state.is_iterated and not self._at.finishing:
                return not state.notice_stop()
            if point in _IN_A_PASS and self._shared is None and self._is_quiet():
                self._pass_over()
                return True
        starts_iterating = point == "head" and not state.is_iterated
        state.is_iterated |= starts_iterating
        if self._shared is None:
            is_due = self._has_work(point, starts_iterating=starts_iterating)
        else:
            is_due = point != "log" and self._any_rank_has_work(point, self._shared)
        if is_due and not control.ending:
            with state.standing_at(point):
                self._serve()
        # Our iterators end by themselves, so that the code after them runs.
        ends_here = point == "head" or state.is_framework or not state.is_iterated
        if ends_here and self._at.finishing and not control.ending:
            control.end("finished")
        return not state.notice_stop()

    def _has_work(self, point: Point, *, starts_iterating: bool) -> bool:
        """Whether plugins or commands are to be served here. It also reports, when that is due."""
        loop = self._loop
        loop.log.take_in()
        may_serve = self._may_serve(point) or starts_iterating
        if loop.timing.clock.publish_is_due():
            self.tick()
            needs_no_wait = next(loop.model.parameters()).is_cpu or loop.record.speed_limit
            if needs_no_wait or self._device_clock.publish_is_due(PERIODS_ON_A_DEVICE):
                loop.report()
            if not may_serve and self._stop_has_waited():
                self._control.serve_stop()
        elif point == "outer":
            loop.record.announce()  # the epoch's row
        if may_serve and self._interrupts.is_pending:
            # A pause writes a checkpoint, and ``WatchedLoop.idle`` then raises the interrupt.
            self._control.put_first(command("pause", "interrupt"))
        if may_serve and point in _IN_A_PASS and self._is_quiet():
            self._pass_over()
            return False
        return may_serve

    def _any_rank_has_work(self, point: Point, shared: SharedValues) -> bool:
        """``_has_work`` on several ranks, where what one of them needs is done by all."""
        if self._control.is_resuming or self._control.ending:
            return False
        has_work = point != "step" or self._loop.timing.clock.publish_is_due(_PERIODS_ON_RANKS)
        if shared.any_has_work(has_work=has_work or not self._is_quiet()):
            self._loop.report()
            return self._may_serve(point)
        if self._may_serve(point):
            self._pass_over()
        return False

    def _may_serve(self, point: Point) -> bool:
        """Whether the state is whole here, and commands have not just had their turn."""
        loop, control, state = self._loop, self._control, self._state
        has_stepped = self._at.step != self._state.served_step
        if control.is_resuming or (state.is_iterated and point == "log"):
            return False
        if state.is_iterated and point == "outer":
            has_arrived = control.until and not control.busy and control.until.done()
            return bool(has_arrived) or (control.has_postponed and self._stop_is_due())
        if self.dropped and self.dropped.end_batch(has_stepped=has_stepped):
            self.dropped = None
        if has_stepped or point == "outer" or (point == "head" and state.driver.begins_lap()):
            return True
        # A scaler skips the step of a loss that is not finite, and may then never take another.
        windows, into = divmod(loop.log.bad_without_step, loop.batches_a_step)
        if windows >= _SKIPPED_STEPS and not into:
            return True
        waits = control.stage is Stage.STARTING or control.paused or control.has_postponed
        return waits or bool(control.until and control.until.done())

    def _stop_is_due(self) -> bool:
        """Whether a stop is queued, or is the next command of a replay."""
        planned = self._control.scheduled
        return self._control.stop_is_queued() or bool(planned and planned[0].command.kind == "stop")

    def _stop_has_waited(self) -> bool:
        """True if Stop was asked for, and the loop has stood at this step for too long."""
        if self._at.step != self._stalled[0]:
            self._stalled = self._at.step, perf_counter()
        if perf_counter() - self._stalled[1] < STALL_SECONDS or self._control.busy:
            return False
        self._control.collect(0)
        return self._control.stop_is_queued()

    def _is_quiet(self) -> bool:
        """True if no plugin or command is due."""
        at = self._at
        if at.dropping or at.finishing or self.dropped or self._interrupts.is_pending:
            return False
        return at.step < self._loop.plugins.next_step and not self._control.needs_attention()

    def _pass_over(self) -> None:
        """Finish a step for which no plugin and no command is due."""
        self._tracker.show()
        self._state.served_step = self._at.step

    def _serve(self) -> None:
        """Call the plugins, and serve commands. It returns only once any pause is over."""
        loop, state, at, control = self._loop, self._state, self._at, self._control
        state.variables.begin()
        self._tracker.show()
        if not (state.is_iterated and state.point == "outer"):
            self._call_plugins()
        control.boundary()
        self._state.served_step, loop.log.bad_without_step, self._stalled = at.step, 0, (-1, 0.0)
        state.variables.are_kept = False
        if control.ending:
            self._write_last_checkpoint()
        elif at.dropping and not state.driver.skips_batches:
            at.dropping, self.dropped = False, DroppedStep(state.weights, loop.batches_a_step)

    def _call_plugins(self) -> None:
        loop, control = self._loop, self._control
        if self._at.step != self._state.served_step:
            loop.plugins.on_step_end(None, None)
        if control.stage is Stage.STARTING and not self._state.is_restarted:
            loop.publish()
            loop.plugins.on_phase_start()
        loop.between_steps()
        # Once a loop that we cannot call again has ended, its cool-down could not be undone.
        offers_undo = self._at.finishing and loop.agree(loop.can_pause())
        if offers_undo and not (self._state.restart or control.busy):
            loop.record.notice = Notice("info", _COOLED)
            control.pause()

    def postpones(self, sent: Command) -> bool:
        """Whether the command has to wait for the next point, which comes without a step."""
        state, notice = self._state, self._loop.record.notice
        if not state.is_iterated:
            return False
        if state.point == "outer":
            return sent.kind in GOING_BACK and state.driver.has_more()
        # The epoch is whole, so it gets its validation and its row, in a replay too.
        is_orderly = sent.source != "system" and not (notice and notice.level == "alarm")
        ends_epoch = state.point == "tail" and self._at.epoch_open
        return sent.kind == "stop" and ends_epoch and is_orderly
