"""What a function's code says, as read with ``dis``: its loops, and the names that they use."""

import dis
import inspect
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from types import CodeType

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_NO_NEXT = re.compile("RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD|ABSOLUTE)")
_OF_VARIABLES = re.compile("(LOAD|STORE)_(?:FAST(?!_AND)|DEREF|NAME|GLOBAL)")
_ENDS_STATEMENT = re.compile("STORE_|POP_TOP|FOR_ITER|RESUME|.*JUMP")
_COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


@dataclass
class Names:
    """The names in some instructions, with those that functions defined there take from outside."""

    read: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)
    targets: set[str] = field(default_factory=set)  # of a ``for``
    indexed: set[str] = field(default_factory=set)  # as in ``name[i] = value``
    attributes: set[str] = field(default_factory=set)
    stored_attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)  # the attributes that are called

    def add(self, other: "Names") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


class Flow:
    """The control flow graph of one code object. An instruction goes by its index in ``ops``."""

    def __init__(self, code: CodeType) -> None:
        self.code, self.ops, self._offsets = code, list[dis.Instruction](), list[int]()
        self.local_names = {*code.co_varnames, *code.co_cellvars}
        bytecode, prefix = dis.Bytecode(code), None
        for op in bytecode:
            prefix = op.offset if prefix is None else prefix
            if op.opname != "EXTENDED_ARG":
                self.ops.append(op)
                self._offsets.append(prefix)
                prefix = None
        self._handlers = {  # where an error leads, and the depth of the stack there
            index: (self.index_of(entry.target), entry.depth + entry.lasti + 1)
            for entry in getattr(bytecode, "exception_entries", ())
            for index in range(self.index_of(entry.start), self.index_of(entry.end - 1) + 1)
        }
        self._depths: dict[int, int] = {}  # of the stack, before each instruction
        self._loops: dict[int, tuple[int, ...]] = {}  # the ``for``s around each
        self._collecting: set[int] = set()  # the ``for``s that fill a list, a set or a dict
        self._trace()

    def index_of(self, offset: int) -> int:
        return max(bisect_right(self._offsets, offset) - 1, 0)

    def _successors(self, index: int) -> Iterator[tuple[int, bool]]:
        """What can run next without an error, each with whether it is reached by a jump."""
        if (op := self.ops[index]).opcode in _JUMPS:
            yield self.index_of(op.argval), True
        if not _NO_NEXT.match(op.opname) and index + 1 < len(self.ops):
            yield index + 1, False

    def _after(self, index: int) -> list[int]:
        handler = self._handlers.get(index, ())
        return [*(after for after, _ in self._successors(index)), *handler[:1]]

    def _trace(self) -> None:
        """Find each instruction's depth of the stack, and the ``for`` loops around it."""
        pending = [(0, 0, tuple[int, ...]())]
        while pending:
            index, depth, loops = pending.pop()
            if index in self._depths:
                continue
            op, self._depths[index] = self.ops[index], depth
            # A loop lasts as long as its iterator is on the stack.
            loops = tuple(each for each in loops if self._depths[each] <= depth)
            loops = self._loops[index] = (*loops, index) if self.is_for(index) else loops
            if op.opname in _COLLECTS:
                self._collecting.update(loops[-1:])
            if handler := self._handlers.get(index):
                kept = tuple(x for x in loops if self._depths[x] < handler[1] and x != index)
                pending.insert(0, (*handler, kept))
            for after, jump in self._successors(index):
                effect = dis.stack_effect(op.opcode, op.arg, jump=jump)
                pending.append((after, max(depth + effect, 0), loops))

    # Loops.

    def is_for(self, index: int) -> bool:
        return self.ops[index].opname == "FOR_ITER"

    def loops_around(self, index: int) -> tuple[int, ...]:
        return self._loops.get(index, ())

    def is_comprehension(self, loop: int) -> bool:
        return self.code.co_name in _COMPREHENSIONS or loop in self._collecting

    def iterable_of(self, loop: int) -> list[str]:
        """The names in what a ``for`` goes through, in order. An attribute has a dot in front."""
        names = []
        for op in self.ops[self._start_of(loop, self._depths[loop] - 1) : loop]:
            is_attribute = op.opname in ("LOAD_ATTR", "LOAD_METHOD")
            names += [f".{op.argval}"] if is_attribute else _loaded(op)
        return names

    def targets_of(self, loop: int) -> list[str]:
        body = self.ops[loop + 1 :]
        binding = takewhile(lambda op: op.opname.startswith(("STORE", "UNPACK")), body)
        accesses = (each for op in binding for each in _accesses(op))
        return [name for action, name in accesses if action == "STORE"]

    def is_leaving_loop(self, index: int) -> bool:
        """True at the ``break`` or ``return`` that drops an iterator, and not during an error."""
        is_fewer = len(self.loops_around(index + 1)) < len(self.loops_around(index))
        return is_fewer and self.ops[index].opname in ("POP_TOP", "POP_ITER")

    def block_from(self, start: int | None) -> frozenset[int]:
        """The body of the ``with`` that is entered at ``start``, or else all of the code."""
        if start is None:
            return frozenset(self._depths)
        ends = (i for i in range(start, len(self.ops)) if _ends_statement(self.ops[i]))
        first = next(ends, start) + 1
        floor = self._depths.get(first, 0)
        inside = {i for i, depth in self._depths.items() if depth >= floor and i != start}
        return _reach([first], self._after, inside.__contains__)

    def cycle_through(self, index: int, block: frozenset[int]) -> frozenset[int]:
        """The instructions of the outermost ``for`` or ``while`` in ``block`` around ``index``."""
        cycle = self.between(index, index, block)
        # The way to a ``break`` is part of it too.
        return cycle | {i for i in block if not cycle.isdisjoint(self.loops_around(i))}

    def between(self, first: int, last: int, block: frozenset[int]) -> frozenset[int]:
        """The instructions of ``block`` that can run after ``first`` and before ``last``."""
        ahead = _reach(self._after(first), self._after, block.__contains__)
        before: dict[int, list[int]] = {each: [] for each in ahead}
        for each in ahead:
            for after in self._after(each):
                before.get(after, []).append(each)
        return _reach([last], before.__getitem__, ahead.__contains__)

    def statement_of(self, index: int) -> range:
        """The instructions from the start of the statement up to ``index``."""
        ends = (i for i in range(index - 1, -1, -1) if _ends_statement(self.ops[i]))
        return range(next(ends, -1) + 1, index)

    # Names.

    def names_in(self, indices: Iterable[int]) -> Names:
        names = Names()
        for index in indices:
            op = self.ops[index]
            for action, name in _accesses(op):
                (names.read if action == "LOAD" else names.stored).add(name)
            if isinstance(op.argval, CodeType):
                names.add(outer_names(op.argval))
            elif op.opname == "FOR_ITER":
                names.targets.update(self.targets_of(index))
            elif op.opname == "STORE_SUBSCR":
                names.indexed.update(self._indexed_at(index))
            elif op.opname == "STORE_ATTR":
                names.stored_attributes.add(op.argval)
            elif op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names.attributes.add(op.argval)
                is_called = sys.version_info >= (3, 12) and (op.arg or 0) & 1
                if is_called or op.opname == "LOAD_METHOD":
                    names.methods.add(op.argval)
        return names

    def _start_of(self, index: int, slot: int) -> int:
        """Where the expression begins that fills that slot of the stack, as seen from ``index``."""
        while index and self._depths.get(index, slot + 1) > slot:
            index -= 1
        return index

    def _indexed_at(self, store: int) -> list[str]:
        """The ``name`` in ``name[i] = value``, or nothing for ``name.part[i] = value``."""
        depth = self._depths[store]
        is_augmented = self.ops[store - 1].opname in ("SWAP", "ROT_THREE")
        start = self._start_of(store, depth - (3 if is_augmented else 2))
        is_part = self.ops[start + 1].opname == "LOAD_ATTR"
        return [] if is_part else _loaded(self.ops[start])[-1:]

    def read_before(self, call: int) -> set[str]:
        """Variables whose values wait for this call's result, as in ``total += epoch()``."""
        names, floor = set[str](), self._depths.get(call + 1, 0) - 1
        for index in reversed(self.statement_of(call)):
            if self._depths.get(index, floor) < floor:
                names.update(_loaded(self.ops[index])[: floor - self._depths[index]])
                floor = self._depths[index]
        return names

    def is_needed(self, name: str, start: int) -> bool:
        """Whether the variable can be read from ``start`` on, before it is assigned again."""

        def first_access(index: int) -> str:
            op = self.ops[index]
            if isinstance(op.argval, CodeType) and name in outer_names(op.argval).read:
                return "LOAD"
            return next((action for action, each in _accesses(op) if each == name), "")

        ahead = _reach([start], lambda i: [] if first_access(i) else self._usually_after(i))
        return any(first_access(each) == "LOAD" for each in ahead)

    def is_assigned_at_times(self, name: str, cycle: frozenset[int], at: int) -> bool:
        """Whether a lap of the loop that assigns it can skip that, as for the best weights."""
        stores = {i for i in cycle if ("STORE", name) in _accesses(self.ops[i])}
        others = cycle - stores
        for head in {(at, *self.loops_around(each))[-1] for each in stores}:
            within = {i for i in others if head == at or head in self.loops_around(i)}
            if head in _reach([head + 1], self._usually_after, within.__contains__):
                return True
        return False

    def _usually_after(self, index: int) -> list[int]:
        """What can run next, if no error is raised and each ``for`` has at least one item."""
        if self.ops[index].opname == "GET_ITER" and self.is_for(index + 1):
            return [index + 2]
        is_setup = self.ops[index].opname.startswith("SETUP")  # a handler, before Python 3.11
        return [each for each, jump in self._successors(index) if not (jump and is_setup)]

    def exit_of(self, loop: int) -> int:
        return self.index_of(self.ops[loop].argval)

    def bound_at_locals(self) -> set[str]:
        """The variables that the first call of ``locals()`` finds, if the code has one."""
        if "locals" in self.code.co_names:
            for index, op in enumerate(self.ops):
                if _loaded(op) == ["locals"]:
                    stored = self.names_in(range(index)).stored
                    return {*stored, *parameters_of(self.code), *self.code.co_freevars}
        return set()


