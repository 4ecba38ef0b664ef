"""What a loop offers to the features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..core.commands import Command
from ..data.left_out import LeftOut
from ..loop.plugin import Plugin
from ..loop.protocols import HeldRate, Trials
from ..loop.state import LoopState
from ..views._context import Subject
from .checkpoints.checkpointer import Checkpointer
from .config import Origin
from .knobs.bindings import KnobBinding


@dataclass(frozen=True, kw_only=True)
class LoopCapabilities:
    """A loop gets every plugin that these allow."""

    knobs: dict[str, KnobBinding]
    checkpointer: Checkpointer
    check_replayed: Callable[[int, Command], None]
    origin: Origin
    rates: Sequence[HeldRate]
    left_out: LeftOut
    subject: Subject | None = None
    state: LoopState | None = None  # None, like ``subject``, if the run was given no model
    trials: Trials | None = None  # or else recorded steps are replayed
    guards_updates: bool = False  # it keeps a batch that is not finite out of the weights
    has_waiter: bool = False  # whoever waits for it is told of a pause that nobody could end
    plugins: Sequence[Plugin] = ()
