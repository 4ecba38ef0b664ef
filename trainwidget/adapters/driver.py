"""What an adapter says about its loop: how it seeks its data, and what it knows at the start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..core.facts import Progress
from ..data.left_out import LeftOut
from ..loop.state import Stateful

# Plain data that a framework keeps for us in its checkpoint: what was set by hand, and when.
CallbackState = dict[str, Any]
# Where a loop has called us. It can go back from the first three, which are one line of its code:
# before a pass's first batch, between two, and after its last. Then: between epochs, and in a log.
Point = Literal["head", "step", "tail", "outer", "log"]


class Driver:
    """This base is a loop that fetches its own data, and so cannot be sent back."""

    pieces: Mapping[str, Stateful] = {}  # loaded before the loop's variables
    skips_batches = False  # to leave a batch out. Any other takes that step without gradients

    def __init__(self) -> None:
        self.left_out = LeftOut()

    def is_iterating(self) -> bool:
        return False

    def data(self) -> object:
        """The training data that it iterates, if that passes through us."""
        return None

    def obstacle(self) -> str:
        return ""

    def laps(self) -> list[Any]:
        """Where its iterators are. The first item changes when the outermost begins anew."""
        return [None]

    def has_more(self) -> bool:
        """Beyond this boundary, or this pass at its tail, the loop comes to another."""
        return True

    def seek(self, state: dict[str, Any]) -> None:
        """The run is to resume from that state."""


@dataclass(frozen=True, kw_only=True)
class LoopInfo:
    """It has ``epochs`` and ``steps`` to go from ``begun``."""

    begun: Progress = Progress()  # noqa: RUF009  (it is frozen)
    epochs: int | None = None
    steps: int | None = None
    data: object = None
    valid: object = None
    state: Sequence[Any] = ()  # further objects for the snapshots
    roots: Mapping[str, Any] = field(default_factory=dict)  # and those to search for more
    batches_a_step: int = 1
    is_framework: bool = False  # it counts its steps, so ``begun`` holds whatever the folder says
    bookmark: CallbackState | None = None  # from the checkpoint that it goes on from
