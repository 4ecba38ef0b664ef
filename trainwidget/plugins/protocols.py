"""What plugins need of a loop. Each names the little that it uses, and mypy holds it to that."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..core.commands import Command
from ..core.control.control import Control
from ..core.host import Host
from ..core.record import Record
from ..core.timing import Timing
from ..storage.log import Mark
from ..storage.writer import Writer
from ..torchutil.weights import Weights

T = TypeVar("T")


class AnyLoop(Protocol):
    record: Record
    host: Host
    timing: Timing
    rank: int
    ranks: int
    superseded: bool
    batches_a_step: int

    @property
    def control(self) -> Control: ...

    def agree(self, value: T) -> T: ...

    def gather(self, value: T) -> list[T]: ...

    def publish(self) -> None: ...

    def settle(self) -> None: ...

    def steps_left(self) -> int | None: ...


class Restorable(Protocol):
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

    def drop_batch(self) -> None:
        """Pass over the next step's data."""


class ExternalLoop(Protocol):
    """A loop that is not ours. It can rewind only while we hand it its data."""

    def place(self) -> Any: ...

    def can_return_to(self, place: Any) -> bool: ...

    def roll_back(self, state: dict[str, Any]) -> None:
        """Load the weights and the optimizer. The data, the step and the schedule go on."""


class Trials(Protocol):
    def steps(self) -> AbstractContextManager[Callable[[float], float | None]]:
        """A function that takes a step at a rate, and gives its loss if that is finite.

        After the block, all is as it was.
        """

    def higher_is_better(self) -> bool: ...

    def validate(self) -> dict[str, float]:
        """The validation figures now, if there are any, without a trace."""


class Checkpointer:
    """What a loop keeps in its folder beside the record. This base keeps nothing."""

    keeps_weights = False

    def check(self, folder: Path) -> None:
        """Raise if the run in the folder cannot be resumed. Change nothing."""

    def take_over(self, folder: Path, *, resume: bool) -> Mark | None:
        """Fill the record with the run so far, and say how much of the log that is."""
        return None

    def is_due(self) -> bool:
        return False

    def storable(self, state: dict[str, Any]) -> dict[str, Any] | None:
        """A snapshot's state as plain data, if a resumed run could use it. Every rank calls it."""
        return None

    def write(self, writer: Writer | None, guard: AbstractContextManager[None]) -> bool:
        """Every rank calls it. One has the writer, and writes within ``guard``.

        False if the state cannot be stored.
        """
        return True
