"""Putting values back from their nodes: in place, wherever others may hold the same object."""

from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..data.sources import Batches
from ..torchutil import compat
from ..torchutil.randomness import GENERATORS, set_state
from ..torchutil.tensors import copied
from ..torchutil.weights import Weights
from .values import SAME, SCALARS, SEQUENCES, SKIP, Node, attributes_of, is_equal

_MISSING = object()


class Decoder:
    """With ``only``, objects get their own states back, and of plain values just those named."""

    def __init__(
        self, weights_of: Callable[[nn.Module], Weights | None], only: Container[str] | None = None
    ) -> None:
        self._weights_of, self._only = weights_of, only
        self.lost: list[str] = []  # the names of what a file could not hold

    def variables(
        self, nodes: Mapping[str, Node], start: Mapping[str, Node], space: Mapping[str, Any]
    ) -> dict[str, Any]:
        """The variables that have to be bound anew."""
        bound = {}
        for name, node in {**start, **nodes}.items():
            is_object = type(node) is tuple and node[0] == "object"
            if is_object or self._only is None or name in self._only:
                live = space.get(name, _MISSING)
                if (value := self._value(name, node, start.get(name), live)) is not live:
                    bound[name] = value
        return bound

    def _value(self, name: str, node: Node, start: Node, live: Any) -> Any:
        node = start if node == SAME else node
        if type(node) is not tuple:
            return node
        begun = start[1:] if type(start) is tuple and start[0] == node[0] else (None, None)
        match node:
            case "object", held, attributes, own:
                if (value := held.value if held else live) is _MISSING or type(value) in SCALARS:
                    self.lost += [name] * (own is not None or bool(attributes))
                    return live
                self.load_own(value, own)
                if attributes is not None:
                    self._attributes(value, attributes, begun[1] or {})
                return value
            case "tensor", values, device:
                device = live.device if isinstance(live, Tensor) else device
                # Never in place: the live one may be a view of the data.
                return live if is_equal(live, values) else values.to(device, copy=True)
            case "array", values, is_scalar:
                return values.numpy()[()] if is_scalar else values.numpy().copy()
            case "numbers", values, kind:
                return _refilled(live, SEQUENCES[kind](values.tolist()))
            case "long", held:
                self.lost += [name] * (held is None)
                return _refilled(live, type(held.value)(held.value)) if held else live
            case "dict", items:
                now, then = live if isinstance(live, dict) else {}, begun[0] or {}
                filled = {
                    key: self._value(name, item, then.get(key), now.get(key, _MISSING))
                    for key, item in items.items()
                }
                return _refilled(live, {k: x for k, x in filled.items() if x is not _MISSING})
            case kind, items:
                now = dict(enumerate(live if type(live) is SEQUENCES[kind] else ()))
                then = dict(enumerate(begun[0] or ()))
                values = [
                    self._value(name, item, then.get(i), now.get(i, _MISSING))
                    for i, item in enumerate(items)
                ]
                whole = all(each is not _MISSING for each in values)
                return _refilled(live, SEQUENCES[kind](values)) if whole else live
        assert node == SKIP
        return live

    def _attributes(self, owner: Any, nodes: Mapping[str, Node], start: Mapping[str, Node]) -> None:
        # What a model counts is never the loop's own memory.
        decoder = Decoder(self._weights_of) if isinstance(owner, nn.Module) else self
        space, own = attributes_of(owner), getattr(compat.uncompiled(owner), "__dict__", {})
        bound = decoder.variables(nodes, start, space)
        own.update({name: x for name, x in bound.items() if name in own or name not in space})
        for name in space.keys() - nodes.keys() - start.keys() if decoder._only is None else ():  # noqa: SLF001
            if type(space[name]) in (*SCALARS, Tensor, list):
                del own[name]

    def load_own(self, value: Any, own: Any) -> None:
        if own is None:
            return
        if isinstance(value, DataLoader):
            for generator, state in zip(Batches(value).generators, own, strict=False):
                set_state(generator, state)
        elif isinstance(value, GENERATORS):
            set_state(value, own)
        elif not isinstance(value, nn.Module):
            value.load_state_dict(copied(own))
        elif weights := self._weights_of(value):
            weights.load_model(own)


def _refilled(live: Any, items: Any) -> Any:
    if type(items) is tuple or not isinstance(live, type(items)):
        return items
    if isinstance(live, dict):  # one key at a time suits any subclass
        for key in live.keys() - items.keys():
            del live[key]
        for key, item in items.items():
            if live.get(key, _MISSING) is not item:
                live[key] = item
    else:
        live.clear()
        (live.extend if isinstance(live, list | deque) else live.update)(items)
    return live


def own_states(node: Node) -> Iterator[tuple[Any, Any]]:
    """Each object in a nest of nodes that has a state of its own, with that state."""
    match node:
        case "object", held, attributes, own:
            yield from [(held.value, own)] if held and own is not None else []
            yield from own_states(attributes)
        case dict() | list() | tuple():
            for each in node.values() if isinstance(node, dict) else node:
                yield from own_states(each)
