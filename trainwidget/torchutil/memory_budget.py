"""How much room the machine has for snapshots, and copies that live in a temporary file."""

import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from .tensors import copied, map_leaves, tensors_in

SHARE = 0.25  # of what would be free without the snapshots
_SMALL_BYTES = 4096
_mapped: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_CGROUPS = Path("/sys/fs/cgroup")
# For each version of cgroups: its folder, the limit, and the use without the file cache.
_LIMITS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def free_memory() -> int:
    """The machine's free bytes, or fewer if a container or a job scheduler has set a limit."""
    free = psutil.virtual_memory().available
    own = Path("/proc/self/cgroup")
    lines = own.read_text().splitlines() if own.exists() else []
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in lines} | {Path()}
    for group in {above for each in groups for above in (each, *each.parents)}:
        for home, limit, use in _LIMITS:
            folder = _CGROUPS / home / group
            with suppress(OSError, ValueError, KeyError):  # there is no such group, or no limit
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, int((folder / limit).read_text()) - int(stat[use]))
    return max(free, 0)


def temporary_folder() -> str:
    """TMPDIR, or else /var/tmp, since /tmp is often in memory itself."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    return "/var/tmp" if on_disk else tempfile.gettempdir()


def free_disk(folder: str | Path) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0


def release() -> None:
    """Drop the pages that were read from the files, so they do not count as our memory."""
    if hasattr(mmap, "MADV_DONTNEED"):
        for each in list(_mapped):
            each.madvise(mmap.MADV_DONTNEED)


class _TensorKey(str):
    """Stands for a tensor while the rest of a state is copied."""


def copied_to_disk(state: dict[str, Any]) -> dict[str, Any]:
    """A copy whose tensors are mapped from a file. The file has no name, so a kill leaves none."""
    large = {_key(each): each for each in tensors_in(state) if _is_large(each)}
    if not large:
        small: dict[str, Any] = copied(state)
        return small
    with tempfile.TemporaryFile(prefix="trainwidget-", dir=temporary_folder()) as file:
        starts = []
        for tensor in large.values():
            starts.append(file.seek(-(-file.tell() // 64) * 64))  # aligned to 64 bytes
            in_order = tensor.detach().permute(_memory_order(tensor)).contiguous()
            file.write(in_order.reshape(-1).view(torch.uint8).cpu().numpy().data)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    _mapped.add(memory)
    mapped: dict[str, Tensor] = {}
    for (key, each), start in zip(large.items(), starts, strict=True):
        flat = torch.frombuffer(memory, dtype=each.dtype, count=each.numel(), offset=start)
        # A fused optimizer needs its state laid out as its weights are, such as channels_last.
        mapped[key] = flat.as_strided(each.shape, _dense_strides(each))
    hollow = map_leaves(lambda leaf: _key(leaf) if _is_large(leaf) else leaf, state)
    whole: dict[str, Any] = map_leaves(
        lambda leaf: mapped[leaf] if isinstance(leaf, _TensorKey) else leaf, copied(hollow)
    )
    return whole


def _dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Its own strides, unless it has gaps or overlaps: those that ``clone`` would give it."""
    return torch.empty_like(tensor, device="meta").stride()


def _memory_order(tensor: Tensor) -> list[int]:
    strides = _dense_strides(tensor)
    return sorted(range(tensor.ndim), key=lambda dimension: -strides[dimension])


def _is_large(leaf: Any) -> bool:
    plain = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_quantized
    return plain and leaf.numel() * leaf.element_size() > _SMALL_BYTES


def _key(tensor: Tensor) -> _TensorKey:
    return _TensorKey(
        (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    )
