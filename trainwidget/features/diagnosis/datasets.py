"""Reading a loop's data without its noticing, and telling training data from held-out data."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import islice, repeat, zip_longest
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    StackDataset,
    Subset,
)

from ...data.sources import Samples
from ...forward.calling import TARGET_KEYS
from ...torchutil.randomness import Randomness, generators_in
from ...torchutil.tensors import tensors_in

BLOCKS = 8  # sample i is read from block i % 8 of its set
_MAX_SAMPLES, _MAX_VALUES, _SECONDS = 5000, 2**23, 1.0  # that are read of each set
_HELD_OUT_NAME = re.compile(r"(^[xy]?|_)(val|valid|validation|test)(_|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    """The inputs or the targets of some samples of one set, on the host."""

    name: str
    part: str
    is_training: bool
    values: list[Tensor]


def columns_of(name: str, is_training: bool, samples: Iterable[tuple[Tensor, Any]]) -> list[Column]:
    parts: dict[str, list[Tensor]] = {"inputs": [], "targets": []}
    size, end = 0, perf_counter() + _SECONDS
    for sample in islice(samples, _MAX_SAMPLES):
        for values, each in zip(parts.values(), sample, strict=True):
            if each is not None and each.layout == torch.strided and not each.is_meta:
                values.append(each.cpu())
                size += each.numel()
        if size > _MAX_VALUES or perf_counter() > end:
            break
    return [Column(name, part, is_training, values) for part, values in parts.items() if values]


def is_data(value: object) -> bool:
    """True for a loader, a dataset, a pair of inputs and targets, or an array of rows."""
    return isinstance(value, DataLoader | Dataset) or _is_pair(value) or _is_array(value, 2)


def _is_array(value: Any, dimensions: int) -> bool:
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim >= dimensions
    return is_array and not getattr(value, "requires_grad", False)


def _is_pair(value: Any) -> bool:
    has_two = isinstance(value, tuple | list) and len(value) == 2
    return has_two and all(_is_array(x, 1) for x in value) and len(value[0]) == len(value[1])


@dataclass
class LoopData:
    given: dict[str, Any] = field(default_factory=dict)  # to the run: "train", and validation sets
    found: dict[str, Any] = field(default_factory=dict)  # in the variables of the user's loop

    def generators_kept(self) -> AbstractContextManager[None]:
        """A block that restores the random generators, also those in datasets and transforms."""
        every = *self.given.values(), *self.found.values()
        own = [generator for each in every for generator in generators_in(each)]
        return Randomness(torch.device("cpu"), private=own).untouched()


@dataclass(frozen=True)
class Splits:
    """Which of a loop's data it trains on, if that is known, and which it holds out."""

    train: Any
    train_name: str
    held_out: dict[str, Any]
    trained_on: set[int] | None = None  # the hashes of some inputs, if ``train`` was inferred


