"""Which run a model belongs to. Two loops never share one."""

import threading
import weakref
from typing import Protocol

from torch import nn

from ..core.commands import CommandError, Link, command
from ..core.control.waiting import until_applied


class Owner(Protocol):
    """A loop that trains a model."""

    @property
    def link(self) -> Link: ...

    @property
    def model(self) -> nn.Module: ...

    def supersede(self) -> None:
        """Another run has taken the model."""


_owners: list[weakref.ref[Owner]] = []
_changing = threading.RLock()


def _sharing(model: nn.Module) -> list[Owner]:
    """The owners whose models have a parameter in common with this one, oldest first."""
    own = {id(each) for each in model.parameters()}
    alive = [owner for ref in _owners[:] if (owner := ref()) is not None]
    return [owner for owner in alive if any(id(each) in own for each in owner.model.parameters())]


def owner_of(model: nn.Module) -> Owner | None:
    return next(reversed(_sharing(model)), None)


def stop_runs_on(model: nn.Module) -> None:
    for owner in _sharing(model):
        if not owner.link.can_block():
            raise CommandError(
                "This model is being trained, and a run cannot start from that run's callback or "
                "hold(). Use add_phase, or start it afterwards."
            )
        until_applied(owner.link, command("stop", "system"))


def claim(owner: Owner) -> None:
    """Stop and supersede the earlier runs on its model."""
    with _changing:
        stop_runs_on(owner.model)
        earlier = _sharing(owner.model)
        for each in earlier:
            each.supersede()
        _owners[:] = [r for r in _owners if r() is not None and r() not in earlier]
        _owners.append(weakref.ref(owner))
