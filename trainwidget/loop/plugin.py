"""How a feature attaches to a loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..core.commands import Command
from ..core.control.handlers import Handler
from .position import Position

_HOOKS_OF_A_STEP = ("on_update", "on_step_end", "on_boundary")


class Plugin:
    """Building one checks its options and changes nothing. One with state names it in ``key``."""

    key = ""

    def commands(self) -> dict[str, Handler]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def due(self, step: int) -> float:
        """The next step at which ``on_update``, ``on_step_end`` or ``on_boundary`` has work.

        They may be called sooner, and are after any command, validation, epoch or publishing.
        """
        return step + 1

    # The hooks. All but the first two run on the loop's thread.

    def setup(self) -> None:
        """Earlier runs have let go of the model, and this one is about to be shown."""

    def on_superseded(self) -> None:
        """A later run has taken the model."""

    def on_start(self) -> None:
        """The run starts, or an ended one is taken up again."""

    def on_phase_start(self) -> None: ...

    def on_batch(self, batch: Any) -> None: ...

    def on_update(self, scheduled: float) -> None:
        """The optimizer has stepped, at or in place of that rate. The gradients are still there.

        It may be called inside ``optimizer.step()``, so it must not block or raise.
        """

    def on_loss(self, step: int, loss: float, targets: float) -> None:
        """It may come some steps late: on a device, or if it is under ``log.loss_limit``.

        NaN over no targets is a step that was not finite, and was taken with no gradient.
        """

    def on_validation(self) -> None:
        """The loop has just logged a figure of held-out data that it measured itself."""

    def on_skipped_batch(self, what: str) -> None:
        """Its ``what``, such as "loss", was not finite. The weights have not moved."""

    def on_step_end(self, loss: Tensor | None, target: Any) -> None:
        """The step is over. Its loss and its target are None if the loop keeps them to itself."""

    def on_boundary(self) -> None:
        """Validation and the ends of epochs and phases are done: the state is whole."""

    def before_change(self, command: Command) -> None: ...

    def publish(self) -> None: ...

    def on_pause(self) -> None:
        """A pause or a hold begins, or a command was served during one. It may be in validation."""

    def on_resume(self) -> None:
        """A pause or a hold is over, or is interrupted to serve a command."""

    def on_end(self) -> None:
        """The run has ended, and neither a callback nor another plugin has heard of it yet."""

    def put_back(self) -> None:
        """Undo what it has changed in the user's objects."""

    def teardown(self) -> None:
        """Everything is put back, and the best weights are in the model if that was asked."""


class Plugins(Plugin):
    """A run's plugins as one. A hook costs nothing for those that do not have it."""

    def __init__(self, members: Sequence[Plugin] = ()) -> None:
        self.members = members
        self.next_step = 0.0  # the loop may leave out each step's hooks until then
        self.stateful = {each.key: each for each in members if each.key}
        self._stepwise = [x for x in members if any(_has(x, hook) for hook in _HOOKS_OF_A_STEP)]
        for hook in (names := list(vars(Plugin)))[names.index("setup") :]:
            if not hook.startswith("_") and (methods := self.each(hook)):
                setattr(self, hook, methods[0] if len(methods) == 1 else _all_of(methods))

    def wake(self) -> None:
        self.next_step = 0

    def catch_up(self, at: Position) -> None:
        """Call ``on_boundary``, and learn when that is next needed."""
        self.next_step = math.inf
        self.on_boundary()
        self.next_step = min([self.next_step, *(each.due(at.step) for each in self._stepwise)])

    def each(self, hook: str) -> list[Callable[..., None]]:
        return [getattr(each, hook) for each in self.members if _has(each, hook)]


def _has(plugin: Plugin, hook: str) -> bool:
    return getattr(type(plugin), hook) is not getattr(Plugin, hook)


def _all_of(methods: list[Callable[..., None]]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        for method in methods:
            method(*arguments)

    return call
