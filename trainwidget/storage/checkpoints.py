"""Checkpoint files. They hold tensors and plain data, and load with ``weights_only=True``.

Large frozen weights are written to a folder once, and checkpoints and snapshots refer to them.
"""

import pickle
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..torchutil.frozen import FrozenWeight, frozen_in
from ..torchutil.tensors import InMemory, copied, map_leaves, tensors_in
from . import files
from .files import Folder, FolderError

_PLAIN_TYPES = {type(None), bool, int, float, complex, str, bytes}
_PLAIN_TYPES |= {torch.Size, torch.dtype, torch.device}
_FROZEN_FILES = "frozen-*.pt"
_FROZEN_REFERENCE = "trainwidget.frozen"


class NotPlain(TypeError):
    """A value that could only be loaded by running code."""

    def __init__(self, where: str, value: object) -> None:
        super().__init__(f"{where} is of type {type(value).__name__}")
        self.where, self.value = where, value


def plain(state: Any, where: str, leave_out: Callable[[NotPlain], None] | None = None) -> Any:
    """The state in types that load safely. With ``leave_out``, dicts drop what has no such form."""
    if type(state) in _PLAIN_TYPES or isinstance(state, Tensor | FrozenWeight):
        return state
    if isinstance(state, InMemory):
        if state.needed_for:
            raise NotPlain(f"a part of `{state.needed_for}`", state.value)
        return None
    if isinstance(state, np.number | np.bool_ | np.str_):
        return state.item()
    if type(state) in (list, tuple, set):
        return type(state)(plain(item, where, leave_out) for item in state)
    if not isinstance(state, Mapping):
        raise NotPlain(where, state)
    kept: Any = Counter() if type(state) is Counter else {}
    for key, value in state.items():
        try:
            kept[plain(key, where)] = plain(value, f"{where}[{key!r}]", leave_out)
        except NotPlain as obstacle:
            if leave_out is None:
                raise
            leave_out(obstacle)
    return kept


def write(file: Path, content: dict[str, Any]) -> None:
    """Save durably, with CPU tensors. ``store_frozen`` must have had its frozen weights."""
    content = map_leaves(_by_reference, content)
    if not all(each.is_cpu for each in tensors_in(content)):
        content = copied(content)
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with files.replacing(file, durable=True) as stream:
            torch.save(files.STAMP | content, stream)
    except RuntimeError as error:  # torch's own complaint hides the disk's
        raise OSError(str(error.__context__ or error)) from None
    finally:
        torch.serialization.set_crc32_options(checksums)


def read(file: Path, *, verify: bool = True, mmap: bool = False) -> dict[str, Any]:
    """Load a file to the CPU, without its frozen weights. It is replaced whole, so no lock."""
    with file.open("rb") as stream:
        try:
            # torch.load does not look at the checksums.
            if verify and (entry := zipfile.ZipFile(stream).testzip()) is not None:
                raise ValueError(f"the checksum of {entry} is wrong")
            stream.seek(0)
            source = file if mmap else stream
            content: dict[str, Any] = torch.load(source, "cpu", weights_only=True, mmap=mmap)
        except MemoryError:
            raise
        except pickle.UnpicklingError:
            raise files.damaged(file, "it holds more than tensors and plain data") from None
        except Exception as error:
            raise files.damaged(file, error) from None
    files.check_stamp(file, content)
    return content


def read_checkpoint(folder: Folder, name: str = files.LATEST) -> dict[str, Any]:
    """A run's latest checkpoint, or its best weights, with the frozen weights filled in."""
    file = files.path_of(folder) / name
    if not file.exists():
        raise FolderError(
            f"{file} is missing, so there is nothing to resume from. tw.open_run(folder) still "
            'shows the run. To start again, pass if_exists="new".'
        )
    content = read(file)
    keys = {"model", "state", "log", "job", "progress"} if name == files.LATEST else {"model"}
    if missing := keys - content.keys():
        raise files.damaged(file, f"it has no {min(missing)!r}")
    return with_frozen(file.parent, content)


def store_frozen(folder: Path, state: Mapping[str, Any]) -> None:
    """Write those of the state's frozen weights that the folder does not have yet."""
    if not (wanted := {_key_of(each): each.value for each in frozen_in(state)}):
        return
    stored = {key for file in folder.glob(_FROZEN_FILES) for key in _read_frozen(file)}
    if new := {key: value for key, value in wanted.items() if key not in stored}:
        name = _FROZEN_FILES.replace("*", f"{zlib.crc32(''.join(sorted(new)).encode()):08x}")
        write(folder / name, {"frozen": new})


def with_frozen(folder: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Replace each reference by its tensor. In format 2, an ended run has them in latest.pt."""
    known: dict[str, Tensor] = dict(content.get("frozen", {}))

    def visit(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        if type(item) is not dict:
            return item
        if (key := item.get(_FROZEN_REFERENCE)) is None:
            return {name: visit(each) for name, each in item.items()}
        if key not in known:
            for file in [*folder.glob(_FROZEN_FILES), *folder.glob(files.LATEST)]:
                known.update(_read_frozen(file, verify=True))
        if key not in known:
            raise FolderError(
                f"{folder / _FROZEN_FILES} is missing: no such file there holds the frozen weight "
                f"{key.rpartition(' ')[0]}. Large frozen weights are stored apart, so copy every "
                f"{_FROZEN_FILES} from the run's folder too."
            )
        return known[key]

    whole: dict[str, Any] = visit(content)
    return whole


def _read_frozen(file: Path, *, verify: bool = False) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = read(file, verify=verify, mmap=True).get("frozen", {})
    return weights


def _by_reference(leaf: Any) -> Any:
    return {_FROZEN_REFERENCE: _key_of(leaf)} if type(leaf) is FrozenWeight else leaf


def _key_of(frozen: FrozenWeight) -> str:
    """Its name and a checksum, so that a resumed run finds what the earlier one wrote."""
    if not frozen.key:
        content = frozen.value.reshape(-1).view(torch.uint8).cpu().numpy()
        frozen.key = f"{frozen.name} {zlib.crc32(content.data):08x}"
    return frozen.key
