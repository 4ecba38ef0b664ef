"""Blocking the caller, without ever hanging for good or going deaf to an interrupt."""

import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from ..commands import Command, CommandError, Link, command
from ..host import Host
from ..present.text import headline
from ..record import Record
from . import turns

ENDLESS = (
    "A phase has no length and nothing here can end it, so waiting would never return. "
    "Give it epochs, steps or until; or use start() and then next_phase() or stop()."
)
STUCK = (
    "The run is paused and no control can reach it, so waiting would never return. "
    "Call resume() or stop() first, or give wait() a timeout."
)


def _answered(future: Future[Any]) -> Any:
    # In slices, because Windows delivers no interrupt during an unbounded wait.
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


def pause_for_interrupt(link: Link) -> None:
    with turns.waiting():
        # The wait is bounded: the step in progress may be the very thing that hangs.
        wait([link.submit(command("pause", "interrupt"))], timeout=5)


@contextmanager
def _waiting_for(link: Link) -> Iterator[None]:
    """The run may have the random generators meanwhile, and an interrupt pauses it."""
    with turns.waiting():
        try:
            yield
        except KeyboardInterrupt:
            pause_for_interrupt(link)
            raise


def until_applied(link: Link, sent: Command) -> Any:
    """Send the command, and wait for its result where that is possible."""
    future = link.submit(sent)
    if not link.can_block():
        return future.result() if future.done() else None
    with _waiting_for(link):
        return _answered(future)


def until_ended(record: Record, link: Link, host: Host, timeout: float | None) -> None:
    """Wait for the run to end, and raise its error if it has one."""
    if not record.ended and not link.can_block():
        raise CommandError(
            "wait() cannot be called from a callback or inside hold(): the run would wait for "
            "itself. Call it afterwards."
        )
    with _waiting_for(link):
        _sleep_until_ended(record, host, timeout)
    record.await_notification()
    if record.error is not None:
        raise record.error


def _sleep_until_ended(record: Record, host: Host, timeout: float | None) -> None:
    deadline = None if timeout is None else time.monotonic() + timeout
    with host.waiting() as tick:
        while not record.ended:
            nap = tick()
            if deadline is not None:
                nap = min(nap, deadline - time.monotonic())
                if nap <= 0 and not record.ended:
                    raise TimeoutError(f"After {timeout} s the run is still {headline(record)}.")
            elif not (record.attachable or host.has_controls()):
                _refuse_to_hang(record)
            with record.changed:
                if not record.ended:
                    record.changed.wait(nap)


def _refuse_to_hang(record: Record) -> None:
    if record.state == "paused":
        notice = record.notice
        raise RuntimeError(f"{notice.text} {STUCK}" if notice else STUCK)
    if record.endless and not record.ended:
        raise RuntimeError(ENDLESS)
