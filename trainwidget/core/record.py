"""All that is known about a run. The loop writes it; handles, screens and files read it."""

import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from .display import Display
from .facts import (
    ENDED,
    Best,
    Branch,
    KnobStatus,
    Memory,
    Notice,
    PhaseStatus,
    Progress,
    Scene,
    State,
    Sweep,
    Times,
)
from .history import History
from .journal import Event
from .output import Output
from .present.report import Report
from .samples.store import SampleStore

WAITING_FOR_CELL = "waiting for a cell"  # an activity
SystemRow = dict[str, float]  # a sample's ``time``, the ``seconds`` that it covers, and its figures


class Record:
    """Each attribute is replaced whole or only appended to, so reading needs no lock."""

    def __init__(self) -> None:
        self.name = "run"
        self.config: dict[str, Any] = {}
        self.compared: Mapping[str, Any] = {}  # the runs to draw under it, by name
        self.state: State = "running"
        self._error: Callable[[], BaseException | None] = lambda: None
        self.error_text = ""  # the traceback, cut to the user's own frames
        self.activity = ""  # "validating", "retraining", "trying lr 0.1" and the like
        self.notice: Notice | None = None
        self.progress = Progress()
        self.plan: tuple[PhaseStatus, ...] = ()
        self.endless = False  # nothing but a command from outside can end the plan
        self.has_epochs = True  # a loop of the user's may count only steps
        self.attachable = False  # a control in another process can reach it through its folder
        self.folder: Path | None = None  # where it is kept now
        self.lr = 0.0  # the largest group's rate for the next step
        self.lr_ahead: tuple[tuple[int, float], ...] = ()  # (step, rate) to the phase's end
        self.speed = 0.0  # recent steps a second
        self.speed_limit: float | None = None
        self.knobs: tuple[KnobStatus, ...] = ()
        self.views: tuple[Scene, ...] = ()
        self.samples = SampleStore()
        self.watched_until = 0.0  # a visible page moves it on; the one field that a screen writes
        self.display = Display()
        self.times = Times()
        self.memory = Memory()
        self.system: tuple[SystemRow, ...] = ()
        self.await_notification: Callable[[], None] = lambda: None  # for a moment at most
        self.monitor = "valid/loss"
        self.best: Best | None = None
        self.beats: Callable[[float, float], bool] = lambda value, best: False  # on the monitor
        self.sweep: Sweep | None = None
        self.report: Report | None = None  # the latest diagnosis
        self.earliest: int | None = None  # how far back a rewind can go; None is not at all
        self.way_back: Literal["rewind", "inexact", "roll back", ""] = ""  # what undo does now
        self.inexact = ""  # why going back does not repeat the run
        self.tracked: tuple[str, ...] = ()  # the names of what goes back with undo and resume
        self.untracked: tuple[str, ...] = ()  # what the loop changes, and does not go back
        self.diverged = False  # the loss has exploded, and not yet recovered
        self.snapshots: tuple[int, ...] = ()  # their steps: a rewind retrains from the one before
        self.undo_to: Event | None = None  # the intervention that undo would take back
        self.irreversible = ""  # why a change made now could not be undone
        self.retraining: tuple[int, int] | None = None  # from which step to which
        self.in_trial = False  # try_out is under way, so these steps may be thrown away
        self.history = History()  # replaced by another object when the run branches
        self.events: list[Event] = []  # likewise
        self.branches: tuple[Branch, ...] = ()  # those other than the current one
        self.branch_number = 0  # the current one's; see Branch
        self.output = Output()
        self.logs_itself = False  # the loop writes log lines to the output, at the user's interval
        # The commands that the run supports, each with the reason why it cannot apply now.
        self.commands: Mapping[str, str | None] = {}
        self.version = 0  # grows with every announcement
        self.changed = threading.Condition()
        self._listeners: tuple[Callable[[], None], ...] = ()

    @property
    def error(self) -> BaseException | None:
        return self._error()

    @error.setter
    def error(self, error: BaseException | None) -> None:
        self._error = lambda: error

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def watched(self) -> bool:
        return time.monotonic() < self.watched_until

    def go_on_from(self, past: "Record") -> None:
        self.history, self.events, self.branches = past.history, past.events, past.branches
        self.branch_number = past.branch_number

    def loosen(self) -> object:
        """Refer to the error only weakly, so that a screen can keep this without the model.

        The error's frames lead to the model. The error stays for as long as the result is kept.
        """
        reference = weakref.ref(get_error := self._error)
        self._error = lambda: get() if (get := reference()) else None
        return get_error

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None]:
        """Call ``listener`` after each announcement, until the returned function is called.

        It runs on the loop's thread, so it should only set a flag.
        """

        def unsubscribe() -> None:
            with self.changed:
                self._listeners = tuple(each for each in self._listeners if each is not listener)

        with self.changed:
            self._listeners += (listener,)
        return unsubscribe

    def announce(self) -> None:
        """Say that something is new: after a command, an epoch or about 40 ms of steps."""
        self.version += 1
        for listener in self._listeners:
            listener()

    def set_state(self, state: State) -> None:
        if state != self.state:
            with self.changed:
                self.state = state
                self.changed.notify_all()

    def note(self, kind: str, source: str, /, **details: Any) -> None:
        """Add an event to the journal, at the present step."""
        self.events.append({**details, "step": self.progress.step, "kind": kind, "source": source})

    def doubt(self, why: str) -> None:
        """Record that going back has proved not to be exact, and warn the first time."""
        known, self.inexact = "is not exact" in self.inexact, why
        if not known:
            self.warn(why)

    def warn(self, text: str) -> None:
        self.notice = Notice("warning", text)
        warnings.warn(text, RuntimeWarning, stacklevel=2)
        self.announce()
