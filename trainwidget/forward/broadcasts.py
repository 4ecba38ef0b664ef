"""Catching a user's own loss that holds each output against every target."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .losses import facts_of


def may_broadcast(output: Any, target: Any) -> bool:
    """Whether one has the shape (N, 1) and the other (N,)."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor) and output.requires_grad):
        return False
    count = output.numel()
    return count > 1 and {output.shape, target.shape} == {(count,), (count, 1)}


class BroadcastWatch(TorchFunctionMode):
    """Raises if the loss subtracts such a pair. It may squeeze them, so we cannot align them."""

    def __init__(self, output: Tensor, target: Tensor) -> None:
        self._output, self._target = output, target

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        pair = args[:2]
        if len(pair) == 2 and any(each is self._target for each in pair):
            (other,) = [each for each in pair if each is not self._target] or [None]
            subtracts = getattr(func, "__name__", "") in ("sub", "__sub__", "subtract")
            if may_broadcast(other, self._target) and (
                subtracts or facts_of(func).task == "values"
            ):
                raise ValueError(
                    f"The loss compares an output of shape {tuple(self._output.shape)} with a "
                    f"target of shape {tuple(self._target.shape)}, which pairs each value with "
                    "every target. Make the shapes match, as with output.squeeze(-1)."
                )
        return func(*args, **(kwargs or {}))
