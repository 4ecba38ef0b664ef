"""The state of somebody else's loop, for snapshots, and its model, for views."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.commands import Command
from ..data.schema import DataSchema
from ..data.sources import Batches, Batching, Source
from ..forward.objective import Forward, Objective
from ..plugins.knobs.bindings import UserKnobs
from ..torchutil.isolation import IsolatedEval
from ..torchutil.modes import Freezer
from ..torchutil.randomness import Randomness
from ..torchutil.steering import check_groups
from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from .plain.iterators import Iterators, Place
from .rates import SteeredRate

# A schedule writes these, and in a roll-back it goes on.
_SCHEDULED = ("lr", "initial_lr", "max_lr", "min_lr", "momentum", "betas")
_ROLLED_BACK = ("rates", "knobs", "alarms")


def checked_objects(given: Iterable[Any]) -> list[Any]:
    for each in (objects := list(given)):
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"state holds {each!r}. Give objects with state_dict and load_state_dict, such as "
                "a scheduler or a GradScaler."
            )
    return objects


class Steerings:
    def __init__(self, rates: Sequence[SteeredRate]) -> None:
        self._rates = rates

    def state_dict(self) -> dict[str, Any]:
        return {each.name: each.state_dict() for each in self._rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for each in self._rates:
            each.load_state_dict(state[each.name])


class WatchedState:
    """``pieces`` are the further parts with state, in the order in which they are loaded."""

    repeatable = True

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        objects: Sequence[Any],
        iterators: Iterators,
    ) -> None:
        self._optimizer, self._objects, self._iterators = optimizers[0], objects, iterators
        self.weights = Weights(model, optimizers[0], None, optimizers[1:])
        self.pieces: Mapping[str, Any] = {}
        self._freezer = Freezer(model)
        self.is_exact = next(iter(self.weights.parameters().values())).is_cpu
        self.first_draws: list[Tensor] = []  # of each loader's generator, as it was first seen

    def check_lr(self, command: Command) -> None:
        check_groups(command.args["lr"], len(self._optimizer.param_groups))

    def drop_batch(self) -> None:
        self._iterators.dropping = True

    def place(self) -> Place:
        return self._iterators.place()

    def can_return_to(self, place: Place) -> bool:
        return self._iterators.can_return_to(place)

    def _all(self) -> dict[str, Any]:
        return {"weights": self.weights, "freezer": self._freezer, **self.pieces}

    def state_dict(self) -> dict[str, Any]:
        own = {key: piece.state_dict() for key, piece in self._all().items()}
        return own | {"objects": [each.state_dict() for each in self._objects]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        seen = state["random"]["loaders"]
        state = state | {
            "random": state["random"] | {"loaders": seen + self.first_draws[len(seen) :]}
        }
        for key, piece in self._all().items():
            piece.load_state_dict(state[key])
        for each, saved in zip(self._objects, state["objects"], strict=True):
            each.load_state_dict(copied(saved))

    def roll_back(self, state: dict[str, Any]) -> None:
        self.pieces["logbook"].flush(whole=True)  # what is logged so far is of the present weights
        self.weights.load_state_dict(state["weights"], keep=_SCHEDULED)
        for key in _ROLLED_BACK:
            self.pieces[key].load_state_dict(state[key])
        for each, saved in zip(self._objects, state["objects"], strict=True):
            if not hasattr(each, "get_last_lr") and not hasattr(each, "optimizer"):
                each.load_state_dict(copied(saved))
        self._iterators.exact = False  # no retraining could cross this


class WatchedSubject:
    """The loop keeps its loss to itself, so views get only outputs and targets."""

    valid_forward: Forward | None = None
    shows_best = False

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, knobs: UserKnobs, valid: object
    ) -> None:
        self.model, self._optimizer, self.knobs = model, optimizer, knobs
        self.schema, self.batching = DataSchema(), Batching(32, shuffle=False)
        self._device = optimizer.param_groups[0]["params"][0].device
        self.objective = Objective(model, lambda *_: torch.zeros(()), self._device, None)
        self.trained_on: Source = Batches(iter(()))  # it is only overheard
        self.valid: Source | None = None
        if type(valid) is torch.utils.data.DataLoader:
            self.valid = Batches(valid)
            self.valid.given = valid

    def trains(self, parameter: Tensor) -> bool:
        return parameter.requires_grad

    def looking(self, generators: Sequence[torch.Generator] = ()) -> AbstractContextManager[Any]:
        own = self.valid.generators if self.valid else ()
        return IsolatedEval(
            self.model, Randomness(self._device, [*own, *generators]), optimizer=self._optimizer
        )
