"""Large frozen weights are written to a folder once. Checkpoints and snapshots name them."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..torchutil.frozen import FrozenWeight, frozen_in
from ..torchutil.tensors import map_leaves
from . import checkpoints, files

_PATTERN = "frozen-*.pt"
_REFERENCE = "trainwidget.frozen"


def store(folder: Path, state: Mapping[str, Any]) -> None:
    """Write those of the state's frozen weights that the folder does not have yet."""
    wanted = {_key_of(each): each.value for each in frozen_in(state)}
    have = {key for file in folder.glob(_PATTERN) if wanted for key in _held_in(file)}
    if new := {key: value for key, value in wanted.items() if key not in have}:
        name = _PATTERN.replace("*", f"{zlib.crc32(''.join(sorted(new)).encode()):08x}")
        checkpoints.write(folder / name, {"frozen": new})


def by_reference(state: Any) -> Any:
    return map_leaves(lambda x: {_REFERENCE: _key_of(x)} if type(x) is FrozenWeight else x, state)


def resolved(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    """With a tensor for each reference. In format 2, an ended run has them in latest.pt."""
    known: dict[str, Tensor] = dict(content.get("frozen", {}))

    def visit(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        if type(item) is not dict:
            return item
        if (key := item.get(_REFERENCE)) is None:
            return {name: visit(each) for name, each in item.items()}
        if key not in known:
            for file in [*folder.glob(_PATTERN), *folder.glob(files.LATEST)]:
                known.update(_held_in(file, verify=True))
        if key not in known:
            raise files.FolderError(
                f"{folder / _PATTERN} is missing: no such file there holds the frozen weight "
                f"{key.rpartition(' ')[0]}. Large frozen weights are stored apart, so copy every "
                f"{_PATTERN} from the run's folder too."
            )
        return known[key]

    whole: dict[str, Any] = visit(content)
    return whole


def _held_in(file: Path, *, verify: bool = False) -> dict[str, Tensor]:
    held: dict[str, Tensor] = checkpoints.read(file, verify=verify, mmap=True).get("frozen", {})
    return held


def _key_of(frozen: FrozenWeight) -> str:
    """By its content, so that a resumed run finds what the earlier one wrote."""
    if not frozen.key:
        content = frozen.value.reshape(-1).view(torch.uint8).cpu().numpy()
        frozen.key = f"{frozen.name} {zlib.crc32(content.data):08x}"
    return frozen.key
