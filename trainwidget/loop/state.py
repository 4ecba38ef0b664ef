"""All that decides a run's future, as pieces that each have a ``state_dict``."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn

from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from .restoring import Decoder
from .values import Encoder, changes


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class StateRegistry:
    """The pieces are loaded in their order. One that an earlier format lacks stays as it is."""

    pieces: Mapping[str, Stateful] = {}

    def state_dict(self) -> dict[str, Any]:
        """It refers to live tensors: copy it, or write it out, before the next step."""
        return {key: piece.state_dict() for key, piece in self.pieces.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state is left as it is, and can be loaded again."""
        for key, piece in self.pieces.items():
            if key in state:
                piece.load_state_dict(state[key])


class Attributes:
    """What the model and the loss keep in plain attributes, as with ``self.t += 1``."""

    def __init__(self, model: nn.Module, loss: object = None, *ignored: object) -> None:
        self._roots = {"model": model} | ({"loss": loss} if isinstance(loss, nn.Module) else {})
        self._ignored = ignored
        self._start = copied(Encoder(None, ignored).variables(self._roots))

    def state_dict(self) -> dict[str, Any]:
        return changes(Encoder(_no_weights, self._ignored).variables(self._roots), self._start)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        Decoder(_no_weights).variables(state, self._start, self._roots)


def _no_weights(module: nn.Module) -> None:
    """They are a piece of their own."""


class Gradients:
    """For a loop whose next step may add to those that are there."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.are_pending = weights, True

    def state_dict(self) -> dict[str, Any]:
        named = self._weights.parameters().items() if self.are_pending else ()
        return {"gradients": {name: p.grad.detach() for name, p in named if p.grad is not None}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._weights.parameters().items():
            saved = state.get("gradients", {}).get(name)
            parameter.grad = None if saved is None else saved.to(parameter.device, copy=True)
