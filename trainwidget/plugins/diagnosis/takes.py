"""A take: what a loop did between a batch and ``backward()``, written down to be done again.

The model's calls and the operations around them are kept, so a loop needs to tell us neither its
loss nor the form of its batches.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...torchutil import compat
from ...torchutil.tensors import map_leaves, tensors_in
from .comparisons import Comparison

_MOST_CALLS, _SMALL = 5000, 2**16


@dataclass(frozen=True, eq=False)
class Result:
    """Stands for a tensor that an earlier call has made."""


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor from outside, such as a batch's inputs. A large one is shared, and may be spoilt."""

    tensor: Tensor
    edits: int
    needs_gradient: bool


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: Any
    leaves: list[Any]
    results: list[Result]


@dataclass
class Take:
    calls: list[Call]
    loss: Result
    autocast: tuple[str, torch.dtype] | None
    comparisons: list[Comparison] = field(default_factory=list)

    def given(self) -> list[Given]:
        return [x for call in self.calls for x in call.leaves if isinstance(x, Given)]

    def inputs(self) -> list[Given]:
        """What the model's layers were given from outside."""
        calls = [x for x in self.calls if isinstance(x.function, nn.Module)] or self.calls
        return [x for call in calls for x in call.leaves if isinstance(x, Given) and x.tensor.ndim]

    def is_intact(self) -> bool:
        return all(compat.edit_count([each.tensor]) == each.edits for each in self.given())

    def play(self, swapped: Mapping[Given, Tensor] | None = None) -> Tensor:
        """The loss, with the weights as they are now."""
        made: dict[Result | Given, Tensor] = {}

        def value(leaf: Any) -> Any:
            if isinstance(leaf, Given) and leaf not in made:
                tensor = (swapped or {}).get(leaf, leaf.tensor)
                made[leaf] = tensor.clone().requires_grad_(leaf.needs_gradient)
            return made[leaf] if isinstance(leaf, Result | Given) else leaf

        with torch.autocast(*self.autocast) if self.autocast else nullcontext():
            for call in self.calls:
                args, kwargs = map_leaves(value, call.arguments)
                returned = call.function(*args, **kwargs)
                made.update(zip(call.results, _made(call.function, args, returned), strict=False))
        return made[self.loss]


class Recorder:
    """It holds no graph, and of the loop's tensors only those that came from outside."""

    def __init__(self, parameters: set[int]) -> None:
        self._parameters, self._calls = parameters, list[Call]()
        self._results: dict[int, tuple[weakref.ref[Tensor], Result]] = {}
        self._variables: dict[Tensor, Given] = {}  # inputs that the loss is differentiated by
        self._autocast: tuple[str, torch.dtype] | None = None

    def _result_of(self, tensor: Tensor) -> Result | None:
        alive, result = self._results.get(id(tensor), (None, None))
        return result if alive and alive() is tensor else None

    def _given(self, tensor: Tensor) -> Given:
        """Each use is its own, so that an input can be changed and the same target left alone."""
        wants = tensor.is_leaf and tensor.requires_grad
        kept = tensor.detach().clone() if tensor.numel() <= _SMALL else tensor.detach()
        given = Given(kept, compat.edit_count([kept]), wants)
        return self._variables.setdefault(tensor, given) if wants else given

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._parameters or isinstance(tensor, nn.Parameter)

    def follows(self, arguments: Iterable[Any]) -> bool:
        """Whether an operation on these may lead from the model to the loss."""
        for each in arguments:  # it is asked of every operation, a dataset's among them
            if (key := id(each)) in self._parameters or type(each) is nn.Parameter:
                return True
            if key in self._results and self._result_of(each):
                return True
            if type(each) in (list, tuple) and self.follows(each):
                return True
        return False

    def add(self, function: Any, args: Sequence[Any], kwargs: Any, returned: Any) -> None:
        made, leaves = _made(function, args, returned), list[Any]()
        if not made or len(self._calls) >= _MOST_CALLS:
            return

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and not self._is_weight(leaf):
                leaves.append(leaf := self._result_of(leaf) or self._given(leaf))
            return leaf

        call = Call(function, map_leaves(stand_in, (args, kwargs)), leaves, [])
        for each in made:
            call.results.append(Result())
            if not self._is_weight(each):
                self._results[id(each)] = weakref.ref(each), call.results[-1]
        self._calls.append(call)
        if isinstance(function, nn.Module) and torch.is_autocast_enabled(on := made[0].device.type):
            self._autocast = on, torch.get_autocast_dtype(on)

    def take(self, loss: Tensor) -> Take | None:
        """Only the calls that the loss rests on."""
        if (result := self._result_of(loss)) is None or len(self._calls) >= _MOST_CALLS:
            return None
        needed, calls = {result}, []
        for call in reversed(self._calls):
            if needed.intersection(call.results):
                needed.update(each for each in call.leaves if isinstance(each, Result))
                calls.append(call)
        return Take(calls[::-1], result, self._autocast)


def _made(function: Any, args: Sequence[Any], returned: Any) -> list[Tensor]:
    return list(tensors_in(args[0] if function is Tensor.__setitem__ else returned))
