"""Random access to the training set, collated as in training but without its sampler."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils.data import SubsetRandomSampler

from ..torchutil.randomness import Randomness, generators_in
from .left_out import LeftOut, loader_in
from .sources import Samples, rows_of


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
        """The sample before it is collated, as far as it is not plain columns of numbers."""
        if not isinstance(self.dataset, tuple | dict):
            return self.dataset[row] if self.collate else None
        columns = self.dataset.values() if isinstance(self.dataset, dict) else self.dataset
        return [each[row] for each in columns if isinstance(each, list)]

    def preserve_rng(self) -> AbstractContextManager[None]:
        """Restore the generators after the block, the dataset's and the collator's too."""
        private = generators_in([self.dataset, self.collate])
        return Randomness(torch.device("cpu"), private=private).untouched()
