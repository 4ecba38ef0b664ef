"""Measuring autograd graphs, and finding the attributes of a model that keep them alive."""

from collections import deque
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from . import compat
from .tensors import map_leaves, tensors_in


def graph_nodes(tensors: Iterable[Tensor], seen: set[Any] | None = None) -> list[Any]:
    """The autograd nodes behind these tensors. It skips those in ``seen``, and adds the others."""
    nodes, seen = [], set() if seen is None else seen
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes.append(node)
            pending += [each for each, _ in node.next_functions]
    return nodes


def count_nodes(tensors: Iterable[Tensor], seen: set[Any]) -> int:
    return len(graph_nodes(tensors, seen))


def holders(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str, list[Tensor]]]:
    """Each attribute that holds a graph: its path, the dict and key it is under, its tensors."""
    for path, module in model.named_modules(prefix="model"):
        own, buffers = vars(module), compat.buffer_slots(module)
        slots = [(own, key) for key in set(own) - compat.MODULES_OWN]
        slots += [(buffers, key) for key, _ in buffers.items()]
        for home, key in sorted(slots, key=itemgetter(1)):
            value = list(home[key]) if isinstance(home[key], deque) else home[key]
            if held := [tensor for tensor in tensors_in(value) if tensor.grad_fn is not None]:
                yield f"{path}.{key}", home, key, held


def detach_held(model: nn.Module) -> None:
    """Detach every tensor that an attribute of the model holds, which frees its graph."""

    def cut(leaf: Any) -> Any:
        return leaf.detach() if isinstance(leaf, Tensor) and leaf.grad_fn is not None else leaf

    for _, home, key, _ in list(holders(model)):
        value = home[key]
        if isinstance(value, list | deque):  # in place: the user may hold it too
            items = map_leaves(cut, list(value))
            value.clear()
            value.extend(items)
        else:
            home[key] = map_leaves(cut, value)
