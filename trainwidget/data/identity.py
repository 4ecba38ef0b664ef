"""Telling whether data is the same as it was, without reading a sample or storing one.

Reading one could draw from a generator inside the dataset, so only what it holds is looked at.
"""

import os
import zlib
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..torchutil.arrays import is_array

_MOST_NUMBERS, _MOST_ROWS = 2**16, 256  # of one column, evenly spaced
_MOST_MAPPED_BYTES, _PLACES_ON_DISK = 2**26, 64
_MOST_IN_A_BATCH = 128  # a lone array this short is rather a GAN's fixed noise than data
_ROWS = (tuple, list)
# For each column: its length, a weighted sum, and how far rounding could move that.
Identity = dict[str, list[float]]
OTHER_DATA = (
    'Give the data that it had, or pass if_exists="new". To train its weights on the new data, '
    "load them first with model.load_state_dict(tw.load_weights(path))."
)


def identity_of(data: Any) -> Identity:
    """A checksum for each column of the data that can be found."""
    return dict(_columns(data, "", 4))


def data_among(variables: Mapping[str, Any]) -> dict[str, Any]:
    """The training data of a loop that fetches its own: its largest array, and any as long."""
    arrays = {n: x for n, x in variables.items() if _has_rows(x)}
    arrays = {n: x for n, x in arrays.items() if not getattr(x, "requires_grad", False)}
    count = len(max(arrays.values(), key=lambda each: np.prod(each.shape), default=()))
    columns = {name: each for name, each in arrays.items() if len(each) == count}
    return columns if len(columns) > 1 or count > _MOST_IN_A_BATCH else {}


def differs(then: Identity | None, now: Identity | None) -> bool:
    """True if a column that both have has another length, or a sum beyond rounding."""
    pairs = [(then[name], now[name]) for name in then.keys() & now.keys()] if then and now else []
    return any(old[0] != new[0] or abs(old[1] - new[1]) > old[2] for old, new in pairs)


def _columns(data: Any, name: str, depth: int) -> Iterator[tuple[str, list[float]]]:
    parts: Mapping[Any, Any] = {}
    if isinstance(data, DataLoader):
        parts = {"dataset": data.dataset}
    elif isinstance(data, Dataset) and isinstance(data, Sized):
        # An attribute with a row for each sample is a column. A private one may be a cache.
        parts = {
            key: each
            for key, each in vars(data).items()
            if not key.startswith("_") and _is_part(each, len(data))
        }
    elif hasattr(data, "with_format") and hasattr(data, "__len__"):  # Hugging Face's
        parts = data.with_format(None)[:: len(data) // 64 + 1]
    elif isinstance(data, Mapping):
        parts = data
    elif isinstance(data, tuple | list) and data and _holds_arrays(data[0]):
        parts = dict(enumerate(data[:: len(data) // 16 + 1]))
    elif isinstance(data, np.memmap) and data.nbytes > _MOST_MAPPED_BYTES:
        # Each place that is read pulls its neighbours in from the disk.
        parts = {"some rows": np.array(data[:: len(data) // _PLACES_ON_DISK + 1])}
    elif (numbers := _numbers(data)) is not None:
        terms = numbers.nan_to_num(0.5, 1.5, -1.5) * torch.arange(len(numbers), device="cpu").cos()
        rounding = 0 if numbers.frac().eq(0).all() else 1e-6 * float(terms.abs().sum())
        yield name, [len(data), float(terms.sum()), rounding + 1e-3]
    for key, part in parts.items() if depth else ():
        yield from _columns(part, f"{name}/{key}", depth - 1)


def _is_part(value: Any, count: int) -> bool:
    if isinstance(value, Dataset) or (isinstance(value, tuple | list) and _holds_arrays(value)):
        return True
    is_column = isinstance(value, list) or _has_rows(value)
    return is_column and len(value) == count


def _has_rows(value: Any) -> bool:
    is_odd = isinstance(value, Tensor) and (value.is_nested or value.layout != torch.strided)
    return is_array(value) and not is_odd and len(getattr(value, "shape", ())) > 0


def _holds_arrays(value: Any) -> bool:
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Dataset | Mapping) or is_array(first)


def _numbers(column: Any) -> Tensor | None:
    """Some evenly spaced values of a column, with texts hashed. None for any other column."""
    if isinstance(column, list):
        some = column[:: len(column) // _MOST_ROWS + 1]
        cells = [cell for row in some for cell in (row[:64] if type(row) in _ROWS else [row])]
        # A file's name says what it is, and its folder may have moved.
        texts = [os.path.basename(x) if isinstance(x, str) else x for x in cells]
        if not texts or not all(isinstance(each, str | int) for each in texts):
            return None
        return _numbers(np.array([zlib.crc32(ascii(each).encode()) % 1000 for each in texts]))
    if not _has_rows(column) or 0 in column.shape:
        return None
    size = int(np.prod(column.shape))
    rows = column[:: min(size // _MOST_NUMBERS, len(column) // _MOST_ROWS) + 1]
    if not isinstance(rows, Tensor):
        if (held := np.asarray(rows)).dtype.kind not in "biuf":
            return None
        return torch.from_numpy(held.ravel()[:: held.size // _MOST_NUMBERS + 1].astype(float))
    return rows.detach().real.flatten()[:: rows.numel() // _MOST_NUMBERS + 1].cpu().double()
