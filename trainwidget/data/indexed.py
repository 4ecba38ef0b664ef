"""A training set read by position, as its batches are made, but out of any order of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import SubsetRandomSampler

from ..torchutil.randomness import GENERATORS, set_state, state_of
from .left_out import LeftOut, loader_in
from .sources import Samples, rows_of

_DEPTH = 5  # a Subset's dataset's transform's list of steps' generator
_MOST_SEARCHED = 64  # a longer list holds samples


class IndexedSet:
    def __init__(self, left_out: LeftOut) -> None:
        self._source = source = left_out.source
        self._loader = loader = None if isinstance(source, Samples) else loader_in(source.iterable)
        rows: Any = range(left_out.count)
        if loader is None:
            self.dataset, self.collate = source.given, source.batching.collate
            self.batch_size = source.batching.size
        else:
            self.dataset, self.collate = loader.dataset, loader.collate_fn
            self.batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 8)
            if isinstance(loader.sampler, SubsetRandomSampler):
                rows = map(int, loader.sampler.indices)
        self.rows = sorted(set(rows) - left_out.rows)

    def batch(self, rows: list[int]) -> Any:
        if self._loader is not None:
            return self.collate(rows_of(self.dataset, rows))
        return self._source.fetch(torch.tensor(rows, device=self._source.index_device))

    def raw(self, row: int) -> Any:
        """The sample before it is collated, where the data holds it so."""
        if not isinstance(self.dataset, tuple | dict):
            return self.dataset[row] if self.collate else None
        columns = self.dataset.values() if isinstance(self.dataset, dict) else self.dataset
        return [each[row] for each in columns if isinstance(each, list)]

    @contextmanager
    def unnoticed(self) -> Iterator[None]:
        """A dataset or a collator may draw from a generator of its own."""
        states = [(each, state_of(each)) for each in _generators([self.dataset, self.collate])]
        try:
            yield
        finally:
            for generator, state in states:
                if state is not None:
                    set_state(generator, state)


def _generators(value: Any, depth: int = _DEPTH + 1) -> Iterator[Any]:
    if isinstance(value, GENERATORS):
        yield value
    elif depth:
        held = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for each in (held.values() if isinstance(held, dict) else held) if _few(held) else ():
            yield from _generators(each, depth - 1)


def _few(held: Any) -> bool:
    return len(held) <= _MOST_SEARCHED
