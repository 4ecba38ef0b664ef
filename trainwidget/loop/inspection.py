"""Reading the user's objects without running their code: what kind each is, and if it changed."""

import sys
import sysconfig
import zlib
from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from types import GeneratorType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Sampler

from ..torchutil import compat
from ..torchutil.randomness import GENERATORS
from ..torchutil.transfers import HostCopies

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, deque, set, tuple)
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
# What a loop reports to, or waits on. None of it decides the training.
_OUTPUTS = (
    *("trainwidget", "tqdm", "rich", "logging", "matplotlib", "IPython", "ipykernel", "ipywidgets"),
    *("torch.utils.tensorboard", "tensorboardX", "wandb", "mlflow", "optuna", "torch.profiler"),
    *("_io", "_csv", "csv", "tempfile", "threading", "_thread", "concurrent", "contextlib"),
)
_MOST_DEPTH = 8


@cache
def is_users(module: str) -> bool:
    """True for a cell, a script and any module that is not installed as a package."""
    if module == "__main__" or not (file := getattr(sys.modules.get(module), "__file__", None)):
        return module not in sys.stdlib_module_names
    return not (file.startswith(_LIBRARIES) or "-packages" in file)


def has_users_class(value: object) -> bool:
    return is_users(str(type(value).__module__))


def is_a(value: object, kinds: Any) -> bool:
    """``isinstance`` without asking the object, which may be a proxy."""
    return issubclass(type(value), kinds)


def is_scalar(value: object) -> bool:
    return type(value) in SCALARS or is_a(value, (np.number, np.bool_))


def is_loader(value: object) -> bool:
    """True for a DataLoader, and for accelerate's wrapper, whose ``__class__`` poses as one."""
    is_accelerates = type(value).__module__ == "accelerate.data_loader"
    return is_a(value, DataLoader) or (is_accelerates and isinstance(value, DataLoader))


def has_state(value: object) -> bool:
    """True if it can save and load itself: by ``state_dict``, or as a generator or a loader."""
    if is_loader(value) or is_a(value, GENERATORS):
        return True
    if is_a(value, (IterableDataset, Sampler)):  # the place in the data is kept elsewhere
        return False
    if not (hasattr(type(value), "load_state_dict") and hasattr(type(value), "state_dict")):
        return False
    # A callback inherits one that refers to nothing, and returns an empty dict.
    code = getattr(type(value).state_dict, "__code__", None)  # type: ignore[attr-defined]
    return code is None or bool(code.co_names or code.co_freevars)


def is_output(value: object) -> bool:
    """True for a progress bar, a logger, a file and the like."""
    kind: Any = type(value)
    return _is_output_type(kind)


@cache
def _is_output_type(kind: type) -> bool:
    return any(f"{x.__module__}.".startswith(f"{own}.") for x in kind.__mro__ for own in _OUTPUTS)


def is_plain_object(value: object) -> bool:
    """True if all of its state is in its attributes, as for an instance of a Python class."""
    kind: Any = type(value)
    if issubclass(kind, SimpleNamespace):
        return True
    is_pythons = kind.__new__ is object.__new__ and kind is not object
    is_pythons = is_pythons and kind.__reduce__ is object.__reduce__
    return is_pythons and not (is_output(value) or is_iterator(value))


def is_constant(value: object) -> bool:
    """True for a function, a class, a module, and a value that is hashed by its content."""
    is_by_content = type(value).__hash__ not in (None, object.__hash__)
    return is_by_content or callable(value) or is_a(value, ModuleType) or type(value) is object


def is_iterator(value: Any) -> bool:
    """True for a waiting generator that is not ours, and for a library's iterator."""
    if is_a(value, GeneratorType):
        if value.gi_running or value.gi_frame is None:
            return False
        return not str(value.gi_frame.f_globals.get("__name__")).startswith("trainwidget")
    return hasattr(type(value), "__next__") and not has_users_class(value)


def is_data_frame(value: object) -> bool:
    return "pandas" in sys.modules and is_a(value, sys.modules["pandas"].DataFrame)


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    own = (vars(base) for base in kind.__mro__ if "__slots__" in vars(base))
    return {n: x for each in own for n, x in each.items() if type(x) is MemberDescriptorType}


def dict_of(value: object) -> dict[str, Any]:
    """The object's own ``__dict__``, or an empty one. No ``__getattr__`` is called."""
    try:
        own: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return own


def attributes_of(value: object) -> dict[str, Any]:
    """Its attributes by name. Of a module, only those that torch does not manage."""
    found = {} if is_a(value, nn.parallel.DistributedDataParallel) else dict(dict_of(value))
    if is_a(value, nn.Module):
        return {name: each for name, each in found.items() if name not in compat.MODULES_OWN}
    for name, slot in slots_of(type(value)).items():
        with suppress(AttributeError):  # it is empty
            found[name] = slot.__get__(value)
    return found


