"""Reading the attributes and variables in a folder of format 3.

It has only what had changed since the start, so each of its nodes is laid over the present
format's node of the start. A number or a text stands for itself, and any other node is a tuple that
begins with its kind.
"""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

from torch import Tensor

from .inspection import attributes_of, is_a
from .objects import Objects
from .restoring import TAG, Node, name_of

_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple, "set": set, "deque": deque}


def attributes(
    old: Mapping[str, Any], start: Mapping[str, Node], layers: Container[str]
) -> dict[str, Node]:
    """The model's attributes by their paths."""
    nodes: dict[str, Node] = {}
    for name, each in old.items():
        if name in layers and attributes_in(each):
            own = {f"{name}.{key}": x for key, x in attributes_in(each).items()}
            nodes |= attributes(own, start, layers)
        elif name not in layers and (name in start or is_whole(each)):
            nodes[name] = upgraded(each, start.get(name))
    return nodes


def attributes_in(old: Any) -> dict[str, Any]:
    """The nodes of an object's changed attributes. Any other node has none."""
    is_object = type(old) is tuple and old[0] == "object"
    return old[2] if is_object and old[2] else {}


def is_whole(old: Any) -> bool:
    """False for what the file could not hold, or holds only the changes of."""
    return type(old) is not tuple or old[0] not in ("object", "long", "skip", "same")


def upgraded(old: Any, start: Node, *, in_place: bool = False) -> Node:
    """``in_place`` is for a tensor or an array that is known not to have been bound anew."""
    if type(old) is not tuple:
        return old
    begun = start if type(start) is dict and TAG in start else {}
    key = {"key": begun["key"]} if in_place and "key" in begun else {}
    match old:
        case "tensor", values, device:
            flags = {"is_trained": False, "is_parameter": False}
            return {TAG: "tensor", "values": values, "device": device} | flags | key
        case "array", values, is_scalar:
            array = values.numpy()
            return Objects().copy_of(array[()] if is_scalar else array) | key
        case "numbers", values, kind:
            return _container(kind, begun) | {"items": values}
        case "dict", items:
            then = dict(zip(begun.get("keys", ()), _items(begun), strict=False))
            nodes = [upgraded(x, then.get(name), in_place=in_place) for name, x in items.items()]
            return _container("dict", begun) | {"keys": list(items), "items": nodes}
        case kind, list(items):
            # One that keeps its length is taken to keep its objects, as a list of averages does.
            then, is_fixed = dict(enumerate(_items(begun))), len(items) == len(_items(begun))
            nodes = [upgraded(x, then.get(i), in_place=is_fixed) for i, x in enumerate(items)]
            return _container(kind, begun) | {"items": nodes}
        case "object", _, _, own if begun.get(TAG) == "stateful":
            return begun if own is None else begun | {"state": own}
        case "object", _, dict(changed), _ if begun.get(TAG) == "object":
            then = begun.get("attributes", {})
            now = {name: upgraded(each, then.get(name)) for name, each in changed.items()}
            return begun | {"attributes": then | now}
    return start


def _container(kind: str, start: Node) -> Node:
    is_alike = start.get(TAG) == "object" and ("keys" in start) == (kind == "dict")
    return start if is_alike else {TAG: "object", "type": name_of(_CONTAINERS[kind])}


def _items(node: Node) -> list[Node]:
    items = node.get("items", [])
    return items.tolist() if isinstance(items, Tensor) else items


def own_states(old: Any, live: Any) -> Iterator[tuple[Any, Any]]:
    """Each object within ``live`` that has saved a state of its own, with that state."""
    match old:
        case "object", _, changed, own:
            if own is not None:
                yield live, own
            now = attributes_of(live)
            for name, each in (changed or {}).items():
                yield from own_states(each, now.get(name))
        case "dict", items if is_a(live, dict):
            for name, each in items.items():
                yield from own_states(each, live.get(name))
        case _, list(items) if is_a(live, (list, tuple, deque)):
            for each, item in zip(items, live, strict=False):
                yield from own_states(each, item)
