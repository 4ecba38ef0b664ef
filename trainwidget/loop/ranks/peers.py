"""The other ranks of a run, and the small collectives that keep them in step."""

import atexit
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from ...core.failure import text_of
from ...torchutil.tensors import map_leaves

T = TypeVar("T")

# For one collective. A pause may last longer, since paused ranks go on exchanging heartbeats.
TIMEOUT = timedelta(minutes=30)
_JOINING, _ROLL_CALL = timedelta(minutes=2), timedelta(seconds=5)
_OF_A_COLLECTIVE = re.compile("gloo|NCCL")
_ABSENT = re.compile(r"Ranks? (\d+(?:, \d+)*) failed to pass")
_ALONE = (
    "Rank {} of {} has waited in vain for the others to begin this run. Every rank must run the "
    "same lines, with tw.watch or its callback. Only rank 0 will show it and write its folder."
)


class RankLostError(RuntimeError):
    """Another rank has failed or died."""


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

    def __init__(self, device: torch.device | None = None) -> None:
        """With a ``device`` there is also a ``group``, for the gradients of a model on it."""
        if not dist.is_initialized():
            join()
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        try:  # it is used only after a failure, which may have broken the others
            self._spare: Any = dist.new_group(
                backend="gloo", timeout=TIMEOUT if device else _JOINING
            )
        except RuntimeError as error:
            raise RuntimeError(_ALONE.format(self.rank, self.size)) from error
        # Commands and metrics travel on the CPU, so that a pause keeps no GPU spinning.
        self._small: Any = dist.new_group(backend="gloo", timeout=TIMEOUT)
        chose_gloo = not _joined_by_us and dist.get_backend() == "gloo"
        self._nccl = device is not None and device.type == "cuda" and not chose_gloo
        backend = "nccl" if self._nccl else "gloo"
        self.group: Any = device and dist.new_group(backend=backend, timeout=TIMEOUT)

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

    def explained(self, error: BaseException) -> BaseException:
        """A collective's error as the loss of another rank, by name. Any other stays as it is."""
        is_of_ranks = isinstance(error, RuntimeError) and _OF_A_COLLECTIVE.search(text_of(error))
        if not (is_of_ranks and self.connected):
            return error
        who = "another rank"
        try:  # each rank that is left comes here, and rank 0 learns who has not
            dist.monitored_barrier(self._spare, _ROLL_CALL, wait_all_ranks=True)
        except RuntimeError as absent:
            if found := _ABSENT.search(str(absent)):
                who = f"ranks {found[1]}" if "," in found[1] else f"rank {found[1]}"
            elif self.size == 2:
                who = f"rank {1 - self.rank}"
        lost = RankLostError(
            f"Rank {self.rank} has lost {who}, whose own output says why. With a folder, start "
            'the run again with if_exists="resume".'
        )
        lost.__cause__ = error
        return lost

    def disconnect(self, *, orderly: bool) -> None:
        """Closing the connections is also how the others learn that this rank has failed."""
        if not self.connected:
            return
        try:
            if orderly:
                self.sum([0])
        finally:
            groups = [self._small, self._spare]
            if self.group and (orderly or not self._nccl):  # NCCL would wait for what is stuck
                groups.append(self.group)
            self._small = self._spare = self.group = None
            for each in groups if dist.is_initialized() else ():
                dist.destroy_process_group(each)
