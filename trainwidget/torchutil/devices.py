"""Where this process stands among several, and what a training thread begins with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed as dist


def is_one_of_several() -> bool:
    """Under torchrun, or in a process group that the user has set up."""
    if not dist.is_available():
        return False
    return dist.is_torchelastic_launched() or (dist.is_initialized() and dist.get_world_size() > 1)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def take_thread(device: torch.device) -> None:
    """torch keeps these for each thread, and an earlier run may have had this one."""
    torch.set_grad_enabled(True)
    torch.init_num_threads()  # their number decides how sums are rounded
    if device.type == "cuda":
        torch.cuda.set_device(device)


def callers_autocast(device: torch.device) -> torch.dtype | None:
    """torch keeps that for each thread too."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@contextmanager
def default_device(device: torch.device) -> Iterator[None]:
    """``torch.set_default_device`` for the block, on a thread that has none of its own."""
    if device.type != "cpu":
        torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)
