"""What plugins need of a loop. Each names the little that it uses, and mypy holds it to that."""

from collections.abc import Generator
from typing import Any, Protocol, TypeVar

from ..core.commands import Command
from ..core.control.control import Control
from ..core.host import Host
from ..core.record import Record
from ..core.timing import Timing
from ..torchutil.weights import Weights
from .best import Scores
from .metrics import MetricLog
from .plugin import Plugins
from .position import Position

T = TypeVar("T")
# It gives each step's rate, and is sent that step's loss, or None if that was not finite.
RateSweep = Generator[float, float | None, None]


class Loop(Protocol):
    record: Record
    position: Position
    log: MetricLog
    scores: Scores
    host: Host
    timing: Timing
    plugins: Plugins
    rank: int
    ranks: int
    superseded: bool
    batches_a_step: int

    @property
    def control(self) -> Control: ...

    def agree(self, value: T) -> T: ...

    def has_passed(self, asker: object, seconds: float) -> bool: ...

    def gather(self, value: T) -> list[T]: ...

    def publish(self) -> None: ...

    def settle(self) -> None: ...

    def steps_left(self) -> int | None: ...

    def epochs_passed(self) -> int: ...

    def planned_peak(self) -> list[float]: ...

    def checkpoint(self) -> None: ...

    def finish(self) -> None: ...

    def can_pause(self) -> bool: ...


class HeldRate(Protocol):
    """One optimizer's rates, by group."""

    @property
    def present(self) -> list[float]: ...

    def hold(self, rates: list[float] | None) -> None:
        """Whatever the schedule says, until None lets go."""


class LoopState(Protocol):
    """All that decides the future. The dict refers to live tensors, and loading leaves it whole."""

    weights: Weights

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def check_lr(self, command: Command) -> None: ...

    @property
    def repeatable(self) -> bool: ...

    @property
    def is_exact(self) -> bool:
        """The same steps give the same numbers, bit for bit."""


class ExternalLoop(Protocol):
    """A loop that is not ours. It can go back only to where its code stands now."""

    def place(self) -> Any:
        """As plain data. None where a snapshot would be of no use."""

    def obstacle(self, place: Any = None) -> str:
        """Why it cannot return to that place, or else to any. Empty if it can."""

    def doubt(self) -> str:
        """State that it is known to hold out of reach, with the cure."""

    def caveats(self) -> list[str]:
        """All that it is known to leave as it is when it goes back, each with the cure."""

    def counters(self) -> dict[str, Any]:
        """The numbers in its variables, by name, that should repeat after going back."""

    def trial_obstacle(self) -> str:
        """Why it must not take steps that may be discarded. Empty if it may."""

    def begins_lap(self) -> bool:
        """It has just left a stretch that it cannot return to, so no snapshot is of use."""

    def is_last_chance(self) -> bool:
        """It may end before it can be sent back again."""

    def pauses_between_epochs(self) -> bool:
        """It is about to, and can take no snapshot there."""

    def roll_back(self, state: dict[str, Any]) -> None:
        """Load the weights and the optimizer. The data, the step and the schedule go on."""


class Trials(Protocol):
    """Steps at other rates, of which neither the user's code nor the record hears."""

    def prepare(self) -> str:
        """Call it before the others. It returns why there can be no trial now, with the cure."""

    def longest_trial(self, wanted: int) -> int:
        """How many of that many steps can be judged fairly. It may be none."""

    def sweep(self, rates: RateSweep) -> None:
        """Take the steps, and put everything back."""

    def validate(self) -> dict[str, float]:
        """The validation figures now, if there are any, without a trace."""
