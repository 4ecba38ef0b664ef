"""The transport between threads: commands and holds on their way to a loop in this process."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ..commands import CHANGES, Command, CommandError
from . import threads, turns

_SECONDS_TO_PAUSE_AGAIN = 10
# These were running before this package was imported, as a kernel's own threads are.
_OLDER_THREADS = frozenset(threading.enumerate())


@dataclass(eq=False)
class Request:
    """A command, and the future that gets its result."""

    command: Command
    answer: Future[Any] = field(default_factory=Future)


class Hold:
    """Another thread's turn with the model."""

    # After a hold, a paused loop borrows the generators once more. It sets this when it is done.
    paused_again: Future[Any] | None = None

    def __init__(self) -> None:
        self.granted, self.released = threading.Event(), threading.Event()

    def grant(self) -> None:
        """On the loop's thread: let the holder in, and wait until it leaves."""
        with turns.waiting():
            self.granted.set()
            self.released.wait()


Item = Request | Hold


class Mailbox:
    """Any thread may post, and one reads.

    While nobody reads, as after a run has ended, a new item starts a thread that calls ``reader``.
    """

    def __init__(self, reader: Callable[[], None], has_ended: Callable[[], bool]) -> None:
        self.items: deque[Item] = deque()
        self._reader, self._has_ended = reader, has_ended
        self._arrived = threading.Condition()
        self.senders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._has_reader = True
        self._reader_id: int | None = None
        self._holder_id: int | None = None

    def start_reader(self, *, trains: bool = False) -> None:
        threads.start(self._reader, self.is_over, trains=trains)

    def is_over(self) -> bool:
        """Whether the reader is about to retire."""
        return self._has_ended() and self._holder_id is None

    def become_reader(self) -> None:
        self._reader_id = threading.get_ident()

    def retire_reader(self) -> bool:
        """Stop reading, unless there is mail. True if it has stopped."""
        with self._arrived:
            if not self.items:
                self._has_reader, self._reader_id = False, None
            return not self._has_reader

    def on_reader(self) -> bool:
        return threading.get_ident() == self._reader_id

    def can_block(self) -> bool:
        """False on the reader's thread and inside a hold, where waiting would never end."""
        return threading.get_ident() not in (self._reader_id, self._holder_id)

    def may_get_mail(self) -> bool:
        """Whether another thread lives that has sent commands, or that the user has started.

        The threads of libraries are daemons.
        """
        others = set(threading.enumerate()) - {threading.current_thread()}
        users = {thread for thread in others if not thread.daemon} - _OLDER_THREADS
        return bool(users or self.items or any(each in self.senders for each in others))

    def post(self, item: Item) -> None:
        with self._arrived:
            self.items.append(item)
            self._arrived.notify()
            if not self._has_reader:
                self._has_reader = True
                self.start_reader()

    def take(self, timeout: float | None) -> list[Item]:
        """All the mail, after waiting up to ``timeout`` for some."""
        with self._arrived:
            if not self.items and timeout != 0:
                self._arrived.wait(timeout)
            return [self.items.popleft() for _ in range(len(self.items))]

    def take_requests(self) -> list[Item]:
        """The mail ahead of the next hold."""
        with self._arrived:
            count = len(list(takewhile(lambda item: isinstance(item, Request), self.items)))
            return [self.items.popleft() for _ in range(count)]

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Wait until the loop stands still, and keep it so for the block."""
        if not self.can_block():
            yield
            return
        hold, me = Hold(), threading.get_ident()
        try:
            self.post(hold)
            # In slices, because Windows delivers no interrupt during an unbounded wait.
            with turns.waiting():
                while not hold.granted.wait(0.2):
                    pass
            self._holder_id = me
            with turns.holding():  # other runs wait too
                yield
        finally:
            if self._holder_id == me:
                self._holder_id = None
            hold.released.set()
        if hold.paused_again:
            with turns.waiting():
                wait([hold.paused_again], _SECONDS_TO_PAUSE_AGAIN)


def can_interrupt(item: Item) -> bool:
    """Whether it can be answered in the middle of long work, such as validation."""
    return isinstance(item, Hold) or item.command.kind in ("pause", "resume")


class Backlog(deque[Item]):
    """The mail that a loop has collected and not yet served."""

    def has(self, *kinds: str) -> bool:
        return any(isinstance(item, Request) and item.command.kind in kinds for item in self)

    def take_interrupting(self) -> Item | None:
        """Remove the first item that ``can_interrupt``. It may overtake only clicked changes."""
        for item in self:
            if can_interrupt(item):
                self.remove(item)
                return item
            assert isinstance(item, Request)
            if item.command.source != "control" or item.command.kind not in CHANGES:
                break  # someone is blocked on it, or its order matters
        return None

    def refuse_changes_before_stop(self) -> None:
        """Refuse the changes that waited for abandoned work, since no replay meets that state."""
        for item in [each for each in self if isinstance(each, Request)]:
            if item.command.kind == "stop":
                return
            if item.command.kind in CHANGES:
                self.remove(item)
                item.answer.set_exception(CommandError("The run was stopped first."))
