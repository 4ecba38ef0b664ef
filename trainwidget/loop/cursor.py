"""The place in the data of a loop that is not ours, whose batches pass through us."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..core.commands import FolderError
from ..data.epochs import EpochSetter
from ..data.identity import OTHER_DATA, Identity, differs, identity_of
from ..data.left_out import LeftOut
from ..data.passes import BatchPass, KnobValues, workers_of
from ..data.sources import Batches
from ..torchutil.randomness import Randomness, generators_in
from ..torchutil.tensors import InMemory


class DataCursor:
    """An iterator that stays the same object when it is sent to another place."""

    source: Batches

    def __init__(self, knobs: KnobValues, doubt: Callable[[str], None], left_out: LeftOut) -> None:
        self._knobs, self._doubt, self._left_out = knobs, doubt, left_out
        self._pass: BatchPass | None = None
        self._identity: Identity | None = None
        self._varies = False  # the loop makes new data as it goes

    def begin(self, data: Iterable[Any]) -> BatchPass:
        if not self._varies and (self._identity is None or data is not self.source.iterable):
            before, self._identity = self._identity, identity_of(data)
            self._varies = differs(before, self._identity)
        self.source, self._told = Batches(data), EpochSetter(data).epochs()
        self._left_out.follow(self.source)
        device, workers = torch.device("cpu"), workers_of(self.source)
        self._randomness = Randomness(device, self.source.generators, workers, generators_in(data))
        self._pass = BatchPass(self.source, 0, self._randomness, self._doubt, self._knobs)
        self._pass.may_be_empty = True
        return self._pass

    @property
    def is_repeatable(self) -> bool:
        return self._pass is not None and self.source.repeatable

    def exhausted(self) -> bool:
        return self._pass is None or self._pass.exhausted()

    def __iter__(self) -> "DataCursor":
        return self

    def __next__(self) -> Any:
        if self._pass is None or self._pass.exhausted():
            raise StopIteration
        return self._pass.next()

    def state_dict(self) -> dict[str, Any] | None:
        if self._pass is None:
            return None
        own = {"data": InMemory(self.source.iterable), "epochs": self._told}
        own["identity"] = None if self._varies else self._identity
        return own | {"pass": self._pass.state_dict(), "random": self._randomness.state_dict()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is None or not self.is_repeatable:
            return
        if state["data"] is None and differs(state.get("identity"), self._identity):
            raise FolderError(f"The checkpoint is of a run on other training data. {OTHER_DATA}")
        self._varies |= state.get("identity", {}) is None
        data, self._pass = (state["data"] or InMemory(self.source.iterable)).value, None
        EpochSetter(data).restore(state["epochs"])
        self.begin(data).load_state_dict(state["pass"])
        self._randomness.load_state_dict(state["random"])
