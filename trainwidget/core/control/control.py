"""The one command path: what every loop calls between two steps.

A loop registers its handlers, calls ``boundary()`` before each step and ``finish()`` at its end.
Commands come from three sources, which are served in this order:

1. The loop's own thread, as from a callback.
2. Other threads, through the mailbox.
3. A replay, whose commands are ``scheduled`` for their steps.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ..commands import CALLED_OFF, CHANGES, Command, CommandError
from ..facts import State
from ..failure import record_failure, text_of
from ..present.masking import masked
from ..record import Record
from ..replay import ScheduledCommand
from .handlers import Handler, Steered
from .mailbox import Backlog, Hold, Mailbox, Request, can_interrupt
from .pacing import Pacing, is_harmless_after_end
from .state import Pace, RunState, Stage

# These take effect as soon as the callback that has sent them returns.
_PROMPT = CHANGES | {"pause", "stop"}
# Callbacks run again during a retraining. Only these of their commands are applied again.
_REPEATED = CHANGES | {"stop", "drop_batch"}


class _Reply(NamedTuple):
    """A command's result or error. It is sent once the record shows the command's effect."""

    future: Future[Any]
    result: Any
    on_arrival: bool = False  # the command has set a ``RunUntil`` going, and waits for its end


class Control(RunState):
    """Queues commands from any thread, and applies them on the loop's."""

    def __init__(self, record: Record, loop: Steered, *, paused: bool = False) -> None:
        super().__init__(paused=paused)
        self.record = record
        self.scheduled: deque[ScheduledCommand] = deque()
        self.mailbox = Mailbox(self._read_mail, lambda: record.ended)
        self._loop = loop
        self._queue = Backlog()
        self._own: deque[Request] = deque()  # sent from the loop's thread
        self._replies: list[_Reply] = []
        self._revived_for: Request | None = None  # what the ended loop was last run again for
        self._last_step_at = 0.0  # for the speed limit
        self.has_postponed = False  # the next command waits for the loop's next boundary
        self._handlers = Pacing(self, record, self.note).handlers(loop.check_advance)

    def register(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers |= handlers

    def note(self, command: Command, **details: Any) -> None:
        """Write the command to the journal."""
        self.record.note(command.kind, command.source, **{**command.args, **details})

    # The link, for any thread.

    def submit(self, command: Command) -> Future[Any]:
        """Hand in a command. The future gets its result or its refusal."""
        handler, answer = self._handlers.get(command.kind), Future[Any]()
        if handler is None or command.source != "code" or self.can_block():
            return self._enqueue(command)
        try:
            if (result := handler.apply_at_once(command)) is NotImplemented:
                return self._enqueue(command)
            answer.set_result(result)
        except Exception as refusal:
            answer.set_exception(refusal)
        return answer

    def _enqueue(self, command: Command) -> Future[Any]:
        self.mailbox.senders.add(threading.current_thread())
        own = self.mailbox.on_reader() and command.source == "code"
        request = Request(replace(command, source="callback") if own else command)
        try:
            if command.kind not in self._handlers:
                raise CommandError(self._loop.unsupported(command.kind))
            if not self.can_block():
                # This sender will not wait for the answer, so bad arguments are refused now.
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
        if self.stage is Stage.STARTING:  # serving also announces that it runs
            self.enter(Stage.RUNNING)
        elif not self.needs_attention():
            return True
        return self.serve()

    def needs_attention(self) -> bool:
        """False if the loop can take its next step without calling ``serve``."""
        waiting = self._has_mail() or self._queue or self._own or self.scheduled or self._replies
        is_steered = self.pace is not Pace.TRAINING or self.ending or self.record.speed_limit
        return bool(waiting or is_steered)

    def _has_mail(self) -> bool:
        return bool(self.mailbox.items)

    def serve(self) -> bool:
        """Apply commands, and wait while paused. True when a step is next, and False at the end."""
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
                with self._waiting():
                    while not self._queue and not self._own:
                        self.collect(self._loop.idle())
                continue
            self._announce_running()
            if (delay := self._delay()) <= 0:
                self._last_step_at = time.perf_counter()
                return True
            self.collect(delay)

    def collect(self, timeout: float | None) -> None:
        """Move the mail to the queue. A transport between processes overrides this."""
        self._loop.yield_generators()
        self._queue += self.mailbox.take(timeout)

    def _collect_after_hold(self) -> None:
        """What the holder sent applies before the next step. Its next hold waits for that step."""
        self._queue += self.mailbox.take_requests()

    def serve_callbacks(self) -> None:
        """Apply what the hooks just sent, before the loop decides what comes next."""
        while self._own and self._own[0].command.kind in _PROMPT:
            self._serve(self._own.popleft())

    def interlude(self) -> bool:
        """Answer pause, hold and stop in the middle of long work, such as validation.

        False means that a stop has come, and the work is to be abandoned. Other commands wait for
        the work to end, so that their effect does not depend on timing.
        """
        self.collect(0)
        halted = False
        while not self.stop_is_queued():
            if not self.busy and (item := self._queue.take_interrupting()):
                if isinstance(item, Hold):
                    self._grant(item, self._model_lent())
                else:
                    self._serve(item)
                    if not (halted := self.paused):
                        self._announce_running()
            elif halted:
                halted = self._pause_in_interlude()
            else:
                # The command that led to this work is answered after it.
                if not self.paused and self.record.state != "running":
                    self._announce("running", answering=False)
                return True
        self._queue.refuse_changes_before_stop()
        return False

    def fail(self, error: BaseException, *, keep_frames: bool = False) -> None:
        """End the run with this error, unless it has failed already. This never raises."""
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
        self._send_replies()

    def abandon(self, error: BaseException) -> None:
        """Fail a run that could not be started, so that nobody who has its handle waits for it."""
        self.fail(error, keep_frames=True)
        self.finish()
        if not self.mailbox.retire_reader():
            self.mailbox.start_reader()

    def release(self) -> None:
        """After ``finish``, answer the remaining commands and give the user's thread back."""
        while self._await_work():
            self._run()

    def refresh(self) -> None:
        """Write to the record which commands can apply now, and why the others cannot."""
        self.record.commands = {kind: self._refusal(kind) for kind in self._handlers}

    def apply(self, command: Command) -> None:
        """Serve a command that the loop itself decided on."""
        request = Request(command)
        request.answer.add_done_callback(self._report_refusal)
        self._serve(request)

    def put_first(self, command: Command) -> None:
        """Queue a command for the next boundary, ahead of all that wait."""
        self._queue.appendleft(request := Request(command))
        request.answer.add_done_callback(self._report_refusal)

    def give_up(self, error: Exception) -> None:
        """Call off a retraining that has failed, which changes nothing. Raise any other error."""
        if not self.retraining:
            raise error
        self._call_off(f"Retraining failed: {error!r}")

    def _call_off(self, why: str) -> None:
        if self.retraining:
            refusal = CommandError(f"The run is where it was, and nothing is lost. {why}")
            self._replies = [
                _Reply(each.future, refusal) if each.on_arrival else each for each in self._replies
            ]
        self.call_off()

    # Serving.

    def _next_is_postponed(self) -> bool:
        """Whether the loop has to go on to its next boundary before anything can be served."""
        if self.ending or self.busy:
            return not self.ending and self.has_ended
        if item := next(iter(self._own or self._queue), None):
            return isinstance(item, Request) and self._loop.postpones(item.command)
        due = self.scheduled and self.scheduled[0].step <= self.record.progress.step
        return bool(due) and not self.paused and self._loop.postpones(self.scheduled[0].command)

    def _serve_next(self) -> bool:
        """Do the one thing that is most urgent. False if there is nothing to do."""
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
                self._serve_hold(item)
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

    def _serve_hold(self, hold: Hold) -> None:
        hold.paused_again = Future() if self.paused else None
        self._grant(hold, self._waiting())
        if hold.paused_again:
            self._replies.append(_Reply(hold.paused_again, None))
        self._collect_after_hold()

    def _grant(self, hold: Hold, lending: AbstractContextManager[None]) -> None:
        self._queue.appendleft(hold)  # if lending the model fails the run, it is granted after that
        with lending:
            self._queue.remove(hold)
            hold.grant()

    def _take_due(self) -> ScheduledCommand | None:
        """The replay's next command, if its step has come."""
        step = self.record.progress.step
        while self.scheduled and self.scheduled[0].step <= step:
            if self.scheduled[0].command.kind != "skip_batch":
                return self.scheduled.popleft()
            if self.scheduled[0].step == step:
                break
            self.scheduled.popleft()  # the batch that it expected was finite this time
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
            has_set_out = self.until is not None and self.until is not until
            if has_set_out and self.busy:  # what a callback sent next is meant for its end
                self._queue.extendleft(reversed(self._own))
                self._own.clear()
            self._replies.append(_Reply(request.answer, result, on_arrival=has_set_out))

    def _admit(self, request: Request) -> bool:
        """True if the command is to be applied. If not, it is answered or refused here."""
        command = request.command
        is_ignored = self.retraining and command.kind not in _REPEATED
        if is_ignored or (self.ending and is_harmless_after_end(command.kind, self.record)):
            self._replies.append(_Reply(request.answer, None))
            return False
        try:
            self.check(command)
        except Exception as refusal:
            request.answer.set_exception(refusal)
            return False
        return True

    def check(self, command: Command) -> None:
        """Raise if the command cannot apply now, or its arguments do not fit this run."""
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
        """Serve the queued stop ahead of all else. It is for a loop that has stalled."""
        stop = next(x for x in self._queue if isinstance(x, Request) and x.command.kind == "stop")
        self._queue.remove(stop)
        self._serve(stop)

    def _pause_in_interlude(self) -> bool:
        """Wait for mail. False if what has come needs the long work to end first."""
        waiting = len(self._queue)
        with self._waiting():
            while len(self._queue) == waiting:
                self.collect(self._loop.idle())
        return all(map(can_interrupt, list(self._queue)[waiting:]))

    # Showing the effect.

    @contextmanager
    def _model_lent(self) -> Iterator[None]:
        self._loop.publish()
        self._loop.lend_model()
        try:
            yield
        finally:
            self._loop.reclaim_model()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """For a pause or a hold: lend the model, and announce the state."""
        with self._model_lent():
            if not self.ending:
                self._announce("paused" if self.paused else "running")
            yield

    def _announce_running(self) -> None:
        """Only if there is news: a reply to send, or a change of state."""
        has_replies = any(map(self._is_ready, self._replies))
        if has_replies or self.record.state != "running" or not self.record.commands:
            self._loop.publish()
            self._announce("running")

    def _announce(self, state: State, *, answering: bool = True) -> None:
        self.refresh()
        self.record.set_state(state)
        self.record.announce()
        if answering:
            self._send_replies()

    def _is_ready(self, reply: _Reply) -> bool:
        return self.until is None or not reply.on_arrival

    def _send_replies(self) -> None:
        ready = list(filter(self._is_ready, self._replies))
        self._replies = [each for each in self._replies if not self._is_ready(each)]
        for future, result, _ in ready:
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _delay(self) -> float:
        """How long the speed limit makes the next step wait."""
        limit = self.record.speed_limit
        if not limit or self.retraining:
            return 0
        return min(self._last_step_at + 1 / limit - time.perf_counter(), 0.1)

    # Our own thread. It is given up when the run ends, and new mail starts another.

    def _read_mail(self) -> None:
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
        """Answer what an ended run can by itself. True if a command needs the loop run again."""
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
