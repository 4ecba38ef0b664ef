"""What a view is given to look at."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..core.record import Record
from ..data import sample_set
from ..data.passes import KnobValues
from ..data.sample_set import SampleSet, cloned
from ..data.schema import DataSchema
from ..data.sources import Batching, Source, source_of
from ..forward.calling import logits_of
from ..forward.objective import Forward, Objective, Outcome
from ..torchutil import compat
from ..torchutil.tensors import dtype_of, to_device


class ViewError(ValueError):
    """A view does not fit the model or the data. Its message is all that the user needs."""


class NoData(Exception):
    """The training data can only be collected as it passes, and no batch has come yet."""


class Subject(Protocol):
    """A model in training, and a way to look at it without a trace."""

    model: nn.Module
    schema: DataSchema
    objective: Objective
    valid_forward: Forward | None
    batching: Batching
    valid: Source | None
    shows_best: bool  # the best weights are in the model
    tokenizer: Any  # if the loop has one, which can turn a sample back into text

    @property
    def knobs(self) -> KnobValues: ...

    @property
    def trained_on(self) -> Source: ...

    def trains(self, parameter: Tensor) -> bool: ...

    def isolated_eval(
        self, generators: Sequence[torch.Generator]
    ) -> AbstractContextManager[None]: ...


class SampleCache:
    """The samples of all a run's views. What reading would disturb is kept as training uses it."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._knobs: object = None
        self._read: dict[Source, SampleSet] = {}
        self._collected: dict[Source, SampleSet] = {}

    def of(self, name: str, source: Source, readable: bool) -> SampleSet:
        if not readable:
            fresh = SampleSet(name, getattr(source, "count", None))
            return self._collected.setdefault(source, fresh)
        if (knobs := self._subject.knobs.values()) != self._knobs:  # they may shape the data
            self._knobs, self._read = knobs, {}
        if source not in self._read:
            self._read[source] = sample_set.read(name, source)
        return self._read[source]

    def collect(self, batch: Any) -> None:
        if self._collected and (samples := self._collected.get(source := self._subject.trained_on)):
            whole = source.length is not None and len(samples.batches) >= source.length
            if not (samples.full or whole):
                samples.add(batch)


class ViewContext:
    """What ``View.draw`` is given: the ``model``, the ``step`` and ``batches()`` of data."""

    def __init__(
        self, subject: Subject, record: Record, store: SampleCache, data: Any, *, training: bool
    ) -> None:
        self.subject, self.record, self.schema = subject, record, subject.schema
        # A compiled model would be compiled again for each of the views' shapes.
        self.model = compat.uncompiled(subject.model)
        self._store, self._prefers_training = store, training
        in_order, cpu = replace(subject.batching, shuffle=False), torch.device("cpu")
        self._own = None
        if data is not None:
            self._own = source_of("A view's data", data, in_order, cpu, dtype_of(self.model))

    @property
    def step(self) -> int:
        return self.record.progress.step

    def batches(self) -> list[Any]:
        """Up to 2,000 samples of the view's data, or else of the validation or training data."""
        return [to_device(cloned(b), self.subject.objective.device) for b in self.samples().batches]

    def _choose(self) -> tuple[str, Source, bool]:
        """The data's name and source, and whether it can be read without affecting training."""
        own, valid, trained = self._own, self.subject.valid, self.subject.trained_on
        if own and own.given is not trained.given:
            return "", own, True
        wants_valid = not (own or self._prefers_training)
        if valid and wants_valid and sample_set.can_read(_whole(valid), trained):
            return "validation", _whole(valid), True
        readable = sample_set.can_read(_whole(trained), trained)
        return "training", _whole(trained) if readable else trained, readable

    def listen(self) -> None:
        """Keep the next training batches, if they are the only way to the view's data."""
        name, source, readable = self._choose()
        if not readable:
            self._store.of(name, source, readable)

    def samples(self) -> SampleSet:
        if not (samples := self._store.of(*self._choose())).batches:
            raise NoData
        return samples

    def outcome(self, batch: Any) -> Outcome:
        return self.subject.objective(self.model, cloned(batch), self.subject.valid_forward)

    def output(self, inputs: Tensor) -> Any:
        objective = self.subject.objective
        with objective.autocast():
            given = to_device(inputs.clone(), objective.device)
            return logits_of(objective.caller.output(self.model, given))

    def isolated_eval(self) -> AbstractContextManager[None]:
        return self.subject.isolated_eval(self._own.generators if self._own else ())


def _whole(source: Source) -> Source:
    """All the data of which this is a rank's shard, which only all ranks together could read."""
    return getattr(source, "whole", source)
