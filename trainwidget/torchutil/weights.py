"""The state of the user's model and optimizer, by parameter name."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .compat import plain_name
from .tensors import copied


def weights_of(model: nn.Module) -> dict[str, Any]:
    return {plain_name(name): value for name, value in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    state = model.state_dict()  # it carries the modules' version numbers
    for name in state:
        state[name] = weights[plain_name(name)]
    model.load_state_dict(state)


class Weights:
    """The model and the optimizer as one part of a snapshot."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, loss: object) -> None:
        self._model, self._optimizer = model, optimizer
        self._loss = loss if isinstance(loss, nn.Module) else nn.Module()
        self._outside: list[Tensor] = []  # optimized, but in neither the model nor the loss

    def parameters(self) -> dict[str, Tensor]:
        """Everything that could be trained, the model's first and in its order."""
        named: dict[str, Tensor] = {plain_name(n): p for n, p in self._model.named_parameters()}
        named |= {f"(loss).{name}": each for name, each in self._loss.named_parameters()}
        known = {id(each) for each in [*named.values(), *self._outside]}
        for group in self._optimizer.param_groups:
            self._outside += [each for each in group["params"] if id(each) not in known]
        return named | {f"(outside).{i}": each for i, each in enumerate(self._outside)}

    def _others(self, weights: Mapping[str, Any]) -> dict[str, Tensor]:
        """What decides the future but is not in the model's state_dict."""
        buffers = {plain_name(name): each for name, each in self._model.named_buffers()}
        buffers |= {f"(loss).{name}": each for name, each in self._loss.named_buffers()}
        everything = self.parameters() | buffers
        return {name: each.detach() for name, each in everything.items() if name not in weights}

    def state_dict(self) -> dict[str, Any]:
        names = {id(each): name for name, each in self.parameters().items()}
        groups = self._optimizer.param_groups
        weights = weights_of(self._model)
        return {
            "model": weights,
            "others": self._others(weights),
            "optimizer": self._optimizer.state_dict(),
            "groups": [[names[id(each)] for each in group["params"]] for group in groups],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_weights(self._model, state["model"])
        for name, tensor in self._others(state["model"]).items():
            saved = state["others"].get(name)
            if saved is not None and saved.shape == tensor.shape:  # a cache may have grown
                tensor.copy_(saved)
        parameters = self.parameters()
        for parameter in parameters.values():
            parameter.grad = None
        # Groups may have been added since. The optimizer keeps the tensors it is given.
        saved_groups = zip(state["optimizer"]["param_groups"], state["groups"], strict=True)
        self._optimizer.param_groups = [
            {**group, "params": [parameters[name] for name in names]}
            for group, names in saved_groups
        ]
        self._optimizer.load_state_dict(copied(state["optimizer"]))
