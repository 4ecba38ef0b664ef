"""Recorded steps: the calls from a batch to ``backward()``, in a form that can be replayed.

The model's calls and the operations around them are kept, so a loop needs to tell us neither its
loss nor the form of its batches. Of tensors only the inputs are kept, as copies on the host.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from ...torchutil import compat
from ...torchutil.devices import callers_autocast
from ...torchutil.tensors import attributes_of, map_leaves, size_of, tensors_in
from ...torchutil.transfers import HostCopies
from .loss_calls import LossCall

_MAX_CALLS, _EXCERPT = 5000, 1024


@dataclass(frozen=True, eq=False)
class Result:
    """Stands for a tensor that an earlier call has made."""


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor from outside, such as a batch's images."""

    tensor: Tensor  # on the host, or on the meta device if there was no budget for its values
    device: torch.device
    needs_gradient: bool = False
    _excerpt: Tensor | None = None

    @classmethod
    def without_values(cls, tensor: Tensor, copies: HostCopies) -> "Input":
        """An input that keeps only the tensor's shape, and an excerpt to recognise it by."""
        shape = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return cls(shape, tensor.device, False, copies.of(_excerpt_of(tensor)))

    @property
    def excerpt(self) -> Tensor:
        return _excerpt_of(self.tensor) if self._excerpt is None else self._excerpt

    def equals(self, other: "Input") -> bool:
        """Compare by the excerpts, allowing for another device, dtype or shape."""
        own, theirs = self.excerpt, other.excerpt.to(self.tensor.dtype)
        if self.tensor.numel() != other.tensor.numel() or own.shape != theirs.shape:
            return False
        return bool(((own == theirs) | (own.isnan() & theirs.isnan())).all())


