"""New steps from recorded ones: the same calls, on other batches of the loop's data."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import mode
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ...data.left_out import LeftOut
from ...torchutil import compat
from .recording import Input, RecordedLoss, RecordedStep, Result, tensors_by_key


class FreshSteps:
    """Endless copies of a recorded step, each with the next batches of the data as its inputs.

    ``keys`` says where in a batch each input is. Iterating draws from the random generators.
    """

    def __init__(
        self, data: Any, step: RecordedStep, loss: RecordedLoss, keys: dict[Input, Any]
    ) -> None:
        self._data, self._step, self._loss, self._keys = data, step, loss, keys

    def __iter__(self) -> Iterator[RecordedStep]:
        data, losses = copy_of_loader(self._data), list[RecordedLoss]()
        while True:
            has_any = False
            for batch in data:
                if loss := self._loss_on(tensors_by_key(batch)):
                    has_any, losses = True, [*losses, loss]
                if len(losses) == len(self._step.losses):
                    yield replace(self._step, losses=losses, backwards=len(losses))
                    losses = []
            if not has_any:
                raise ValueError("no batch of the data has the size of the recorded ones")

    def _loss_on(self, batch: dict[Any, Tensor]) -> RecordedLoss | None:
        """The loss on this batch. None if its size differs, since a call may take that as given."""
        replaced = {}
        for given, key in self._keys.items():
            tensor, recorded = batch[key].detach(), self._loss.batch[key].tensor
            if tensor.shape[:1] != recorded.shape[:1]:
                return None
            if given.tensor.shape != recorded.shape:  # the loop has reshaped it
                tensor = tensor.reshape(-1, *given.tensor.shape[1:])
            replaced[given] = Input(tensor.to(given.tensor.dtype), given.device)
        return replace(self._loss, replaced=replaced)


def fresh_steps(steps: Sequence[RecordedStep], data: Any, left_out: LeftOut) -> FreshSteps | None:
    """None unless the data can be read without the loop noticing, and goes to the model as is."""
    steps = [each for each in steps if each.losses and len(each.losses) == each.backwards]
    losses = [loss for step in steps for loss in step.losses if loss.batch]
    data = getattr(data, "iterable", data)
    data = getattr(data, "base_dataloader", data)  # Accelerate's wrapper keeps global state
    if not (losses and is_rereadable(data)):
        return None
    sizes = [next(iter(each.batch.values())).tensor.shape[:1] for each in losses]
    losses = [each for each, size in zip(losses, sizes, strict=True) if size == mode(sizes)]
    if any(_form(each) != _form(losses[-1]) for each in losses) or not (keys := _match(losses)):
        return None
    if left_out.rows and isinstance(data, DataLoader):
        data = left_out.thinned(data)
    length = mode(len(each.losses) for each in steps)
    step = next(each for each in reversed(steps) if len(each.losses) == length)
    return FreshSteps(data, step, losses[-1], keys)


def is_rereadable(data: Any) -> bool:
    """False for a stream or a custom iterable, which a second reader might use up or move."""
    if isinstance(data, DataLoader):
        is_plain = type(data).__iter__ is DataLoader.__iter__
        return is_plain and not isinstance(data.dataset, IterableDataset)
    return type(data) in (list, tuple)


def copy_of_loader(data: Any) -> Iterable[Any]:
    """A loader of the same dataset, with samplers and workers of its own."""
    if not isinstance(data, DataLoader):
        return list(data)
    shared = data.dataset, getattr(data.sampler, "data_source", None)
    samplers = {name: getattr(data, name) for name in ("sampler", "batch_sampler", "generator")}
    twin: DataLoader[Any] = copy.copy(compat.apart(data))
    vars(twin).update(copy.deepcopy(samplers, {id(each): each for each in shared}))
    return twin


def _form(loss: RecordedLoss) -> list[Any]:
    """The calls without their tensors. A float, such as a weight that is annealed, may differ."""

    def form(leaf: Any) -> Any:
        if isinstance(leaf, Input | Result | float):
            return type(leaf)
        is_plain = isinstance(leaf, int | str | slice)
        return repr(leaf) if is_plain else id(leaf)

    return [(call.function, *map(form, call.leaves)) for call in loss.calls]


def _match(losses: Sequence[RecordedLoss]) -> dict[Input, Any]:
    """Where in a batch each input of the last loss is. Empty if one that varies is in none."""
    keys = {}
    for uses in zip(*(each.all_inputs() for each in losses), strict=True):
        pairs = list(zip(uses, losses, strict=True))
        found = [
            key
            for key in losses[-1].batch
            if all(key in loss.batch and given.equals(loss.batch[key]) for given, loss in pairs)
        ]
        is_constant = len(uses) > 1 and all(each.equals(uses[-1]) for each in uses)
        if found:
            keys[uses[-1]] = found[0]
        elif uses[-1].tensor.is_meta or not (is_constant or uses[-1].tensor.numel() == 1):
            return {}
    return keys
