"""What a loop gives its ``Control``: a handler for each command it supports, and a few hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..commands import Command


@dataclass(frozen=True)
class Handler:
    """How a loop carries out one kind of command."""

    # Runs on the loop's thread, journals what it did, and returns the command's result.
    apply: Callable[[Command], Any]
    # Why the command cannot apply now, whatever its arguments.
    refusal: Callable[[], str | None] = lambda: None
    # Raises if the arguments do not fit this run. It changes nothing.
    check: Callable[[Command], object] = lambda command: None
    # It also works on an ended run, for which the loop is run again.
    after_end: bool = False
    # For the user's code where it cannot wait, as in a callback: applies the command at once, on
    # that code's thread. It returns NotImplemented to have the command queued as usual.
    apply_at_once: Callable[[Command], Any] = lambda command: NotImplemented


class Steered:
    """A loop, as its control sees it. Every method is called on the loop's thread."""

    def run(self) -> None:
        """On our own thread: train until ``boundary`` returns False, then call ``finish``."""
        raise NotImplementedError

    def as_data(self, command: Command) -> Command:
        """The command without any code in it, so that it can travel to another process."""
        return command

    def check_advance(self, command: Command) -> None:
        """Raise if the loop cannot advance in the command's unit."""

    def postpones(self, command: Command) -> bool:
        """Whether the command must wait for the next boundary, which comes without a step."""
        return False

    def before_change(self, command: Command) -> None:
        """A command that changes the training is about to be applied."""

    def settle(self) -> None:
        """Act on what a command changed, such as the end of a phase."""

    def publish(self) -> None:
        """Bring the record up to date."""

    def lend_model(self) -> None:
        """Give the user the model and the random generators, for a pause or a hold."""

    def reclaim_model(self) -> None:
        """Take the model and the random generators back."""

    def yield_generators(self) -> None:
        """Let another thread have the random generators, if one is waiting for them."""

    def idle(self) -> float | None:
        """Called again and again in a pause. Returns the seconds to sleep, or None until mail."""
        return None

    def unsupported(self, kind: str) -> str:
        """Why there is no handler for this command."""
        return f"This run does not support {kind}."
