"""Somebody else's loop, as the command path sees it. All three adapters drive this one class.

Optimizer hooks only apply rates and count steps: one that blocked or raised could leave a gradient
scaler, or an accumulation window, half done. Commands are served in ``boundary``.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from time import perf_counter

from torch import nn
from torch.optim import Optimizer

from ..core.clock import PUBLISH_SECONDS
from ..core.commands import Command, CommandError, command
from ..core.control.handlers import Handler, Steered
from ..core.failure import record_failure
from ..core.host import Host
from ..core.record import Record
from ..core.replay import ScheduledCommand
from ..core.timing import Timing
from ..plugins.knobs.plugin import KnobBinding, KnobSet
from ..torchutil.parking import Parking
from ..torchutil.randomness import Randomness
from ..torchutil.steering import check_groups
from . import refusals
from .archive import Archive
from .control import WatchedControl
from .logbook import Logbook
from .rates import SteeredRate
from .tracker import Tracker

# When no step has come for this long, Stop no longer waits for one.
STALL_SECONDS = 2.0


class WatchedLoop(Steered):
    """Building one changes nothing. Then come ``mount``, ``open``, boundaries and ``close``."""

    def __init__(self, optimizers: Mapping[str, Optimizer], model: nn.Module, host: Host) -> None:
        self.record, self.host, self.model = Record(), host, model
        self.control = WatchedControl(self.record, self, lambda: self.tracker.show())
        self.rates = [SteeredRate(name, o, self._count_step) for name, o in optimizers.items()]
        self.device = optimizers["lr"].param_groups[0]["params"][0].device
        self.randomness = Randomness(self.device)
        self.archive = Archive(self.control)
        self._parking, self._timing = Parking(model, self.randomness), Timing()
        self._stepped: set[SteeredRate] = set(self.rates)  # in this step
        self.thread_id: int | None = None  # while the loop runs
        self._attached = ExitStack()
        self._tick: Callable[[], float] = lambda: PUBLISH_SECONDS
        self._stalled_since: float | None = None
        self.control.register("set_lr", Handler(self._set_lr, check=self.check_lr))
        self.control.add_check("advance", self._check_advance)

    def mount(
        self, bindings: Mapping[str, KnobBinding], scheduled: Iterable[ScheduledCommand]
    ) -> None:
        """Take up the record where it stands."""
        self.logbook = Logbook(self.record, [rate.name for rate in self.rates])
        self.tracker = Tracker(self.record, self.logbook, self._timing, self._count_trainable)
        self._knobs, self.control.scheduled = KnobSet(self.control, bindings), deque(scheduled)
        self._served_step = self._timed_step = self._parked_step = self.tracker.step
        self._timed_seconds = 0.0

    def open(self) -> None:
        """On the thread that runs the loop. A run that begins paused waits here."""
        self.control.mailbox.become_reader()
        self.thread_id = threading.get_ident()
        self._attached.callback(self._knobs.put_back)
        self._tick = self._attached.enter_context(self.host.waiting())
        for rate in self.rates:
            self._attached.callback(rate.detach)
            rate.attach()
        self._timing.clock.start()
        self.control.attend()
        self.notice_stop()

    def _count_step(self, rate: SteeredRate, lr: float) -> None:
        """With several optimizers, a new step begins when one of them makes a second update."""
        if self.control.ending:
            return
        if rate in self._stepped:
            self._stepped.clear()
            self.tracker.add_step(lr)
        self._stepped.add(rate)
        self.logbook.add_point(self.tracker.step, rate.name, lr)

    def boundary(self, *, epoch_ended: bool = False) -> bool:
        """Call it as often as you like. False means that the loop is to end.

        Only the first call after a step serves commands, so that they never fall inside an
        accumulation window, and a replay applies them at the very same place.
        """
        control = self.control
        due = epoch_ended or self.tracker.step != self._served_step
        if self._timing.clock.publish_is_due() or epoch_ended:
            self._tick()
            self.publish()
            self.record.announce()
            due = due or self._stop_has_waited()
        if due or control.paused:
            control.boundary()
            self._served_step, self._stalled_since = self.tracker.step, None
        return control.ending is None

    def end_epoch(self) -> bool:
        if self.control.ending is None:
            self.tracker.end_epoch()
        return self.boundary(epoch_ended=True)

    def _stop_has_waited(self) -> bool:
        self._stalled_since = self._stalled_since or perf_counter()
        if perf_counter() - self._stalled_since < STALL_SECONDS:
            return False
        self.control.collect(0)
        return self.control.stop_is_queued()

    def notice_stop(self) -> None:
        """After a stop that the loop cannot obey at once, a step that slips in moves nothing."""
        if self.control.ending:
            for rate in self.rates:
                rate.set(0.0)

    def close(self, error: BaseException | None = None, *, keep_frames: bool = True) -> None:
        """The loop has been left, perhaps by ``error``. Take away all that we added."""
        control = self.control
        control.mailbox.become_reader()
        self.thread_id = None
        try:
            with self._attached:
                self._conclude(error, keep_frames)
        finally:
            control.ending = control.ending or "failed"
            self._timing.clock.stop()
            self._finish()
            control.release()

    def _conclude(self, error: BaseException | None, keep_frames: bool) -> None:
        control = self.control
        self.tracker.show()
        if error is not None and not isinstance(error, Exception):  # an interrupt, or an exit
            if control.ending is None:
                source = "interrupt" if isinstance(error, KeyboardInterrupt) else "system"
                control.apply(command("stop", source))
        elif error is not None:
            record_failure(self.record, error, keep_frames=keep_frames)
            control.ending = "failed"
        elif control.ending is None:
            control.ending = "finished"
            self.tracker.end_phase()
            if self.tracker.step == self.tracker.first_step:
                self.record.warn(refusals.NO_STEP)
        self.publish()
        self.logbook.flush(whole=True)

    def _finish(self) -> None:
        self.archive.end()
        self.control.finish()

    def run(self) -> None:
        """For a command that an ended run still takes."""
        self.control.attend()
        self._finish()

    def _check_advance(self, command: Command) -> None:
        if "epochs" in command.args and not self.tracker.may_have_epochs:
            raise CommandError(refusals.NO_EPOCHS)

    def check_lr(self, command: Command) -> None:
        check_groups(command.args["lr"], len(self.rates[0].optimizer.param_groups))

    def _set_lr(self, command: Command) -> None:
        previous = self.rates[0].read()
        self.rates[0].set(command.args["lr"])
        self.control.note(command, previous=previous)

    def _count_trainable(self) -> int:
        return sum(each.numel() for each in self.model.parameters() if each.requires_grad)

    # What the control calls.

    def publish(self) -> None:
        record, clock, step = self.record, self._timing.clock, self.tracker.step
        if record.ended:
            return
        self.tracker.show()
        self.logbook.flush()
        if step > self._timed_step:
            now = clock.now()
            self._timing.add_batches(step - self._timed_step, now - self._timed_seconds)
            self._timed_step, self._timed_seconds = step, now
        record.plan, record.times = self.tracker.views(), self._timing.times()
        record.speed = clock.speed(step)
        if self.control.ending is None or self.control.ending == "finished":
            record.lr = self.rates[0].read()
            self._knobs.show()

    def park(self) -> None:
        self._timing.clock.stop()
        if self.tracker.step != self._parked_step:
            self._parked_step = self.tracker.step
            self._parking.moved_on()
        if not self.record.ended:
            self._parking.park()

    def unpark(self) -> None:
        self._parking.unpark()
        self._timing.clock.start()

    def idle(self) -> float | None:
        if threading.current_thread() is not threading.main_thread():
            return None
        # The loop blocks the main thread, so it has to be resumed from somewhere else.
        if not (self.host.has_controls() or self.archive.is_kept or self.control.may_get_mail()):
            raise RuntimeError(refusals.STUCK)
        return self._tick()

    def unsupported(self, kind: str) -> str:
        return refusals.unsupported(kind)
