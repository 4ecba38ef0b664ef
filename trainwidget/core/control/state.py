"""Whether a run is going, paused or over. Anyone reads it; only these transitions change it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Ending = Literal["finished", "stopped", "failed"]


@dataclass(frozen=True)
class RunUntil:
    """Train until ``done``, then pause and call ``then``.

    While one with ``cancel`` runs, other commands wait, and a pause or a stop calls it off.
    """

    done: Callable[[], bool]
    then: Callable[[], None] = lambda: None
    cancel: Callable[[], None] | None = None
    retraining: bool = False


class RunState:
    def __init__(self, *, paused: bool) -> None:
        self.paused = paused
        self.until: RunUntil | None = None
        self.ending: Ending | None = None

    @property
    def retraining(self) -> bool:
        return self.until is not None and self.until.retraining

    @property
    def busy(self) -> bool:
        return self.until is not None and self.until.cancel is not None

    def call_off(self) -> None:
        until, self.until, self.paused = self.until, None, True
        if until and until.cancel:
            until.cancel()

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
