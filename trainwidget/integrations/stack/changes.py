"""Finding what a loop changes, and which objects with a state of their own it uses, by reading."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...loop.inspection import Reading, is_a, is_output, is_scalar, memory_of
from .scope import UNBOUND, Variable

Found = dict[str, tuple[Variable, Any]]  # by the variable's key, and the path from there


class Changes:
    """Compares each variable with how it was first seen. ``changed`` keeps their names for good."""

    def __init__(self) -> None:
        self.changed: dict[str, None] = {}
        self.iterators: dict[str, None] = {}  # those of them that the loop calls ``next`` on
        self._first: dict[str, Hashable] = {}
        self._owners: dict[int, Any] = {}  # modules and optimizers, which go back by themselves
        self._ignored: set[int] = set()
        self._handed: set[int] = set()

    def begin_again(self) -> None:
        """The loop's function has been called again, and has made its objects anew."""
        self._first = {}

    def ignore(self, values: Iterable[object], parts: Iterable[object] = ()) -> None:
        """These go back, and so does whatever only refers to them."""
        self._handed.update(map(id, parts))
        for each in values:
            self._handed.add(id(each))
            if is_a(each, (nn.Module, Optimizer)):
                self._owners[id(each)] = each

    def look(self, variables: list[Variable]) -> Found:
        """Note what has changed, and return the objects that have a state of their own."""
        own = [x for x in variables if x.value is not UNBOUND]
        readings = self._read(own)
        stateful = [x for each in readings for x in each.stateful.values()]
        owners = {id(x): x for x in stateful if is_a(x, (nn.Module, Optimizer))}
        if owners:  # a list of their parameters is no change
            readings = self._read(own, owners.values())
        found: Found = {}
        for variable, reading in zip(own, readings, strict=True):
            found |= {variable.key + path: (variable, x) for path, x in reading.stateful.items()}
            is_new = self._first.setdefault(variable.key, reading.digest) != reading.digest
            is_plain = is_scalar(variable.value) and not variable.is_foreign
            if is_plain or is_output(variable.value) or id(variable.value) in self._ignored:
                continue
            if reading.has_iterator:
                self.iterators[variable.name] = None
            if is_new or reading.has_iterator or variable.is_written:
                self.changed[variable.name] = None
        for variable in variables:
            self._first.setdefault(variable.key, None if variable.is_assigned else UNBOUND)
        return found

    def _read(self, variables: list[Variable], more: Iterable[Any] = ()) -> list[Reading]:
        self._ignored = set(self._handed)
        for owner in (*self._owners.values(), *more):
            parts = _parts_of(owner)
            self._ignored.update(map(id, parts))
            self._ignored.update(memory_of(each) for each in parts if is_a(each, Tensor))
        self._ignored.discard(0)
        return [Reading(each.value, self._ignored) for each in variables]


def _parts_of(owner: Any) -> list[object]:
    if is_a(owner, nn.Module):
        return [*owner.parameters(), *owner.buffers()]
    return [owner.param_groups, *owner.param_groups, owner.state]
