"""All that decides a run's future, as pieces that each have a ``state_dict``."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.data import Dataset

from ..torchutil import compat
from ..torchutil.isolation import LazyModules
from ..torchutil.tensors import copied, is_overwritten
from ..torchutil.weights import Weights
from . import format3
from .inspection import SCALARS, Reading, attributes_of, is_a, is_users
from .objects import Objects
from .position import Position

_MOST_BYTES, _MOST_ITEMS = 8 * 2**20, 2**15  # of one attribute


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class LoopState:
    """The registry that snapshots and checkpoints both take, and the limits on going back.

    This base has no limits. A loop whose code is the user's can return only to the line at which it
    stands, and says so through the methods from ``place`` on.
    """

    weights: Weights
    pieces: Mapping[str, Stateful] = {}
    rank = 0
    can_roll_back = False  # where it cannot rewind
    is_optional = False  # the training goes on if it cannot be copied

    def register(
        self, position: Position, pieces: Mapping[str, Stateful], loss: object = None
    ) -> None:
        """Set the pieces. They are loaded in their order, after those that every loop has."""
        model = self.weights.model
        self.attributes = Attributes(model, loss, *self.weights.optimizers)
        self.lazy = LazyModules(model)
        own = {"position": position, "weights": self.weights, "attributes": self.attributes}
        self.pieces = {**own, **pieces}  # type: ignore[dict-item]

    def state_dict(self) -> dict[str, Any]:
        """The whole state. It refers to live tensors: copy or save it before the next step."""
        return {key: piece.state_dict() for key, piece in self.pieces.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load each piece that the state has. The state is not changed, and can be loaded again."""
        self.lazy.unmake_all_but(state["weights"]["model"])
        for key, piece in self.pieces.items():
            if key in state:
                piece.load_state_dict(state[key])

    def own_part(self, state: dict[str, Any]) -> dict[str, Any]:
        """This rank's state, from a file with rank 0's pieces and those in which ranks differ."""
        return state | state["ranks"][self.rank] if "ranks" in state else state

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Steps may be taken in the block. Then the model and the optimizers are as they were."""
        keys = [key for key in ("weights", "attributes", "stepper") if key in self.pieces]
        saved = copied({key: self.pieces[key].state_dict() for key in keys})
        gradients = [(each, each.grad) for each in self.weights.parameters().values()]
        for parameter, _ in gradients:
            parameter.grad = None
        try:
            yield
        finally:
            LoopState.load_state_dict(self, saved)  # a subclass would move its data too
            for parameter, gradient in gradients:
                parameter.grad = gradient

    @property
    def repeatable(self) -> bool:
        """False if the data can be read only once."""
        return True

    @property
    def is_exact(self) -> bool:
        """True if the same steps give the same numbers, bit for bit."""
        return all(each.is_cpu for each in self.weights.parameters().values())

    def place(self) -> dict[str, Any] | None:
        """Where the loop's code stands, as plain data. None where a snapshot would be of no use."""
        return {}

    def obstacle(self, place: Any = None) -> str:
        """Why the loop cannot return to that place, or else to any. Empty if it can."""
        return ""

    def trial_obstacle(self) -> str:
        """Why the loop must not take steps that may be discarded. Empty if it may."""
        return ""

    def doubt(self) -> str:
        """Names state that probably decides the next steps but cannot be saved, with the cure."""
        return ""

    def caveats(self) -> list[str]:
        """All that is known to stay as it is when the loop goes back, each with its cure."""
        return []

    def counters(self) -> dict[str, Any]:
        """The numbers in the loop's variables, by name, that should repeat after going back."""
        return {}

    def is_last_chance(self) -> bool:
        """True if the loop may end before it can be sent back again."""
        return False

    def pauses_between_epochs(self) -> bool:
        """True if the loop is about to pause between epochs, where it can take no snapshot."""
        return False

    def begins_lap(self) -> bool:
        """True if the loop has just left a stretch that it cannot return to."""
        return False

    def roll_back(self, state: dict[str, Any]) -> None:
        """Load the weights and the optimizer. The data, the step and the schedule go on."""
        raise NotImplementedError


