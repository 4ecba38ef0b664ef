"""Tensors from the forms in which people hold their data."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .tensors import tensors_in


def is_array(value: Any) -> bool:
    """A tensor, a NumPy array, or a pandas frame or series."""
    return isinstance(value, Tensor) or hasattr(value, "__array__")


def is_numbers(value: Any) -> bool:
    """A list of numbers, or of such lists."""
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, int | float | np.number | np.bool_)


def is_one_batch(inputs: Any) -> bool:
    """True if it has no rows to slice: a packed sequence, sparse tensor, graph or dataclass."""
    if isinstance(inputs, PackedSequence | SimpleNamespace):
        return True
    if isinstance(inputs, Mapping | tuple):
        return any(map(is_one_batch, inputs.values() if isinstance(inputs, Mapping) else inputs))
    if isinstance(inputs, Tensor):
        return inputs.layout != torch.strided or inputs.is_nested
    if hasattr(inputs, "edge_index") and hasattr(inputs, "to"):
        return True
    return (
        dataclasses.is_dataclass(inputs)
        and not hasattr(inputs, "__len__")
        and not hasattr(inputs, "__iter__")
    )


def as_tensors(name: str, value: Any, dtype: torch.dtype) -> Any:
    """Columns of samples as tensors, with doubles cut to the model's ``dtype``."""
    if isinstance(value, Mapping):
        return {key: as_tensors(f"{name}[{key!r}]", each, dtype) for key, each in value.items()}
    if isinstance(value, tuple):
        items = [as_tensors(f"{name}[{i}]", each, dtype) for i, each in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    tensor = value if isinstance(value, Tensor) else _from_array(name, value)
    if tensor.ndim == 0:
        raise ValueError(f"{name} is a single number. Give one row for each sample.")
    return in_models_type(tensor, dtype)


def in_models_type(leaf: Any, dtype: torch.dtype) -> Any:
    """Cast between doubles, which NumPy and Python make by default, and the model's type."""
    floats = isinstance(leaf, Tensor) and leaf.is_floating_point()
    return leaf.to(dtype) if floats and torch.float64 in (leaf.dtype, dtype) else leaf


def _from_array(name: str, value: Any) -> Tensor:
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":  # a frame that mixes bools and numbers
            array = array.astype(np.float64)
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} is not a regular array of numbers ({error}). Encode text as numbers, "
            "or use tw.train_classifier, which takes text labels."
        ) from None


def common_length(name: str, columns: Any) -> int:
    lengths = [len(tensor) for tensor in tensors_in(columns)]
    if len(set(lengths)) > 1:
        what = "X and y" if len(lengths) == 2 else "Its arrays"
        raise ValueError(
            f"{name}: {what} have different lengths, {' and '.join(map(str, lengths))}. "
            "Give each one row for each sample."
        )
    return lengths[0] if lengths else 0