def memory_of(tensor: Any) -> int:
    """The address of its storage, which its views share, or 0 if it has none."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (RuntimeError, ValueError):
        return 0


class Reading:
    """One bounded look at a value. Two ``digest``s differ if the value has changed in between.

    It reads up to ``items`` objects, and up to ``size`` bytes of each array. ``is_whole`` says
    whether that was all. Objects with a state of their own are collected in ``stateful``, by path.
    ``ignored`` has ids, and addresses of tensors. ``opens`` says which objects to look into.
    """

    def __init__(
        self,
        value: object,
        ignored: Container[int],
        opens: Callable[[object], bool] = lambda value: True,
        *,
        items: int = 512,
        size: int = 2**15,
    ) -> None:
        self._ignored, self._opens, self._size = ignored, opens, size
        self._seen: set[int] = set()
        self._host, self._fetched = HostCopies(), list[Tensor]()  # the samples from a device
        self.stateful: dict[str, Any] = {}
        self.is_whole, self.has_iterator, self.bytes = True, False, 0
        try:
            parts = self._read(value, "", items, 0)
            self._host.finish()
            self.digest = (parts, *map(_checksum, self._fetched)) if self._fetched else parts
        except Exception:  # another thread may be changing it
            self.digest, self.is_whole = None, False

    def _read(self, value: Any, path: str, room: int, depth: int) -> Hashable:
        if is_scalar(value):
            return value if value == value else "nan"
        if id(value) in self._ignored or id(value) in self._seen or is_output(value):
            return None
        if is_a(value, (Tensor, np.ndarray)):
            return self._array(value)
        self.has_iterator |= depth < 2 and is_iterator(value) and not has_state(value)
        if has_state(value):
            self.stateful[path] = value
            if not is_a(value, nn.Module):
                self._seen.add(id(value))
                return id(value) if depth else None
        if room < 1 or depth > _MOST_DEPTH:
            self.is_whole = False
            return len(value) if type(value) in CONTAINERS else None
        if (parts := self._parts(value, room)) is None:
            return getattr(type(value), "__name__", "") if callable(value) else _by_content(value)
        self._seen.add(id(value))
        count, named = parts
        self.is_whole &= len(named) >= count
        # The room is shared among those that can hold others, so that no one of them takes it all.
        share = (room - len(named)) // max(sum(not is_scalar(x) for _, x in named), 1)
        digest = count, *((key, self._read(x, path + key, share, depth + 1)) for key, x in named)
        # Beside its scaler and its schedulers, an Accelerator has only a count within the step.
        return None if type(value).__module__ == "accelerate.accelerator" else digest

    def _parts(self, value: Any, room: int) -> tuple[int, list[tuple[str, Any]]] | None:
        """The number of its parts, and some of them by name. None if it cannot be opened."""
        if is_data_frame(value):
            ends = value.iloc[:, :room].take([0, -1] if len(value) else [])
            return value.size + 2, [(".ends", repr(ends.to_numpy().tolist()))]
        for kind in CONTAINERS:
            if is_a(value, kind):
                count = kind.__len__(value)
                return count, list(_ends(value, kind, count, max(room // 2, 2)))
        if is_a(value, nn.Module):
            others = (x for x in value.named_modules() if id(x[1]) not in self._ignored)
            layers = islice(others, room // 8 + 1)
            own = [(f".{p}.{n}", x) for p, each in layers for n, x in attributes_of(each).items()]
        elif is_plain_object(value) and self._opens(value):
            own = [(f".{name}", each) for name, each in attributes_of(value).items()]
        else:
            return None
        return len(own), own[: max(room, 64)]

    def _array(self, value: Any) -> Hashable:
        if is_a(value, Tensor):
            if nn.parameter.is_lazy(value) or memory_of(value) in self._ignored:
                return None
            edits = compat.edit_count([value])
            if value.layout != torch.strided or value.is_meta or value.is_nested:
                return edits
            self.bytes += value.numel() * value.element_size()
            samples = self._samples(value.detach())
            if value.is_cpu:
                return edits, value.shape, *map(_checksum, samples)
            self._fetched += map(self._host.of, samples)
            return edits, value.shape
        self.bytes += value.nbytes
        plain = value if type(value) is np.memmap else np.asarray(value)
        return value.shape, *(zlib.crc32(x.tobytes()) for x in self._samples(plain))

    def _samples(self, array: Any) -> list[Any]:
        """All of a small array. Of a large one, its beginning and an even spread."""
        if array.nbytes <= self._size:
            return [array]
        self.is_whole = False
        first, spread = [], []
        left = 64 if is_a(array, np.memmap) else 1024  # on a disk, each place costs a read
        for axes, length in zip(range(array.ndim, 0, -1), array.shape, strict=True):
            count = min(length, max(round(left ** (1 / axes)), 1))
            left = max(left // count, 1)
            first.append(slice(count))
            spread.append(slice(None, None, length // count))
        return [array[tuple(first)], array[tuple(spread)]]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _ends(value: Any, kind: Any, count: int, most: int) -> Iterator[tuple[str, Any]]:
    """The first and the last items of a container, where a loop adds and removes them."""
    forwards: Iterable[tuple[Any, Any]]
    if kind is dict:
        forwards, backwards = dict.items(value), reversed(dict.items(value))
    else:
        forwards = enumerate(kind.__iter__(value))
        backwards = zip(range(-1, -count, -1), () if kind is set else reversed(value), strict=False)
    if count <= most:
        items: Iterable[tuple[Any, Any]] = islice(forwards, count)
    else:
        items = chain(islice(forwards, most // 2), islice(backwards, most // 2))
    for key, item in items:
        yield f"[{key!r}]" if is_scalar(key) else "[...]", item


def _by_content(value: object) -> int:
    try:
        return hash(value) if is_constant(value) else id(value)
    except Exception:
        return id(value)
