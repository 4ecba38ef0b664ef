"""The random generators that decide a run's future: torch's, NumPy's and Python's."""

import json
import pickle
import random
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import mtrand
from torch import Tensor

from ..core.control import turns
from . import compat

GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_BIT_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"
_SCALARS = frozenset({type(None), bool, int, float, str})  # most of a loader's attributes
_DEPTH = 7  # a loader's Subset's dataset's transform's list of steps' generator
_MOST_SEARCHED = 64  # a longer list holds samples


def generators_in(value: Any) -> list[Any]:
    """The generators that a dataset, a sampler or a collator keeps to itself."""
    found, level, seen = list[Any](), [value], set[int]()
    for _ in range(_DEPTH + 1):
        fresh = {id(x): x for x in level if type(x) not in _SCALARS and id(x) not in seen}
        if not fresh:
            break
        seen, level = seen | fresh.keys(), []
        for each in fresh.values():
            held = each if isinstance(each, list | tuple | dict) else getattr(each, "__dict__", ())
            if isinstance(each, GENERATORS):
                found.append(each)
            elif len(held) <= _MOST_SEARCHED:
                level += held.values() if isinstance(held, dict) else held
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def state_of(generator: Any) -> Any:
    """The generator's state as plain data, which loads with ``weights_only=True``."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    legacy = isinstance(generator, np.random.RandomState)
    state = generator.get_state(legacy=False) if legacy else generator.bit_generator.state
    # NumPy's words are wider than a file's whole numbers.
    return json.dumps(state, default=np.ndarray.tolist)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(state)
    else:
        generator.set_state(state if isinstance(state, Tensor) else json.loads(state))


def states_of(generators: Sequence[Any]) -> list[Any]:
    """Each one's state, with the name of its type."""
    return [[type(each).__name__, state_of(each)] for each in generators]


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    """Load what ``states_of`` gave, where it fits: the data's code may have been edited since."""
    for each, (name, saved) in zip(generators, states, strict=False):
        with suppress(ValueError, TypeError):
            if name == type(each).__name__:
                set_state(each, saved)


@dataclass(frozen=True)
class RandomState:
    """What ``Randomness.capture`` returns. The fields' names are the stored keys."""

    cpu: Tensor
    accelerator: Tensor | None
    numpy: dict[str, Any]
    python: Any
    loaders: list[Tensor]
    workers: list[Any]
    private: list[Any]
    devices: list[Tensor]  # the accelerator's, by index
    bit_generator: Any = None  # NumPy's, which the user can swap for another kind

    def state_dict(self) -> dict[str, Any]:
        """The state as tensors and numbers, which load with ``weights_only=True``."""
        version, words, gauss = self.python
        stored = {name: x for name, x in vars(self).items() if name != "bit_generator"}
        stored["numpy"] = _stored_numpy(self.numpy)
        stored["python"] = [version, torch.from_numpy(np.array(words, np.int64)), gauss]
        return stored

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "RandomState":
        version, words, gauss = state["python"]
        lists = {name: state.get(name, []) for name in ("loaders", "workers", "private", "devices")}
        numpy, python = _loaded_numpy(state["numpy"]), (version, tuple(words.tolist()), gauss)
        return cls(state["cpu"], state["accelerator"], numpy, python, **lists)


def _stored_numpy(state: dict[str, Any]) -> Any:
    """A list like ``np.random.get_state()``'s for the usual bit generator, or else JSON."""
    if state["bit_generator"] != "MT19937":
        return json.dumps(state, default=np.ndarray.tolist)
    keys = torch.from_numpy(state["state"]["key"].astype(np.int64))
    return ["MT19937", keys, state["state"]["pos"], state["has_gauss"], state["gauss"]]


