"""Python values as plain data, for the state that has no ``state_dict``.

A number or a text stands for itself. Any other node is a tuple that begins with its kind. An
object's node has the object, which only this process can use, its attributes and its own state.
"""

import argparse
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ..data.sources import Batches
from ..torchutil import compat
from ..torchutil.randomness import GENERATORS, state_of
from ..torchutil.tensors import InMemory
from ..torchutil.weights import Weights

Node = Any
SKIP, SAME = ("skip",), ("same",)  # out of reach; as it was at the start
SCALARS = frozenset({type(None), bool, int, float, str})
SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}
_NUMBER_TYPES = {float: np.float64, int: np.int64}
# More than this in one variable is data, not state.
_MOST_BYTES, _MOST_ITEMS, _MOST_DEPTH, _BYTES_A_NODE = 8 * 2**20, 1000, 24, 256
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))


@cache
def is_users(module: str) -> bool:
    """A cell or a script is ``__main__``, whichever library has launched it."""
    if module == "__main__" or not (file := getattr(sys.modules.get(module), "__file__", None)):
        return module not in sys.stdlib_module_names
    return not (file.startswith(_LIBRARIES) or "-packages" in file)


def has_state(value: object) -> bool:
    return hasattr(type(value), "load_state_dict") and hasattr(type(value), "state_dict")


def attributes_of(value: object) -> Mapping[str, Any]:
    if not isinstance(value, nn.Module):
        return getattr(value, "__dict__", {})
    module = compat.uncompiled(value)
    own = {name: x for name, x in vars(module).items() if name not in compat.MODULES_OWN}
    return own | dict(module.named_children())


class Encoder:
    """One look at some values. The nodes refer to live tensors.

    It opens the user's objects, and those that ``opens`` accepts. ``ignored`` ones are saved
    elsewhere, or must not go back. Without ``weights_of`` it leaves out objects' own states.
    """

    def __init__(
        self,
        weights_of: Callable[[nn.Module], Weights | None] | None,
        ignored: Iterable[object] = (),
        opens: Callable[[object], bool] = lambda value: False,
        weight_names: Iterable[str] = (),
    ) -> None:
        self._weights_of, self._opens, self._weight_names = weights_of, opens, set(weight_names)
        self._seen, self._room = set(map(id, ignored)), 0
        self.functions: list[Any] = []  # that were met, and may have variables of their own

    def variables(self, space: Mapping[str, Any], depth: int = 0) -> dict[str, Node]:
        nodes, outer = {}, self._room
        for name, value in list(space.items()):
            self._room = _MOST_BYTES
            node = self._node(value, depth + 1)
            nodes[name] = node if self._room >= 0 else SKIP
        self._room = outer
        return nodes

    def _node(self, value: Any, depth: int) -> Node:
        self._room -= _BYTES_A_NODE
        if type(value) in SCALARS:
            return value
        if depth > _MOST_DEPTH or self._room < 0:
            return SKIP
        if id(value) in self._seen:
            return "object", InMemory(value), None, None
        if isinstance(value, Tensor | np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, dict):
            return self._mapping(value, depth)
        if type(value) in SEQUENCES.values():
            return self._sequence(value, depth)
        return self._object(value, depth)

    def _array(self, value: Any) -> Node:
        if type(value) is Tensor and not (value.is_leaf and value.requires_grad):
            if value.layout == torch.strided and not (value.is_meta or value.is_nested):
                self._room -= value.nbytes
                return "tensor", value.detach(), str(value.device)
        elif not isinstance(value, Tensor) and value.dtype.kind in "biuf":
            self._room -= value.nbytes
            if self._room >= 0:
                return "array", torch.from_numpy(np.array(value)), isinstance(value, np.generic)
        return SKIP

    def _mapping(self, value: dict[Any, Any], depth: int) -> Node:
        if value and value.keys() <= self._weight_names:
            self._room = sys.maxsize  # as early stopping keeps its best weights
        elif len(value) > _MOST_ITEMS:
            return "long", InMemory(dict(value))
        if not set(map(type, value)) <= SCALARS:
            return SKIP
        return "dict", {key: self._node(item, depth + 1) for key, item in list(value.items())}

    def _sequence(self, value: Any, depth: int) -> Node:
        kind, types = type(value).__name__, set(map(type, value))
        if len(value) > 16 and len(types) == 1 and (dtype := _NUMBER_TYPES.get(types.pop())):
            with suppress(OverflowError):
                return "numbers", torch.from_numpy(np.fromiter(value, dtype)), kind
        if len(value) > _MOST_ITEMS:
            return "long", InMemory(type(value)(value))
        return kind, [self._node(item, depth + 1) for item in list(value)]

    def _object(self, value: Any, depth: int) -> Node:
        opens = isinstance(value, nn.Module | SimpleNamespace | argparse.Namespace)
        opens, kind = opens or self._opens(value), type(value)
        stateful = isinstance(value, (nn.Module, DataLoader, *GENERATORS)) or (
            has_state(value) and not opens and not isinstance(value, Iterable)
        )
        if is_users(kind.__module__) and not isinstance(value, Dataset | Sampler):
            opens = opens or not stateful
            self.functions += [each for base in kind.__mro__ for each in vars(base).values()]
        elif not (opens or stateful or callable(value)):
            return SKIP
        self._seen.add(id(value))
        self.functions.append(value)
        own = self.own_state(value) if stateful else None
        attributes = self.variables(attributes_of(value), depth) if opens else None
        return "object", InMemory(value), attributes, own

    def own_state(self, value: Any) -> Any:
        if self._weights_of is None:
            return None
        if isinstance(value, DataLoader):
            return list(map(state_of, Batches(value).generators)) or None
        if isinstance(value, nn.Module):
            return (weights := self._weights_of(value)) and weights.of_model()
        return state_of(value) if isinstance(value, GENERATORS) else value.state_dict()


def changes(nodes: Mapping[str, Node], start: Mapping[str, Node]) -> dict[str, Node]:
    """Constants are left out: they may be data or secrets, and a resume may bring new ones."""
    changed = {n: _change(node, start[n]) if n in start else node for n, node in nodes.items()}
    return {name: node for name, node in changed.items() if node is not SAME}


def _change(node: Node, start: Node) -> Node:
    if type(node) is not tuple or type(start) is not tuple or node[0] != start[0]:
        return SAME if type(node) is type(start) is not tuple and node == start else node
    match node:
        case "object", held, attributes, own:
            attributes = attributes and changes(attributes, start[2] or {})
            is_same = held.value is start[1].value and not attributes and own is None
            return SAME if is_same else ("object", held, attributes, own)
        case "dict", items:
            changed = changes(items, start[1])
            is_same = not changed and items.keys() == start[1].keys()
            return SAME if is_same else ("dict", dict.fromkeys(items, SAME) | changed)
        case "long", held:
            then = start[1].value
            is_same = list(map(id, held.value)) == list(map(id, then))
            return SAME if is_same and not isinstance(then, dict) else node
        case _, Tensor() as values, _:
            return SAME if is_equal(values, start[1]) else node
        case kind, items if len(items) == len(start[1]):
            changed_items = list(map(_change, items, start[1]))
            return SAME if all(each is SAME for each in changed_items) else (kind, changed_items)
    return SAME if node is SKIP else node


def is_equal(live: Any, saved: Tensor) -> bool:
    alike = isinstance(live, Tensor) and (live.shape, live.dtype) == (saved.shape, saved.dtype)
    return alike and live.layout == saved.layout and torch.equal(live.cpu(), saved.cpu())
