"""The global random generators serve one thread at a time, in the order in which they asked.

A run gives way between two steps, and keeps its own state meanwhile. A cell, or a ``hold()``, has
them from its start to its end, except while it waits for a run. Nobody waits for good: a thread
that keeps them too long is overtaken, and then runs beside the others.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from time import monotonic, process_time, sleep
from typing import Protocol

# How long the generators may lie unused in a cell that is idle, and in one that is busy.
PATIENCE = 1.0, 10.0
PATIENCE_AFTER_A_DRAW = 10.0, 60.0
# How long a cell and a run wait for a step, which may take minutes or wait for them in turn.
CELLS_PATIENCE, RUNS_PATIENCE = 10.0, 60.0
_SLICE = 0.03
_LOOK_SECONDS = 0.1
_BUSY_SHARE = 0.1  # of one core

# Gives a value that changes whenever the generators do. ``torchutil`` supplies it.
fingerprint: Callable[[], object] = object


class Loop(Protocol):
    def generators_lent(self) -> AbstractContextManager[None]: ...

    def waiting_for_cell(self) -> AbstractContextManager[None]: ...


@dataclass
class Usage:
    """What a cell has done while a run was waiting for it."""

    has_drawn: bool = False
    is_polling: bool = False  # it sleeps, and then asks after a run
    unused: float = 0.0  # seconds since the generators moved
    idle: float = 0.0  # how many of those it slept
    seen: object = None
    clocks: tuple[float, float] = (0.0, 0.0)

    def update(self) -> None:
        (wall, cpu), self.clocks = self.clocks, (monotonic(), process_time())
        before, self.seen, passed = self.seen, fingerprint(), self.clocks[0] - wall
        is_busy = self.clocks[1] - cpu > _BUSY_SHARE * passed
        self.unused += passed
        self.idle = max(self.idle - passed, 0) if is_busy else self.idle + passed
        if self.seen != before:
            self.has_drawn, self.unused, self.idle = True, 0.0, 0.0


class Turn:
    """One thread's claim. ``is_run`` is for the threads that we start."""

    def __init__(self, *, is_run: bool) -> None:
        self.is_run, self.usage = is_run, Usage()
        self.loop: Loop | None = None
        self.began = 0.0
        self.holds = 0
        self.is_waiting = False  # for a run, in one of our calls
        self.has_overlapped = False  # another thread had the generators at the same time
        self.is_disturbed = False  # likewise, and its loop has yet to journal that
        self.overtakings = 0  # those that it knows of
        self.has_seeded = False


class _Here(threading.local):
    def __init__(self) -> None:
        self.turn = Turn(is_run=False)


here = _Here()
queue = deque[Turn]()  # the first has the generators
overtaken = set[Turn]()
_overtakings = 0
_changed = threading.Condition()


def has_turn() -> bool:
    """Whether this thread has the generators, or had them until it was overtaken."""
    with _changed:
        return here.turn in queue or here.turn in overtaken


def is_over() -> bool:
    """Whether this thread has had its time, and another is waiting."""
    return len(queue) > 1 and monotonic() > here.turn.began + _SLICE and here.turn in queue.copy()


def line_up(turn: Turn) -> None:
    """Join the queue for the generators, without waiting."""
    with _changed:
        overtaken.discard(turn)
        if turn not in queue:
            queue.append(turn)
            if len(queue) == 1:
                _begin(turn)
            elif len(queue) == 2:
                queue[0].usage.clocks = monotonic(), process_time()


def take() -> None:
    """Wait until this thread has the generators."""
    turn, asked = here.turn, monotonic()
    line_up(turn)
    with ExitStack() as notice:
        try:
            loop = turn.loop
            while first := _wait_behind(turn, asked):
                if loop and not first.is_run and monotonic() > asked + 3 * _LOOK_SECONDS:
                    notice.enter_context(loop.waiting_for_cell())
                    loop = None
        except BaseException:  # an interrupt, after which the thread goes on all the same
            _overtake(turn)
            raise


