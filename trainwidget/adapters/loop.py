"""Somebody else's loop, as the command path sees it. All three adapters drive this one class.

Optimizer hooks only apply rates and count steps: one that blocked or raised could leave a gradient
scaler, or an accumulation window, half done. Commands are served in ``boundary``.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ..core.commands import Command, CommandError, command
from ..core.control.ending import each_regardless
from ..core.control.handlers import Handler
from ..core.facts import Progress
from ..core.host import Host
from ..core.record import Record
from ..core.timing import PUBLISH_SECONDS, Timing
from ..data.passes import BatchPass
from ..data.sources import Batches
from ..plugins.base_loop import BaseLoop, LoopCapabilities
from ..plugins.config import Origin
from ..plugins.knobs.bindings import UserKnobs, by_name
from ..plugins.knobs.ready_made import bindings_of
from ..plugins.options import RunOptions
from ..plugins.protocols import Checkpointer
from ..plugins.undo.rollback import best_of
from ..storage import holds_run, log
from ..torchutil.randomness import Randomness
from ..torchutil.tensors import copied
from . import refusals, resuming
from .control import WatchedControl
from .logbook import Logbook
from .plain.iterators import Iterators
from .rates import SteeredRate
from .resuming import CallbackState
from .state import Steerings, WatchedState, WatchedSubject
from .tracker import Tracker

# When no step has come for this long, Stop no longer waits for one.
STALL_SECONDS = 2.0
_SKIPPED_STEPS = 16


class Stopped(BaseException):
    """Carries a stop out of the user's loop, past any ``except Exception``."""


@dataclass(frozen=True, kw_only=True)
class LoopInfo:
    """What is known of the loop: it has ``epochs`` and ``steps`` to go from ``begun``."""

    begun: Progress = Progress()  # noqa: RUF009  (it is frozen)
    epochs: int | None = None
    steps: int | None = None
    data: object = None
    valid: object = None
    state: Sequence[Any] = ()  # further objects for the snapshots
    batches_a_step: int = 1
    has_phases: bool = False
    counts_steps: bool = False  # so ``begun`` holds, whatever the folder says
    bookmark: CallbackState | None = None  # from the checkpoint that it goes on from


