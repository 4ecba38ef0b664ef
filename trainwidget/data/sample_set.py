"""The samples that views draw, read without any effect on the training data."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from ..torchutil.tensors import map_leaves, size_of, tensors_in, to_device
from .sources import Batches, Samples, Source

MOST_SAMPLES = 2000
MOST_BYTES = 64 * 2**20
_VALUES_A_BATCH = 2**17


class SampleSet:
    """Batches on the CPU: all of small data, and an even spread of large data where it can be."""

    def __init__(self, name: str, total: int | None = None) -> None:
        self.name, self.total = name, total
        self.batches: list[Any] = []
        self._starts: list[int] = []
        self.count = self._bytes = 0

    @property
    def full(self) -> bool:
        return self.count >= MOST_SAMPLES or self._bytes >= MOST_BYTES

    def add(self, batch: Any) -> None:
        self.batches.append(cloned(to_device(batch, torch.device("cpu"))))
        self._starts.append(self.count)
        self.count += next((len(each) for each in tensors_in(batch) if each.ndim), 1)
        self._bytes += size_of(batch)

    def around(self, place: int) -> tuple["SampleSet", int]:
        """The one batch that holds a sample, and the sample's row in it."""
        index, one = bisect_right(self._starts, place) - 1, SampleSet(self.name)
        one.batches = [self.batches[index]]
        return one, place - self._starts[index]

    def describe(self) -> str:
        share = f" of {self.total:,}" if self.total and self.total > self.count else ""
        return " ".join(f"{self.count:,}{share} {self.name} samples".split())


def cloned(batch: Any) -> Any:
    return map_leaves(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, batch)


def can_read(source: Source, trained_on: Source) -> bool:
    """Whether reading ``source`` cannot affect training, as a dataset's own generator would."""
    given = source.given
    if given is not trained_on.given:
        shared = getattr(given, "persistent_workers", False)  # such a loader has one iterator
        return source.repeatable and (_loader_of(source) is not None or not shared)
    if isinstance(source, Batches):
        loader = _loader_of(source)
        if loader is None or loader.collate_fn is not default_collate:
            return isinstance(given, list | tuple)
        given = loader.dataset
    elif source.batching.collate:
        return False
    while type(given) is Subset:
        given = given.dataset
    columns = isinstance(given, tuple | list | dict) or hasattr(given, "__array__")
    return type(given) is TensorDataset or (columns and isinstance(source, Samples))


def read(name: str, source: Source) -> SampleSet:
    total, batches = _spread(source)
    samples = SampleSet(name, total)
    for batch in batches:
        samples.add(batch)
        if samples.full:
            break
    return samples


def _loader_of(source: Source) -> DataLoader[Any] | None:
    loader = source.iterable if isinstance(source, Batches) and source.length_is_exact else None
    return loader if isinstance(loader, DataLoader) and loader.batch_size else None


def _spread(source: Source) -> tuple[int | None, Iterator[Any]]:
    """The number of samples if that is known, and batches of evenly spaced ones."""
    if isinstance(source, Samples):
        rows, size = torch.arange(source.count), source.batching.size

        def fetch(some: Tensor) -> Any:
            return source.fetch(some.to(source.index_device))

    elif loader := _loader_of(source):
        rows, size = torch.tensor(sorted(set(map(int, loader.sampler)))), loader.batch_size or 1

        def fetch(some: Tensor) -> Any:
            return loader.collate_fn([loader.dataset[row] for row in some.tolist()])

    else:
        return None, iter(source)
    one = fetch(rows[:1])
    count = min(len(rows), MOST_SAMPLES, max(MOST_BYTES // max(size_of(one), 1), 1))
    chosen = rows[torch.arange(count) * len(rows) // count]
    # Small dense rows go in large batches. Token numbers stand for far more work than their size.
    first = next(chain(tensors_in(one), [rows]))
    if first.is_floating_point():
        size = max(size, min(_VALUES_A_BATCH // max(first.numel(), 1), 16 * size))
    return len(rows), map(fetch, torch.split(chosen, size))