flow_of = lru_cache(maxsize=512)(Flow)


@lru_cache(maxsize=512)
def outer_names(code: CodeType) -> Names:
    """The names of a function's code, less its own variables."""
    flow = flow_of(code)
    names = flow.names_in(flow.block_from(None))
    for kind in (names.read, names.stored, names.targets, names.indexed):
        kind -= flow.local_names
    return names


def parameters_of(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _reach(
    starts: Iterable[int],
    after: Callable[[int], list[int]],
    allowed: Callable[[int], bool] = lambda index: True,
) -> frozenset[int]:
    """The ``allowed`` instructions that can be reached from ``starts``."""
    found, pending = set[int](), list(starts)
    while pending:
        if (index := pending.pop()) not in found and allowed(index):
            found.add(index)
            pending += after(index)
    return frozenset(found)


def _accesses(op: dis.Instruction) -> list[tuple[str, str]]:
    """Each LOAD or STORE of a variable. From Python 3.13 on, one instruction can make two."""
    names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
    return list(zip(_OF_VARIABLES.findall(op.opname), names, strict=False))


def _loaded(op: dis.Instruction) -> list[str]:
    return [name for action, name in _accesses(op) if action == "LOAD"]


def _ends_statement(op: dis.Instruction) -> bool:
    return bool(_ENDS_STATEMENT.match(op.opname))
