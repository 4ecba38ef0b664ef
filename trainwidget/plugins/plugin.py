"""How a feature attaches to the loop."""

from typing import Any

from ..core.commands import Command
from ..engine.step.stepper import Step


class Plugin:
    """Every hook runs on the training thread. A part with state names it in ``key``."""

    key = ""

    def opened(self) -> None:
        """The run starts, or an ended one is taken up again."""

    def phase_began(self) -> None:
        pass

    def stepped(self, step: Step) -> None:
        """The optimizer has just stepped. The gradients are still there."""

    def between_steps(self) -> None:
        """Validation and the ends of epochs and phases are done: the state is whole."""

    def before_change(self, command: Command) -> None:
        pass

    def resting(self) -> None:
        """A pause or a hold begins, or a command was served during one. It may be in validation."""

    def ending(self) -> None:
        """The run has ended, and neither a callback nor another part has heard of it yet."""

    def closing(self) -> None:
        """The run has ended, and the state is still as training left it."""

    def closed(self) -> None:
        """Everything is put back, and the best weights are in the model if that was asked."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