def find_splits(data: LoopData, recorded: list[Column], *, logs_validation: bool) -> Splits:
    """Sort the data that was found by its content, given the columns of the ``recorded`` batches.

    A set that has most of the known training inputs is training data, and any other is held out.
    """
    train, found = data.given.get("train"), data.found
    if not found:  # a validation set that is handed over as "train" repeats those rows on purpose
        return Splits(train, "train", {n: x for n, x in data.given.items() if "train" not in n})
    loader, parts = getattr(train, "iterable", None), {x.part: x.values for x in recorded}
    name = next((n for n, each in found.items() if each is loader), "train")
    readable = {n: rows for n, x in found.items() if x is not loader and (rows := _some_inputs(x))}

    def having_most_of(rows: list[Tensor]) -> list[str]:
        hashes = set(map(row_hash, rows))
        return [n for n, x in readable.items() if _count_in(found[n], x, hashes) > len(hashes) / 2]

    inputs = _some_inputs(train) or parts.get("inputs", [])
    copies, targets = having_most_of(inputs), having_most_of(parts.get("targets", []))
    trained_on = None
    loaders = {n: found[n] for n in readable if isinstance(found[n], DataLoader | Dataset)}
    if train is None:
        # Augmented inputs are in no set. Then a loader that shuffles shows that it is trained on.
        shuffled = [n for n in loaders if type(getattr(found[n], "sampler", None)) is RandomSampler]
        if not copies and len(shuffled) != 1:
            return Splits(None, "", loaders)
        trained_on = set(map(row_hash, inputs)) if copies else None
        name = min(copies or shuffled, key=lambda n: len(indexable(found[n])))
        train, loader, inputs = found[name], found[name], readable[name]
    held_out = {}
    for other, rows in readable.items():
        if other in (name, *copies) or found[other] is getattr(loader, "dataset", None):
            continue
        # A loop reads arrays for many reasons, such as a mask or a GAN's fixed noise.
        is_alike = bool(inputs) and rows[0].numel() == inputs[0].numel() and other not in targets
        if other in loaders or (is_alike and (logs_validation or _HELD_OUT_NAME.search(other))):
            held_out[other] = found[other]
    if logs_validation and not held_out and "train" in data.given:
        # It may be validating on a second loader of its training set, by mistake.
        held_out = {n: found[n] for n in copies if isinstance(found[n], DataLoader)}
    return Splits(train, name, held_out, trained_on)


def row_hash(row: Tensor) -> int:
    return hash(row.cpu().float().numpy().tobytes())


def _some_inputs(data: Any) -> list[Tensor]:
    with suppress(Exception):  # a variable that looks like data need not be any
        return next((x.values for x in columns_of("", False, samples_of(data))), [])
    return []


def _count_in(data: Any, sample: list[Tensor], hashes: set[int]) -> float:
    """How many of the hashed rows the data has, estimated from a sample of its inputs."""
    shared = hashes.intersection(map(row_hash, sample))
    return len(shared) * len(indexable(data)) / len(sample) if shared else 0


def indexable(data: Any) -> Any:
    """The data as a sequence of samples. Empty if it cannot be read by index."""
    data = getattr(data, "iterable", data)
    if isinstance(data, DataLoader):
        chosen = getattr(data.sampler, "indices", None)
        is_whole = isinstance(data.sampler, RandomSampler | SequentialSampler)
        if not (data.batch_size and (is_whole or chosen is not None)):
            return ()
        data = data.dataset if chosen is None else Subset(data.dataset, list(map(int, chosen)))
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        return ()
    return StackDataset(*data) if _is_pair(data) else data


def samples_of(data: Any, most: int = _MAX_SAMPLES) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The input and the target of samples that are spread evenly, if the data can be indexed."""
    if isinstance(data, Samples):
        for rows in torch.split(torch.tensor(_spread(data.count, most)), 64):
            inputs, target = _parts(data.fetch(rows.to(data.index_device)))
            if inputs is not None:
                yield from zip(inputs, repeat(None) if target is None else target, strict=False)
        return
    for row in _spread(len(samples := indexable(data)), most):
        inputs, target = _parts(samples[row])
        if inputs is not None:
            yield inputs, target


def _spread(count: int, most: int) -> list[int]:
    """Row numbers by turns from each block, so that a reader who stops early has a fair sample."""
    rows = np.arange(min(count, most)) * count // max(min(count, most), 1)
    blocks = map(np.random.default_rng(0).permutation, np.array_split(rows, BLOCKS))
    return [int(x) for turn in zip_longest(*blocks) for x in turn if x is not None]


def _parts(sample: Any) -> tuple[Tensor | None, Tensor | None]:
    target = None
    if isinstance(sample, Mapping):
        target = next((sample[key] for key in TARGET_KEYS if key in sample), None)
        rest = [value for key, value in sample.items() if key not in TARGET_KEYS]
        sample = sample.get("input_ids", rest[0])
    elif isinstance(sample, tuple | list) and len(sample) > 1:
        sample, target = sample[0], sample[-1]
    return _tensor(sample), _tensor(target)


def _tensor(value: Any) -> Tensor | None:
    try:
        return value.detach() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError):
        return next(tensors_in(value), None)
