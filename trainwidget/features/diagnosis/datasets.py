"""Reading a loop's data without its noticing."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice, zip_longest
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
    Subset,
)

from ...data.sources import Samples
from ...forward.calling import TARGET_KEYS
from ...torchutil.randomness import Randomness, generators_in
from ...torchutil.tensors import tensors_in

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]")
_HELD_OUT = {"val", "valid", "validation", "eval", "dev", "test", "te", "va", "holdout", "heldout"}
_HELD_OUT_JOINED = re.compile(r"(val|valid|test)(set|loader|data)|[xy](va|val|valid|te|test)")
BLOCKS = 8  # sample i is read from block i % 8 of its set
_MAX_SAMPLES, _MAX_VALUES, _SECONDS = 5000, 2**23, 1.0  # that are read of each set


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
    if isinstance(value, tuple | list) and len(value) == 2:
        return all(isinstance(each, Tensor | np.ndarray) for each in value)
    is_array = isinstance(value, Tensor | np.ndarray) and value.ndim > 1
    return is_array or isinstance(value, DataLoader | Dataset)


def role_of(name: str) -> str:
    """What a variable's name says: "train", "valid" or nothing."""
    words = {each.lower() for each in _WORDS.findall(name)}
    is_train = "train" in name.lower() or bool(words & {"tr", "xtr", "trn"})
    is_valid = bool(words & _HELD_OUT or _HELD_OUT_JOINED.fullmatch(name.lower()))
    return "" if is_train == is_valid else "train" if is_train else "valid"


def worth_keeping(data: Mapping[str, Any]) -> dict[str, Any]:
    """Without a step's own tensors, such as its batch and its logits, which look like data too."""
    return {
        name: each
        for name, each in data.items()
        if isinstance(each, DataLoader | Dataset)
        or (role_of(name) and not (isinstance(each, Tensor) and each.requires_grad))
    }


def training_sets(data: Mapping[str, Any]) -> list[Any]:
    """Those named so, or else the one loader that is not for validation."""
    loaders = [x for name, x in data.items() if isinstance(x, DataLoader) and not role_of(name)]
    named = [each for name, each in data.items() if role_of(name) == "train"]
    return named or (loaders if len(loaders) == 1 else [])


def generators_kept(data: Mapping[str, Any]) -> AbstractContextManager[None]:
    """A block that restores the random generators, also those inside datasets and transforms."""
    own = [x for each in data.values() for x in generators_in(each)]
    return Randomness(torch.device("cpu"), private=own).untouched()


def samples_of(data: Any, most: int = _MAX_SAMPLES) -> Iterator[tuple[Tensor, Tensor | None]]:
    """The input and the target of samples that are spread evenly, if the data can be indexed."""
    data = getattr(data, "iterable", data)
    if isinstance(data, Samples):
        for rows in torch.split(torch.tensor(_spread(data.count, most)), 64):
            inputs, target = _parts(data.fetch(rows.to(data.index_device)))
            for row in range(len(inputs) if inputs is not None else 0):
                assert inputs is not None
                yield inputs[row], None if target is None else target[row]
        return
    if isinstance(data, DataLoader):
        chosen = getattr(data.sampler, "indices", None)
        is_whole = isinstance(data.sampler, RandomSampler | SequentialSampler)
        if not (data.batch_size and (is_whole or chosen is not None)):
            return
        data = data.dataset if chosen is None else Subset(data.dataset, list(map(int, chosen)))
    if isinstance(data, IterableDataset) or not hasattr(data, "__getitem__"):
        return
    is_pair = isinstance(data, tuple | list) and is_data(data)
    for row in _spread(len(data[0] if is_pair else data), most):
        inputs, target = _parts([each[row] for each in data] if is_pair else data[row])
        if inputs is not None:
            yield inputs, target


def _spread(count: int, most: int) -> list[int]:
    """By turns from each block of the set, so that a reader who stops early has a fair sample."""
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
