"""Weights that do not train are not copied. A saved state refers to them until they thaw."""

import weakref
from collections.abc import Collection, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from . import compat
from .tensors import size_of
from .transfers import as_floats

# Less than this is simply copied, which also covers weights that change without gradients.
LEAST_BYTES = 32 * 2**20
_SAMPLES = 64


class FrozenWeight:
    """Refers to a frozen parameter's value without copying it. Copies of a state share it."""

    def __init__(self, name: str, parameter: nn.Parameter) -> None:
        self.name, self.value = name, parameter.detach()
        self.key = ""  # in a run's folder
        self.parameter: nn.Parameter | None = parameter  # while the value is the parameter's own
        self._edits, self._sample = compat.edit_count([parameter]), _sample(self.value)

    def difference(self) -> Tensor:
        """Not zero if it has changed. An edit through ``.data`` shows only in the values."""
        if self.parameter is None or compat.edit_count([self.value]) != self._edits:
            return torch.tensor(self.parameter is not None, device="cpu")
        return (_sample(self.value) != self._sample).any()

    def thaw(self) -> None:
        """Take a copy of the value, since the parameter is about to change."""
        if self.parameter is not None and not self.difference():
            self.value, self.parameter = self.value.to("cpu", copy=True), None

    def __deepcopy__(self, memo: object) -> "FrozenWeight":
        return self


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.reshape(-1)
    return flat[:: (len(flat) // _SAMPLES) | 1].clone().view(torch.uint8)


def changed_among(weights: Collection[FrozenWeight]) -> set[FrozenWeight]:
    """Those that have changed without gradients, as an averaged teacher does."""
    return set(compress(weights, as_floats([each.difference() for each in weights])))


def frozen_in(nest: Any) -> Iterator[FrozenWeight]:
    if isinstance(nest, FrozenWeight):
        yield nest
    elif isinstance(nest, dict | list | tuple):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from frozen_in(item)


class FrozenWeights:
    """Tracks the ``FrozenWeight``s of one model, and thaws each before it is written to."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.are_shared, self.were_shared = True, False
        # By the parameter's id, for as long as some state refers to it.
        self._live: weakref.WeakValueDictionary[int, FrozenWeight] = weakref.WeakValueDictionary()
        self._changing: set[str] = set()  # the names of those that change without gradients
        self._thawed: weakref.WeakSet[FrozenWeight] = weakref.WeakSet()

    def by_name(self) -> dict[str, FrozenWeight]:
        """The frozen parameters, if together they are large enough to be worth sharing."""
        self.before_training()
        for each in changed_among(list(self._live.values())):
            self._changing.add(self._live.pop(id(each.parameter)).name)
        named = {
            compat.plain_name(name): each
            for name, each in self._model.named_parameters(remove_duplicate=False)
            if not each.requires_grad and each.grad is None and _is_plain(each)
        }
        moving = {id(named[name]) for name in self._changing & named.keys()}
        named = {name: each for name, each in named.items() if id(each) not in moving}
        if not self.are_shared or size_of(list(named.values())) < LEAST_BYTES:
            return {}
        self.were_shared = True
        return {name: self._frozen(name, each) for name, each in named.items()}

    def _frozen(self, name: str, parameter: nn.Parameter) -> FrozenWeight:
        known = self._live.get(id(parameter))
        if known is None or known.value.data_ptr() != parameter.data_ptr():
            known = self._live[id(parameter)] = FrozenWeight(name, parameter)
        return known

    def before_training(self) -> None:
        if self.were_shared and self._live:
            for each in [each for each in self._live.values() if _trains(each.parameter)]:
                self.before_writing(each.parameter)

    def before_writing(self, parameter: object) -> None:
        if frozen := self._live.pop(id(parameter), None):
            frozen.thaw()
            self._thawed.add(frozen)

    def holds(self, parameter: Tensor, value: Tensor | FrozenWeight) -> bool:
        """Whether a frozen parameter has that value already."""
        if (frozen := self._live.get(id(parameter))) is None:
            return False
        if isinstance(value, FrozenWeight):
            return value is frozen or self.holds(parameter, value.value)
        return value.shape == parameter.shape and torch.equal(parameter, value.to(parameter))

    def thawed_bytes(self) -> int:
        return size_of([each.value for each in self._thawed])


def _trains(parameter: Tensor | None) -> bool:
    return parameter is not None and parameter.requires_grad


def _is_plain(parameter: nn.Parameter) -> bool:
    dense = parameter.layout == torch.strided and not parameter.is_meta
    return (
        dense and not is_lazy(parameter) and parameter.data_ptr() > 0 and parameter.is_contiguous()
    )
