"""Using a run's model from a cell: hold, predict and evaluate."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils.data import DataLoader

from ..core.commands import SUPERSEDED, CommandError
from ..data.sources import Batches, source_of
from ..forward.calling import TARGET_KEYS, logits_of
from ..forward.hints import hinted
from ..storage import weights
from ..torchutil.arrays import as_tensors, common_length, is_array, is_numbers, is_one_batch
from ..torchutil.compat import apart
from ..torchutil.tensors import detached, map_leaves, tensors_in, to_device
from .loop import TrainerLoop
from .metrics.evaluation import by_curve, evaluate

_VALUES_A_BATCH = 2**18


class Access:
    """The ``ModelAccess`` of a Trainer's run."""

    def __init__(self, loop: TrainerLoop, hold: Callable[[], AbstractContextManager[None]]) -> None:
        self._loop, self._state, self.model, self.hold = loop, loop.state, loop.model, hold

    def save_weights(self, file: Path, best: bool) -> None:
        state, average = self._state, self._state.config.average
        if self._loop.rank:  # every rank runs the same script, and one writes
            return
        with self.hold():
            if best and (kept := state.scores.best_weights()):
                weights.write(file, kept)
            elif self._loop.superseded:
                raise CommandError(SUPERSEDED)
            elif kept := state.scores.last_weights():
                weights.write(file, weights.with_average(kept, average.values if average else {}))
            else:
                with state.weights_to_use():
                    weights.write(file, state.weights.of_model())

    def evaluate(self, data: Any) -> dict[str, float]:
        sets = self._state.valid_sets
        if data is not None:
            return self._evaluate(data)
        if not sets:
            raise ValueError("This run had no validation data. Give evaluate the data.")
        if not all(source.repeatable for source in sets.values()):
            raise ValueError("The validation data is a generator. Give evaluate a fresh one.")
        with self.hold():
            means = {split: self._evaluate(source.given) for split, source in sets.items()}
        return means.get("valid") or by_curve(means)

    def _evaluate(self, data: Any) -> dict[str, float]:
        state, config = self._state, self._state.config
        with self.hold():  # a knob may rewrite the data
            batching = state.batching.in_order()
            source = source_of("data", apart(data), batching, config.home, config.dtype)
            look = state.isolated_eval(source.generators)
            return evaluate(config, state.objective, state.new_meter(), source, look) or {}

    def predict(self, inputs: Any) -> Any:
        objective, config = self._state.objective, self._state.config
        given = next(tensors_in(inputs), None) if isinstance(inputs, Tensor | Mapping) else None
        home = torch.device("cpu") if given is None else given.device
        outputs = []
        generators = Batches(inputs).generators if isinstance(inputs, DataLoader) else []
        with self.hold(), self._state.isolated_eval(generators):
            for batch in self._input_batches(inputs):
                with objective.autocast(), hinted():
                    output = objective.caller.output(config.model, to_device(batch, config.home))
                outputs.append(to_device(detached(logits_of(output)), home))
        return _joined(outputs)

    def _input_batches(self, inputs: Any) -> Iterator[Any]:
        config = self._state.config
        if is_one_batch(inputs):
            yield inputs
            return
        columnar = is_array(inputs) or is_numbers(inputs) or isinstance(inputs, Mapping | tuple)
        if not columnar or (self._state.batching.collate and isinstance(inputs, list)):
            for batch in source_of(
                "X", apart(inputs), self._state.batching.in_order(), config.home, config.dtype
            ):
                yield _without_target(batch)
            return
        columns = as_tensors("X", inputs, config.dtype)
        count = common_length("X", columns)
        if isinstance(inputs, Tensor) and inputs.ndim == 1:
            yield columns  # it may be one sample
            return
        # A row of token numbers is small, but stands for far more work than its size.
        dense = isinstance(columns, Tensor) and columns.is_floating_point()
        rows = _VALUES_A_BATCH * count // max(columns.numel(), 1) if dense else 0
        size = max(rows, self._state.batching.size)
        for start in range(0, max(count, 1), size):
            yield map_leaves(lambda column: column[start : start + size], columns)  # noqa: B023


def _without_target(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key not in TARGET_KEYS}
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        return batch[0] if len(batch) <= 2 else tuple(batch[:-1])
    return batch


def _joined(outputs: list[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, Tensor):
        joined = torch.cat(outputs) if len(outputs) > 1 else first
        return joined.float() if joined.dtype == torch.bfloat16 else joined
    if isinstance(first, PackedSequence):
        each = [sequence for packed in outputs for sequence in unpack_sequence(packed)]
        return pack_sequence(each, enforce_sorted=False) if len(outputs) > 1 else first
    if isinstance(first, Mapping):
        return {key: _joined([each[key] for each in outputs]) for key in first}
    if isinstance(first, tuple | list):
        return tuple(_joined(list(parts)) for parts in zip(*outputs, strict=True))
    return first
