"""Finding what a loop changes, and which objects with a state of their own it uses, by reading."""

from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ...loop.inspection import Reading, is_a, is_output, is_scalar, memory_of
from .scope import UNBOUND, Variable


class Changes:
    """Compares each variable with how it was first seen. ``changed`` keeps their names for good."""

    def __init__(self) -> None:
        self.changed: dict[str, None] = {}
        self.iterators: dict[str, None] = {}  # those of them that the loop calls ``next`` on
        self._first: dict[str, Hashable] = {}
        self._owners: dict[int, Any] = {}  # modules and optimizers, which go back by themselves
        self._handed: set[int] = set()  # the ids of all that goes back

    def begin_again(self) -> None:
        """The loop's function has been called again, and has made its objects anew."""
        self._first = {}

    def ignore(self, values: Iterable[object], parts: Iterable[object] = ()) -> None:
        """These objects and their parts go back, so a change within them is not reported."""
        self._handed.update(map(id, parts))
        for each in values:
            self._handed.add(id(each))
            if is_a(each, (nn.Module, Optimizer)):
                self._owners[id(each)] = each

    def look(self, variables: list[Variable]) -> dict[str, Any]:
        """Note what has changed, and return the objects that have a state of their own."""
        own = [x for x in variables if x.value is not UNBOUND]
        ignored = self._handed | _parts_of(self._owners.values())
        readings = [Reading(each.value, ignored) for each in own]
        stateful = [x for each in readings for x in each.stateful.values()]
        owners = {id(x): x for x in stateful if is_a(x, (nn.Module, Optimizer))}
        if owners:  # a list of their parameters is no change
            ignored |= _parts_of(owners.values())
            readings = [Reading(each.value, ignored) for each in own]
        found: dict[str, Any] = {}  # by the variable's key, and the path from there
        for variable, reading in zip(own, readings, strict=True):
            found |= {variable.key + path: x for path, x in reading.stateful.items()}
            is_new = self._first.setdefault(variable.key, reading.digest) != reading.digest
            is_plain = is_scalar(variable.value) and not variable.is_foreign
            if is_plain or is_output(variable.value) or id(variable.value) in ignored:
                continue
            if reading.has_iterator:
                self.iterators[variable.name] = None
            if is_new or reading.has_iterator or variable.is_written:
                self.changed[variable.name] = None
        for variable in variables:
            self._first.setdefault(variable.key, None if variable.is_assigned else UNBOUND)
        return found


def _parts_of(owners: Iterable[Any]) -> set[int]:
    """The ids of what those modules and optimizers save, and the addresses of their tensors."""
    parts: list[object] = []
    for each in owners:
        if is_a(each, nn.Module):
            parts += [*each.parameters(), *each.buffers()]
        else:
            parts += [each.param_groups, *each.param_groups, each.state]
    addresses = {memory_of(each) for each in parts if is_a(each, Tensor)}
    return {*map(id, parts), *addresses} - {0}
