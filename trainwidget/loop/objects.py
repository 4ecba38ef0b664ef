"""Saving the objects that were handed to us, so that they can be put back in place.

A saved value is a *node*. Plain data stands for a copy of itself. Any other node is a dict whose
``TAG`` is its kind, and whose ``key`` tells the object that it was taken from. What was there at
the start has its path as its key, so a resumed run finds the object that takes its place.
"""

import itertools
import uuid
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.epochs import EpochSetter
from ..torchutil.randomness import GENERATORS, generators_in, state_of, states_of
from ..torchutil.tensors import InMemory, is_overwritten
from ..torchutil.weights import Weights
from . import inspection
from .inspection import CONTAINERS, SCALARS, attributes_of, is_a
from .restoring import AS_TEXT, TAG, Node, Restorer, can_be_made, name_of

_AS_THEY_ARE = SCALARS | {torch.Size, torch.dtype, torch.device}
_NUMBER_TYPES = {float: np.float64, int: np.int64}
_MOST_MODULES = 16  # whose frozen weights are remembered


class _Known(dict[str, Any]):
    """Objects by their keys. ``keys_by_id`` is the reverse."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        super().__init__(objects)
        self.keys_by_id = {id(each): key for key, each in objects.items()}


class Objects:
    """Saves values and restores them, each object with its identity and its type.

    ``ignored`` objects are saved elsewhere, and those that ``opens`` declines must not be touched.
    A node only refers to either. Nodes hold live tensors: copy them before the next step.
    """

    def __init__(
        self, ignored: Iterable[object] = (), opens: Callable[[object], bool] = lambda value: True
    ) -> None:
        self.opens = opens
        # What was there at the start, by key.
        self.first = {f"({index})": each for index, each in enumerate(ignored)}
        self.ignored = set(map(id, self.first.values()))
        self._first_keys = {id(each): key for key, each in self.first.items()}
        # Only the last save's are remembered, so that snapshots keep no discarded object alive.
        self._latest: dict[str, _Known] = {}  # by whose state they are, or "" for those of ``save``
        self._new_keys = map(f"{uuid.uuid4().hex[:8]} {{}}".format, itertools.count())
        self._weights: dict[int, Weights] = {}
        self.unreadable: dict[str, str] = {}  # by name: a type within it that hides its state
        self.lost: list[str] = []  # the names that the last restore could not complete

    def adopt(self, values: Mapping[str, Any]) -> None:
        """Learn the objects that are there at the start. Any error comes again at ``save``."""
        for name, value in values.items():
            if id(value) not in self._first_keys:
                with suppress(Exception):
                    _Saver(self, name).node(value, name)

    def save(self, values: Mapping[str, Any]) -> dict[str, Node]:
        """A node for each value. An object that several of them hold is saved once."""
        saver, nodes = _Saver(self), {}
        for name, value in values.items():
            saver.name = name
            nodes[name] = saver.node(value)
        self._latest[""] = _Known(saver.saved)
        return nodes

    def restore(self, nodes: Mapping[str, Node], live: Mapping[str, Any]) -> dict[str, Any]:
        """Returns each name's value, which is another object if the name was bound anew."""
        values = {}
        with self._restorer("") as restorer:
            for name, node in nodes.items():
                restorer.name = name
                values[name] = restorer.value(node, live.get(name))
        return values

    def copy_of(self, value: Any) -> Node:
        """A node that is restored as new lists, dicts and tensors, never into the live ones."""
        return _Saver(self).node(value, as_copy=True)

    def state_of(self, value: Any, name: str) -> Node:
        """What an object says is its state. Optimizers and schedulers in it stay the live ones."""
        saver = _Saver(self, name)
        state = saver.own_state(value, None)
        self._latest[name] = _Known(saver.saved)
        return state

    def load_into(self, value: Any, state: Node, name: str) -> None:
        """Give the object a state from ``state_of``, through its own method."""
        with self._restorer(name) as restorer:
            restorer.load_own_state(value, state)

    @contextmanager
    def _restorer(self, name: str) -> Iterator[Restorer]:
        restorer = Restorer(ChainMap(self.first, *self._latest.values()), self.weights_of, name)
        yield restorer
        self._latest[name], self.lost = _Known(restorer.restored), restorer.lost

    def has_saved(self, value: object) -> bool:
        """Whether the last ``save`` has met it."""
        return "" in self._latest and id(value) in self._latest[""].keys_by_id

    def key_of(self, value: object, path: str | None) -> str:
        """The object's key. A new one takes ``path`` and joins ``first``, or else a fresh key."""
        if key := self._first_keys.get(id(value)):
            return key
        if path is None:
            known = (each.keys_by_id.get(id(value)) for each in self._latest.values())
            return next(filter(None, known), None) or next(self._new_keys)
        self._first_keys.pop(id(self.first.get(path)), None)
        self.first[path], self._first_keys[id(value)] = value, path
        return path

    def weights_of(self, module: nn.Module) -> Weights | None:
        """What saves a further network. None for a wrapper or a part of the model."""
        tensors = [*module.parameters(), *module.buffers()]
        if all(id(each) in self.ignored for each in tensors):
            return None
        if id(module) not in self._weights:
            self._weights = dict(list(self._weights.items())[-_MOST_MODULES:])
            self._weights[id(module)] = Weights(module)
            # One of the model's size is its average, which changes though it is frozen.
            count = sum(is_a(each, nn.Parameter) for each in self.first.values())
            self._weights[id(module)].frozen.are_shared = len(list(module.parameters())) != count
        return self._weights[id(module)]