def _loaded_numpy(stored: Any) -> dict[str, Any]:
    if isinstance(stored, str):
        return dict(json.loads(stored))
    name, keys, position, has_gauss, gauss = stored
    words = {"key": keys.numpy().astype(np.uint32), "pos": position}
    return {"bit_generator": name, "state": words, "has_gauss": has_gauss, "gauss": gauss}


def _restore_numpy(state: RandomState) -> None:
    kind, present = state.numpy["bit_generator"], mtrand.get_bit_generator()
    if state.bit_generator not in (None, present):
        mtrand.set_bit_generator(state.bit_generator)
    elif type(present).__name__ != kind and kind in _BIT_GENERATORS:
        mtrand.set_bit_generator(getattr(np.random, kind)(0))
    np.random.set_state(state.numpy)


def _devices_in_use() -> Iterator[tuple[Any, torch.device]]:
    """Each accelerator device with torch's module for it. Asking initialises none."""
    for kind in compat.accelerator_kinds():
        module: Any = getattr(torch, kind, None)
        if hasattr(module, "is_initialized") and module.is_initialized():
            yield from ((module, torch.device(kind, i)) for i in range(module.device_count()))


def fingerprint() -> object:
    """Changes whenever a global generator is seeded or drawn from."""
    states = [module.get_rng_state(each) for module, each in _devices_in_use()]
    torchs = [each.numpy().tobytes() for each in (torch.get_rng_state(), *states)]
    return torchs, pickle.dumps(np.random.get_state(legacy=False)), random.getstate()


class Randomness:
    """The global generators, and those of some loaders, workers and datasets.

    Those of every GPU count as global, since a model or its data may draw on any of them. The state
    of ``device``'s is also kept apart, so that it follows a run that resumes on another one.
    """

    def __init__(
        self,
        device: torch.device,
        loaders: Sequence[torch.Generator] = (),
        workers: Sequence[Any] = (),
        private: Sequence[Any] = (),
    ) -> None:
        self._device, self._loaders, self._workers = device, loaders, workers
        self._private = private
        self._accelerator = None if device.type == "cpu" else torch.get_device_module(device)

    def capture(self) -> RandomState:
        accelerator = self._accelerator
        return RandomState(
            cpu=torch.get_rng_state(),
            accelerator=accelerator.get_rng_state(self._device) if accelerator else None,
            numpy=np.random.get_state(legacy=False),
            python=random.getstate(),
            loaders=[each.get_state() for each in self._loaders],
            workers=[each.get_state() for each in self._workers],
            private=states_of(self._private),
            devices=[module.get_rng_state(each) for module, each in _devices_in_use()],
            bit_generator=mtrand.get_bit_generator(),
        )

    def restore(self, state: RandomState) -> None:
        torch.set_rng_state(state.cpu)
        for (module, device), saved in zip(_devices_in_use(), state.devices, strict=False):
            module.set_rng_state(saved, device)
        if self._accelerator and state.accelerator is not None:
            self._accelerator.set_rng_state(state.accelerator, self._device)
        _restore_numpy(state)
        random.setstate(state.python)
        for kind, states in ((self._loaders, state.loaders), (self._workers, state.workers)):
            for each, saved in zip(kind, states, strict=False):
                each.set_state(saved)
        set_states(self._private, state.private)

    @contextmanager
    def untouched(self) -> Iterator[None]:
        """Whatever the block draws, the generators are as they were afterwards."""
        with turns.holding():
            before = self.capture()
            try:
                yield
            finally:
                self.restore(before)

    def state_dict(self) -> dict[str, Any]:
        return self.capture().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restore(RandomState.from_state_dict(state))


@turns.holding()
def take_seed(seed: int | None) -> int:
    """Seed the global generators if asked to, and return the seed of our own shuffling."""
    if seed is None:
        # It follows torch.manual_seed without drawing a number.
        drawn = torch.rand(4, generator=torch.default_generator.clone_state(), device="cpu")
        return zlib.crc32(drawn.numpy().tobytes())
    torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    return seed
