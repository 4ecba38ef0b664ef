"""What a loss of the user's own is a mean over, which is its batch's weight in any further mean."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torchutil import compat
from ..torchutil.tensors import tensors_in
from .losses import FUNCTIONS, Number, facts_of, number

_UNSURE = (
    "The batches differ in shape, and what the loss is a mean over cannot be told. In means and in "
    "accumulation each counts as its number of samples, taken to be {} in this one. To be sure, "
    'give Trainer a forward that returns {{"loss": loss, "count": n}}.'
)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "ToCopy")


def denominators_behind(loss: Tensor) -> list[Number]:
    """What each of torch's loss functions in a loss has divided by, read from its graph."""
    found, pending, seen = [], [loss.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (denominator := compat.denominator_of(node)) is not None:
            found.append(number(denominator))
        elif node.name().partition("Backward")[0] in _ARITHMETIC:
            pending += [each for each, _ in node.next_functions]
    return found


class DenominatorWatch(TorchFunctionMode):
    """Finds those denominators where there is no graph. It costs each call of torch a little."""

    def __init__(self) -> None:
        self.found: list[Number] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and func in FUNCTIONS and result.ndim == 0:
            facts = facts_of(partial(func, **(kwargs or {})))
            if not facts.summed:
                self.found.append(facts.count(args[1], classes=facts.task == "classes"))
        return result


def samples_in(batch: Any, loaded: int | None) -> int:
    """How many samples the batch has.

    ``loaded`` is how many the loader took, of which its collate_fn may have dropped some.
    """
    if isinstance(graphs := getattr(batch, "num_graphs", None), int):
        return graphs
    shapes = [each.shape for each in tensors_in(batch, in_objects=True) if each.ndim]
    rows = {each[0] for each in shapes}
    if loaded and not (
        len(rows) == 1 and min(rows) < loaded and any(loaded not in s for s in shapes)
    ):
        return loaded
    return shapes[0][0] if shapes else _rows_in(batch)


def _rows_in(batch: Any) -> int:
    """How many samples a batch without tensors has, such as a list of texts."""
    columns = list(batch.values()) if isinstance(batch, dict) else batch
    if not isinstance(columns, list | tuple) or not columns:
        return 1
    return len(columns[0] if isinstance(columns[0], list | tuple) else columns)


class CountCheck:
    """Warns once if something that a loss could be a mean over is out of step with its count."""

    def __init__(self) -> None:
        self.warn: Callable[[str], None] | None = None
        self._first: dict[object, tuple[list[float], int]] = {}

    def check(self, kind: object, count: int, things: Any, denominators: list[Number]) -> None:
        if self.warn is None:
            return
        sizes = [each for each in denominators if not isinstance(each, Tensor)]
        sizes = sizes or [each.numel() for each in tensors_in(things, in_objects=True)]
        first, first_count = self._first.setdefault((id(kind), len(sizes)), (sizes, count))
        pairs = zip(sizes, first, strict=True)
        if any(now != then and now * first_count != then * count for now, then in pairs):
            warn, self.warn = self.warn, None
            warn(_UNSURE.format(count))