class Attributes:
    """What the model and the loss keep in plain attributes, as with ``self.t += 1``.

    Only those that have changed are saved: a constant may be data or a secret, and a resume may
    bring a new one. One that is large at the start is taken for data, and is left as it is.
    """

    def __init__(self, model: nn.Module, loss: object = None, *ignored: object) -> None:
        self._roots = {"model": model} | ({"loss": loss} if isinstance(loss, nn.Module) else {})
        own = [x for root in self._roots.values() for x in parts_of(root)]
        self._objects = Objects([*own, *ignored], _is_users_object)
        values = self._values()
        readings = {name: self._read(value) for name, value in values.items()}
        self._large = {n for n, x in readings.items() if not x.is_whole or x.bytes > _MOST_BYTES}
        self._digests = {name: each.digest for name, each in readings.items()}
        # An object with a state of its own does not show when that changes.
        self._changed = {name for name, each in readings.items() if each.stateful} - self._large
        small = {name: each for name, each in values.items() if name not in self._large}
        self._objects.adopt(small)
        self._start = copied(self._objects.save(small))

    def _layers(self) -> dict[str, nn.Module]:
        layers = (x for name, root in self._roots.items() for x in root.named_modules(prefix=name))
        return {compat.plain_name(f"{path}.")[:-1]: each for path, each in layers}

    def _values(self) -> dict[str, Any]:
        layers = self._layers().items()
        return {f"{p}.{name}": x for p, each in layers for name, x in attributes_of(each).items()}

    def _read(self, value: object) -> Reading:
        bounds = {"items": _MOST_ITEMS, "size": _MOST_BYTES}
        return Reading(value, self._objects.ignored, _is_users_object, **bounds)

    def _note_changes(self) -> dict[str, Any]:
        values = self._values()
        for name in (values.keys() | self._start.keys()) - self._changed - self._large:
            is_there = name in values and name in self._digests
            if not is_there or self._read(values[name]).digest != self._digests[name]:
                self._changed.add(name)
        return values

    def large(self) -> dict[str, nn.Module]:
        """The attributes that are left as they are, each with the module that has it."""
        layers = self._layers() if self._large else {}
        paths = {name: name.rpartition(".")[0] for name in sorted(self._large)}
        return {name: layers[path] for name, path in paths.items() if path in layers}

    def state_dict(self) -> dict[str, Any]:
        values = self._note_changes()
        return self._objects.save({n: x for n, x in values.items() if n in self._changed})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        values, layers = self._note_changes(), self._layers()
        if state.keys() & self._roots.keys():
            state = format3.attributes(state, self._start, layers.keys())
        self._changed |= state.keys() - self._large
        nodes = {name: x for name, x in (self._start | state).items() if name in self._changed}
        restored = self._objects.restore(nodes, values)
        for name in self._changed:
            path, _, own = name.rpartition(".")
            if path in layers and name in restored:
                vars(layers[path])[own] = restored[name]
            elif name in values and is_a(values[name], (*SCALARS, Tensor, list)):
                del vars(layers[path])[own]  # the forward pass has added it since


def parts_of(model: nn.Module) -> list[object]:
    return [*model.modules(), *model.parameters(), *model.buffers()]


def _is_users_object(value: object) -> bool:
    is_namespace = is_a(value, (SimpleNamespace, Namespace))
    return is_namespace or (is_users(type(value).__module__) and not is_a(value, Dataset))


class Gradients:
    """The gradients as a piece of the state, for a loop whose next step may add to them."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.are_pending = weights, True

    def state_dict(self) -> dict[str, Any]:
        named = self._weights.parameters().items() if self.are_pending else ()
        found = {name: p.grad for name, p in named if p.grad is not None}
        return {"gradients": {n: g.detach() for n, g in found.items() if not is_overwritten(g)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, parameter in self._weights.parameters().items():
            saved = state.get("gradients", {}).get(name)
            parameter.grad = None if saved is None else saved.to(parameter.device, copy=True)
