"""The global random generators serve one thread at a time: a background run's, or a cell's.

A run gives way between two steps and keeps its own state meanwhile. A cell waits at each draw.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic

_SLICE = 0.03
# A step may take minutes, or wait for the very thread that waits for it.
CELLS_PATIENCE, RUNS_PATIENCE = 10.0, 60.0


class Turn:
    def __init__(self, *, is_run: bool) -> None:
        self.is_run = is_run
        self.in_use = is_run  # a cell's is only during a draw, and is taken away between two
        self.began = self.ends = 0.0
        self.is_waiting = False  # for a run, in one of our calls
        self.has_clashed = False  # two threads have had the generators at once
        self.aside: Callable[[], AbstractContextManager[None]] | None = None  # a loop's own


class _Here(threading.local):
    def __init__(self) -> None:
        self.turn = Turn(is_run=False)


here = _Here()
queue = deque[Turn]()  # the first has the generators
running = set[Turn]()  # the runs that are neither paused nor ended
cells_turns = 0  # how many there have been
_changed = threading.Condition()


def line_up(turn: Turn) -> None:
    with _changed:
        if turn not in queue:
            turn.began = turn.ends = 0.0
            queue.append(turn)
        if turn.is_run:
            running.add(turn)


def take() -> None:
    global cells_turns
    turn, asked = here.turn, monotonic()
    with _changed:
        if not turn.is_run and is_over():
            give()
        line_up(turn)
        turn.in_use = True
        try:
            while queue[0] is not turn:
                _wait_behind(queue[0], turn, asked)
        except BaseException:
            give()
            raise
        if not turn.began:
            # A cell gets as long as it has waited, so that slow steps cannot starve it.
            turn.began, cells_turns = monotonic(), cells_turns + (not turn.is_run)
            turn.ends = turn.began + max(_SLICE, 0 if turn.is_run else turn.began - asked)


def _wait_behind(first: Turn, turn: Turn, asked: float) -> None:
    now, patience = monotonic(), RUNS_PATIENCE if turn.is_run else CELLS_PATIENCE
    is_stuck = first.in_use and now > max(asked, first.began) + patience
    if is_stuck:
        first.has_clashed = turn.has_clashed = True
    if is_stuck or (not first.in_use and now > first.ends):
        queue.popleft()
        _changed.notify_all()
    else:
        _changed.wait(_SLICE / 4)


def give(*, for_long: bool = False) -> None:
    turn = here.turn
    with _changed:
        if turn in queue:
            queue.remove(turn)
            _changed.notify_all()
        if for_long:
            running.discard(turn)


def is_over() -> bool:
    """This thread has had its time, and another is waiting."""
    turn = here.turn
    return len(queue) > 1 and turn in queue.copy() and monotonic() > turn.ends


@contextmanager
def aside() -> Iterator[None]:
    give()
    try:
        yield
    finally:
        take()


def _forget() -> None:
    queue.clear()
    running.clear()
    globals().update(_changed=threading.Condition())


if hasattr(os, "register_at_fork"):  # a fork has none of its parent's threads
    os.register_at_fork(after_in_child=_forget)
