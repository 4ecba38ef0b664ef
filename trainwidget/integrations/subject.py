"""The model of somebody else's loop, for views."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..data.schema import DataSchema
from ..data.sources import Batches, Batching, Source
from ..features.knobs.bindings import UserKnobs
from ..forward.objective import Forward, Objective
from ..torchutil.isolation import IsolatedEval
from ..torchutil.randomness import Randomness


class WatchedSubject:
    """A watched model, for views. They get outputs and targets, but not the loop's loss."""

    valid_forward: Forward | None = None
    shows_best = False
    tokenizer: Any = None

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, knobs: UserKnobs, valid: object
    ) -> None:
        self.model, self._optimizer, self.knobs = model, optimizer, knobs
        self.schema, self.batching = DataSchema(), Batching(32, shuffle=False)
        self._device = optimizer.param_groups[0]["params"][0].device
        self.objective = Objective(model, lambda *_: torch.zeros(()), self._device, None)
        self.trained_on: Source = Batches(iter(()))  # its batches are collected as they pass
        self.valid: Source | None = None
        if type(valid) is torch.utils.data.DataLoader:
            self.valid = Batches(valid)
            self.valid.given = valid

    def trains(self, parameter: Tensor) -> bool:
        return parameter.requires_grad

    def isolated_eval(
        self, generators: Sequence[torch.Generator] = ()
    ) -> AbstractContextManager[Any]:
        own = self.valid.generators if self.valid else ()
        return IsolatedEval(
            self.model, Randomness(self._device, [*own, *generators]), optimizer=self._optimizer
        )