class _Saver:
    """One pass over some values. A ``path`` is given only to learn the first objects."""

    def __init__(self, objects: Objects, name: str = "") -> None:
        self._objects, self.name = objects, name
        self.saved: dict[str, Any] = {}
        self._keys: dict[int, str] = {}

    def node(self, value: Any, path: str | None = None, *, as_copy: bool = False) -> Node:
        if type(value) in _AS_THEY_ARE:
            return value
        if is_a(value, Tensor) and not nn.parameter.is_lazy(value) and is_overwritten(value):
            return None  # the loop cannot read it either
        if inspection.is_scalar(value) and type(value.item()) in SCALARS:
            return {TAG: "number", "value": value.item(), "dtype": value.dtype.str}
        if is_a(value, Enum) and type(value.value) in SCALARS:
            kind = {"type": name_of(type(value)), "class": InMemory(type(value))}
            return {TAG: "enum", "value": value.value} | kind
        if type(value) in AS_TEXT.values():
            return {TAG: "text", "type": name_of(type(value)), "value": str(value)}
        if id(value) in self._keys:
            return {TAG: "alias", "key": self._keys[id(value)]}
        is_ignored = id(value) in self._objects.ignored
        if as_copy and not is_ignored and is_a(value, (Tensor, np.ndarray, *CONTAINERS)):
            return self._copy(value, path)
        key = self._keys[id(value)] = self._objects.key_of(value, path)
        self.saved[key] = value
        node = None if is_ignored else self._content(value, path, key, as_copy=False)
        return (node or self._reference(value, key)) | {"key": key}

    def _copy(self, value: Any, path: str | None) -> Node:
        if type(value) is Tensor and value.is_cpu:
            return value.detach()
        if type(value) in (list, tuple):
            return type(value)(self._each(enumerate(value), path, as_copy=True))
        if type(value) is dict and TAG not in value and set(map(type, value)) <= SCALARS:
            return self._by_name(value, path, as_copy=True)
        return self._content(value, path, None, as_copy=True) or self._reference(value, None)

    def _each(
        self, items: Iterable[tuple[Any, Any]], path: str | None, as_copy: bool = False
    ) -> list[Node]:
        return [self.node(x, _below(path, key), as_copy=as_copy) for key, x in list(items)]

    def _by_name(self, values: dict[Any, Any], path: str | None, as_copy: bool = False) -> Node:
        return dict(zip(values, self._each(values.items(), path, as_copy), strict=True))

    def _content(self, value: Any, path: str | None, key: str | None, *, as_copy: bool) -> Node:
        """A node with the object's content, or None if it can only be referred to."""
        if is_a(value, Tensor):
            return _tensor(value)
        if is_a(value, (np.ndarray, np.generic)):
            is_constant = key in self._objects.first and not value.flags.writeable
            return None if is_constant else self._array(value)
        if inspection.is_data_frame(value):
            return self._data_frame(value)
        if inspection.has_state(value):
            return self._stateful(value, path)
        is_open = inspection.is_plain_object(value) and self._objects.opens(value)
        if not (is_open or is_a(value, CONTAINERS)):
            return None
        node: Node = {TAG: "object", "type": name_of(type(value))}
        is_known = key in self._objects.first
        node["class"] = InMemory(type(value), self._needed(is_known or can_be_made(type(value))))
        if is_a(value, CONTAINERS):
            node |= self._items(value, path, as_copy)
        if own := attributes_of(value):
            node["attributes"] = self._by_name(own, path, as_copy)
        return node

    def _needed(self, is_found_again: bool) -> str:
        """The name whose state a file would lack, unless another process can find the object."""
        return "" if is_found_again else self.name.partition(" ")[2] or self.name

    def _reference(self, value: Any, key: str | None) -> Node:
        """A node that only points at the object. One that may hide a state is noted."""
        objects = self._objects
        is_left_alone = inspection.is_output(value) or not objects.opens(value)
        is_fixed = is_a(value, np.ndarray) or inspection.is_constant(value)
        if not (is_left_alone or is_fixed or id(value) in objects.ignored):
            objects.unreadable.setdefault(self.name, type(value).__name__)
        held = InMemory(value, self._needed(is_left_alone or key in objects.first))
        return {TAG: "reference", "type": name_of(type(value)), "object": held}

    def _items(self, value: Any, path: str | None, as_copy: bool) -> Node:
        if is_a(value, dict):
            keys = list(value)
            items = (
                (key if type(key) in SCALARS else i, dict.get(value, key))
                for i, key in enumerate(keys)
            )
            node: Node = {"keys": self._each(enumerate(keys), _below(path, "keys"))}
            if is_a(value, defaultdict):
                factory = value.default_factory
                node |= {"factory": InMemory(factory), "factory_name": name_of(factory)}
            return node | {"items": self._each(items, path, as_copy)}
        node = {"maxlen": value.maxlen} if is_a(value, deque) else {}
        types = set(map(type, value))
        if len(value) > 16 and len(types) == 1 and (dtype := _NUMBER_TYPES.get(types.pop())):
            with suppress(OverflowError):  # one tensor is copied much faster than a long list
                return node | {"items": torch.from_numpy(np.fromiter(value, dtype))}
        return node | {"items": self._each(enumerate(value), path, as_copy)}

    def _array(self, value: Any) -> Node:
        data = np.asarray(value)
        node = {TAG: "array", "shape": data.shape, "is_scalar": is_a(value, np.generic)}
        if is_a(value, np.ma.MaskedArray):
            node["mask"] = self._array(np.ma.getmaskarray(value))
        if data.dtype.hasobject:
            return node | {"items": self._each(enumerate(data.flat), None)}
        flat = np.require(data, requirements=["C", "W"]).reshape(-1).view(np.uint8)
        described = np.lib.format.dtype_to_descr(data.dtype)
        return node | {"dtype": described, "bytes": torch.from_numpy(flat)}

    def _data_frame(self, value: Any) -> Node:
        columns = [(str(x.dtype), self._array(x.to_numpy())) for _, x in value.items()]
        labels = [[self._array(axis.to_numpy()), list(axis.names)] for axis in value.axes]
        return {TAG: "data frame", "columns": columns, "labels": labels}

    def _stateful(self, value: Any, path: str | None) -> Node:
        node: Node = {TAG: "stateful", "type": name_of(type(value)), "object": InMemory(value)}
        node["state"] = self.own_state(value, path)
        if is_a(value, nn.Module):  # a metric, for one, keeps its sums outside its state_dict
            node["layers"] = {}
            for layer, each in value.named_modules():
                if id(each) not in self._objects.ignored:
                    node["layers"][layer] = self._by_name(attributes_of(each), _below(path, layer))
        return node

    def own_state(self, value: Any, path: str | None) -> Node:
        if inspection.is_loader(value):
            generators, epochs = states_of(generators_in(value)), EpochSetter(value).epochs()
            return {"generators": generators, "epochs": epochs}
        if is_a(value, GENERATORS):
            return state_of(value)
        if is_a(value, nn.Module):
            weights = self._objects.weights_of(value)
            return weights.of_model() if weights else None
        return self.node(value.state_dict(), _below(path, "state"), as_copy=True)


def _below(path: str | None, step: object) -> str | None:
    return f"{path}/{step}" if path else path


def _tensor(value: Tensor) -> Node:
    if value.is_meta or value.is_nested or nn.parameter.is_lazy(value):
        return None
    node = {TAG: "tensor", "values": value.detach(), "device": str(value.device)}
    is_trained = value.is_leaf and value.requires_grad
    return node | {"is_trained": is_trained, "is_parameter": is_a(value, nn.Parameter)}