def _excerpt_of(tensor: Tensor) -> Tensor:
    flat = compat.sparse_parts(tensor.detach())[-1].reshape(-1)
    return flat[:: len(flat) // _EXCERPT + 1 | 1]  # an odd stride does not keep to one column


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: Any
    leaves: list[Any]  # of the arguments, with an Input or a Result in each tensor's place
    results: list[Result]
    autocast: tuple[str, torch.dtype] | None = None  # a loss such as BCELoss must stay outside it


@dataclass
class RecordedLoss:
    """The calls that led to one ``backward()``."""

    calls: list[Call]
    loss: Result
    is_complete: bool  # or else a gradient also flows through something that was not recorded
    loss_calls: list[LossCall] = field(default_factory=list)
    batch: dict[Any, Input] = field(default_factory=dict)  # the loop's latest, by key or index
    replaced: Mapping[Input, Input] = field(default_factory=dict)  # by another batch's tensors

    def all_inputs(self) -> list[Input]:
        return self._inputs_of(self.calls)

    def inputs(self) -> list[Input]:
        """The inputs of the model's own calls, without scalars. The targets are not among them."""
        calls = [x for x in self.calls if isinstance(x.function, nn.Module)] or self.calls
        return [each for each in self._inputs_of(calls) if each.tensor.ndim]

    def _inputs_of(self, calls: Iterable[Call]) -> list[Input]:
        leaves = (leaf for call in calls for leaf in call.leaves)
        return [self.replaced.get(leaf, leaf) for leaf in leaves if isinstance(leaf, Input)]

    def has_values(self) -> bool:
        return not any(each.tensor.is_meta for each in self.all_inputs())

    def replay(self, swapped: Mapping[Input, Tensor] | None = None) -> Tensor:
        """Compute the loss with the present weights, and with any inputs ``swapped``."""
        made: dict[Result | Input, Tensor] = {}

        def value(leaf: Any) -> Any:
            if isinstance(leaf, _Container):
                return leaf.filled(map_leaves(value, leaf.parts))
            if isinstance(leaf, Input) and leaf not in made:
                given = self.replaced.get(leaf, leaf)
                tensor = (swapped or {}).get(given, given.tensor).to(leaf.device, copy=True)
                made[leaf] = tensor.requires_grad_(leaf.needs_gradient)
            return made[leaf] if isinstance(leaf, Result | Input) else leaf

        for call in self.calls:
            args, kwargs = map_leaves(value, call.arguments)
            with torch.autocast(*call.autocast) if call.autocast else nullcontext():
                returned = call.function(*args, **kwargs)
            made.update(zip(call.results, _outputs_of(call.function, args, returned), strict=False))
        return made[self.loss]


@dataclass(eq=False)
class RecordedStep:
    """One step of one optimizer. Parameters are known by their ids."""

    optimizer: Optimizer
    number: int = 0
    losses: list[RecordedLoss] = field(default_factory=list)
    is_whole: bool = False  # or else the recording may have begun within its accumulation
    backwards: int = 0
    with_gradient: set[int] = field(default_factory=set)
    moved_by_others: set[int] = field(default_factory=set)  # no optimizer of ours holds them
    was_cleared: bool = False
    is_scaled: bool = False  # by a GradScaler
    norms: tuple[Tensor, Tensor] | None = None  # of the gradient: after backward, and as used
    modes: list[bool] = field(default_factory=list)  # each module's
    waited: float = 0.0  # seconds before the model was first called
    seconds: float = 0.0

    def can_replay(self) -> bool:
        return 0 < len(self.losses) == self.backwards and all(x.has_values() for x in self.losses)

    def scale(self) -> float:
        """What the scaler multiplied the loss by, in the last call before ``backward()``."""
        leaves = self.losses[-1].calls[-1].leaves if self.is_scaled and self.losses else []
        factors = [x.tensor for x in leaves if isinstance(x, Input) and x.tensor.numel() == 1]
        return float(factors[0]) if factors else 1.0

    @cached_property
    def size(self) -> int:
        """The bytes that its copies take."""
        held = [x.target for loss in self.losses for x in loss.loss_calls]
        for loss in self.losses:
            inputs = [*loss.all_inputs(), *loss.batch.values()]
            held += [x.excerpt if x.tensor.is_meta else x.tensor for x in inputs]
        return size_of(list({id(each): each for each in held if not each.is_meta}.values()))


def clipping_in(steps: Iterable[RecordedStep]) -> float:
    """The norm that the loop cuts its gradients to, or 0 if it was not seen to."""
    norms = [(float(x.norms[0]) / x.scale(), float(x.norms[1])) for x in steps if x.norms]
    return max((used for whole, used in norms if used < 0.999 * whole), default=0.0)


class _Container:
    """Stands for an object with tensors in it, such as a dataclass or a packed sequence."""

    def __init__(self, value: Any, stand_in: Callable[[Any], Any]) -> None:
        self._empty = None
        if isinstance(value, PackedSequence):
            self.parts = map_leaves(stand_in, tuple(value))
        else:
            self.parts, self._empty = map_leaves(stand_in, dict(attributes_of(value))), value
            self._empty = self.filled(dict.fromkeys(self.parts))

    def filled(self, parts: Any) -> Any:
        if self._empty is None:
            return PackedSequence(*parts)
        made = copy.copy(self._empty)
        for name, part in parts.items():
            object.__setattr__(made, name, part)  # it may be frozen
        return made


class LossTracer:
    """Records the calls up to one ``backward()``. It copies at most ``budget`` bytes."""

    def __init__(self, weights: set[int], budget: float, host: HostCopies) -> None:
        self._host = host
        self._weights, self.budget, self._calls = weights, budget, list[Call]()
        self._results: dict[int, tuple[weakref.ref[Tensor], Result]] = {}
        self._copies: dict[tuple[int, int], tuple[weakref.ref[Tensor], Tensor]] = {}
        self._variables: dict[Tensor, Input] = {}  # inputs that the loss is differentiated by
        self._untraced: set[Input] = set()  # inputs with a graph that was not recorded

    def _result_of(self, tensor: Tensor) -> Result | None:
        alive, result = self._results.get(id(tensor), (None, None))
        return result if alive and alive() is tensor else None

    def copy_of(self, tensor: Tensor) -> Tensor | None:
        """A copy on the host, or None if that would exceed the budget."""
        key = id(tensor), compat.edit_count([tensor])
        if key in self._copies and self._copies[key][0]() is tensor:
            return self._copies[key][1]
        if (size := size_of(tensor)) > self.budget:
            return None
        self.budget -= size
        self._copies[key] = weakref.ref(tensor), self._host.of(tensor)
        return self._copies[key][1]

    def _input(self, tensor: Tensor) -> Input:
        """A new Input for each use, so that a check can swap an input but not an equal target."""
        is_variable = tensor.is_leaf and tensor.requires_grad
        if (kept := self.copy_of(tensor)) is None:
            given = Input.without_values(tensor, self._host)
        else:
            given = Input(kept, tensor.device, is_variable)
        if tensor.grad_fn is not None:
            self._untraced.add(given)
        return self._variables.setdefault(tensor, given) if is_variable else given

    def follows(self, arguments: Iterable[Any]) -> bool:
        """Whether an operation on these may lead from the model to the loss."""
        for each in arguments:  # it is asked of every operation
            if (key := id(each)) in self._weights or type(each) is nn.Parameter:
                return True
            if key in self._results and self._result_of(each):
                return True
            if type(each) in (list, tuple) and self.follows(each):
                return True
        return False

    def _is_weight(self, tensor: Tensor) -> bool:
        return id(tensor) in self._weights or isinstance(tensor, nn.Parameter)

    def begin_call(self, function: Any, args: Sequence[Any], kwargs: Any) -> Call:
        """Record the arguments before the call, which may change them in place."""
        leaves = list[Any]()
        arguments = map_leaves(partial(self._stand_in, leaves), (args, kwargs))
        return Call(function, arguments, leaves, [])

    def _stand_in(self, leaves: list[Any], leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf if self._is_weight(leaf) else self._result_of(leaf) or self._input(leaf)
        elif not callable(leaf) and next(tensors_in(leaf, in_objects=True), None) is not None:
            return _Container(leaf, partial(self._stand_in, leaves))
        leaves.append(leaf)
        return leaf

    def end_call(self, call: Call, args: Sequence[Any], returned: Any) -> None:
        made = _outputs_of(call.function, args, returned)
        if not made or len(self._calls) >= _MAX_CALLS:
            return
        for each in made:
            call.results.append(Result())
            if not self._is_weight(each):
                self._results[id(each)] = weakref.ref(each), call.results[-1]
        device = made[0].device
        half = callers_autocast(device)
        self._calls.append(replace(call, autocast=(device.type, half)) if half else call)

    def recorded(self, loss: Tensor) -> RecordedLoss | None:
        """The calls that the loss depends on, or None if it was not traced."""
        if (result := self._result_of(loss)) is None or len(self._calls) >= _MAX_CALLS:
            return None
        needed: set[Result | Input] = {result}
        calls = []
        for call in reversed(self._calls):
            if needed.intersection(call.results):
                needed.update(each for each in call.leaves if isinstance(each, Result | Input))
                calls.append(call)
        return RecordedLoss(calls[::-1], result, needed.isdisjoint(self._untraced))


def _outputs_of(function: Any, args: Sequence[Any], returned: Any) -> list[Tensor]:
    return list(
        tensors_in(args[0] if function is Tensor.__setitem__ else returned, in_objects=True)
    )


def tensors_by_key(batch: Any) -> dict[Any, Tensor]:
    """Each tensor of a batch, under the keys and indices that lead to it."""
    if isinstance(batch, Tensor):
        return {(): batch}
    if isinstance(batch, tuple | list):
        parts: Iterable[tuple[Any, Any]] = enumerate(batch)
    elif isinstance(batch, Mapping):
        parts = batch.items()
    else:
        parts = [item for item in attributes_of(batch).items() if isinstance(item[1], Tensor)]
    return {(key, *rest): x for key, part in parts for rest, x in tensors_by_key(part).items()}
