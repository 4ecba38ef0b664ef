"""How a feature attaches to a loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..core.commands import Command
from ..core.control.handlers import Handler

_HOOKS_OF_A_STEP = ("on_update", "on_step_end", "on_boundary")


class Plugin:
    """A feature's hooks into a loop. Building one checks its options and changes nothing.

    A plugin with state that undo and resume must restore sets ``key``, and has a ``state_dict``.
    """

    key = ""
    sees_every_update = False  # a watched loop calls its ``on_update`` even when it is not due

    def commands(self) -> dict[str, Handler]:
        """A handler for each kind of command that it adds."""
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

    # The hooks, in the order of a run. The last, like the first, is not on the loop's thread.

    def setup(self) -> None:
        """Earlier runs have let go of the model, and this one is about to be shown."""

    def on_start(self) -> None:
        """The run starts, or an ended one goes on."""

    def on_phase_start(self) -> None:
        """A phase is about to take its first step."""

    def on_batch(self, batch: Any) -> None:
        """A training batch has been fetched, and is about to be used."""

    def on_update(self, scheduled: float) -> None:
        """The optimizer has stepped, and the gradients are still there.

        ``scheduled`` is the rate of a watched loop's own schedule. This may be called inside
        ``optimizer.step()``, so it must not block or raise.
        """

    def on_skipped_batch(self, what: str) -> None:
        """A batch was left out, since ``what``, such as its "loss", was not finite."""

    def on_step_end(self, loss: Tensor | None, target: Any) -> None:
        """The step is over. Its loss and its target are None if the loop keeps them to itself."""

    def on_validation(self) -> None:
        """A watched loop has just logged a figure of held-out data."""

    def on_boundary(self) -> None:
        """Any validation and any end of an epoch or a phase are done, so the state is whole."""

    def publish(self) -> None:
        """Bring the plugin's part of the record up to date."""

    def before_change(self, command: Command) -> None:
        """A command that changes the training is about to be applied."""

    def on_pause(self) -> None:
        """The user is about to have the model, for a pause or a hold. It may be in a validation."""

    def on_resume(self) -> None:
        """A pause or a hold is over, or is interrupted to serve a command."""

    def on_end(self) -> None:
        """The run has ended, and nothing has been put back yet."""

    def put_back(self) -> None:
        """Undo what the plugin has changed in the user's objects."""

    def teardown(self) -> None:
        """Everything is put back, and the best weights are in the model if that was asked."""

    def on_superseded(self) -> None:
        """A later run has taken the model, so whatever was kept to go back can be freed."""


_NO_HOOKS = ("commands", "state_dict", "load_state_dict", "due")
_HOOKS = [name for name, each in vars(Plugin).items() if callable(each) and name not in _NO_HOOKS]


class Plugins(Plugin):
    """A run's plugins as one. A hook costs nothing for those that do not have it."""

    def __init__(self, members: Sequence[Plugin] = ()) -> None:
        self.members = members
        self.next_step = 0.0  # the loop may leave out each step's hooks until then
        self.stateful = {each.key: each for each in members if each.key}
        self._stepwise = [x for x in members if any(_has(x, hook) for hook in _HOOKS_OF_A_STEP)]
        self.on_every_update = [each.on_update for each in members if each.sees_every_update]
        for hook in _HOOKS:
            if methods := self.each(hook):
                setattr(self, hook, methods[0] if len(methods) == 1 else _all_of(methods))

    def wake(self) -> None:
        """Have the step hooks called at the next step, whatever ``due`` has said."""
        self.next_step = 0

    def reach_boundary(self, step: int) -> None:
        """Call ``on_boundary``, and learn when that is next needed."""
        self.next_step = math.inf
        self.on_boundary()
        self.next_step = min([self.next_step, *(each.due(step) for each in self._stepwise)])

    def each(self, hook: str) -> list[Callable[..., None]]:
        """That hook of each plugin that overrides it."""
        return [getattr(each, hook) for each in self.members if _has(each, hook)]


def _has(plugin: Plugin, hook: str) -> bool:
    return getattr(type(plugin), hook) is not getattr(Plugin, hook)


def _all_of(methods: list[Callable[..., None]]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        for method in methods:
            method(*arguments)

    return call
