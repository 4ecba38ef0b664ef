"""Leaving samples out of training. Their batches get smaller, so an epoch keeps its steps."""

import copy
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, cycle, islice, tee
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ..torchutil import compat

Rows = frozenset[int]
NONE: Rows = frozenset()


def loader_in(data: Any) -> DataLoader[Any] | None:
    """``data`` if it is a DataLoader over a map-style dataset, or the one that accelerate wraps."""
    loader = getattr(data, "base_dataloader", data)
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        return None
    indexed = isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset)
    return loader if indexed else None


class LeftOut:
    """The indices of the dropped samples, by the dataset's length: a loop may make it anew."""

    least = 1  # the smallest batch that the model can train on
    obstacle = ""  # why the loop has no one training set
    source: Any = None
    count = 0  # 0 until the loop has shown a training set that can be indexed

    def __init__(self) -> None:
        self.by_length: dict[int, Rows] = {}

    @property
    def rows(self) -> Rows:
        return self.by_length.get(self.count, NONE) if self.count else NONE

    def follow(self, source: Any) -> None:
        """Take ``source`` as the training set. Earlier drops then apply to it."""
        loader: Any = loader_in(getattr(source, "iterable", None))
        self.count = len(loader.dataset) if loader is not None else getattr(source, "count", 0)
        self.source, source.left_out = source, self
        if self.count and (early := self.by_length.pop(0, None)):
            self.add(early)

    def add(self, rows: Iterable[int]) -> None:
        self.by_length[self.count] = self.by_length.get(self.count, NONE).union(rows)

    def mask(self, device: torch.device) -> Tensor:
        kept = torch.ones(self.count, dtype=torch.bool, device="cpu")
        kept[list(self.rows)] = False
        return kept.to(device)

    def thinned(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """A copy of ``loader`` without the dropped samples. The user's own keeps every sample."""
        if not self.rows:
            return loader
        twin = copy.copy(loader)
        least = loader.batch_size if loader.drop_last and loader.batch_size else self.least
        vars(twin)["batch_sampler"] = _FilteredBatchSampler(loader.batch_sampler, self.rows, least)
        return twin

    def batches(self, data: Any) -> Iterable[Any]:
        loader = loader_in(data) if self.rows else None
        if loader is None:
            return data  # type: ignore[no-any-return]
        twin = self.thinned(compat.apart(loader))
        return twin if loader is data else _through_wrapper(data, twin)


class _FilteredBatchSampler:
    """Skips the dropped samples. A batch that gets too small is filled from the pass's start."""

    def __init__(self, batches: Any, dropped: Rows, least: int) -> None:
        self._batches, self._dropped, self._least = batches, dropped, least

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        batches, again = tee(self._batches)
        spare = cycle(row for rows in again for row in rows if int(row) not in self._dropped)

        def thin(rows: list[int]) -> list[int]:
            kept = [row for row in rows if int(row) not in self._dropped]
            return [*kept, *islice(spare, max(min(self._least, len(rows)) - len(kept), 0))]

        return map(thin, batches)


def _through_wrapper(wrapper: Any, loader: DataLoader[Any]) -> Iterator[Any]:
    """Iterate ``loader`` through accelerate's wrapper, which tells Trainer of the last batch."""
    own, wrapper.base_dataloader = wrapper.base_dataloader, loader
    try:
        first = list(islice(batches := iter(wrapper), 1))
    finally:
        wrapper.base_dataloader = own
    yield from chain(first, batches)
