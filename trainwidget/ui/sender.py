"""The dashboard's one way to act on a run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..core.commands import command
from ..core.run import Run, send


class Sender:
    """Never blocks and never raises: what the run refuses becomes ``refusal``, to be shown."""

    def __init__(self, run: Run, answered: Callable[[], None]) -> None:
        self._run, self._answered = run, answered
        self.refusal = ""

    def __call__(self, kind: str, /, **args: Any) -> Future[Any] | None:
        try:
            future = send(self._run, command(kind, "control", **args))
        except (TypeError, ValueError, RuntimeError) as error:
            self.refuse(str(error))
            return None
        future.add_done_callback(self._done)
        return future

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        self._answered()

    def _done(self, future: Future[Any]) -> None:
        error = None if future.cancelled() else future.exception()
        self.refuse("" if error is None else str(error) or type(error).__name__)
