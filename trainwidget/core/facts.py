"""The values that a run's record is made of. Each is immutable, so any thread may hold one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .checks import Scalar
from .commands import Command
from .history import History
from .journal import Event, is_undoable

Kind = Literal["note", "error", "boundary", "matrix", "panels", "layers", "image"]
State = Literal["running", "paused", "finished", "stopped", "failed"]
ENDED: tuple[State, ...] = ("finished", "stopped", "failed")


@dataclass(frozen=True, slots=True)
class Progress:
    """Where a run is. ``step``, ``epoch`` and ``epoch_in_phase`` count completed ones."""

    step: int = 0
    epoch: int = 0
    phase: str = ""
    epoch_in_phase: int = 0


@dataclass(frozen=True)
class Best:
    """The best value of the monitored metric. ``epoch`` counts from 1, as the epoch rows do."""

    epoch: int
    step: int
    value: float


@dataclass(frozen=True)
class PhaseStatus:
    """A phase as planned or, once it is over, as it went. None is a length that is not known."""

    name: str
    epochs: int | None
    steps: int | None
    lr: float | None
    trainable: int
    start: int | None = None  # the step at which it began
    over: bool = False


@dataclass(frozen=True)
class KnobStatus:
    """A value under the user's hand. A "rate" is a further optimizer's learning rate."""

    name: str
    kind: Literal["slider", "switch", "menu", "rate"]
    value: Scalar
    low: float = 0.0
    high: float = 1.0
    log: bool = False
    options: tuple[Scalar, ...] = ()
    note: str = ""  # when a turn takes effect, if not at the next step


@dataclass(frozen=True)
class Notice:
    """Something the user should read. ``offer`` is the command behind its one button."""

    level: Literal["info", "warning", "alarm"]
    text: str
    offer: Command | None = None
    offer_label: str = ""


@dataclass(frozen=True)
class Branch:
    """A way that the run has gone. It parts from ``parent`` at ``step``.

    ``history`` and ``events`` are its own from there on. The current branch has no parent.
    """

    step: int
    history: History
    events: list[Event]
    name: str = ""
    parent: str | None = None
    # A line of training keeps its number for good, as the current branch and as another.
    number: int = field(default=0, repr=False)
    parent_number: int | None = field(default=None, repr=False)
    # From step 1. Folders of version 1 do not have them.
    whole: History | None = field(default=None, repr=False)
    journal: list[Event] | None = field(default=None, repr=False)

    @property
    def valid(self) -> dict[str, float]:
        """Its last validation figures, such as "valid/loss", if they came after its last change."""
        curves = {name: series for name, series in self.history.items() if len(series)}
        tip = max((int(series.steps[-1]) for series in curves.values()), default=0)
        changes = (e["step"] for e in self.events if is_undoable(e) and e["step"] < tip)
        since = max(changes, default=self.step or -1)
        fresh = [name for name in curves if curves[name].steps[-1] > since]
        return {name: float(curves[name].values[-1]) for name in fresh if name.startswith("valid")}


@dataclass(frozen=True)
class Sweep:
    """A learning-rate sweep made at ``step``. ``lr`` is the rate it offers, if any helped."""

    step: int
    lr: float | None
    rates: tuple[float, ...] = field(repr=False)
    losses: tuple[float, ...] = field(repr=False)


@dataclass(frozen=True)
class Gauge:
    """Samples of one quantity since the counters were last reset."""

    samples: int = 0
    total: int = 0
    peak: int = 0
    last: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.samples if self.samples else 0.0


@dataclass(frozen=True)
class Memory:
    """Autograd graph nodes, and bytes of process memory or, on CUDA, of allocated memory."""

    nodes: Gauge = Gauge()
    bytes: Gauge = Gauge()


@dataclass(frozen=True)
class Times:
    """Seconds without the pauses: in all, and the mean for an epoch and for a training batch."""

    total: float = 0.0
    epoch: float = 0.0
    batch: float = 0.0


@dataclass(frozen=True)
class Scene:
    """What a view shows, as JSON-ready data. ``ui/js/views-types.d.ts`` has each kind's shape."""

    kind: Kind
    content: Mapping[str, Any]
    caption: str = ""  # what it shows, in words
    # What seldom changes. It is sent again only when it is another object.
    backdrop: Mapping[str, Any] | None = field(default=None, repr=False)
    title: str = ""
    step: int | None = None
