"""The command path of a loop that blocks its thread, and must know if a pause could ever end."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..core.commands import Command
from ..core.control.control import Control
from ..core.control.handlers import Steered
from ..core.control.mailbox import Request
from ..core.record import Record

# When no step has come for this long, Stop no longer waits for one.
STALL_SECONDS = 2.0
# They are older than this package in the process, as a kernel's own threads are.
_STRANGERS = frozenset(threading.enumerate())


class WatchedControl(Control):
    def __init__(
        self, record: Record, loop: Steered, show_progress: Callable[[], None], paused: bool
    ) -> None:
        super().__init__(record, loop, paused=paused)
        self._show_progress = show_progress
        self._stalled = -1, 0.0  # at which step, and since when
        self._senders: set[threading.Thread] = set()

    def submit(self, command: Command) -> Future[Any]:
        self._senders.add(threading.current_thread())
        return super().submit(command)

    def attend(self) -> bool:
        self._show_progress()  # scheduled commands and advances go by it
        goes_on, self._stalled = super().attend(), (-1, 0.0)  # a pause is no stall
        return goes_on

    def add_check(self, kind: str, check: Callable[[Command], object]) -> None:
        self.register({kind: replace(self._handlers[kind], check=check)})

    def stop_is_due(self) -> bool:
        return self.stop_is_queued() or any(
            x.command.kind == "stop" for x in list(self.scheduled)[:1]
        )

    def stop_has_waited(self, step: int) -> bool:
        """True if Stop was asked for, and the loop has stood at that step for too long."""
        if step != self._stalled[0]:
            self._stalled = step, perf_counter()
        if perf_counter() - self._stalled[1] < STALL_SECONDS or self.busy:
            return False
        self.collect(0)
        return self.stop_is_queued()

    def serve_stop(self) -> None:
        """Ahead of all that waits, in a loop that takes no step."""
        stop = next(x for x in self._queue if isinstance(x, Request) and x.command.kind == "stop")
        self._queue.remove(stop)
        self._serve(stop)

    def may_get_mail(self) -> bool:
        """Whether another thread lives that has sent commands, or that the user has started.

        The threads of libraries are daemons.
        """
        others = set(threading.enumerate()) - {threading.current_thread()}
        users = {thread for thread in others if not thread.daemon} - _STRANGERS
        return bool(users or others & self._senders or self.mailbox.items)
