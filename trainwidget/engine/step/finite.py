"""Keeping a non-finite batch out of the weights and the buffers."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from ...torchutil import compat

# Its square overflows, in a norm and in Adam's state, and a step with it can overflow the weights.
_HUGE = 1.8e19


def witness(tensors: list[Tensor]) -> float | Tensor:
    """One number that is finite if they all are. Off the CPU it is not fetched."""
    if not tensors:
        return 0.0
    if tensors[0].is_cpu:
        total = 0.0
        for tensor in tensors:
            total += abs((tensor.float() if tensor.dtype == torch.half else tensor).sum().item())
        return total if total < _HUGE else math.inf
    return torch.stack(compat.norms(list(map(compat.stored_values, tensors)))).float().sum()


def is_finite(value: float | Tensor) -> bool:
    return math.isfinite(value)


class BufferBackup:
    """A forward pass writes to buffers, such as BatchNorm's, before the loss is known."""

    def __init__(self, model: nn.Module) -> None:
        homes = map(compat.buffer_slots, model.modules())
        self._slots = [(home, name) for home in homes for name, _ in home.items()]
        self._variances = [slot for slot in self._slots if slot[1] == "running_var"]
        self._live: list[Tensor | None] = []
        # Copied a type at a time, which is one kernel on a GPU.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def save(self) -> None:
        if not self._slots:
            return
        live = [buffers[name] for buffers, name in self._slots]
        if list(map(id, live)) != list(map(id, self._live)):
            self._live, by_type = live, defaultdict(list)
            for buffer in live:
                if buffer is not None:
                    by_type[buffer.dtype].append(buffer.detach())
            self._groups = [(same, [b.clone() for b in same]) for same in by_type.values()]
            return
        for buffers, copies in self._groups:
            compat.copy_each(copies, buffers)

    def variances(self) -> list[Tensor]:
        """They can overflow while the loss is still finite."""
        return [each for slots, name in self._variances if (each := slots[name]) is not None]

    def restore(self) -> None:
        for (slots, name), buffer in zip(self._slots, self._live, strict=True):
            slots[name] = buffer
        for buffers, copies in self._groups:
            compat.copy_each(buffers, copies)
