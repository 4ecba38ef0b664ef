"""Where batches come from: samples that we batch, or the user's own batches."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from ..torchutil.arrays import as_tensors, common_length, in_models_type, is_array, is_numbers
from ..torchutil.tensors import map_leaves, size_of, tensors_in, to_device
from .epochs import EpochSetter
from .left_out import LeftOut
from .quick_loader import with_batched_reads


@dataclass
class Batching:
    """How we batch samples. One is shared by all the training data of a run."""

    size: int
    shuffle: bool
    seed: int = 0
    join_single: bool = False  # a last sample joins the batch before it, for BatchNorm's sake
    collate: Callable[[list[Any]], Any] | None = None  # the user's, from samples to a batch

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "collate"}

    def in_order(self) -> "Batching":
        """The same batching without shuffling or joining, for validation and prediction."""
        return replace(self, shuffle=False, join_single=False)

    def batches_in(self, count: int) -> int:
        alone = self.join_single and count > 1 and count % self.size == 1
        return math.ceil(count / self.size) - alone


class Samples:
    """Data with random access. Its order depends on the seed and the epoch alone."""

    repeatable = True
    given: Any = None  # as the user holds it
    epochs, left_out = EpochSetter(None), LeftOut()

    def __init__(self, count: int, fetch: Callable[[Tensor], Any], batching: Batching) -> None:
        self.count, self.fetch, self.batching = count, fetch, batching
        self.generators: list[torch.Generator] = []
        self.index_device = torch.device("cpu")

    @property
    def length(self) -> int:
        return self.batching.batches_in(self.count)

    def samples_in(self, index: int) -> None:
        """None: our batches have their samples on the first axis, where they can be counted."""

    def order(self, epoch: int) -> Tensor:
        if not self.batching.shuffle:
            return torch.arange(self.count, device=self.index_device)
        generator = torch.Generator().manual_seed(self.batching.seed + epoch)
        return torch.randperm(self.count, generator=generator, device="cpu").to(self.index_device)

    def __iter__(self) -> Iterator[Any]:
        """The batches without shuffling, for validation."""
        indices = torch.arange(self.count, device=self.index_device)
        return map(self.fetch, torch.split(indices, self.batching.size))


class Batches:
    """A DataLoader or another iterable of batches. Its length is only a hint."""

    given: Any = None
    epochs, left_out = EpochSetter(None), LeftOut()

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable
        self.repeatable = not isinstance(iterable, Iterator)
        if getattr(iterable, "persistent_workers", False):
            # Keep the loader out of the run's reference cycle. The garbage collector would close
            # its queues first, and each worker would then take 5 s to end.
            weakref.finalize(self, id, iterable)
        self.length = _length_of(iterable)
        batcher = getattr(iterable, "batch_sampler", None)
        samplers = [getattr(owner, "sampler", None) for owner in (iterable, batcher)]
        found = [getattr(owner, "generator", None) for owner in (iterable, batcher, *samplers)]
        self.generators = list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())
        self.length_is_exact = isinstance(iterable, list | tuple) or (
            type(iterable) is torch_data.DataLoader
            and not isinstance(iterable.dataset, torch_data.IterableDataset)
            and all(type(each).__module__.startswith("torch.") for each in (batcher, *samplers))
        )

    def length_has_changed(self) -> bool:
        return _length_of(self.iterable) != self.length

    def has_size(self, size: int) -> bool:
        """Whether its batches may have this size. False only if they are known not to."""
        given = self.iterable
        if isinstance(given, list | tuple):
            shapes = [each.shape for each in tensors_in(given[0], in_objects=True)]
            return not shapes or any(size in each[:2] for each in shapes)
        return getattr(given, "batch_size", size) == size

    def samples_in(self, index: int) -> int | None:
        """The number of samples in the batch at ``index``, if the loader tells."""
        loader = self.iterable
        if not isinstance(loader, torch_data.DataLoader) or not loader.batch_size:
            return None
        if isinstance(loader.dataset, torch_data.IterableDataset) or self.length is None:
            return None
        if self.left_out.rows:
            return None
        if index + 1 < self.length or not isinstance(loader.sampler, Sized):
            return loader.batch_size
        return min(loader.batch_size, len(loader.sampler) - index * loader.batch_size)

    def __iter__(self) -> Iterator[Any]:
        return iter(with_batched_reads(self.left_out.batches(self.iterable)))


Source = Samples | Batches


def _length_of(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except TypeError:  # also from a DataLoader whose dataset has no length
        return None


def source_of(
    name: str, data: Any, batching: Batching, device: torch.device, dtype: torch.dtype
) -> Source:
    source = _recognise(name, data, batching, device, dtype)
    source.given, source.epochs = data, EpochSetter(data)
    if source.length == 0:
        cause = " Its drop_last leaves no full batch." if getattr(data, "drop_last", False) else ""
        raise ValueError(f"{name} is empty.{cause} Give it at least one sample.")
    return source


def _recognise(
    name: str, data: Any, batching: Batching, device: torch.device, dtype: torch.dtype
) -> Source:
    if batching.collate and (samples := _samples_of(name, data, dtype)) is not None:
        collate = batching.collate
        return Samples(
            len(samples), lambda rows: collate(rows_of(samples, rows.tolist())), batching
        )
    if type(data) is torch_data.TensorDataset:
        data = data.tensors
    if _is_columns(data):
        columns = tuple(data) if isinstance(data, list) else data
        return _sliced(name, as_tensors(name, columns, dtype), batching, device)
    if isinstance(data, torch_data.IterableDataset):
        # With a generator of its own, the loader draws no seed from the global one.
        collate = batching.collate or torch_data.default_collate
        options: dict[str, Any] = {"generator": torch.Generator()}
        options["collate_fn"] = _padding_lone_sample(collate) if batching.join_single else collate
        return Batches(torch_data.DataLoader(data, batching.size, **options))
    if isinstance(data, torch_data.Dataset) or _is_dataset_like(data) or _is_samples(data):
        return Samples(len(data), lambda rows: _collate(data, rows.tolist(), dtype), batching)
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return Batches(data)
    raise TypeError(
        f"{name} is {type(data).__name__}, which is not data. Give a DataLoader, a Dataset, "
        "an (X, y) pair or an iterable of batches."
    )


def _padding_lone_sample(collate: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Pad a stream's lone last sample with the batch before, since it comes too late to join it."""
    before: list[Any] = []

    def filled(samples: list[Any]) -> Any:
        samples = before[1:] + samples if len(samples) == 1 else samples
        before[:] = [dict(x) if type(x) is dict else x for x in samples]  # a collator may pop keys
        return collate(samples)

    return filled