def give(turn: Turn | None = None) -> None:
    """Give up the generators, or the place in the queue for them."""
    turn = turn or here.turn
    with _changed:
        overtaken.discard(turn)
        if turn in queue:
            was_first = queue[0] is turn
            queue.remove(turn)
            if was_first and queue:
                if not turn.is_run:
                    turn.usage.update()
                _begin(queue[0])
                _changed.notify_all()


def _begin(turn: Turn) -> None:
    turn.began = monotonic()
    if not turn.is_run:
        if turn.loop:  # it blocks a cell, and gives way after each step as any run does
            turn.usage = Usage(has_drawn=True)
        turn.usage.seen, turn.usage.clocks = fingerprint(), (turn.began, process_time())
    if overtaken:
        _mark_overlap(turn)


def _wait_behind(turn: Turn, asked: float) -> Turn | None:
    """Wait a moment. Return whose turn it was, or None once it is this one's."""
    with _changed:
        if _changed.wait_for(lambda: turn not in queue or queue[0] is turn, _LOOK_SECONDS):
            return None
        first = queue[0]
        if first.is_run:
            patience = RUNS_PATIENCE if turn.is_run or turn.loop else CELLS_PATIENCE
            is_stuck = monotonic() > max(asked, first.began) + patience
        else:
            (usage := first.usage).update()
            idle, busy = PATIENCE_AFTER_A_DRAW if usage.has_drawn else PATIENCE
            is_stuck = usage.idle > (PATIENCE[0] if usage.is_polling else idle)
            is_stuck |= usage.unused > busy
        if is_stuck:
            _overtake(first)
        return first


def _overtake(turn: Turn) -> None:
    """Let the queue go on beside a thread that keeps the generators."""
    global _overtakings
    with _changed:
        give(turn)
        overtaken.add(turn)
        _overtakings, turn.usage = _overtakings + 1, Usage()
        for each in [turn, *queue][:2]:
            _mark_overlap(each)


def _mark_overlap(turn: Turn) -> None:
    turn.has_overlapped = True
    turn.is_disturbed |= turn.overtakings != _overtakings
    turn.overtakings = _overtakings


@contextmanager
def holding() -> Iterator[None]:
    """Have the generators for the block. It may end on another thread."""
    turn = here.turn
    if turn.is_run or turn.is_waiting:
        yield
        return
    if not turn.holds:
        turn.usage = Usage()
    was_parked = turn.holds and not has_turn()
    turn.holds += 1
    try:
        take()
        yield
    finally:
        turn.holds -= 1
        if was_parked or not turn.holds:
            give(turn)


@contextmanager
def aside() -> Iterator[None]:
    """Give up the generators for the block."""
    give()
    try:
        yield
    finally:
        take()


@contextmanager
def waiting() -> Iterator[None]:
    """For a block that waits for a run, which may need the generators to answer."""
    turn = here.turn
    with ExitStack() as stack:
        if has_turn():
            loop = turn.loop if turn.is_run else None
            stack.enter_context(loop.generators_lent() if loop else aside())
            turn.usage.is_polling |= turn.usage.idle > 0
        stack.callback(setattr, turn, "is_waiting", turn.is_waiting)
        turn.is_waiting = True
        yield


def poll() -> None:
    """Let a run have a turn, since a cell that asks how it is doing may be waiting for it."""
    turn = here.turn
    if not (turn.is_run or turn.loop) and is_over():
        held = monotonic() - turn.began
        with waiting():
            if turn.usage.idle:  # the run gets as long as the cell has slept
                sleep(min(held, PATIENCE[0]))


def _forget() -> None:
    queue.clear()
    overtaken.clear()
    globals().update(_changed=threading.Condition())


if hasattr(os, "register_at_fork"):  # a fork has none of its parent's threads
    os.register_at_fork(after_in_child=_forget)
