"""Where a loop is in its life, and how it goes on. Only these transitions change that."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

Ending = Literal["finished", "stopped", "failed"]


class Stage(Enum):
    NEW = auto()
    STARTING = auto()  # it has yet to reach its first boundary
    RESUMING = auto()  # its code is on the way to the line of a checkpoint, and reports nothing
    RUNNING = auto()
    LEAVING = auto()  # its code has ended in the middle of a trial, which is being wound up
    CLOSING = auto()
    ENDED = auto()


_NEXT_STAGES = {
    Stage.NEW: (Stage.STARTING, Stage.CLOSING),
    Stage.STARTING: (Stage.RESUMING, Stage.RUNNING, Stage.LEAVING, Stage.CLOSING),
    Stage.RESUMING: (Stage.STARTING, Stage.LEAVING, Stage.CLOSING),
    Stage.RUNNING: (Stage.LEAVING, Stage.CLOSING),
    Stage.LEAVING: (Stage.RUNNING, Stage.CLOSING),
    Stage.CLOSING: (Stage.ENDED,),
    Stage.ENDED: (Stage.STARTING, Stage.RESUMING, Stage.CLOSING),
}


class Pace(Enum):
    TRAINING = auto()
    PAUSED = auto()
    ADVANCING = auto()  # to a step or an epoch, to pause there
    RETRAINING = auto()  # from a snapshot to the step of a rewind
    TRIAL = auto()  # one value of ``try_out``


@dataclass(frozen=True)
class RunUntil:
    """Train until ``done``, then pause and call ``then``.

    During a retraining or a trial other commands wait, and a pause or a stop calls ``cancel``.
    """

    done: Callable[[], bool]
    then: Callable[[], None] = lambda: None
    cancel: Callable[[], None] = lambda: None
    pace: Pace = Pace.ADVANCING


class RunState:
    """The declared state of a loop. The ``pace`` applies only while the ``stage`` is RUNNING."""

    def __init__(self, *, paused: bool) -> None:
        self.stage = Stage.NEW
        self.is_resuming = False  # follows the stage. A step asks several times, so it is no call
        self.pace = Pace.PAUSED if paused else Pace.TRAINING
        self.until: RunUntil | None = None
        self.ending: Ending | None = None  # how it is to end, at its next boundary

    @property
    def paused(self) -> bool:
        return self.pace is Pace.PAUSED

    @property
    def retraining(self) -> bool:
        return self.pace is Pace.RETRAINING

    @property
    def busy(self) -> bool:
        """True while its steps are not yet part of the run, so that commands have to wait."""
        return self.pace in (Pace.RETRAINING, Pace.TRIAL)

    @property
    def has_ended(self) -> bool:
        """True once the loop's own code has been left."""
        return self.stage in (Stage.CLOSING, Stage.ENDED)

    def enter(self, stage: Stage) -> None:
        assert stage is self.stage or stage in _NEXT_STAGES[self.stage], (self.stage, stage)
        self.stage, self.is_resuming = stage, stage is Stage.RESUMING

    def resume(self, until: RunUntil | None = None) -> None:
        self.pace, self.until = until.pace if until else Pace.TRAINING, until

    def pause(self) -> None:
        """Pause, and treat any ``RunUntil`` as having arrived."""
        until, self.until, self.pace = self.until, None, Pace.PAUSED
        if until:
            until.then()

    def call_off(self) -> None:
        """Pause, and cancel any ``RunUntil``."""
        until, self.until, self.pace = self.until, None, Pace.PAUSED
        if until:
            until.cancel()

    def end(self, ending: Ending) -> None:
        self.ending = ending

    def reopen(self) -> None:
        """Let an ended run go on, or go back."""
        self.ending = None