def _is_columns(data: Any) -> bool:
    if isinstance(data, Mapping) or is_array(data):
        return True
    if not isinstance(data, tuple | list) or not data:
        return False
    # A list of batches holds no bare array, and only a tuple is read as a pair of lists.
    return any(map(is_array, data)) or (isinstance(data, tuple) and all(map(is_numbers, data)))


def _is_dataset_like(data: Any) -> bool:
    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return indexed and (hasattr(data, "__getitems__") or not isinstance(data, Iterable))


def _is_samples(data: Any) -> bool:
    """Whether it is a list such as ``list(zip(X, y))``: no batch has a scalar for its targets."""
    first = data[0] if isinstance(data, list) and data else None
    if not isinstance(first, tuple | list) or len(first) != 2:
        return False
    return isinstance(first[1], int | float) or getattr(first[1], "ndim", None) == 0


def _samples_of(name: str, data: Any, dtype: torch.dtype) -> Any:
    """A dataset for a ``collate_fn``, or None. A tuple or a mapping is read as columns."""
    if is_array(data):
        ragged = not isinstance(data, Tensor) and np.asarray(data).dtype.kind in "OUT"
        return list(np.asarray(data)) if ragged else as_tensors(name, data, dtype)
    if not isinstance(data, tuple | Mapping):
        indexed = isinstance(data, list | torch_data.Dataset) or _is_dataset_like(data)
        return data if indexed and not isinstance(data, torch_data.IterableDataset) else None
    keyed: Mapping[Any, Any] = data if isinstance(data, Mapping) else dict(enumerate(data))
    columns = {key: _samples_of(f"{name}[{key!r}]", each, dtype) for key, each in keyed.items()}
    lengths = {None if each is None else len(each) for each in columns.values()}
    if len(lengths) != 1 or None in lengths:
        raise ValueError(
            f"{name} is read as columns, which differ in length. Give each one row for each "
            "sample, or give the samples in a list."
        )
    stack = torch_data.StackDataset
    return stack(**columns) if isinstance(data, Mapping) else stack(*columns.values())


def rows_of(dataset: Any, rows: list[int]) -> list[Any]:
    several = getattr(dataset, "__getitems__", None)
    return several(rows) if several else [dataset[i] for i in rows]


def _collate(dataset: Any, rows: list[int], dtype: torch.dtype) -> Any:
    samples = rows_of(dataset, rows)
    try:
        batch = torch_data.default_collate([_without_lists(each) for each in samples])
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(
            f"The dataset's samples cannot be stacked into a batch ({error}). Give fit "
            "a collate_fn that pads or joins them."
        ) from None
    return map_leaves(lambda leaf: in_models_type(leaf, dtype), batch)


def _without_lists(sample: Any) -> Any:
    """Make arrays of a sample's lists of numbers, which ``default_collate`` would transpose."""

    def whole(value: Any) -> Any:
        return np.asarray(value) if type(value) is list and is_numbers(value) else value

    if type(sample) is dict:
        return {key: whole(value) for key, value in sample.items()}
    return tuple(map(whole, sample)) if type(sample) is tuple else sample


def _sliced(name: str, columns: Any, batching: Batching, device: torch.device) -> Samples:
    """Batch tensors by indexing them, on the device if they are there already or fit there."""
    count = common_length(name, columns)
    is_there = all(each.device == device for each in tensors_in(columns))
    fits = device.type == "cuda" and size_of(columns) < torch.cuda.mem_get_info(device)[0] / 4
    home = device if is_there or fits else torch.device("cpu")
    columns = to_device(columns, home)

    flat = type(columns) is tuple and all(isinstance(column, Tensor) for column in columns)

    def fetch(rows: Tensor) -> Any:
        if flat:
            return tuple([column.index_select(0, rows) for column in columns])
        return map_leaves(lambda column: column.index_select(0, rows), columns)

    samples = Samples(count, fetch, batching)
    samples.index_device = home
    return samples
