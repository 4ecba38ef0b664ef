"""Checkpoint files. They hold tensors and plain data, and load with ``weights_only=True``."""

import pickle
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..torchutil.frozen import FrozenWeight
from ..torchutil.tensors import InMemory, copied, tensors_in
from . import files

_AS_THEY_ARE = {type(None), bool, int, float, complex, str, bytes}
_AS_THEY_ARE |= {torch.Size, torch.dtype, torch.device}


class NotPlain(TypeError):
    """A value that could only be loaded by running code."""

    def __init__(self, where: str, value: object) -> None:
        super().__init__(f"{where} is of type {type(value).__name__}")
        self.where, self.value = where, value


def plain(state: Any, where: str, leave_out: Callable[[NotPlain], None] | None = None) -> Any:
    """The state in types that load safely. With ``leave_out``, dicts drop what has no such form."""
    if type(state) in _AS_THEY_ARE or isinstance(state, torch.Tensor | FrozenWeight):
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
    """Its tensors are on the CPU, so that it opens on any machine."""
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
    """On the CPU. It needs no lock: such a file is replaced whole."""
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
