"""The variables that a loop uses: its frames', and those of the functions that it calls."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ...loop.inspection import attributes_of, has_state, has_users_class, is_a, is_scalar, is_users
from .bytecode import Flow, Names, outer_names, parameters_of
from .frames import Frame

UNBOUND = object()
# Code that has one of these may reach any attribute.
_BY_NAME = {"__dict__", "vars", "getattr", "setattr", "asdict"}
_CALLED_IMPLICITLY = {"__call__", "forward", "__next__", "__getitem__", "__enter__", "__exit__"}


@dataclass
class Variable:
    """A variable or an attribute that the loop uses, of the module, function or object ``home``."""

    home: str
    name: str
    value: Any
    assign: Callable[[Any], object] | None = None
    read: Callable[[], Any] | None = None  # None for a local, which no other code can assign
    is_listed: bool = False  # by its name, in ``state=``
    is_assigned: bool = False  # by the loop
    is_target: bool = False  # of a ``for``, or a parameter
    is_written: bool = False  # the code shows that it changes, as with ``name[i] = value``
    is_foreign: bool = False  # an attribute of an object that was not handed to us
    is_carried: bool = True  # from one step to the next, unlike a temporary
    is_read_by_callee: bool = False  # at a time that the loop's own code does not show
    is_read_after: bool = False  # a temporary that the code after the loop reads
    is_on_stack: bool = False  # its value has been read for a call that is still running

    @property
    def key(self) -> str:
        return f"{self.home} {self.name}"

    def note(self, names: Names) -> None:
        """Set the flags for what some code with those names does to it."""
        self.is_assigned |= self.name in names.stored
        self.is_target |= self.name in names.targets
        self.is_written |= self.name in names.indexed


@dataclass(frozen=True, eq=False)
class _Facts:
    """What a frame's code says about its variables. The sets are ``Variable``'s flags."""

    names: Names
    is_in_loop: bool
    carried: frozenset[str]
    read_after: frozenset[str]
    on_stack: frozenset[str]


@lru_cache(maxsize=256)
def _facts(flow: Flow, at: int, start: int | None, *, is_repeated: bool, is_last: bool) -> _Facts:
    """A frame that ``is_repeated`` is called from within a loop, so all of its code counts."""
    block = flow.block_from(start)
    cycle = block if is_repeated else flow.cycle_through(at, block)
    names = flow.names_in(cycle)
    if is_repeated:
        names.stored.update(parameters_of(flow.code))
        names.targets.update(parameters_of(flow.code))
    # A loop that only logs is judged from the top of its step, like one that we iterate.
    step = at if flow.is_for(at) or not is_last else (at, *flow.loops_around(at))[-1]
    after = flow.exit_of(at) if flow.is_for(at) else at + 1
    carried = {name for name in names.stored if flow.is_needed(name, step + 1)}
    shared = names.stored - flow.local_names  # a later cell can read those
    carried |= {name for name in shared if flow.is_assigned_at_times(name, cycle, at)}
    read_after = {name for name in flow.names_in(block).stored if flow.is_needed(name, after)}
    on_stack = set() if flow.is_for(at) or is_last else flow.read_before(at) & names.stored
    return _Facts(names, bool(cycle), *map(frozenset, (carried, read_after, on_stack)))


@lru_cache(maxsize=256)
def _bound_between(flow: Flow, earlier: int, at: int, start: int | None) -> frozenset[str]:
    """The names that are bound between two instructions, outside the loops around either."""
    block = flow.block_from(start)
    loops = flow.cycle_through(earlier, block) | flow.cycle_through(at, block)
    return frozenset(flow.names_in(flow.between(earlier, at, block) - loops).stored)


class Sites:
    """The places from which each function has called us. Its earlier loops' variables count."""

    def __init__(self) -> None:
        self.loops: dict[Flow, set[_Facts]] = {}
        self._places: dict[Flow, set[int]] = {}  # while a loop ran, in it or in one that it calls

    def bound_since_others(self, frame: Frame) -> set[str]:
        """The names bound since an earlier loop. A resume would make them from later weights."""
        (places := self._places.setdefault(frame.flow, set())).add(frame.at)
        own = (_bound_between(frame.flow, each, frame.at, frame.start) for each in places)
        return set().union(*own)

    def joined(self, flow: Flow, facts: _Facts) -> _Facts:
        """``facts``, with the names of all the loops that this function has been in."""
        seen, names = self.loops.setdefault(flow, set()), Names()
        if facts.is_in_loop:
            seen.add(facts)
        for each in seen:
            names.add(each.names)
        carried = frozenset().union(*(each.carried for each in seen))
        return replace(facts, names=names, carried=carried)


