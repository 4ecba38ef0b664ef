"""The part of a loop's state that is in its variables. Only what is listed here is ever written.

- What ``state=`` has handed us: objects go back in place, and named variables are assigned again.
- Objects that the loop uses and that have a state of their own, through their own methods.
- Numbers and texts that the loop's own code assigns, unless somebody else has since.
- After a pass's last step, those temporaries of that step which the code after the loop reads.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ...data.identity import OTHER_DATA, Identity, data_among, differs, identity_of
from ...loop import inspection
from ...loop.inspection import attributes_of, has_state, is_a, is_loader, is_scalar
from ...loop.objects import Objects
from ...loop.restoring import name_of
from ...loop.state import parts_of
from ...storage import FolderError
from ...torchutil.tensors import InMemory
from .. import refusals
from ..driver import LoopInfo
from .changes import Changes
from .frames import Frame, frames_of, site_of
from .scope import UNBOUND, Scope, Sites, Variable

_CLOCKS = {"time", "perf_counter", "monotonic", "process_time", "now", "default_timer"}


class Variables:
    """Saves and loads the loop's variables, and names those that change but do not go back.

    ``large`` gives those attributes of the model that are too large to go back with it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        info: LoopInfo,
        large: Callable[[], Mapping[str, nn.Module]],
    ) -> None:
        self._model, self._optimizers, self._info, self._large = model, optimizers, info, large
        self._names = [each for each in info.state if isinstance(each, str)]
        self._given: dict[str, Any] = {}  # the objects in ``state=``, by key
        self._objects = Objects([*parts_of(model), *optimizers])
        self._temporaries = Objects(self._objects.first.values(), lambda value: False)
        self._changes, self._sites, self._seen = Changes(), Sites(), set[object]()
        self._changes.ignore([model, *optimizers], model.modules())
        self.is_on = True  # a run without a model has no state
        self.at_start: dict[FrameType, int] = {}
        self.at: FrameType | None = None  # while the loop stands at a boundary
        self.is_after_pass = False  # the next thing that the loop does may be to leave its ``for``
        self.are_kept = False  # the loop's own code has asked to go back, and must remember that
        self._was_kept = False  # ``are_kept``, at the last load
        self.tracked: tuple[str, ...] = ()
        self._tracked: dict[str, None] = {}  # beside the model and the optimizers
        self._first_names = {id(model): "model"} | {id(x): "optimizer" for x in optimizers}
        self.cures: dict[str, str] = {}  # for the names that ``state=`` cannot help
        self.lost: list[str] = []  # what the last load has left as it was, each with the reason
        self.fetches_own_data = False
        self._arrays: dict[str, Any] | None = None
        self._data: Identity = {}
        self._call = object()  # of the loop's function, whose objects last no longer
        self._readers: dict[str, Callable[[], Any]] = {}  # of variables that others can assign
        self._before_others: dict[str, Any] = {}
        self._turns_of_others, self._assigned_by_others = 0, dict[str, int]()

    # Reading.

    def frames(self) -> list[Frame]:
        if self.at is None or self._info.is_framework:
            return []
        return frames_of(self.at, self.at_start)

    def scope(self) -> Scope:
        scope, frames = Scope(self._objects.ignored), self.frames()
        if self._info.is_framework:
            scope.add_objects(self._info.roots, self._model)
        else:
            scope.add_frames(frames, self._sites)
        for path, layer in self._large().items():
            scope.add_attribute(layer, path)
        scope.add_listed(self._names, frames)
        return scope

    @property
    def untracked(self) -> tuple[str, ...]:
        return tuple(self._changes.changed | self.cures)

    @property
    def listed(self) -> list[str]:
        """The names of what ``state=`` has."""
        return [*map(_name_in, self._given), *self._names]

    def is_listed(self, value: object) -> bool:
        return self._objects.has_saved(value) or id(value) in map(id, self._objects.first.values())

    @property
    def iterators(self) -> list[str]:
        return list(self._changes.iterators)

    def begin(self) -> None:
        """The loop has come to a line of its code. What differs from now on, it has changed."""
        if not self.is_on or (site := site_of(self.frames())) in self._seen:
            return
        is_first, scope = not self._seen, self.scope()
        self._seen.add(site)
        if is_first:
            self._take_listed(scope)
        self.look(scope)
        if self.fetches_own_data and self._arrays is None:
            self._arrays = data_among(_only_read(scope))
            # Zeros are yet to be filled.
            self._data = {n: sums for n, sums in identity_of(self._arrays).items() if sums[1]}

    def begin_again(self) -> None:
        """The loop's function is about to be called again."""
        self._seen, self._call = set(), object()
        self._changes.begin_again()

    def _take_listed(self, scope: Scope) -> None:
        """Check the names in ``state=``, and learn its objects as they are at the start."""
        known = {x.name for x in scope.variables.values()} | scope.mentioned
        if unknown := [name for name in self._names if name not in known]:
            raise ValueError(refusals.unknown_name(unknown[0]))
        keys = {id(x.value): x.key for x in reversed(scope.variables.values())}
        self._given = self._given or {
            keys.get(id(each), f"given state[{index}]"): each
            for index, each in enumerate(self._info.state)
            if not isinstance(each, str)
        }
        # What the loop binds anew may be a view of other data in a resumed run.
        named = {x.key: x.value for x in _listed_in(scope) if not x.is_assigned}
        self._objects.adopt(self._given | named)
        self._changes.ignore((self._given | named).values(), self._objects.first.values())

    def _listed_values(self, scope: Scope) -> dict[str, Any]:
        return self._given | {each.key: each.value for each in _listed_in(scope)}

    def look(self, scope: Scope | None = None) -> dict[str, Any]:
        """Bring ``tracked`` and ``untracked`` up to date. Returns what has a state of its own."""
        scope = scope or self.scope()
        own = list(scope.variables.values())
        lasting = [x for x in own if not x.is_listed and (x.is_carried or has_state(x.value))]
        found = self._changes.look(lasting)
        self._readers = {x.key: x.read for x in own if x.is_assigned and x.read}
        self.cures |= {x.name: refusals.on_stack(x.name) for x in own if x.is_on_stack}
        self.cures |= {name: refusals.drawn_from(name) for name in self.iterators}
        for key, kind in self._objects.unreadable.items():
            self.cures[_name_in(key)] = refusals.unreadable(_name_in(key), kind)
        names = {id(each.value): each.name for each in reversed(own)}
        self._first_names |= {key: names[key] for key in self._first_names.keys() & names.keys()}
        tracked = [_name_in(key) for key, x in found.items() if self._is_worth_naming(x)]
        tracked += self.listed
        tracked += [each.name for each in _numbers_in(scope)]
        self._tracked |= dict.fromkeys(tracked)
        everything = dict.fromkeys(self._first_names.values()) | self._tracked
        self.tracked = tuple(name for name in everything if name not in self.untracked)
        return found

    def _is_worth_naming(self, stateful: object) -> bool:
        """False for a loader, and for a part or a wrapper of the model."""
        if is_a(stateful, nn.Module):
            return self._objects.weights_of(stateful) is not None  # type: ignore[arg-type]
        return not inspection.is_loader(stateful)

    def named(self, wanted: Callable[[object], bool]) -> dict[str, Any]:
        return {x.name: x.value for x in self.scope().variables.values() if wanted(x.value)}

    def graphs(self) -> dict[str, list[Tensor]]:
        held = (item for frame in self.frames() for item in frame.read().items())
        return {name: [x] for name, x in held if is_a(x, Tensor) and x.grad_fn is not None}

    def counters(self) -> dict[str, Any]:
        """The numbers that one step hands to the next, which must repeat after going back."""
        if self._was_kept:
            return {}
        scope = self.scope()
        has_clock = not _CLOCKS.isdisjoint(scope.names.attributes | scope.names.read)
        own = (x for x in _numbers_in(scope) if x.is_carried and not x.is_target)
        own = (x for x in own if x.key not in self._assigned_by_others and x.name not in self.cures)
        return {x.name: x.value for x in own if type(x.value) is int or not has_clock}

    # A variable that a cell assigns is no longer the loop's to set back.

    def before_others(self) -> None:
        self._before_others = {key: read() for key, read in self._readers.items()}

    def after_others(self) -> None:
        before, self._before_others = self._before_others, {}
        self._turns_of_others += 1
        for key, read in self._readers.items():
            if key in before and read() is not before[key]:
                self._assigned_by_others[key] = self._turns_of_others

    # Saving and loading.

    def state_dict(self) -> dict[str, Any]:
        scope = self.scope()
        listed, found = self._objects.save(self._listed_values(scope)), self.look(scope)
        own = scope.variables.values() if self.is_after_pass else ()
        last = (x for x in own if x.is_read_after and not x.is_listed)
        return {
            "listed": listed,
            "found": dict(self._own_states(found)),
            "numbers": {x.key: self._objects.copy_of(x.value) for x in _numbers_in(scope)},
            "last": {
                x.key: self._temporaries.copy_of(x.value)
                for x in last
                if not (x.value is UNBOUND or is_scalar(x.value) or has_state(x.value))
            },
            "untracked": list(self._changes.changed),
            "data": self._unchanged_data(),
            "when": InMemory((self._call, self._turns_of_others)),
        }

    def _own_states(self, found: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        saved = set[int]()
        for key, value in found.items():
            name, state = _name_in(key), None
            if id(value) not in saved and not self._objects.has_saved(value):
                saved.add(id(value))
                try:
                    state = self._objects.state_of(value, key)
                except Exception as error:  # we were not asked to save it, so it costs nothing else
                    self.cures[name] = refusals.unsaved(name, error)
            yield key, {"object": InMemory(value), "type": name_of(type(value)), "state": state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only while the loop runs. One that has ended loads it once it has been called again."""
        if self.at is None:
            return
        scope, (call, turns) = self.scope(), state["when"].value if state["when"] else (None, 0)
        self.lost, self._was_kept = [], self.are_kept
        self._changes.changed |= {n: None for n in state["untracked"] if n not in self._names}

        def assign(key: str, value: Any) -> None:
            variable = scope.variables.get(key)
            if not (variable and variable.is_assigned and variable.assign):
                return
            if variable.value is value:
                return
            if self._assigned_by_others.get(key, 0) > turns:
                if variable.is_carried:
                    self.lost.append(refusals.assigned_elsewhere(variable.name))
            elif variable.is_target or not (self.are_kept and is_scalar(value)):
                variable.assign(value)

        for key, value in self._match(state["found"], scope, is_same_call=call is self._call):
            self._load_own_state(key, value, state["found"][key])
            assign(key, value)  # the loop may have made another in its place
        self._load_listed(state["listed"], scope)
        for key, value in self._temporaries.restore(state["numbers"], {}).items():
            live = scope.variables[key].value if key in scope.variables else UNBOUND
            is_ours = live is UNBOUND or is_scalar(live) or has_state(live)
            if is_ours or not scope.variables[key].is_carried:
                assign(key, value)
        for key, value in self._temporaries.restore(state["last"], {}).items():
            assign(key, value)

    def _match(
        self, saved: Mapping[str, Any], scope: Scope, *, is_same_call: bool
    ) -> Iterator[tuple[str, Any]]:
        """Each key with its live object. A new call of the loop's function has made new ones."""
        live = {} if is_same_call else self.look(scope)
        for key, each in saved.items():
            value = each["object"].value if is_same_call else live.get(key)
            if name_of(type(value)) == each["type"]:
                yield key, value
            elif each["state"]:
                self._note_lost([key])

    def _load_own_state(self, key: str, value: Any, saved: Mapping[str, Any]) -> None:
        self._objects.load_into(value, saved["state"], key)
        self._note_lost(self._objects.lost)

    def _load_listed(self, saved: Mapping[str, Any], scope: Scope) -> None:
        listed = self._listed_values(scope)
        named = {key: each for key, each in scope.variables.items() if each.is_listed}
        nodes = {key: node for key, node in saved.items() if key in listed or key in named}
        for key, value in self._objects.restore(nodes, listed).items():
            if (variable := named.get(key)) and variable.assign and value is not variable.value:
                variable.assign(value)
            elif value is not listed.get(key):
                self._note_lost([key])
        self._note_lost(self._objects.lost)
        self._changes.changed |= dict.fromkeys(map(_name_in, saved.keys() - nodes.keys()))

    def _note_lost(self, keys: Sequence[str]) -> None:
        self.lost += [refusals.not_in_file(_name_in(key)) for key in keys]

    def roll_back(self, state: dict[str, Any]) -> None:
        """Networks, scalers and what is listed go back. Schedulers and generators go on."""
        scope, self.lost, when = self.scope(), [], state["when"]
        is_same_call = bool(when) and (self.at is None or when.value[0] is self._call)
        if is_same_call or self.at:
            for key, value in self._match(state["found"], scope, is_same_call=is_same_call):
                if _rolls_back(value):
                    self._load_own_state(key, value, state["found"][key])
        listed = self._listed_values(scope)
        saved = {key: x for key, x in state["listed"].items() if _rolls_back(listed.get(key))}
        self._load_listed(saved, scope)

    def check_listed(self) -> None:
        """For a run with a folder: refuse what no checkpoint could hold."""
        for key, kind in self._objects.unreadable.items():
            if key in self._given or _name_in(key) in self._names:
                raise FolderError(refusals.no_file_for(_name_in(key), kind))

    # The data of a loop that picks its own batches.

    def _unchanged_data(self) -> Identity:
        """What the loop writes to, such as a replay buffer, is no data."""
        now = identity_of(self._arrays) if self._data else {}
        self._data = {n: sums for n, sums in self._data.items() if now.get(n) == sums}
        return self._data

    def check_data(self, state: dict[str, Any]) -> None:
        if differs(state.get("data"), self._data):
            names = ", ".join(f"`{name.split('/')[1]}`" for name in self._data)
            raise FolderError(
                f"The checkpoint is of a run on other training data, in {names}. If those are "
                f"drawn at random, seed them. {OTHER_DATA}"
            )


def _listed_in(scope: Scope) -> list[Variable]:
    return [x for x in scope.variables.values() if x.is_listed and x.value is not UNBOUND]


def _numbers_in(scope: Scope) -> list[Variable]:
    """The numbers, texts and the like that the loop assigns, unless ``state=`` has them."""
    assigned = (x for x in scope.variables.values() if x.is_assigned and not x.is_listed)
    return [each for each in assigned if is_scalar(each.value)]


def _name_in(key: str) -> str:
    return key.partition(" ")[2]


def _rolls_back(value: object) -> bool:
    """False for a scheduler, a generator and a loader, which go on in a roll-back."""
    if not has_state(value):
        return True
    is_schedule = hasattr(value, "get_last_lr") or hasattr(value, "optimizer")
    return hasattr(value, "load_state_dict") and not (is_schedule or is_loader(value))


def _only_read(scope: Scope) -> dict[str, Any]:
    """The arrays in variables that the loop never binds, and in its own objects and dicts."""
    own = (x for x in scope.variables.values() if not (x.is_assigned or is_a(x.value, nn.Module)))
    found = {each.name: each.value for each in own}
    for name, value in list(found.items()):
        held = attributes_of(value) if inspection.has_users_class(value) else {}
        held = value if type(value) is dict else held
        found |= {f"{name}.{key}": each for key, each in islice(held.items(), 64)}
    arrays = Tensor, np.ndarray
    return {n: x for n, x in found.items() if is_a(x, arrays) or inspection.is_data_frame(x)}
