"""Leaving out a batch in a loop that fetches its own: it takes that step without gradients."""

from torch import Tensor

from ..torchutil.tensors import copied
from ..torchutil.weights import Weights


class DroppedStep:
    def __init__(self, weights: Weights, batches: int) -> None:
        self._weights, self._batches_left = weights, batches
        self._buffers: list[Tensor] = copied([*weights.model.buffers()])

    def drop_gradients(self) -> None:
        for parameter in self._weights.parameters().values():
            parameter.grad = None

    def end_batch(self, *, has_stepped: bool) -> bool:
        """Take back what the forward pass wrote to the buffers. True if the step is over."""
        for live, saved in zip(self._weights.model.buffers(), self._buffers, strict=False):
            if live.shape == saved.shape and 0 not in live.stride():
                live.detach().copy_(saved)
        self._batches_left -= 1
        return has_stepped or not self._batches_left
