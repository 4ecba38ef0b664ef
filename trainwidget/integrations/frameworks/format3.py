"""Reading a framework's state from a folder of format 3.

That has the framework's objects as nested nodes, with only what had changed since the first step.
A number or a text stands for itself, and any other node is a tuple that begins with its kind.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ...loop.format3 import attributes_in, is_whole
from ...loop.inspection import has_users_class
from ...torchutil.tensors import copied

_SAME = ("same",)  # the node of what has not changed


def node_at(node: Any, path: str) -> Any:
    """The node of the attribute at that dotted path."""
    for name in filter(None, path.split(".")):
        node = attributes_in(node).get(name, _SAME)
    return node


def value_of(node: Any, start: Any = None) -> Any:
    """The node as plain data. What it lacks comes from ``start``, which has objects as dicts."""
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
    """The values in ``start``, updated with those at the dotted paths that have changed."""
    nodes = {path: node_at(node, path) for path in paths}
    return {**start, **{p: value_of(x, start.get(p)) for p, x in nodes.items() if is_whole(x)}}


def items_of(node: Any) -> Any:
    """The nodes within a list or a dict. There are none if it has not changed."""
    return node[1] if type(node) is tuple and is_whole(node) else ()


def load_own(live: Any, node: Any) -> None:
    """Give a scheduler or a network the state that it had saved by its own method."""
    match node:
        case "object", _, _, dict(own):
            live.load_state_dict(copied(own))


class Upgrader:
    """Turns the old variables into a present state. Make it before ``state`` has loaded any."""

    def __init__(self, state: Any) -> None:
        self._state, self._start = state, copied(state.state_dict())
        self._attributes: dict[int, dict[str, Any]] = {}  # of each callback, before any load

    def _callbacks(self, node: Any) -> Iterator[tuple[str, Any, Any]]:
        """Each callback's name, the callback, and its node in that node of their list."""
        nodes = iter(items_of(node))
        for name, callback in self._state.callbacks.items():
            yield name, callback, next(nodes, _SAME)

    def _load_attributes(self, callback: Any, node: Any) -> None:
        """Format 3 kept those of the user's callbacks, whether or not ``state=`` listed them."""
        if not has_users_class(callback):
            return
        start = self._attributes.setdefault(id(callback), {})
        for name, each in attributes_in(node).items():
            if is_whole(each):
                start.setdefault(name, copied(vars(callback).get(name)))
        for name, first in start.items():
            value, live = copied(value_of(node_at(node, name), first)), vars(callback).get(name)
            if isinstance(live, list) and isinstance(value, list):
                live[:] = value
            elif isinstance(live, dict) and isinstance(value, dict):
                live.clear()
                live.update(value)
            else:
                vars(callback)[name] = value
