"""A DataLoader over tensors, read a batch at a time and not a row at a time.

The batches, their order and the random numbers drawn are the loader's own. Fetching and stacking
single rows takes a quarter of a small model's step.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate


class _Rows(Dataset[list[Tensor]]):
    def __init__(self, subsets: list[Subset[Any]], tensors: TensorDataset) -> None:
        self._subsets, self._tensors = subsets, tensors

    def __getitem__(self, rows: Sequence[int]) -> list[Tensor]:
        for subset in self._subsets:
            rows = [subset.indices[row] for row in rows]
        index = torch.from_numpy(np.array(rows, np.int64))
        return [column[index].contiguous() for column in self._tensors.tensors]


def with_batched_reads(loader: Iterable[Any]) -> Iterable[Any]:
    """A faster loader of the same batches, or ``loader`` itself if it may run the user's code."""
    if (
        type(loader) is not DataLoader
        or loader.num_workers
        or loader.batch_sampler is None
        or loader.collate_fn is not default_collate
    ):
        return loader
    dataset, subsets = loader.dataset, []
    while type(dataset) is Subset:
        subsets.append(dataset)
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or not all(map(_is_plain, dataset.tensors)):
        return loader
    return DataLoader(
        _Rows(subsets, dataset),
        batch_size=None,
        sampler=loader.batch_sampler,
        collate_fn=list,
        pin_memory=loader.pin_memory,
        generator=loader.generator,
    )


def _is_plain(column: object) -> bool:
    return type(column) is Tensor and column.layout == torch.strided
