"""The dashboard's one way to act on a run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..core.commands import CALLED_OFF, STOPPED, command
from ..core.run import Run, send

_WHILE_AWAITED = {"stop": "stopping", "pause": "pausing"}


class Sender:
    """Never blocks and never raises: what the run refuses becomes ``refusal``, to be shown."""

    def __init__(self, run: Run, changed: Callable[[], None]) -> None:
        self._run, self._changed = run, changed
        self.refusal = ""
        self._last: dict[str, Future[Any]] = {}

    def awaits(self, kind: str) -> bool:
        """Whether the last command of this kind has yet to be answered."""
        return kind in self._last and not self._last[kind].done()

    def halting(self) -> str:
        """The word for a stop or a pause that the loop has not come round to."""
        return next((word for kind, word in _WHILE_AWAITED.items() if self.awaits(kind)), "")

    def __call__(self, kind: str, /, **args: Any) -> Future[Any] | None:
        try:
            future = send(self._run, command(kind, "control", **args))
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
