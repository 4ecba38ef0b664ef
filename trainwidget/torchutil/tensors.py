"""Nested batches and states: tensors inside tuples, lists and mappings."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import compat
from .transfers import HostCopies


def map_leaves(change: Callable[[Any], Any], nest: Any) -> Any:
    """The same nest with each leaf changed."""
    if isinstance(nest, Tensor | PackedSequence):
        return change(nest)
    if isinstance(nest, tuple | list):
        items = [map_leaves(change, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if isinstance(nest, Mapping):
        changed = {key: map_leaves(change, item) for key, item in nest.items()}
        if type(nest) is dict or not hasattr(nest, "__setitem__"):
            return changed
        same_kind: Any = copy.copy(nest)  # such as a tokenizer's BatchEncoding
        for key, item in changed.items():
            same_kind[key] = item
        return same_kind
    return change(nest)


def tensors_in(nest: Any, *, in_objects: bool = False) -> Iterator[Tensor]:
    """``in_objects`` also looks at the attributes of a batch such as a dataclass or a graph."""
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, tuple | list | Mapping):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from tensors_in(item, in_objects=in_objects)
    elif in_objects:
        yield from tensors_in(attributes_of(nest))


def attributes_of(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def to_device(batch: Any, device: torch.device) -> Any:
    if type(batch) in (tuple, list):
        for item in batch:
            if type(item) is not Tensor or item.device != device:
                break
        else:
            return batch

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.tensor(leaf)
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device.type == "cuda")
        if hasattr(leaf, "to"):
            return leaf.to(device)
        if not (dataclasses.is_dataclass(leaf) or isinstance(leaf, SimpleNamespace)):
            return leaf
        moved = copy.copy(leaf)
        for name, value in attributes_of(leaf).items():
            if any(each.device != device for each in tensors_in(value, in_objects=True)):
                object.__setattr__(moved, name, to_device(value, device))  # it may be frozen
        return moved

    return map_leaves(move, batch)


def detached(nest: Any) -> Any:
    if type(nest) is Tensor:
        return nest.detach()
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, nest)


class Frozen(dict[str, Any]):
    """Weights that nothing writes to, so that snapshots can share them."""


@dataclasses.dataclass(frozen=True, eq=False)
class InMemory:
    """An object in a state, which copies share. A file has None in its place.

    ``needed_for`` names the state that a file would be incomplete for without it.
    """

    value: Any
    needed_for: str = ""


def copied(state: Any) -> Any:
    """A copy on the CPU. Tied tensors stay tied."""
    copies, host = dict[Any, Tensor](), HostCopies()

    def visit(item: Any) -> Any:
        if item is None or isinstance(item, str | int | float | Frozen | InMemory):
            return item
        if isinstance(item, Tensor):
            # A wrapper, such as a DTensor, has no address.
            dense = item.layout == torch.strided and item.data_ptr()
            key = (item.data_ptr(), item.shape, item.stride(), item.dtype) if dense else id(item)
            if key not in copies:
                copies[key] = host.of(item)
            return copies[key]
        if type(item) is dict:
            return {key: visit(value) for key, value in item.items()}
        if type(item) is OrderedDict:
            same_kind = copy.copy(item)  # a module's state has version numbers in an attribute
            same_kind.update(visit(dict(item)))
            return same_kind
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        return copy.deepcopy(item)

    whole = visit(state)
    host.finish()
    return whole


def is_overwritten(tensor: Tensor) -> bool:
    """True if a CUDA graph, as under ``mode="reduce-overhead"``, has reused its memory."""
    try:
        tensor.data_ptr()
    except RuntimeError as error:
        return "overwritten" in str(error)
    return False


def size_of(nest: Any) -> int:
    """The bytes in its tensors. A lazy tensor has none yet."""
    sized = (each for each in tensors_in(nest) if not torch.nn.parameter.is_lazy(each))
    return sum(part.numel() * part.element_size() for t in sized for part in compat.sparse_parts(t))


def dtype_of(model: torch.nn.Module) -> torch.dtype:
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    return next(floats, torch.get_default_dtype())