class WatchedLoop(BaseLoop, Checkpointer):
    """After ``launch`` come ``open``, the boundaries and ``close``."""

    control: WatchedControl
    _reopened = False
    _before_stop: CallbackState | None = None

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
        self._generators: list[torch.Generator] = []
        super().__init__(model, host, Record(), Timing(), Randomness(self.device, self._generators))
        self.control = WatchedControl(
            self.record, self, lambda: self.tracker.show(), options.paused
        )
        self.rates = [SteeredRate(name, o, self._count_step) for name, o in optimizers.items()]
        self._options, self._info = options, info
        self._stepped: set[SteeredRate] = set(self.rates)  # in this step
        self.thread_id: int | None = None  # while the loop runs
        self._attached = ExitStack()
        self._tick: Callable[[], float] = lambda: PUBLISH_SECONDS
        self._stalled_since: float | None = None
        self.iterators, self._user_knobs = Iterators(self), UserKnobs(options.knobs)
        self.on_began: Callable[[str], None] = lambda what: None
        self._state = WatchedState(model, [*optimizers.values()], info.state, self.iterators)
        self.subject = WatchedSubject(model, optimizers["lr"], self._user_knobs, info.valid)
        self.batches_a_step = info.batches_a_step
        if self.given_model is None and (options.views or options.rescue):
            raise ValueError(f"{'views' if options.views else 'rescue'} {refusals.NEEDS_MODEL}")
        self.control.add_check("advance", self._check_advance)

    def capabilities(self) -> LoopCapabilities:
        optimizer, data = self.rates[0].optimizer, [self._info.data]
        knobs = bindings_of(self._options.knobs, self.given_model, optimizer, data)
        state = None if self.given_model is None else self._state
        has_scheduler = any(hasattr(each, "get_last_lr") for each in self._info.state)
        scheduled = has_scheduler or not self.rates[0].read()
        return LoopCapabilities(
            commands={"set_lr": Handler(self._set_lr, check=self._state.check_lr)},
            knobs=by_name([*self.rates[1:], *knobs.values()]),
            checkpointer=self,
            check_replayed=self._check_replayed,
            origin=Origin(optimizer, self._info.data, scheduled=scheduled),
            subject=self.subject if state else None,
            state=state,
            external=self._state,
        )

    def _check_replayed(self, step: int, sent: Command) -> None:
        if sent.kind == "set_lr":
            self._state.check_lr(sent)
            return
        kinds = ["set_knob", "stop", *["roll_back"] * (self.given_model is not None)]
        if sent.kind not in kinds + ["next_phase", "drop_batch"] * self._info.has_phases:
            raise CommandError(f"replay, at step {step}: {refusals.unsupported(sent.kind)}")

    def mount(self) -> None:
        """Take up the record where it stands."""
        record, info = self.record, self._info
        record.progress = max(record.progress, info.begun, key=lambda progress: progress.step)
        self.logbook = Logbook(record, [rate.name for rate in self.rates], self.plugins.saw_loss)
        self.tracker = Tracker(record, self.logbook, self.timing, self._count_trainable)
        self.tracker.phase.epochs, self.tracker.phase.steps = info.epochs, info.steps
        self._served_step = self._timed_step = self._parked_step = self.tracker.step
        self._timed_seconds = 0.0
        self._state.pieces = {
            "rates": Steerings(self.rates),
            **self.plugins.stateful,
            "logbook": self.logbook,
            "tracker": self.tracker,
            "timing": self.timing,
            "iterators": self.iterators,
            "random": self.randomness,
        }

    def take_over(self, folder: Path, *, resume: bool) -> log.Mark | None:
        if not (resume and holds_run(folder)):
            return None
        mark = resuming.read_folder(folder, self.record)
        self._reopened = True
        self.mount()
        self.publish()
        return mark

    def refuse_to_hang(self) -> None:
        if self.control.paused:
            raise RuntimeError(f"paused=True cannot be used here. {refusals.STUCK}")

    def open(self) -> None:
        """On the thread that runs the loop. A run that begins paused waits here."""
        self.control.mailbox.become_reader()
        self.thread_id = threading.get_ident()
        self._tick = self._attached.enter_context(self.host.waiting())
        for rate in self.rates:
            self._attached.callback(rate.detach)
            rate.attach(self.plugins.before_update)
        self._take_up()
        self.timing.clock.start()
        self.plugins.opened()
        self.plugins.phase_began()
        self.plugins.between_steps()
        self.control.attend()
        self.notice_stop()

    def _take_up(self) -> None:
        """The folder's writer is at work by now, so it hears of a new branch."""
        record, control, info = self.record, self.control, self._info
        if self._reopened:
            if info.counts_steps:
                resuming.go_back(record, info.begun, info.bookmark)
                self.mount()
            record.best = best_of(record)
            record.note("reopen", "system")
        if bookmark := info.bookmark:
            for rate in self.rates:
                rate.load_state_dict(bookmark["rates"].get(rate.name) or rate.state_dict())
            offered = {each.name for each in record.knobs} - bookmark["rates"].keys()
            turned = {name: v for name, v in bookmark["knobs"].items() if name in offered}
            self.plugins.stateful["knobs"].load_state_dict({"turned": turned})
            while control.scheduled and control.scheduled[0].step <= bookmark["step"]:
                control.scheduled.popleft()  # the checkpoint has its effect

    def bookmark(self) -> CallbackState:
        """What was set by hand, and where the run stands, for the framework's checkpoint."""
        return self._before_stop or {
            "version": 1,
            "step": self.tracker.step,
            "branch": self.record.branch_number,
            "events": len(self.record.events),
            "rates": Steerings(self.rates).state_dict(),
            "knobs": self.plugins.stateful["knobs"].state_dict()["turned"],
        }

    def until_the_end(self, hook: RemovableHandle) -> None:
        self._attached.callback(hook.remove)

    def _count_step(self, rate: SteeredRate, lr: float) -> None:
        """With several optimizers, a new step begins when one of them makes a second update."""
        if self.control.ending or self.iterators.target:
            return
        if rate in self._stepped:
            self.iterators.exact &= self.iterators.in_batches
            self._stepped.clear()
            self.tracker.add_step(lr, typed=rate.is_typed)
        self._stepped.add(rate)
        self.logbook.add_point(self.tracker.step, rate.name, lr)

    def boundary(self, *, epoch_ended: bool = False, soon_again: bool = False) -> bool:
        """Call it as often as you like. False means that the loop is to end.

        Only the first call after a step serves commands, so that they never fall inside an
        accumulation window, and a replay applies them at the very same place. That is left to
        the next call if it comes ``soon_again``, at a place that a rewind can return to.
        """
        control, stepped = self.control, self.tracker.step != self._served_step
        due = epoch_ended or (stepped and not soon_again)
        self.logbook.take_in()
        if self.timing.clock.publish_is_due() or epoch_ended:
            self._tick()
            self.publish()
            self.record.announce()
            due = due or self._stop_has_waited()
        # A scaler skips the step of a loss that is not finite, and may then never take another.
        windows, into = divmod(self.logbook.bad_without_step, self.batches_a_step)
        due = due or (windows >= _SKIPPED_STEPS and not into and not soon_again)
        if due or (control.paused and not soon_again):
            self.tracker.show()
            if stepped:
                self.plugins.stepped(None, None)
            self.plugins.between_steps()
            control.boundary()
            self._served_step, self._stalled_since = self.tracker.step, None
            self.logbook.bad_without_step = 0
        return control.ending is None

    def end_epoch(self) -> bool:
        if self.control.ending is None:
            self.tracker.end_epoch()
        return self.boundary(epoch_ended=True)

    # What the iterators call.

    def go_on(self, *, epoch_ended: bool = False) -> bool:
        if threading.get_ident() != self.thread_id:
            raise CommandError(refusals.outside("An iterator of the run"))
        if not (self.end_epoch() if epoch_ended else self.boundary()):
            raise Stopped(self)
        self.batches_a_step = self.tracker.batches_a_step
        return not self.tracker.cut

    def began(self, what: str) -> None:
        self.on_began(what)
        if self.iterators.target is None:
            self.publish()
            (self.plugins.phase_began if what == "phase" else self.plugins.began_to_iterate)()

    def saw(self, batch: Any) -> None:
        self.plugins.saw_batch(batch)

    def pass_over(self, source: Batches) -> BatchPass:
        new = [each for each in source.generators if each not in self._generators]
        self._generators += new
        self._state.first_draws += [each.get_state() for each in new]
        self.subject.trained_on.length = source.length  # type: ignore[misc]
        return BatchPass(source, 0, self.randomness, self.record.warn, self._user_knobs)

    def set_aside(self) -> Callable[[], None]:
        return partial(self._state.load_state_dict, copied(self._state.state_dict()))

    def _stop_has_waited(self) -> bool:
        self._stalled_since = self._stalled_since or perf_counter()
        if perf_counter() - self._stalled_since < STALL_SECONDS:
            return False
        self.control.collect(0)
        return self.control.stop_is_queued()

    def notice_stop(self) -> None:
        """After a stop that the loop cannot obey at once, a step that slips in moves nothing."""
        if self.control.ending:
            self._before_stop = self.bookmark()
            for rate in self.rates:
                rate.set(0.0)

    def close(self, error: BaseException | None = None, *, keep_frames: bool = True) -> None:
        """The loop has been left, perhaps by ``error``. Take away all that we added.

        ``keep_frames`` is for a loop on the user's stack, where a failure to close is raised too.
        """
        control, logbook = self.control, self.logbook
        control.mailbox.become_reader()
        self.thread_id = None
        if isinstance(error, Exception):
            control.fail(error, keep_frames=keep_frames)
        self._finish(
            self.tracker.show,
            partial(self._conclude, error),
            self.publish,
            partial(logbook.flush, whole=True),
            self._attached.close,
            self.timing.clock.stop,
        )
        failure = self.record.error
        control.release()
        if failure is not None and error is None and keep_frames:
            raise failure

    def _conclude(self, error: BaseException | None) -> None:
        control = self.control
        if control.ending is None and error is not None:  # an interrupt, or an exit
            source = "interrupt" if isinstance(error, KeyboardInterrupt) else "system"
            control.apply(command("stop", source))
        elif control.ending is None:
            control.end("finished")
            self.tracker.end_phase()
            if self.tracker.step == self.tracker.first_step:
                with suppress(Warning):
                    self.record.warn(refusals.NO_STEP)

    def _finish(self, *first: Callable[[], object]) -> None:
        hooks = [
            stage for hook in ("ending", "closing", "closed") for stage in self.plugins.each(hook)
        ]
        each_regardless([*first, *hooks], self.control.fail)
        self.control.finish()

    def run(self) -> None:
        """For a command that an ended run still takes."""
        self._finish(self.plugins.opened, self.control.attend, self.publish)

    def _check_advance(self, command: Command) -> None:
        if "epochs" in command.args and not self.tracker.may_have_epochs:
            raise CommandError(refusals.NO_EPOCHS)

    def _set_lr(self, command: Command) -> None:
        previous = self.rates[0].read()
        self.rates[0].set(command.args["lr"])
        self.control.note(command, previous=previous)

    def _count_trainable(self) -> int:
        return sum(each.numel() for each in self.model.parameters() if each.requires_grad)

    # What the control calls.

    def publish(self) -> None:
        record, clock, step = self.record, self.timing.clock, self.tracker.step
        if record.ended:
            if record.events and record.events[-1]["kind"] == "roll_back":
                record.lr = self.rates[0].read()
            self.plugins.publish()
            return
        self.tracker.show()
        self.logbook.flush()
        self._timed_step = min(self._timed_step, step)
        if step > self._timed_step:
            now = clock.now()
            self.timing.add_batches(step - self._timed_step, now - self._timed_seconds)
            self._timed_step, self._timed_seconds = step, now
        record.plan, record.times = self.tracker.views(), self.timing.times()
        record.speed, record.has_epochs = clock.speed(step), self.tracker.may_have_epochs
        if self.control.ending is None or self.control.ending == "finished":
            record.lr = self.rates[0].read()
            self.plugins.publish()

    def park(self) -> None:
        if self.tracker.step != self._parked_step:
            self._parked_step = self.tracker.step
            self.pause_guard.moved_on()
        if not self.record.ended:
            super().park()

    def idle(self) -> float | None:
        if threading.current_thread() is not threading.main_thread():
            return None
        # The loop blocks the main thread, so it has to be resumed from somewhere else.
        if not (self.host.has_controls() or self.record.folder or self.control.may_get_mail()):
            raise RuntimeError(refusals.STUCK)
        return self._tick()

    def unsupported(self, kind: str) -> str:
        return refusals.unsupported(kind)
