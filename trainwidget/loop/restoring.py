"""Putting values back from the nodes of ``objects.py``. What has not changed is not written.

An object that is gone is made anew. A file names its class and never holds code, so only
containers and the user's own classes are made that way, and without calling their ``__init__``.
"""

import datetime
from argparse import Namespace
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from itertools import takewhile
from operator import is_
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.epochs import EpochSetter
from ..data.sources import Batches
from ..torchutil.randomness import GENERATORS, generators_in, set_state, set_states
from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from .inspection import CONTAINERS, attributes_of, dict_of, is_a, is_loader, is_users, slots_of

Node = Any
TAG = "trainwidget"


def name_of(kind: Any) -> str:
    return f"{getattr(kind, '__module__', '')} {getattr(kind, '__qualname__', '')}"


AS_TEXT: dict[str, Any] = {name_of(x): x for x in (datetime.datetime, datetime.date, type(Path()))}
_FACTORIES = {name_of(each): each for each in (int, float, str, bool, *CONTAINERS)}


def can_be_made(kind: type) -> bool:
    """True if a file may have us make an instance of that class."""
    is_container = issubclass(kind, (*CONTAINERS, UserDict, SimpleNamespace, Namespace, Enum))
    return is_container or is_users(kind.__module__)


class Restorer:
    """One pass over some nodes. A node goes into the ``known`` object with its key, if any.

    Each also comes with ``live``, the value that is in its place now, which stays if the node
    cannot be restored. ``name``, of the variable that it is in, is then added to ``lost``.
    """

    def __init__(
        self,
        known: Mapping[str, Any],
        weights_of: Callable[[nn.Module], Weights | None],
        name: str,
    ) -> None:
        self._known, self._weights_of, self.name = known, weights_of, name
        self.restored: dict[str, Any] = {}
        self.lost: list[str] = []
        self._classes: dict[str, type] = {}

    def value(self, node: Node, live: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(self._items(node, live))
        if type(node) is not dict:
            return copied(node)
        if TAG not in node:
            now = live if is_a(live, dict) else {}
            return {key: self.value(each, now.get(key)) for key, each in node.items()}
        known = self._known.get(key := node.get("key", ""))
        match node[TAG]:
            case "number":
                return np.dtype(node["dtype"]).type(node["value"])
            case "text":
                kind = AS_TEXT.get(node["type"], Path)
                return getattr(kind, "fromisoformat", kind)(node["value"])
            case "enum":
                kind = self._class_of(node)
                return kind(node["value"]) if kind and issubclass(kind, Enum) else self._lose(live)
            case "alias":
                return self.restored.get(key, live if known is None else known)
            case "tensor":
                value = _tensor(node, known)
            case "array":
                value = self._array(node, known)
            case "data frame":
                value = self._data_frame(node, known)
            case "object":
                value = self._object(node, known, live)
            case _:
                value = self._referred_to(node, known, live)
        return self._remember(node, value)

    def _remember(self, node: Node, value: Any) -> Any:
        if "key" in node:
            self.restored[node["key"]] = value
        return value

    def _lose(self, live: Any) -> Any:
        if self.name not in self.lost:
            self.lost.append(self.name)
        return live

    def _items(self, nodes: Any, live: Any) -> list[Any]:
        if isinstance(nodes, Tensor):
            return nodes.tolist()
        now = dict(enumerate(live if is_a(live, (list, tuple, deque)) else ()))
        return [self.value(each, now.get(index)) for index, each in enumerate(nodes)]

    # Objects.

    def _referred_to(self, node: Node, known: Any, live: Any) -> Any:
        held = node.get("object")  # a file has none
        candidates = (held and held.value, known, live)
        value = next((x for x in candidates if name_of(type(x)) == node["type"]), None)
        if value is None:
            return self._lose(live)
        if node[TAG] == "stateful":
            self.load_own_state(self._remember(node, value), node["state"])
            layers = dict(value.named_modules()) if "layers" in node else {}
            for path, attributes in node.get("layers", {}).items():
                if path in layers:
                    self._attributes(layers[path], attributes)
        return value

    def load_own_state(self, value: Any, state: Node) -> None:
        if state is None:
            return
        if is_loader(value) and isinstance(state, dict):
            set_states(generators_in(value), state["generators"])
            EpochSetter(value).restore(state["epochs"])
        elif is_loader(value):  # an earlier folder has only its own generator and its samplers'
            for generator, own in zip(Batches(value).generators, state, strict=False):
                set_state(generator, own)
        elif is_a(value, GENERATORS):
            set_state(value, state)
        elif not is_a(value, nn.Module):
            value.load_state_dict(self.value(state, value.state_dict()))
        elif weights := self._weights_of(value):
            weights.load_model(state)

    def _object(self, node: Node, known: Any, live: Any) -> Any:
        value = known if name_of(type(known)) == node["type"] else None
        kind = self._class_of(node) if value is None else type(value)
        if kind is None:
            if name_of(type(live)) != node["type"]:
                return self._lose(live)
            value, kind = live, type(live)
        if issubclass(kind, tuple):
            items = self._items(node["items"], live)
            if value is None or len(items) != len(value) or not all(map(_same, items, value)):
                is_structure = hasattr(kind, "n_fields")  # as torch.max returns
                value = kind(items) if is_structure else tuple.__new__(kind, items)
        else:
            value = self._remember(node, self._blank(kind, node, live) if value is None else value)
            if "keys" in node:
                self._fill_dict(value, node, live)
            elif "items" in node:
                _fill(value, self._items(node["items"], live))
        self._attributes(value, node.get("attributes", {}), live)
        return value

    def _class_of(self, node: Node) -> Any:
        """A class that a file names is looked up among those that exist, and never imported."""
        if held := node.get("class"):
            return held.value
        if not self._classes:
            pending: list[Any] = [object]
            for kind in pending:  # in the order of their definition, so a cell's latest counts
                subclasses: list[type] = type.__subclasses__(kind)
                pending += [each for each in subclasses if each.__base__ is kind]
            self._classes = {name_of(each): each for each in pending}
        found = self._classes.get(node["type"])
        return found if found and can_be_made(found) else None

    def _blank(self, kind: Any, node: Node, live: Any) -> Any:
        bases = (OrderedDict, defaultdict, *CONTAINERS, SimpleNamespace, object)
        base: Any = next(each for each in bases if issubclass(kind, each))
        value = base.__new__(kind)
        if base is deque:
            deque.__init__(value, maxlen=node.get("maxlen"))
        elif base is defaultdict:
            factory = node["factory"].value if node["factory"] else _factory_of(node, live)
            value.default_factory = factory
            if factory is None and node["factory_name"] != name_of(None):
                self._lose(live)
        return value

    def _fill_dict(self, value: Any, node: Node, live: Any) -> None:
        base: Any = OrderedDict if is_a(value, OrderedDict) else dict
        keys, items = self._items(node["keys"], None), []
        for key, each in zip(keys, node["items"], strict=True):
            now = dict.get(live, key) if is_a(live, dict) else None
            if now is None and _lacks_its_factory(each) and getattr(value, "default_factory", None):
                now = value.default_factory()
            items.append(self.value(each, now))
        present = list(base.keys(value))
        in_order = len(list(takewhile(bool, map(_same, present, keys))))
        for key in present[in_order:]:  # from where the order differs
            base.__delitem__(value, key)
        for key, item in zip(keys, items, strict=True):
            if not (base.__contains__(value, key) and _same(dict.get(value, key), item)):
                base.__setitem__(value, key, item)

    def _attributes(self, owner: Any, nodes: Mapping[str, Node], live: Any = None) -> None:
        own, slots, present = dict_of(owner), slots_of(type(owner)), attributes_of(owner)
        now = attributes_of(live) | present
        for name in present.keys() - nodes.keys():
            if name in slots:
                slots[name].__delete__(owner)
            else:
                own.pop(name, None)
        for name, node in nodes.items():
            value = self.value(node, now.get(name))
            if name in present and _same(present[name], value):
                continue
            if name in slots:
                slots[name].__set__(owner, value)
            else:
                own[name] = value

    # Arrays.

    def _array(self, node: Node, known: Any = None) -> Any:
        if "items" in node:
            saved = np.fromiter(self._items(node["items"], None), object, len(node["items"]))
        else:
            saved = node["bytes"].numpy().view(np.lib.format.descr_to_dtype(node["dtype"]))
        saved = saved.reshape(node["shape"])
        mask = self._array(node["mask"]) if "mask" in node else None
        if node["is_scalar"]:
            return saved[()]
        if not is_a(known, np.ndarray) or (known.shape, known.dtype) != (saved.shape, saved.dtype):
            return saved.copy() if mask is None else np.ma.array(saved, mask=mask, copy=True)
        if (data := np.asarray(known)).tobytes() != saved.tobytes():
            np.copyto(data, saved)
        if mask is not None and not np.array_equal(np.ma.getmaskarray(known), mask):
            known.mask = mask
        return known

    def _data_frame(self, node: Node, known: Any) -> Any:
        import pandas as pd

        index, labels = (pd.Index(self._array(x).tolist()) for x, _ in node["labels"])
        columns = [pd.Series(self._array(x), index).astype(dtype) for dtype, x in node["columns"]]
        frame = known if is_a(known, pd.DataFrame) else pd.DataFrame()
        present = [each for _, each in frame.items()]
        is_same = frame.columns.equals(labels) and frame.index.equals(index)
        if not (is_same and all(map(pd.Series.equals, present, columns))):
            for label in frame.columns.unique():
                del frame[label]
            frame.index, frame.columns = index, []
            for place, column in enumerate(columns):
                frame.insert(place, place, column)
            frame.columns = labels
            frame.index.names, frame.columns.names = (names for _, names in node["labels"])
        return frame


def _tensor(node: Node, known: Any) -> Tensor:
    saved: Tensor = node["values"]
    if not is_a(known, Tensor) or (known.shape, known.dtype) != (saved.shape, saved.dtype):
        is_here = torch.device(node["device"]).type == "cpu" or torch.accelerator.is_available()
        made = saved.to(node["device"] if is_here else "cpu", copy=True)
        if node["is_parameter"]:
            return nn.Parameter(made, node["is_trained"])
        return made.requires_grad_(node["is_trained"])
    live: Tensor = known
    is_dense = live.layout == torch.strided
    if not (is_dense and (0 in live.stride() or torch.equal(live.detach().cpu(), saved.cpu()))):
        with torch.inference_mode(live.is_inference()), torch.no_grad():
            live.copy_(saved)
    return live


def _same(one: Any, other: Any) -> bool:
    is_value = type(one) is type(other) and type(one) in (int, float, str, bytes)
    return one is other or (is_value and one == other)


def _fill(value: Any, items: list[Any]) -> None:
    """Give a list, a deque or a set those items, without calling a subclass's methods."""
    if len(value) == len(items) and all(map(is_, value, items)):
        return
    if is_a(value, list):
        list.__setitem__(value, slice(None), items)
    elif is_a(value, deque):
        deque.clear(value)
        deque.extend(value, items)
    else:
        set.intersection_update(value, items)
        set.update(value, items)


def _lacks_its_factory(node: Node) -> bool:
    """A file cannot hold a lambda, but the ``defaultdict`` around this one makes its like."""
    is_stored = type(node) is dict and TAG in node and node.get("factory", True) is None
    return is_stored and node["factory_name"] not in _FACTORIES


def _factory_of(node: Node, live: Any) -> Any:
    like = live.default_factory if is_a(live, defaultdict) else None
    return _FACTORIES.get(node["factory_name"], like)
