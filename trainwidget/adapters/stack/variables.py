"""What a loop's code can reach: its variables, and those of the functions and objects it uses.

That finds its counters and lists, and its schedulers, scalers, generators and further networks.
"""

import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FrameType, FunctionType
from typing import Any

from torch import Tensor, nn

from ...data.identity import OTHER_DATA, Identity, data_among, differs, identity_of
from ...loop.restoring import Decoder, own_states
from ...loop.values import SCALARS, Encoder, changes, is_users
from ...storage import FolderError
from ...torchutil.tensors import InMemory, copied
from ...torchutil.weights import Weights
from .. import refusals
from . import cpython
from .bytecode import Names, names_ahead
from .frames import Frames


@dataclass
class _Scope:
    values: Mapping[str, Any]
    bind: Callable[[dict[str, Any]], object] = lambda values: None


class Variables:
    """``roots`` are searched too, and ``listed`` objects are saved by their own ``state_dict``."""

    def __init__(self, model: nn.Module, listed: Iterable[Any], roots: Mapping[str, Any]) -> None:
        self._model, self._listed, self._roots = model, list(listed), roots
        self.ignored: list[object] = [*model.modules(), *self._listed]
        self.opens: Callable[[object], bool] = lambda value: False
        self.at_start: dict[FrameType, int] = {}
        self.at: FrameType | None = None  # while the loop stands at a boundary
        self.are_kept = False  # the loop's own code has asked to go back, and must remember that
        self.iterator = ""  # the name of one that it draws from
        self.names, self.lost = Names(), list[str]()
        self._start: dict[str, Any] | None = None
        self.fetches_own_data = False
        self._arrays: dict[str, Any] | None = None
        self._data: Identity = {}
        self._weights: dict[int, Weights | None] = {}

    def frames(self) -> Frames | None:
        return self.at and Frames(self.at, self.at_start)

    def begin(self) -> None:
        """What differs from now on is state."""
        if self._start is None:
            self._start = copied(self.look(with_states=False)[1])
        if self.fetches_own_data and self._arrays is None:
            self._arrays = data_among(self._only_read())
            # Zeros are yet to be filled.
            self._data = {n: sums for n, sums in identity_of(self._arrays).items() if sums[1]}

    def _unchanged_data(self) -> Identity:
        """What the loop writes to, such as a replay buffer, is no data."""
        now = identity_of(self._arrays) if self._data else {}
        self._data = {n: sums for n, sums in self._data.items() if now.get(n) == sums}
        return self._data

    def _only_read(self) -> dict[str, Any]:
        """The variables that the loop never binds, and what its own objects and dicts hold."""
        found = self.named(lambda value: not isinstance(value, nn.Module))
        found = {n: x for n, x in found.items() if n not in self.names.stored}
        for name, value in list(found.items()):
            own = getattr(value, "__dict__", {}) if is_users(type(value).__module__) else {}
            held = value if type(value) is dict else own
            found |= {f"{name}.{key}": each for key, each in islice(held.items(), 64)}
        return found

    def look(self, *, with_states: bool) -> tuple[dict[str, _Scope], dict[str, Any]]:
        weights_of = self._weights_of if with_states else None
        encoder = Encoder(weights_of, self.ignored, self.opens, self._model.state_dict())
        scopes, nodes, self.names = {}, {}, Names()
        for key, scope in self._scopes(encoder):
            scopes[key], nodes[key] = scope, encoder.variables(scope.values)
        drawn = (n for x in scopes.values() for n, value in x.values.items() if _is_drawn(value))
        self.iterator = next(drawn, "")
        return scopes, nodes

    def _scopes(self, encoder: Encoder) -> Iterator[tuple[str, _Scope]]:
        """Each is encoded before the next is asked for, which finds further functions."""
        yield "given", _Scope(self._roots)
        modules: dict[str, tuple[dict[str, Any], Names]] = {}

        def note(space: dict[str, Any], names: Names) -> None:
            self.names.add(names)
            modules.setdefault(str(space.get("__name__")), (space, Names()))[1].add(names)

        for depth, frame in enumerate(found.frames if (found := self.frames()) else ()):
            code, names = frame.f_code, names_ahead(frame.f_code, frame.f_lasti)
            if is_users(str(frame.f_globals.get("__name__"))):
                note(frame.f_globals, names)
                self.names.targets.update(code.co_varnames[: code.co_argcount])
            if code.co_name != "<module>":
                own = {n: x for n, x in cpython.locals_of(frame).items() if n in names.used}
                yield f"{depth} {code.co_name}", _Scope(own, partial(cpython.set_locals, frame))
        done, seen = set[FunctionType](), set[tuple[str, str]]()
        while True:
            for function in (met := list(dict.fromkeys(_users(encoder.functions, done)))):
                done.add(function)
                note(function.__globals__, names_ahead(function.__code__))
                if function.__closure__:
                    yield f"closure {function.__qualname__}", _closure_of(function)
            new = [(key, n) for key, (_, x) in modules.items() for n in sorted(x.used)]
            new = [each for each in new if each not in seen and each[1] in modules[each[0]][0]]
            if not (new or met):
                break
            for key, name in new:
                seen.add((key, name))
                if type(value := (space := modules[key][0])[name]) not in SCALARS:
                    yield f"{key}.{name}", _Scope({name: value}, space.update)
        for key, (space, names) in modules.items():  # those that only cells set are the user's
            for name in sorted(names.stored & space.keys()):
                if type(space[name]) in SCALARS:
                    yield f"{key}.{name}", _Scope({name: space[name]}, space.update)
        self._modules = {key: space for key, (space, _) in modules.items()}

    def _weights_of(self, module: nn.Module) -> Weights | None:
        if id(module) not in self._weights:
            own, its = (set(map(id, each.parameters())) for each in (self._model, module))
            weights = Weights(module)
            # One of the model's size is its average, which changes though it is frozen.
            weights.frozen.are_shared = len(its) != len(own)
            is_new = its - own or not (its or next(module.buffers(), None) is None)
            if not is_new:
                return None
            self._weights = {**dict(list(self._weights.items())[-8:]), id(module): weights}
        return self._weights[id(module)]

    def named(self, wanted: Callable[[object], bool]) -> dict[str, Any]:
        """Of the variables that the loop's own code uses. It must stand at a boundary."""
        found: dict[str, Any] = {}
        for frame in frames.frames if (frames := self.frames()) else ():
            if is_users(str(frame.f_globals.get("__name__"))):
                space = {**frame.f_globals, **cpython.locals_of(frame)}
                used = names_ahead(frame.f_code, frame.f_lasti).used & space.keys()
                for helper in _users([space[name] for name in used], set()):
                    space = {**helper.__globals__, **_closure_of(helper).values, **space}
                    used |= names_ahead(helper.__code__).used & space.keys()
                found |= {name: space[name] for name in sorted(used) if wanted(space[name])}
        return found

    def graphs(self) -> dict[str, list[Tensor]]:
        frames = found.frames if (found := self.frames()) else ()
        held = (item for frame in frames for item in cpython.locals_of(frame).items())
        return {name: [x] for name, x in held if isinstance(x, Tensor) and x.grad_fn is not None}

    def state_dict(self) -> dict[str, Any]:
        nodes, start, frames = self.look(with_states=True)[1], self._start or {}, self.frames()
        own = Encoder(self._weights_of).own_state
        return {
            "scopes": {key: changes(each, start.get(key, {})) for key, each in nodes.items()},
            "listed": [("object", InMemory(x), None, own(x)) for x in self._listed],
            "data": self._unchanged_data(),
            "counters": list(map(cpython.place_of, frames.counters())) if frames else [],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        scopes, frames = self.look(with_states=False)[0], self.frames()
        decoder = Decoder(self._weights_of, self.names.targets if self.are_kept else None)
        for each, (*_, own) in zip(self._listed, state["listed"], strict=False):
            decoder.load_own(each, own)
        for key, nodes in state["scopes"].items():
            space = self._modules.get(key.rpartition(".")[0])  # a global may be unbound as yet
            if scope := scopes.get(key) or (space and _Scope(space, space.update)):
                start = (self._start or {}).get(key, {})
                scope.bind(decoder.variables(nodes, start, scope.values))
        counters = frames.counters() if frames else []
        for counter, place in zip(counters, state["counters"], strict=False):
            cpython.move(counter, place)
        self.lost = decoder.lost

    def lengthened(self, state: dict[str, Any]) -> dict[str, Any]:
        """For a resume, at which the outermost ``range`` may have another end."""
        live = list(map(cpython.place_of, frames.counters())) if (frames := self.frames()) else []
        saved = [list(each) for each in state["counters"]]
        if list(map(len, live)) != list(map(len, saved)):
            raise FolderError(refusals.OTHER_LOOP)
        if differs(state.get("data"), self._data):
            names = ", ".join(f"`{name[1:]}`" for name in self._data)
            raise FolderError(
                f"The checkpoint is of a run on other training data, in {names}. If those are "
                f"drawn at random, seed them. {OTHER_DATA}"
            )
        if saved and len(saved[0]) == 3:
            saved[0][1] = live[0][1]
        return state | {"counters": saved}

    def roll_back(self, state: dict[str, Any]) -> None:
        """Networks and scalers go back. Schedulers and generators go on, with the data."""
        decoder = Decoder(self._weights_of)
        for value, own in own_states(state):
            is_schedule = hasattr(value, "get_last_lr") or hasattr(value, "optimizer")
            if hasattr(value, "load_state_dict") and not is_schedule:
                decoder.load_own(value, own)


def _users(met: list[Any], done: set[FunctionType]) -> Iterator[FunctionType]:
    for each in met:
        each = getattr(each, "func", each) if isinstance(each, partial) else each
        each = each.__func__ if type(each).__name__ in ("method", "staticmethod") else each
        while isinstance(each, FunctionType):
            if each not in done and is_users(str(each.__globals__.get("__name__"))):
                yield each
            each = getattr(each, "__wrapped__", None)  # as under torch.no_grad()


def _closure_of(function: FunctionType) -> _Scope:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    values = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # it is empty
            values[name] = cell.cell_contents

    def bind(bound: dict[str, Any]) -> None:
        for name in bound.keys() & cells.keys():
            cells[name].cell_contents = bound[name]

    return _Scope(values, bind)


def _is_drawn(value: object) -> bool:
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase):
        return False
    return not getattr(value, "gi_running", False) and getattr(value, "gi_frame", True) is not None
