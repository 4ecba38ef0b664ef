"""Persistent DataLoader workers, whose random states carry on from one epoch to the next.

Each batch comes with its worker's random state, so that new workers can continue from it. They are
needed after a rewind, and after a knob is turned, since running workers have a copy of the knob.
"""

import copy
import io
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ..torchutil import compat
from ..torchutil.randomness import Randomness
from .left_out import LeftOut

_RANDOMNESS = Randomness(torch.device("cpu"))
_known: "weakref.WeakKeyDictionary[Any, PersistentWorkers]" = weakref.WeakKeyDictionary()


class PersistentWorkers:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._template = copy.copy(loader)
        self._loader: DataLoader[Any] | None = None
        self._states: dict[int, bytes] = {}  # by worker
        self._live: tuple[object, object] = None, None  # the running workers' states and knobs

    @classmethod
    def of(cls, loader: Any) -> "PersistentWorkers | None":
        """None if it has no persistent workers, or they have started and so are out of reach."""
        if type(loader) is not DataLoader or not loader.persistent_workers:
            return None
        if loader not in _known and not compat.has_workers(loader):
            _known[loader] = cls(loader)
        return _known.get(loader)

    def get_state(self) -> dict[int, bytes]:
        return self._states

    def set_state(self, states: dict[int, bytes]) -> None:
        self._states = states

    def batches(self, knobs: object, left_out: LeftOut) -> Iterator[Any]:
        knobs = knobs, left_out.rows
        if self._loader is None or self._live != (self._states, knobs):
            loader = self._loader = left_out.thinned(copy.copy(self._template))
            loader.collate_fn = partial(_collate_with_state, loader.collate_fn)
            loader.worker_init_fn = partial(_init_worker, loader.worker_init_fn, self._states)
            if self._states:  # only the first workers draw a seed
                loader.generator = torch.Generator()
        self._live = self._states, knobs
        return map(self._without_state, iter(self._loader))

    def _without_state(self, sent: Any) -> Any:
        batch, worker, state = sent
        self._states = self._states | {worker: state}
        self._live = self._states, self._live[1]
        return batch


def _collate_with_state(collate: Callable[[Any], Any], samples: Any) -> tuple[Any, int, bytes]:
    batch, worker = collate(samples), get_worker_info()
    torch.save(_RANDOMNESS.state_dict(), buffer := io.BytesIO())
    return batch, worker.id if worker else 0, buffer.getvalue()


def _init_worker(own: Callable[[int], None] | None, states: dict[int, bytes], worker: int) -> None:
    if own:
        own(worker)
    if worker in states:
        _RANDOMNESS.load_state_dict(torch.load(io.BytesIO(states[worker]), weights_only=True))
