"""The dashboard's one way to act on a run, and how long that keeps an ended run alive."""

import gc
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..core.commands import CALLED_OFF, STOPPED, command
from ..core.run import Run, loosen, send

FREED = (
    "This run's model has been freed, because later runs have ended and nothing refers to it. "
    "To steer a run after its end, keep it in a variable or a list."
)
_WHILE_AWAITED = {"stop": "stopping", "pause": "pausing"}
KEPT_RUNS = 3  # a sweep's models would fill the memory

Wake = Callable[[], None]

_kept: dict[Wake, Run] = {}  # by dashboard, in the order in which the runs ended
_changing = threading.Lock()


class Sender:
    """Never blocks and never raises: what the run refuses becomes ``refusal``, to be shown.

    It does not keep the run alive.
    """

    def __init__(self, run: Run, changed: Callable[[], None]) -> None:
        self.run, self._changed = weakref.ref(run), changed
        self.refusal = ""
        # Weakly, since a refusal has the loop's frames. The run keeps those it has yet to answer.
        self._last = weakref.WeakValueDictionary[str, Future[Any]]()

    def awaits(self, kind: str) -> bool:
        """Whether the last command of this kind has yet to be answered."""
        return (last := self._last.get(kind)) is not None and not last.done()

    def halting(self) -> str:
        """The word for a stop or a pause that the loop has not come round to."""
        return next((word for kind, word in _WHILE_AWAITED.items() if self.awaits(kind)), "")

    def __call__(self, kind: str, /, **args: Any) -> Future[Any] | None:
        if (run := self.run()) is None:
            self.refuse("")  # the dashboard finds that out, and says why
            return None
        try:
            future = send(run, command(kind, "control", **args))
        except (TypeError, ValueError, RuntimeError) as error:
            self.refuse(str(error))
            return None
        self._last[kind] = future
        future.add_done_callback(self._done)
        if kind in _WHILE_AWAITED:
            self._changed()
        return future

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self._changed()

    def _done(self, future: Future[Any]) -> None:
        error = None if future.cancelled() else future.exception()
        reason = "" if error is None else str(error) or type(error).__name__
        self.refuse(
            "" if reason.endswith((CALLED_OFF, STOPPED)) else reason
        )  # the user asked for that


def keep_ended(run: Run, wake: Wake) -> None:
    """Keep it alive until later runs have ended. Then call ``wake``: it may have been freed."""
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


def forget_ended(wake: Wake) -> None:
    with _changing:
        _kept.pop(wake, None)
