"""Keeping a non-finite batch out of the weights and the buffers."""

import math
from collections import defaultdict
from typing import TypeGuard

import torch
from torch import Tensor, nn

from ...torchutil import compat

# Its square overflows, in a norm and in Adam's state, and a step with it can overflow the weights.
_HUGE = 1.8e19
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def finite_total(tensors: list[Tensor]) -> float | Tensor:
    """One number that is finite if they all are. Off the CPU it is not fetched."""
    total = 0.0
    elsewhere: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_cpu:
            total += abs((tensor.float() if tensor.dtype is torch.half else tensor).sum().item())
        else:
            elsewhere.setdefault(tensor.device, []).append(compat.stored_values(tensor))
    total = total if total < _HUGE else math.inf
    if not elsewhere:
        return total
    return added(total, *(torch.stack(compat.norms(x)).float().sum() for x in elsewhere.values()))


def added(*numbers: float | Tensor) -> float | Tensor:
    """The sum of numbers and tensors, which may be on several devices."""
    total: float | Tensor = 0.0
    for each in numbers:
        both = isinstance(each, Tensor) and isinstance(total, Tensor)
        total = total + (each.to(total.device) if both else each)  # type: ignore[union-attr]
    return total


def keep_if(is_finite: Tensor, tensors: list[Tensor]) -> None:
    """Zero them unless ``is_finite``, without asking the device. As integers, NaN times 0 is 0."""
    by_type = defaultdict(list)
    for each in map(_bits, tensors):
        by_type[each.device, each.dtype].append(each)
    for (device, dtype), same in by_type.items():
        compat.multiply_each(same, is_finite.to(device, dtype))


def _bits(tensor: Tensor) -> Tensor:
    values = compat.stored_values(tensor).data
    values = torch.view_as_real(values) if values.is_complex() else values
    return values.view(_INTEGERS[values.itemsize])


def _is_dense(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return (
        buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided
    )


def _is_expanded(buffer: Tensor) -> bool:
    """Whether its elements share memory, so that it cannot be written to."""
    return any(n > 1 and not step for n, step in zip(buffer.shape, buffer.stride(), strict=True))


class BufferBackup:
    """A copy of the buffers, to which a forward pass writes before its loss is known."""

    def __init__(self, model: nn.Module) -> None:
        homes = map(compat.buffer_slots, model.modules())
        self.slots = [(home, name) for home in homes for name, _ in home.items()]
        self._variances = [slot for slot in self.slots if slot[1] == "running_var"]
        self._live: list[Tensor | None] = []
        self._lazy = False  # one of them had no shape yet
        # Copied a type at a time, which is one kernel on a GPU.
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def save(self) -> None:
        if not self.is_in_place():
            live = [buffers[name] for buffers, name in self.slots]
            self._lazy = any(each is not None and nn.parameter.is_lazy(each) for each in live)
            self._live, by_type = live, defaultdict(list)
            for buffer in live:
                if _is_dense(buffer) and not _is_expanded(buffer):
                    by_type[buffer.device, buffer.dtype].append(buffer.detach())
            self._groups = [(same, [b.clone() for b in same]) for same in by_type.values()]
            return
        for buffers, copies in self._groups:
            compat.copy_each(copies, buffers)

    def is_in_place(self) -> bool:
        """Whether the model still has the very buffers that were saved."""
        live = [id(buffers[name]) for buffers, name in self.slots]
        return not self._lazy and live == list(map(id, self._live))

    def variances(self) -> list[Tensor]:
        """BatchNorm's running variances, which can overflow while the loss is still finite."""
        return [each for slots, name in self._variances if _is_dense(each := slots[name])]

    def restore(self) -> None:
        for (slots, name), buffer in zip(self.slots, self._live, strict=True):
            slots[name] = buffer
        for buffers, copies in self._groups:
            compat.copy_each(buffers, copies)

    def restore_unless(self, is_finite: Tensor) -> None:
        """Restore them unless ``is_finite``, without asking the device. They must be in place."""
        for group in self._groups:
            buffers, copies = ([*map(_bits, each)] for each in group)
            kept = list(compat.differences(buffers, copies))  # apart, since two may share memory
            keep_if(is_finite, kept)
            compat.add_each(kept, copies)
            compat.copy_each(buffers, kept)
