"""What an integration says about its loop: how it seeks its data, and what it knows at first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, Literal

from ..core.facts import Progress
from ..data.left_out import LeftOut
from ..loop.inspection import is_scalar
from ..loop.state import Stateful

# Plain data that a framework keeps for us in its checkpoint: what was set by hand, and when.
CallbackState = dict[str, Any]
# Where a loop has called us. It can go back from the first three, which are one line of its code.
Point = Literal[
    "head",  # before a pass's first batch
    "step",  # between two batches
    "tail",  # after a pass's last batch
    "outer",  # between two epochs or phases
    "log",  # in ``run.log``
]


class Driver:
    """Knows where a loop stands in its data, and sends it back.

    This base is for a loop that fetches its own data, and so cannot be sent back.
    """

    pieces: Mapping[str, Stateful] = {}  # loaded before the loop's variables
    end_state: dict[str, Any] | None = None  # of a resumed run that had finished
    skips_batches = False  # to leave a batch out. Any other takes that step without gradients

    def __init__(self) -> None:
        self.left_out = LeftOut()

    def opened(self) -> None:
        """Called once the run has begun, with what its folder holds."""

    def is_iterating(self) -> bool:
        """Whether the step under way is on data that has passed through us."""
        return False

    def data(self) -> object:
        """The training data that it iterates, if that passes through us."""
        return None

    def obstacle(self, place: Any = None) -> str:
        """Why it cannot return to that place, or else to any. Empty if it can."""
        return ""

    def caveats(self) -> list[str]:
        """What of the loop stays as it is when it goes back, each with its cure."""
        return []

    def resume_obstacles(self) -> list[str]:
        """Why a resume from here would be refused, each with its cure."""
        return []

    def pin(self) -> str | None:
        """A name for the stretch that a rewind cannot leave, such as one lap of a ``range``."""
        return None

    def begins_lap(self) -> bool:
        """At the head of a pass: whether it can return to no earlier snapshot from here on."""
        return self.pin() is not None

    def leave(self) -> None:
        """Called when the loop's code has ended without an error."""

    def laps(self) -> list[Any]:
        """Where its iterators are, as plain data."""
        return [None]

    def has_more(self) -> bool:
        """Whether the loop comes to another boundary after this one, or after this pass."""
        return True

    def seek(self, state: dict[str, Any]) -> None:
        """Prepare to skip ahead to where that state was taken."""

    def loaded(self, state: dict[str, Any]) -> None:
        """Called once every piece has loaded its part of that state."""


def handed_over(state: Any) -> tuple[Any, ...]:
    """The items of a ``state=`` option. Anything but a list of them stands for itself."""
    state = () if state is None else state
    items = tuple(state) if isinstance(state, list | tuple | set | GeneratorType) else (state,)
    for each in items:
        if isinstance(each, str):
            if not all(map(str.isidentifier, each.split("."))):
                raise ValueError(f"state holds {each!r}, which is not the name of a variable.")
        elif is_scalar(each):
            raise TypeError(
                f"state holds {each!r}, which cannot be changed in place. Give its variable's "
                'name, as in state=["hidden"].'
            )
    return items


@dataclass(frozen=True, kw_only=True)
class LoopInfo:
    """What is known of a loop at its start: it has ``epochs`` and ``steps`` left at ``begun``."""

    begun: Progress = Progress()  # noqa: RUF009  (it is frozen)
    epochs: int | None = None
    steps: int | None = None
    data: object = None
    valid: object = None
    state: Sequence[Any] = ()  # what the user has handed us: objects, and names of variables
    roots: Mapping[str, Any] = field(default_factory=dict)  # a framework's, in place of variables
    batches_a_step: int = 1
    schedules_by_epoch: bool = False
    batch_loss: Callable[[Any], Any] | None = None  # which no callback and no log hears of
    is_framework: bool = False  # it counts its steps, so ``begun`` holds whatever the folder says
    bookmark: CallbackState | None = None  # from the checkpoint that it goes on from
