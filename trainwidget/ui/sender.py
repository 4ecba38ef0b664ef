"""The dashboard's one way to act on a run, and how long that keeps an ended run alive."""

import gc
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..core.commands import CALLED_OFF, STOPPED, command
from ..core.record import WAITING_FOR_CELL
from ..core.run import Run, loosen, record_of, send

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
    """Sends commands to a run, without blocking, raising or keeping the run alive.

    What the run refuses becomes ``refusal``, and ``changed`` is called so that it is shown.
    """

    def __init__(self, run: Run, changed: Callable[[], None]) -> None:
        self.run, self._changed = weakref.ref(run), changed
        self._record = record_of(run)
        self.refusal = ""
        # Weakly, since a refusal has the loop's frames. The run keeps those it has yet to answer.
        self._last = weakref.WeakValueDictionary[str, Future[Any]]()

    def awaits(self, kind: str) -> bool:
        """Whether the last command of this kind has yet to be answered."""
        return (last := self._last.get(kind)) is not None and not last.done()

    def can(self, kind: str) -> bool:
        """Whether the run has the command, and could apply it now."""
        return self._record.commands.get(kind, "") is None

    def halting(self) -> str:
        """What the header says in place of "Running": a pending stop or pause, or a wait."""
        waiting = "waiting" if self._record.activity == WAITING_FOR_CELL else ""
        return next((word for kind, word in _WHILE_AWAITED.items() if self.awaits(kind)), waiting)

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

    def once(self, kind: str, /, **args: Any) -> Future[Any] | None:
        """Send it unless the last of its kind is still pending, so that two clicks count once."""
        return None if self.awaits(kind) else self(kind, **args)

    def epochs_to_add(self) -> int:
        """How long ``train_on`` would train: the last phase's first length, or 0 for not at all."""
        record = self._record
        if record.state != "finished" or not (self.can("add_epochs") and record.plan):
            return 0
        last = record.plan[-1]
        added = (e for e in record.events if e["kind"] == "add_epochs")
        since = sum(event["epochs"] for event in added if event["step"] >= (last.start or 0))
        return max((last.epochs or 0) - since, 1)

    def train_on(self) -> None:
        """Lengthen a finished run, so that a change that is made to it has an effect."""
        if epochs := self.epochs_to_add():
            self.once("add_epochs", epochs=epochs)

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self._changed()

    def _done(self, future: Future[Any]) -> None:
        error = None if future.cancelled() else future.exception()
        reason = "" if error is None else str(error) or type(error).__name__
        was_wanted = reason.endswith((CALLED_OFF, STOPPED))
        self.refuse("" if was_wanted else reason)


def keep_ended(run: Run, wake: Wake) -> None:
    """Keep a run alive until later ones have ended. Then call ``wake``: it may have been freed."""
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