class Scope:
    """The ``variables`` by key, and the ``names`` in all the code that was found. It only reads."""

    def __init__(self, model_parts: Container[int] = ()) -> None:
        self._model_parts = model_parts  # by id. Their attributes go back with the model
        self.variables: dict[str, Variable] = {}
        self.names = Names()
        self.mentioned: set[str] = set()  # every variable's name, in a loop or not
        self._followed: set[object] = set()
        self._selves: list[Any] = []  # whose methods run the loop. Their attributes are variables
        self._holders: list[Any] = []  # objects and modules of the user's, whose functions count

    def add_frames(self, frames: list[Frame], sites: Sites) -> None:
        """Add what their loops use. Before any loop is entered, add all that the run reads."""
        is_repeated = False
        for frame in frames:
            place = frame.flow, frame.at, frame.start
            facts = _facts(*place, is_repeated=is_repeated, is_last=frame is frames[-1])
            is_repeated |= facts.is_in_loop
            if frame.is_users:
                facts = sites.joined(frame.flow, facts)
                self._add_frame(frame, facts.names, facts)
        self._follow_holders()
        users = [frame for frame in frames if frame.is_users]
        for frame in users:
            if is_repeated and (bound := sites.bound_since_others(frame)):
                self._note_bound_between(frame, bound)
        if not any(sites.loops.values()):
            for frame in users:
                used = frame.flow.names_in(frame.flow.block_from(frame.start))
                read = Names(used.read, attributes=used.attributes, methods=used.methods)
                self._add_frame(frame, read)
            self._follow_holders()

    def _note_bound_between(self, frame: Frame, bound: set[str]) -> None:
        """Count the names that were bound between two loops as changed by the loop."""
        arguments = frame.flow.names_in(frame.flow.statement_of(frame.at)).read
        self._add_frame(frame, Names(bound & arguments))
        homes = frame.flow.code.co_name, frame.own.f_globals.get("__name__")
        for each in self.variables.values():
            if each.name in bound and each.home in homes:
                each.is_assigned = each.is_carried = True
                each.is_written = not (callable(each.value) or has_state(each.value))

    def add_objects(self, objects: Mapping[str, Any], model: nn.Module) -> None:
        """Add a framework's objects, any of whose methods it may call."""
        for name, value in objects.items():
            self._add(Variable("given", name, value))
        for each in (*objects.values(), model):
            self._follow_methods(type(each), lambda name: name != "__init__")
        self._follow_holders()

    def add_function(self, function: object) -> None:
        self._follow(function)
        if isinstance(function, MethodType):
            self._selves.append(function.__self__)
        self._follow_holders()

    def add_listed(self, listed: Sequence[str], frames: list[Frame]) -> None:
        """Mark the variables that ``state=`` names, and add those that the loop does not show."""
        for name in listed:
            if any(each.name == name for each in self.variables.values()):
                continue
            if "." in name:
                self._add_path(*name.split("."))
                continue
            for frame in frames:
                if frame.is_users and (name in frame.own.f_globals or name in frame.read()):
                    self._add_frame(frame, Names({name}))
        for each in self.variables.values():
            each.is_listed = each.name in listed

    def _add_path(self, first: str, *path: str) -> None:
        roots = [each.value for each in self.variables.values() if each.name == first]
        for root in self._selves if first == "self" else roots:
            with suppress(Exception):
                if path[-1] in attributes_of(owner := reduce(getattr, path[:-1], root)):
                    self.add_attribute(owner, ".".join([first, *path]))

    def _add(self, variable: Variable) -> Variable:
        known = self.variables.setdefault(variable.key, variable)
        if known is variable and variable.name != "self":
            self._follow(variable.value)
        return known

    def _add_frame(self, frame: Frame, names: Names, facts: _Facts | None = None) -> None:
        code, space, own = frame.flow.code, frame.own.f_globals, frame.local_names
        values = frame.read() if own else {}
        self.names.add(names)
        self.mentioned.update(own, code.co_names)
        for name in sorted(names.read | names.stored):
            if name in own:
                value, assign = values.get(name, UNBOUND), partial(frame.assign, name)
                variable = self._add(Variable(code.co_name, name, value, assign))
            else:
                variable = self._add_global(space, name)
            variable.note(names)
            if facts and name in names.stored:
                variable.is_carried = name in facts.carried or variable.is_read_by_callee
                variable.is_read_after = name in facts.read_after and not variable.is_carried
                variable.is_on_stack = name in facts.on_stack
        if (owner := values.get("self")) is not None:
            self.variables.pop(f"{code.co_name} self", None)
            if not (frame.is_generator or id(owner) in self._model_parts):
                self._selves.append(owner)
            self._holders.append(owner)

    def _add_global(self, space: dict[str, Any], name: str) -> Variable:
        home, read = str(space.get("__name__")), partial(space.get, name, UNBOUND)
        return self._add(Variable(home, name, read(), partial(space.__setitem__, name), read))

    def add_attribute(self, owner: object, path: str) -> Variable:
        name = path.rpartition(".")[2]

        def read() -> Any:
            return attributes_of(owner).get(name, UNBOUND)

        assign = partial((type if is_a(owner, type) else object).__setattr__, owner, name)
        return self._add(Variable(path.partition(".")[0], path, read(), assign, read))

    # The functions that the loop calls.

    def _follow(self, value: Any) -> None:
        """Read the code that calling the value, or its methods, would run."""
        if is_a(value, partial):
            self._follow(value.func)
        elif is_a(value, (MethodType, staticmethod, classmethod)):
            self._follow(value.__func__)
            if is_a(value, MethodType):
                self._holders.append(value.__self__)
        elif type(value) is FunctionType:
            self._follow_function(value)
        elif is_a(value, ModuleType):
            if is_users(value.__name__):
                self._holders.append(value)
        elif is_a(value, nn.Module):
            self._holders += {type(each): each for each in value.modules()}.values()
        elif has_users_class(value):
            self._holders.append(value)

    def _follow_function(self, function: FunctionType) -> None:
        if function in self._followed:
            return
        self._followed.add(function)
        self._follow(vars(function).get("__wrapped__"))  # as under torch.no_grad()
        code, space = function.__code__, function.__globals__
        if not is_users(str(space.get("__name__"))):
            return
        names = outer_names(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        outer = function.__qualname__.rpartition(".<locals>")[0].rpartition(".")[2]
        self.names.add(names)
        self.mentioned.update(code.co_varnames, code.co_cellvars, code.co_names, cells)
        for name in sorted(names.read | names.stored):
            if name in cells:
                read = partial(_content_of, cells[name])
                assign = partial(setattr, cells[name], "cell_contents")
                variable = self._add(Variable(outer, name, read(), assign, read))
            else:
                variable = self._add_global(space, name)
            variable.note(names)
            if name in names.read:
                variable.is_carried = variable.is_read_by_callee = True

    def _follow_methods(self, kind: type, is_called: Callable[[str], bool]) -> None:
        for base in kind.__mro__:
            if is_users(str(base.__module__)):
                for name, member in list(vars(base).items()):
                    if is_called(name) and is_a(member, (FunctionType, staticmethod, classmethod)):
                        self._follow(member)

    def _follow_holders(self) -> None:
        """Each function that is found may name further attributes, so repeat until none does."""
        before = None
        while before != (size := (len(self._followed), len(self._holders), len(self.variables))):
            before, used = size, self.names.attributes | _CALLED_IMPLICITLY
            for holder in {id(each): each for each in self._holders}.values():
                if is_a(holder, ModuleType):
                    for name in used & vars(holder).keys():
                        if type(member := vars(holder)[name]) is FunctionType:
                            self._follow(member)
                else:
                    self._follow_methods(type(holder), used.__contains__)
            for owner in self._selves:
                stored = self.names.stored_attributes
                for name in sorted((used | stored) & attributes_of(owner).keys()):
                    self.add_attribute(owner, f"self.{name}").is_assigned = name in stored
        for each in list(self.variables.values()):
            self._add_foreign_attributes(each)

    def _add_foreign_attributes(self, owner: Variable) -> None:
        """Add the attributes that no ``Reading`` of their owner sees, so that changes are named."""
        value, stored = owner.value, self.names.stored_attributes
        if is_a(value, (type, ModuleType)):
            is_own = is_users(value.__module__ if is_a(value, type) else value.__name__)
            names = self.names.attributes | stored if is_own else set()
        else:
            names = _left_out_of_state(value)
        own = attributes_of(value) if names and not owner.is_foreign else {}
        for name in sorted(names & own.keys()):
            is_code = is_a(own[name], (FunctionType, staticmethod, classmethod, type, ModuleType))
            if name in stored or not (is_code or is_scalar(own[name])):
                self.add_attribute(value, f"{owner.name}.{name}").is_foreign = True


class Bindings:
    """The objects that a function would read from outside, as they are when this is made."""

    def __init__(self, function: object = None) -> None:
        scope = Scope()
        scope.add_function(function)
        bound = (each for each in scope.variables.values() if each.value is not UNBOUND)
        self._variables = [each for each in bound if not is_scalar(each.value)]

    def changed(self) -> list[str]:
        """The names that have been bound anew since."""
        return [x.name for x in self._variables if x.read and x.read() is not x.value]


def _left_out_of_state(value: object) -> set[str]:
    """The attributes that a ``state_dict`` of the user's own, and its loading, never mention."""
    if not has_state(value) or is_a(value, nn.Module):
        return set()
    names, bases = Names(), type(value).__mro__
    methods = [vars(x)[n] for x in bases for n in ("state_dict", "load_state_dict") if n in vars(x)]
    if not all(type(each) is FunctionType and is_users(each.__module__) for each in methods):
        return set()
    for each in methods:
        names.add(outer_names(each.__code__))
    mentioned = names.attributes | names.stored_attributes
    takes_all = not methods or not _BY_NAME.isdisjoint(mentioned | names.read)
    return set() if takes_all else attributes_of(value).keys() - mentioned


def _content_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND
