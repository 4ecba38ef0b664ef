"""What a frame's code says: the loops that an instruction is in, and the names that lie ahead."""

import dis
import re
import sys
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NO_NEXT = re.compile("RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD|ABSOLUTE)")
_OF_VARIABLES = re.compile("(LOAD|STORE)_(FAST|DEREF|CLOSURE|NAME|GLOBAL)")


@dataclass
class Names:
    used: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    targets: set[str] = field(default_factory=set)  # of a ``for``
    methods: set[str] = field(default_factory=set)  # that are called

    def add(self, other: "Names") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


class _Flow:
    def __init__(self, code: CodeType) -> None:
        self.steps = list(dis.get_instructions(code))
        self._offsets = [each.offset for each in self.steps]

    def index_of(self, offset: int) -> int:
        return max(bisect_right(self._offsets, offset) - 1, 0)

    def walk(self, start: int) -> dict[int, tuple[int, ...]]:
        """Each instruction that can follow, with the stack slots of the iterators round it."""
        found: dict[int, tuple[int, ...]] = {}
        pending = [(start, 0, tuple[int, ...]())]
        while pending:
            index, depth, slots = pending.pop()
            if index in found or index == len(self.steps):
                continue
            step, slots = self.steps[index], tuple(each for each in slots if each < depth)
            if step.opname == "FOR_ITER" and depth - 1 not in slots:
                slots += (depth - 1,)
            found[index] = slots
            for after, jump in self._after(index):
                effect = dis.stack_effect(step.opcode, step.arg, jump=jump)
                pending.append((after, max(depth + effect, 0), slots))
        return found

    def _after(self, index: int) -> Iterator[tuple[int, bool]]:
        if (step := self.steps[index]).opcode in _JUMPS:
            yield self.index_of(step.argval), True
        if not _NO_NEXT.match(step.opname):
            yield index + 1, False


_flow_of = lru_cache(maxsize=256)(_Flow)


@lru_cache(maxsize=256)
def iterator_slots(code: CodeType, offset: int) -> tuple[int, ...] | None:
    """Outermost first. None in an ``except`` block, to which no jump leads."""
    flow = _flow_of(code)
    return flow.walk(0).get(flow.index_of(offset))


@lru_cache(maxsize=1024)
def names_ahead(code: CodeType, offset: int = 0) -> Names:
    flow, names = _flow_of(code), Names()
    for index in flow.walk(flow.index_of(offset)):
        step = flow.steps[index]
        if isinstance(step.argval, CodeType):
            names.add(names_ahead(step.argval))
        elif step.opname == "FOR_ITER":
            after = takewhile(_binds, flow.steps[index + 1 :])
            names.targets.update(name for each in after for name in _names_in(each))
        elif step.opname == "LOAD_METHOD" or (
            step.opname == "LOAD_ATTR" and sys.version_info >= (3, 12) and (step.arg or 0) & 1
        ):
            names.methods.add(step.argval)
        names.used.update(_names_in(step))
        names.stored.update(_names_in(step) if step.opname.startswith("STORE") else ())
    return names


def _binds(step: dis.Instruction) -> bool:
    return step.opname.startswith(("STORE", "UNPACK", "EXTENDED_ARG"))


def _names_in(step: dis.Instruction) -> tuple[str, ...]:
    if not _OF_VARIABLES.match(step.opname):
        return ()
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)
