"""The one command path: what every loop calls between two steps.

A loop registers its handlers, calls ``boundary()`` before each step and ``finish()`` at its end.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ..commands import CALLED_OFF, CHANGES, Command, CommandError
from ..facts import State
from ..failure import record_failure
from ..present.masking import masked
from ..record import Record
from ..replay import ScheduledCommand
from .backlog import Backlog, is_light
from .ending import text_of
from .handlers import Handler, Steered
from .mailbox import Hold, Mailbox, Request
from .pacing import Pacing, is_harmless_after_end
from .state import Pace, RunState, Stage

Answer = tuple[Future[Any], Any]

# What a callback sends takes effect as its hook returns, if it is one of these.
_REPEATED = {"stop", "drop_batch"}
_PROMPT = CHANGES | {"pause", "stop"}


class Control(RunState):
    def __init__(self, record: Record, loop: Steered, *, paused: bool = False) -> None:
        super().__init__(paused=paused)
        self.record = record
        self.scheduled: deque[ScheduledCommand] = deque()
        self.mailbox = Mailbox(self._live, lambda: record.ended)
        self._loop = loop
        self._queue = Backlog()
        self._own: deque[Request] = deque()  # sent from the loop's thread
        self._answers: list[Answer] = []  # given once the record shows the effect
        self._arrival_answers: list[Answer] = []
        self._revived_for: Request | None = None
        self._last_step_at = 0.0
        self.has_postponed = False
        self._handlers = Pacing(self, record, self.note).handlers(loop.check_advance)

    def register(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers |= handlers

    def note(self, command: Command, **details: Any) -> None:
        self.record.note(command.kind, command.source, **{**command.args, **details})

    # The link, for any thread.

    def submit(self, command: Command) -> Future[Any]:
        self.mailbox.senders.add(threading.current_thread())
        own = self.mailbox.on_reader() and command.source == "code"
        request = Request(replace(command, source="callback") if own else command)
        try:
            if command.kind not in self._handlers:
                raise CommandError(self._loop.unsupported(command.kind))
            if not self.can_block():
                # This sender will not wait for the answer.
                self._handlers[command.kind].check(command)
        except Exception as refusal:
            request.answer.set_exception(refusal)
        else:
            if command.source == "code" and not self.can_block():
                request.answer.add_done_callback(self._report_refusal)
            (self._post_own if own else self.mailbox.post)(request)
        return request.answer

    def _post_own(self, request: Request) -> None:
        self._own.append(request)

    def can_block(self) -> bool:
        return self.mailbox.can_block()

    def hold(self) -> AbstractContextManager[None]:
        return self.mailbox.hold()

    # For the loop's thread.

    def boundary(self) -> bool:
        """Serve commands and sit out a pause. False means that the run is to end."""
        if self.stage is Stage.STARTING:  # which also announces that it runs
            self.enter(Stage.RUNNING)
            return self.attend()
        return self.attend() if self.needs_attention() else True

    def needs_attention(self) -> bool:
        """False if the loop can take its next step without calling ``attend``."""
        waiting = self._has_mail() or self._queue or self._own or self.scheduled or self._answers
        is_steered = self.pace is not Pace.TRAINING or self.ending or self.record.speed_limit
        return bool(waiting or is_steered)

    def _has_mail(self) -> bool:
        return bool(self.mailbox.items)

    def attend(self) -> bool:
        """``boundary`` without its shortcut."""
        # Collected once, so that a flood of commands cannot starve the training.
        self.collect(0)
        while True:
            self.has_postponed = self._next_is_postponed()
            if self.has_postponed:
                return True
            if self._serve_next():
                continue
            if self.ending:
                return False
            if self.paused:
                with self._resting():
                    while not self._queue and not self._own:
                        self.collect(self._loop.idle())
                continue
            self._show()
            if (delay := self._delay()) <= 0:
                self._last_step_at = time.perf_counter()
                return True
            self.collect(delay)

    def collect(self, timeout: float | None) -> None:
        """Move the mail to the queue. A transport between processes overrides this."""
        self._loop.give_way()
        self._queue += self.mailbox.take(timeout)

    def _collect_after_hold(self) -> None:
        """What the holder sent applies before the next step. Its next hold waits for that step."""
        self._queue += self.mailbox.take_requests()

    def serve_callbacks(self) -> None:
        """Apply what the hooks just sent, before the loop decides what comes next."""
        while self._own and self._own[0].command.kind in _PROMPT:
            self._serve(self._own.popleft())

    def interlude(self) -> bool:
        """Answer pause, hold and stop inside long work, such as validation. False: abandon it.

        Other commands wait for the work to end, so that their effect does not depend on timing.
        """
        self.collect(0)
        halted = False
        while not self.stop_is_queued():
            if not self.busy and (item := self._queue.take_light_item()):
                if isinstance(item, Hold):
                    self._grant(item, self._aside())
                else:
                    self._serve(item)
                    if not (halted := self.paused):
                        self._show()
            elif halted:
                halted = self._halt()
            else:
                # The command that led to this work is answered after it.
                if not self.paused and self.record.state != "running":
                    self._announce("running", answering=False)
                return True
        self._queue.refuse_changes_before_stop()
        return False

    def fail(self, error: BaseException, *, keep_frames: bool = False) -> None:
        """The first error is the run's. This never raises."""
        if self.ending != "failed":
            self.record.error = error
            self.record.error_text = masked(f"{type(error).__name__}: {text_of(error)}")
            with suppress(Exception):
                record_failure(self.record, error, keep_frames=keep_frames)
            self.end("failed")

    def finish(self) -> None:
        """The loop has ended and has put everything back. ``ending`` says how."""
        assert self.ending is not None
        self.enter(Stage.CLOSING)
        self.enter(Stage.ENDED)
        self.resume()
        with suppress(Exception):
            self.refresh()
        self.record.set_state(self.ending)
        with suppress(Exception):
            self.record.announce()
        self._answer()

    def abandon(self, error: BaseException) -> None:
        """The run could not be set going. Whoever has its handle or its model must not wait."""
        self.fail(error, keep_frames=True)
        self.finish()
        if not self.mailbox.retire_reader():
            self.mailbox.start_reader()

    def release(self) -> None:
        """For a loop on the user's thread: after ``finish``, answer what is left and let go."""
        while self._await_work():
            self._run()

    def refresh(self) -> None:
        """Say which commands could apply now."""
        self.record.commands = {kind: self._refusal(kind) for kind in self._handlers}

    def apply(self, command: Command) -> None:
        """Serve a command that the loop itself decided on."""
        request = Request(command)
        request.answer.add_done_callback(self._report_refusal)
        self._serve(request)

    def put_first(self, command: Command) -> None:
        """It is served at the next boundary, before anything that waits."""
        self._queue.appendleft(request := Request(command))
        request.answer.add_done_callback(self._report_refusal)

    def give_up(self, error: Exception) -> None:
        """A retraining that does not arrive has changed nothing. Any other error ends the run."""
        if not self.retraining:
            raise error
        self._call_off(f"Retraining failed: {error!r}")

    def _call_off(self, why: str) -> None:
        if self.retraining:
            answers, self._arrival_answers = self._arrival_answers, []
            refusal = CommandError(f"The run is where it was, and nothing is lost. {why}")
            self._answers += [(answer, refusal) for answer, _ in answers]
        self.call_off()

    # Serving.

    def _next_is_postponed(self) -> bool:
        if self.ending or self.busy:
            return not self.ending and self.has_ended
        if item := next(iter(self._own or self._queue), None):
            return isinstance(item, Request) and self._loop.postpones(item.command)
        due = self.scheduled and self.scheduled[0].step <= self.record.progress.step
        return bool(due) and not self.paused and self._loop.postpones(self.scheduled[0].command)

    def _serve_next(self) -> bool:
        until, busy = self.until, self.busy
        if self._own:
            self._serve(self._own.popleft())
        elif until and until.done():
            self.pause()
        elif busy and self._queue.has("pause", "stop"):
            self._call_off(CALLED_OFF)
        elif self._queue and not busy:
            item = self._queue.popleft()
            if isinstance(item, Hold):
                item.rested = Future() if self.paused else None
                self._grant(item, self._resting())
                self._answers += [(item.rested, None)] if item.rested else []
                self._collect_after_hold()
                return True
            self._serve(item)
        elif (self.ending or not self.paused) and (planned := self._take_due()):
            self.apply(planned.command)
        elif until and self.ending:
            self.pause()
        else:
            return False
        self._loop.settle()
        return True

    def _grant(self, hold: Hold, aside: AbstractContextManager[None]) -> None:
        self._queue.appendleft(hold)  # if standing aside fails the run, it is granted after that
        with aside:
            self._queue.remove(hold)
            hold.grant()

    def _take_due(self) -> ScheduledCommand | None:
        step = self.record.progress.step
        while self.scheduled and self.scheduled[0].step <= step:
            if self.scheduled[0].command.kind != "skip_batch":
                return self.scheduled.popleft()
            if self.scheduled[0].step == step:
                break
            self.scheduled.popleft()  # the batch that it expected was sound this time
        return None

    def _serve(self, request: Request) -> None:
        command, until = request.command, self.until
        if not self._admit(request):
            return
        try:
            self._loop.publish()
            if command.kind in CHANGES:
                self._loop.before_change(command)
            result = self._handlers[command.kind].apply(command)
        except CommandError as refusal:
            request.answer.set_exception(refusal)
        except BaseException as error:
            request.answer.set_exception(error)
            raise
        else:
            set_out = self.until is not None and self.until is not until
            if set_out and self.busy:  # what a callback sent next is meant for its end
                self._queue.extendleft(self._own.pop() for _ in range(len(self._own)))
            (self._arrival_answers if set_out else self._answers).append((request.answer, result))

    def _admit(self, request: Request) -> bool:
        """Answer the request now if there is nothing to apply."""
        command = request.command
        # While the run retrains, its callbacks repeat themselves. Only their changes count.
        repeated = self.retraining and command.kind not in CHANGES | _REPEATED
        if repeated or (self.ending and is_harmless_after_end(command.kind, self.record)):
            self._answers.append((request.answer, None))
            return False
        try:
            self.check(command)
        except Exception as refusal:
            request.answer.set_exception(refusal)
            return False
        return True

    def check(self, command: Command) -> None:
        if reason := self._refusal(command.kind):
            raise CommandError(reason)
        self._handlers[command.kind].check(command)

    def _refusal(self, kind: str) -> str | None:
        if (handler := self._handlers.get(kind)) is None:  # a replay can ask for anything
            return self._loop.unsupported(kind)
        if self.ending and not handler.after_end:
            more = " add_epochs() makes it go on." if self._can_lengthen() else ""
            return f"The run has {self.ending}.{more}"
        return handler.refusal()

    def _can_lengthen(self) -> bool:
        handler = self._handlers.get("add_epochs")
        return handler is not None and handler.after_end and handler.refusal() is None

    def _report_refusal(self, answer: Future[Any]) -> None:
        if refusal := answer.exception():
            self.record.warn(f"A command was not applied. {refusal}")

    def stop_is_queued(self) -> bool:
        return self._queue.has("stop")

    def serve_stop(self) -> None:
        """Ahead of all that waits, in a loop that takes no step."""
        stop = next(x for x in self._queue if isinstance(x, Request) and x.command.kind == "stop")
        self._queue.remove(stop)
        self._serve(stop)

    def _halt(self) -> bool:
        """Sit out a pause inside long work. False if what came needs that work to end first."""
        waiting = len(self._queue)
        with self._resting():
            while len(self._queue) == waiting:
                self.collect(self._loop.idle())
        return all(map(is_light, list(self._queue)[waiting:]))

    # Showing the effect.

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self._loop.publish()
        self._loop.park()
        try:
            yield
        finally:
            self._loop.unpark()

    @contextmanager
    def _resting(self) -> Iterator[None]:
        with self._aside():
            if not self.ending:
                self._announce("paused" if self.paused else "running")
            yield

    def _show(self) -> None:
        has_answers = self._answers or (self._arrival_answers and not self.until)
        if has_answers or self.record.state != "running" or not self.record.commands:
            self._loop.publish()
            self._announce("running")

    def _announce(self, state: State, *, answering: bool = True) -> None:
        self.refresh()
        self.record.set_state(state)
        self.record.announce()
        if answering:
            self._answer()

    def _answer(self) -> None:
        answers, self._answers = self._answers, []
        if self.until is None:
            answers, self._arrival_answers = answers + self._arrival_answers, []
        for answer, result in answers:
            (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)

    def _delay(self) -> float:
        limit = self.record.speed_limit
        if not limit or self.retraining:
            return 0
        return min(self._last_step_at + 1 / limit - time.perf_counter(), 0.1)

    # The thread of a loop that we drive. It is let go when the run ends, and mail calls it back.

    def _live(self) -> None:
        self.mailbox.become_reader()
        while not self.ending or self._await_work():
            self._run()

    def _run(self) -> None:
        try:
            self._loop.run()
        except BaseException as error:
            self.fail(error)
            self.finish()

    def _await_work(self) -> bool:
        """Answer what an ended run can. True if a command needs the loop again."""
        assert self.ending is not None
        while True:
            self._queue += [*self._own, *self.mailbox.take(0)]
            self._own.clear()
            while self._queue:
                item = self._queue.popleft()
                if isinstance(item, Hold):
                    item.grant()
                elif is_harmless_after_end(item.command.kind, self.record):
                    item.answer.set_result(None)
                elif item is self._revived_for:
                    why = self.record.error and text_of(self.record.error)
                    item.answer.set_exception(CommandError(f"The run failed: {why}"))
                elif self._admit(item):
                    self._revived_for = item
                    self._queue.appendleft(item)
                    return True
            if self.mailbox.retire_reader():
                return False
