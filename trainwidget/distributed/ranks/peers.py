"""The other ranks of a run, and the small collectives that keep them in step."""

import atexit
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from ...torchutil.tensors import map_leaves

T = TypeVar("T")

# For one collective. A pause may last longer, since paused ranks go on exchanging heartbeats.
TIMEOUT = timedelta(minutes=30)


def join(**rendezvous: Any) -> None:
    """Set up the default group. It only serves to make each run's own groups."""
    global _joined_by_us
    dist.init_process_group("gloo", timeout=TIMEOUT, **rendezvous)
    atexit.register(_leave)
    _joined_by_us = True


_joined_by_us = False


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _on_cpu(leaf: Any) -> Any:
    return leaf.cpu() if isinstance(leaf, Tensor) else leaf


class Peers:
    """Every method is a collective: all ranks must call it at the same point of the run."""

    def __init__(self, device: torch.device) -> None:
        if not dist.is_initialized():
            join()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        chose_gloo = not _joined_by_us and dist.get_backend() == "gloo"
        self._nccl = device.type == "cuda" and not chose_gloo
        # Commands and metrics travel on the CPU, so that a pause keeps no GPU spinning.
        self._small: Any = dist.new_group(backend="gloo", timeout=TIMEOUT)
        self.group: Any = dist.new_group(backend="nccl" if self._nccl else "gloo", timeout=TIMEOUT)

    @property
    def connected(self) -> bool:
        return self._small is not None

    def sum(self, values: list[float]) -> list[float]:
        # Kept past the group's end. In torch 2.6 that end holds the interpreter while it waits for
        # gloo's threads, and one that had to free this tensor would wait for the interpreter.
        totals = self._totals = torch.tensor(values, dtype=torch.float64)
        self._small.allreduce([totals]).wait()
        return totals.tolist()

    def gather(self, value: T) -> list[T]:
        """Tensors arrive on the CPU: unpickling another's would open its GPU in this process."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, map_leaves(_on_cpu, value), self._small)
        return values

    def agree(self, value: T) -> T:
        """Rank 0's value."""
        box = [value]
        dist.broadcast_object_list(box, 0, self._small)
        return box[0]

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(tensor.detach(), 0, self.group)

    def disconnect(self, *, orderly: bool) -> None:
        """Closing the connections is also how the others learn that this rank has failed."""
        if not self.connected:
            return
        try:
            if orderly:
                self.sum([0])
        finally:
            small, group, self._small, self.group = self._small, self.group, None, None
            dist.destroy_process_group(small)
            if orderly or not self._nccl:  # NCCL would wait for the collective that is stuck
                dist.destroy_process_group(group)
