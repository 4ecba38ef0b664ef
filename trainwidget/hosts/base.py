"""What scripts and notebooks have in common."""

import multiprocessing
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import resource_tracker
from typing import Any

from ..core.host import Host
from ..core.record import Record
from ..core.run import Run, record_of


class PlottingHost(Host):
    def training(self) -> AbstractContextManager[None]:
        return interrupts_blocked()

    def plot(self, runs: Sequence[Run], **options: Any) -> Any:
        from .. import figures

        for run in runs:
            if not isinstance(run, Run):
                raise TypeError(f"plot() lays other runs over this one, but was given {run!r}.")
        return figures.plot([record_of(run) for run in runs], **options)

    def page(self, run: Run) -> str:
        from ..ui.page import run_page

        return run_page(record_of(run))


def planned_steps(record: Record) -> int | None:
    lengths = [phase.steps for phase in record.plan]
    return None if None in lengths else sum(length or 0 for length in lengths) or None


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def interrupts_blocked() -> Iterator[None]:
    """Block SIGINT on a background thread, and so in the loader workers that inherit its mask.

    An interrupt goes to the whole process group, and would kill them. Python handles signals on the
    main thread, so nothing is lost.
    """
    if on_main_thread() or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    method = multiprocessing.get_start_method(allow_none=True)
    if (method or multiprocessing.get_all_start_methods()[0]) != "fork":
        # Spawning the first worker would start this process, and that clears the mask.
        resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
