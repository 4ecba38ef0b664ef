"""Fetching many tensors from a device at once, since the host waits for each transfer."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_MOST_WAITING = 4 * 2**20  # bytes. Twice that is on the device at the most


def as_floats(tensors: Sequence[Tensor]) -> list[float]:
    """The values of tensors with one element each."""
    values: dict[torch.device, Iterator[float]] = {}
    for device in {each.device for each in tensors}:
        there = [each.reshape(()) for each in tensors if each.device == device]
        wide = torch.float64 if device.type in ("cpu", "cuda") else torch.float32  # as MPS needs
        values[device] = iter(torch.stack([each.to(wide) for each in there]).tolist())
    return [next(values[each.device]) for each in tensors]


class HostCopies:
    """Copies of tensors on the CPU. Small ones from a device are only filled in by ``finish``."""

    def __init__(self) -> None:
        self._waiting, self._size = dict[torch.device, list[tuple[Tensor, Tensor]]](), 0

    def of(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if tensor.is_cpu or not is_plain or tensor.is_nested or tensor.nbytes > _MOST_WAITING:
            return tensor.to("cpu", copy=True)
        if self._size + tensor.nbytes > _MOST_WAITING:
            self.finish()
        clone = tensor.clone()  # it has no gaps, and keeps a layout such as channels_last
        host = torch.empty_strided(clone.shape, clone.stride(), dtype=clone.dtype, device="cpu")
        self._waiting.setdefault(tensor.device, []).append((_bytes(host), _bytes(clone)))
        self._size += host.nbytes
        return host

    def finish(self) -> None:
        waiting, self._waiting, self._size = self._waiting, {}, 0
        for pairs in waiting.values():
            hosts, clones = zip(*pairs, strict=True)
            parts = torch.split(torch.cat(clones).cpu(), list(map(len, hosts)))
            for host, part in zip(hosts, parts, strict=True):
                host.copy_(part)


def _bytes(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
