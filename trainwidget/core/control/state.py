"""Whether a run is going, paused or over. Anyone reads it; only these transitions change it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Ending = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True)
class RunUntil:
    """Train until ``done``, then pause and call ``then``. Commands wait while it is retraining."""

    done: Callable[[], bool]
    then: Callable[[], None] = lambda: None
    retraining: bool = False


class RunState:
    def __init__(self, *, paused: bool) -> None:
        self.paused = paused
        self.until: RunUntil | None = None
        self.ending: Ending | None = None

    @property
    def retraining(self) -> bool:
        return self.until is not None and self.until.retraining

    def resume(self, until: RunUntil | None = None) -> None:
        self.paused, self.until = False, until

    def pause(self) -> None:
        """A ``RunUntil`` ends where it is."""
        until, self.until, self.paused = self.until, None, True
        if until:
            until.then()

    def end(self, ending: Ending) -> None:
        self.ending = ending

    def reopen(self) -> None:
        """An ended run goes on, or goes back."""
        self.ending = None
