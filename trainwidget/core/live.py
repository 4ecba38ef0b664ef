"""The runs of this process that have not ended."""

import atexit
import itertools
import multiprocessing.util  # noqa: F401  (its exit handler kills loader workers; ours goes first)
import time
import weakref
from concurrent.futures import wait

from .commands import command
from .control import threads
from .run import Run, record_of, send

# A live run is kept alive by its own thread.
_started: list[weakref.ref[Run]] = []
_outliving: weakref.WeakSet[Run] = weakref.WeakSet()
_numbers = itertools.count(1)


def next_name() -> str:
    return f"run {next(_numbers)}"


def track(run: Run, *, stop_at_exit: bool = True) -> None:
    if not stop_at_exit:
        _outliving.add(run)
    _started[:] = [ref for ref in _started if ref() is not None] + [weakref.ref(run)]


def runs() -> list[Run]:
    """The runs that are running or paused, oldest first."""
    alive = (ref() for ref in _started[:])
    return [run for run in alive if run is not None and not record_of(run).ended]


@atexit.register
def stop_all(timeout: float = 10) -> None:
    """Stop every run at exit. A thread that is still inside torch then can abort the process."""
    deadline = time.monotonic() + timeout
    ours = [run for run in runs() if run not in _outliving]
    wait([send(run, command("stop", "system")) for run in ours], timeout)
    # A run that has ended may still be freeing its tensors.
    threads.wait_until_idle(deadline)
