"""Keeps the last few ended runs alive for their dashboards. A sweep's would fill the memory."""

import gc
import threading
from collections.abc import Callable

from ..core.run import Run, loosen

KEPT_RUNS = 3

Wake = Callable[[], None]

_kept: dict[Wake, Run] = {}  # by dashboard, in the order in which the runs ended
_changing = threading.Lock()


def keep(run: Run, wake: Wake) -> None:
    """Until later runs have ended. ``wake`` is called then, when the run may have been freed."""
    with _changing:
        _kept.pop(wake, None)
        _kept[wake] = run
        latest = list(dict.fromkeys(reversed(_kept.values())))[:KEPT_RUNS]
        dropped = [each for each in _kept if _kept[each] not in latest]
        for each in dropped:
            loosen(_kept.pop(each))
    if dropped:
        gc.collect()  # a run is a cycle, and by now too old for the frequent collections
    for each in dropped:
        each()


def forget(wake: Wake) -> None:
    with _changing:
        _kept.pop(wake, None)
