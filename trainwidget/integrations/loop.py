"""Somebody else's loop, as the command path sees it. All three adapters drive this one class.

Optimizer hooks only apply rates and count steps: one that blocked or raised could leave a gradient
scaler, or an accumulation window, half done. Commands are served in ``boundary``.
"""

import threading
from time import perf_counter
from typing import Any

from torch import Tensor

from ..core.commands import Command, CommandError, command
from ..core.facts import Notice
from ..loop.rates import SteeredRate
from ..torchutil.tensors import copied
from . import refusals
from .driver import LoopInfo, Point
from .lifecycle import Lifecycle
from .stack.frames import standing

# When no step has come for this long, Stop no longer waits for one.
STALL_SECONDS = 2.0
_SKIPPED_STEPS = 16
GOING_BACK = frozenset({"undo", "rewind", "rescue", "switch", "try_out"})
_COOLED = "Cooled down. Resume ends the loop here, and Undo trains on from before the cool-down."
_RESTARTED = (
    "The weights and the optimizer are those of step {:,}, but the loop starts again from its own "
    "beginning, so this resume is not exact. Loop over run.steps(n) or run.batches(loader)."
)


class Stopped(BaseException):
    """Carries a stop out of the user's loop, past any ``except Exception``."""


class WatchedLoop(Lifecycle):
    """After ``launch`` come ``open``, the boundaries and ``close``."""

    _has_begun = False
    _stalled_since: float | None = None
    _dropped: tuple[int, list[Tensor]] | None = None  # boundaries to go, and the buffers before

    def open(self) -> None:
        """On the thread that runs the loop. One that we iterate begins at its first batch."""
        state, variables = self.state, self.state.variables
        self.control.mailbox.become_reader()
        self.pause_guard.take()
        self.control.add_check("advance", self._check_advance)
        self.plugins.wake()
        self.thread_id, self._stepped = threading.get_ident(), set(self.rates)
        self._tick = self.interrupts.guarded(self.attached.enter_context(self.host.waiting()))
        if self.record.folder and self.given_model is not None:
            self.attached.enter_context(self.interrupts.deferred())
        for rate in self.rates:
            rate.attach(self.attached, self.before_update, self._count_step)
        self.timing.clock.start()
        self._has_begun = False
        if not self.is_restarted:
            self.plugins.on_start()
            self.take_bookmark()
        self._served_step, self.edits_at_start = self.position.step, self.job.edits()
        if self.is_restarted:
            variables.after_others()
            variables.begin_again()
        with self.standing_at("log"):
            assert variables.at is not None
            variables.at_start = standing(variables.at)
            state.is_iterated = self.info.is_framework or self._calls_an_iterator()
            self._set_out()
        if not state.is_iterated:
            self.boundary("log")

    def _calls_an_iterator(self) -> bool:
        scope = self.state.variables.scope()
        if self.function is not None:
            scope.add_function(self.function)
        return not scope.names.methods.isdisjoint({"steps", "batches", "enumerate"})

    def _set_out(self) -> None:
        if (saved := self.resuming) is None:
            return
        if saved["place"]["site"]:
            self.state.is_iterated = True
            self.state.driver.seek(saved)
            return
        self.resuming, self.job.is_complete = None, True
        self.state.variables.begin()
        self.state.roll_back(saved)
        for key in ("scores", "timing"):
            self.state.pieces[key].load_state_dict(saved[key])
        if saved["place"]["is_iterated"] and saved["place"]["has_finished"]:
            self.plan.load_state_dict(saved["plan"])
            self.position.load_state_dict(saved["position"])
            self.state.driver.end_state = saved
            self.control.end("finished")
        else:
            self.record.warn(_RESTARTED.format(self.position.step))

    def arrive(self, point: Point) -> None:
        """The loop has come to the line of its code at which its checkpoint was written."""
        saved, self.resuming = self.resuming, None
        if saved is not None:
            with self.standing_at(point):
                self.state.variables.begin()
                self.state.load_state_dict(saved) if self.is_restarted else self.state.resume(saved)
            self._served_step = self.position.step
            if not self.is_restarted and (caveats := self.state.caveats()):
                self.record.warn(" ".join(["This resume is not exact.", *caveats]))

    # The optimizer's hooks.

    def before_update(self) -> None:
        if not (self._has_begun or self.is_muted()):  # it does not iterate through us after all
            self.state.is_iterated = False
            self.boundary("log")
        self.plugins.before_update()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for parameter in self.state.weights.parameters().values() if self._dropped else ():
            parameter.grad = None

    def _count_step(self, rate: SteeredRate, lr: float) -> None:
        """With several optimizers, a new step begins when one of them makes a second update."""
        if self.control.ending or self.is_muted():
            return
        if rate in self._stepped:
            self.state.is_iterated = self.state.driver.is_iterating()
            self._stepped.clear()
            self.position.add_step()
            self.pause_guard.has_trained = True
            self.plan.saw_rate(lr, typed=rate.is_typed)
            if self.position.step >= self.plugins.next_step:
                self.plugins.on_update(max(rate.scheduled))
            self.job.is_complete = False
        self._stepped.add(rate)
        self.log.add_point(rate.name, self.position.step, lr)

    # What the adapters call.

    def hear(self, name: str, value: Any, count: float = 1, at: int | None = None) -> None:
        if not (self.is_muted() or (self._dropped and self.log.series(name).startswith("train/"))):
            self.log.add(name, value, count, at)

    def try_again(self, info: LoopInfo) -> None:
        """The loop has begun anew, with the weights as they are."""
        self.position.epoch_open &= self.position.step_in_epoch > 0
        self.end_epoch()
        self.batches_a_step = info.batches_a_step
        self.plan.expect(info.epochs, info.steps)

    def begin_epoch(self) -> None:
        if not (self.is_muted() or self.control.ending):
            self.end_epoch()
            self.position.epoch_open, self.position.step_in_epoch = True, 0
            self.log.begin_epoch()
            self.timing.begin_epoch()

    def boundary(self, point: Point) -> bool:
        """Call it as often as you like. False means that the loop is to end.

        Only the first call after a step serves commands, so that they never fall inside an
        accumulation window, and a replay applies them at the very same place. In a loop that we
        iterate, that is left to the iterator, where a rewind can return to.
        """
        self.log.take_in()
        begins = point == "head" and not self.state.is_iterated  # which its code had not shown
        self.state.is_iterated |= begins
        is_due = self._is_due(point) or begins
        if self.timing.clock.publish_is_due() or point == "outer":
            self._tick()
            self.give_way()
            self.publish()
            self.record.announce()
            if not is_due and self._stop_has_waited():
                self.control.serve_stop()
        if (
            is_due and self.interrupts.is_pending
        ):  # a pause writes a checkpoint, and ``idle`` raises
            self.control.put_first(command("pause", "interrupt"))
        if is_due and point in ("step", "log") and self._has_nothing_to_do():
            self.show_progress()
            self._served_step, self._stalled_since = self.position.step, None
        elif is_due and not self.control.ending:
            with self.standing_at(point):
                self._serve()
        # Our iterators end by themselves, so that the code after them runs.
        ends_here = point == "head" or self.info.is_framework or not self.state.is_iterated
        if ends_here and self.position.finishing and not self.control.ending:
            self.control.end("finished")
        return not self.notice_stop()

    def notice_stop(self) -> bool:
        """After a stop that the loop cannot obey at once, a step that slips in moves nothing."""
        for rate in self.rates if self.control.ending else ():
            rate.forced = 0.0
        return self.control.ending is not None

    def leave(self) -> None:
        """This is the last place that the loop could resume from."""
        if self.state.variables.is_on:
            self.state.variables.look()
        self.plugins.leaving()
        self.job.is_complete = True

    def _is_due(self, point: Point) -> bool:
        control, stepped = self.control, self.position.step != self._served_step
        if self.resuming is not None or (self.state.is_iterated and point == "log"):
            return False
        if self.state.is_iterated and point == "outer":
            has_arrived = control.until and not control.busy and control.until.done()
            return bool(has_arrived) or (control.has_postponed and control.stop_is_due())
        if self._dropped:
            self._end_dropped_step(stepped)
        # A scaler skips the step of a loss that is not finite, and may then never take another.
        windows, into = divmod(self.log.bad_without_step, self.batches_a_step)
        if point == "head" and self.state.driver.pin():  # no earlier snapshot is of use in this lap
            return True
        if stepped or point == "outer" or (windows >= _SKIPPED_STEPS and not into):
            return True
        waits = not self._has_begun or control.paused or control.has_postponed
        return waits or bool(control.until and control.until.done())

    def _has_nothing_to_do(self) -> bool:
        """As after most steps."""
        at, is_unusual = self.position, self.log.bad_without_step
        return at.step < self.plugins.next_step and not (
            is_unusual or at.dropping or at.finishing or self.control.needs_attention()
        )

    def _serve(self) -> None:
        state, at, control = self.state, self.position, self.control
        state.variables.begin()
        self.show_progress()
        if not (state.is_iterated and state.point == "outer"):
            if at.step != self._served_step:
                self.plugins.on_step_end(None, None)
            if not (self._has_begun or self.is_restarted):
                self.publish()
                self.plugins.on_phase_start()
            state.is_advancing = control.until is not None and not control.busy
            self.plugins.catch_up(at)
            if at.finishing and self.can_pause() and not (state.restart or control.busy):
                self.record.notice = Notice("info", _COOLED)
                control.pause()
        has_begun, self._has_begun = self._has_begun, True
        control.boundary() if has_begun else control.attend()
        self._served_step, self._stalled_since = at.step, None
        self.log.bad_without_step = 0
        state.variables.are_kept = False
        if control.ending:
            self.leave()
        elif at.dropping and not state.driver.skips_batches:
            at.dropping, self._dropped = (
                False,
                (self.batches_a_step, copied([*self.model.buffers()])),
            )

    def _end_dropped_step(self, stepped: bool) -> None:
        assert self._dropped is not None
        left, buffers = self._dropped
        self._dropped = None if stepped or left == 1 else (left - 1, buffers)
        for live, saved in zip(self.model.buffers(), buffers, strict=False):
            if live.shape == saved.shape and 0 not in live.stride():
                live.detach().copy_(saved)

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

    def _stop_has_waited(self) -> bool:
        self._stalled_since = self._stalled_since or perf_counter()
        if perf_counter() - self._stalled_since < STALL_SECONDS or self.control.busy:
            return False
        self.control.collect(0)
        return self.control.stop_is_queued()

    def _check_advance(self, sent: Command) -> None:
        if "epochs" in sent.args and not self.may_have_epochs():
            raise CommandError(refusals.NO_EPOCHS)
