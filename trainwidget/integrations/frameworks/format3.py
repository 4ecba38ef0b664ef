"""Reading a framework's state from a folder of format 3.

That has the framework's objects as nested nodes, with only what had changed since the first step.
A number or a text stands for itself, and any other node is a tuple that begins with its kind.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from ...loop.format3 import attributes_in, is_whole
from ...torchutil.tensors import copied

_SAME = ("same",)


def node_at(node: Any, path: str) -> Any:
    for name in filter(None, path.split(".")):
        node = attributes_in(node).get(name, _SAME)
    return node


def value_of(node: Any, start: Any = None) -> Any:
    """An object's attributes are laid over ``start``, if that is a dict with the same names."""
    match node:
        case "tensor", values, _:
            return values
        case "array", values, is_scalar:
            return values.item() if is_scalar else values.numpy()
        case "numbers", values, _:
            return values.tolist()
        case "dict", items:
            return {key: value_of(x, (start or {}).get(key)) for key, x in items.items()}
        case "list" | "tuple" as kind, items:
            then = dict(enumerate(start or ()))
            values = [value_of(each, then.get(index)) for index, each in enumerate(items)]
            return values if kind == "list" else tuple(values)
        case "object", _, _, _ if isinstance(start, dict):
            return {name: value_of(node_at(node, name), each) for name, each in start.items()}
    return start if type(node) is tuple else node


def values_at(node: Any, paths: Iterable[str], start: Mapping[str, Any]) -> dict[str, Any]:
    """``start`` with those of the paths that have changed."""
    nodes = {path: node_at(node, path) for path in paths}
    return {**start, **{p: value_of(x, start.get(p)) for p, x in nodes.items() if is_whole(x)}}


def items_of(node: Any) -> Any:
    """Of a list or a dict that has changed."""
    return node[1] if is_whole(node) else ()


def load_own(live: Any, node: Any) -> None:
    """Give a scheduler or a network the state that it had saved by its own method."""
    match node:
        case "object", _, _, dict(own):
            live.load_state_dict(copied(own))


class UsersAttributes:
    """Format 3 kept the attributes of the user's callbacks, whether or not they were listed."""

    def __init__(self) -> None:
        self._start: dict[tuple[int, str], Any] = {}

    def load(self, callback: Any, node: Any) -> None:
        for name, each in attributes_in(node).items():
            if is_whole(each):
                self._start.setdefault((id(callback), name), copied(vars(callback).get(name)))
        for (owner, name), start in self._start.items():
            if owner == id(callback):
                value, live = copied(value_of(node_at(node, name), start)), vars(callback).get(name)
                if isinstance(live, list) and isinstance(value, list):
                    live[:] = value
                elif isinstance(live, dict) and isinstance(value, dict):
                    live.clear()
                    live.update(value)
                else:
                    vars(callback)[name] = value
