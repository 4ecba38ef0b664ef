"""The weights along the run, under which the samples are scored on demand.

A network fits the true labels first and memorises the wrong ones later, and nobody knows when. So
each doubling of the steps gets as many copies. Undo's snapshots are too few early on, and stand in
only for a large model or for the time before a resume.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from ...torchutil.compat import plain_name
from ...torchutil.frozen import FrozenWeight
from ..undo.snapshots import SnapshotKeeper

_FIRST_STEP = 8
_MAX_A_DOUBLING = 4
_BYTES_A_DOUBLING = 4 * 2**20
_SPAN = 64  # what lies further back than the present step over this is too short to count

Weights = Mapping[str, Any]


class WeightHistory:
    def __init__(self, model: nn.Module, snapshots: SnapshotKeeper, *, keeps: bool) -> None:
        self._model, self._snapshots, self._keeps = model, snapshots, keeps
        self.copies: tuple[tuple[int, Weights], ...] = ()

    def extend(self, step: int) -> float:
        """Copy the weights if that is due. Returns the step at which to call it again."""
        if step < _FIRST_STEP:
            return _FIRST_STEP
        live = _tensors(self._model)
        size = sum(each.numel() * each.element_size() for each in live.values())
        rate = min(_BYTES_A_DOUBLING // max(size, 1), _MAX_A_DOUBLING)  # copies in each doubling
        if not (self._keeps and rate):
            return math.inf
        if not self.copies or step >= self.copies[-1][0] * 2 ** (1 / rate):
            self.copies += ((step, {name: each.detach().clone() for name, each in live.items()}),)
        return float(self.copies[-1][0] * 2 ** (1 / rate))

    def checkpoints(self, now: int) -> list[tuple[float, Weights]]:
        """The weights to score with, each with its share of the run's steps.

        The last are empty, which stands for the model as it is.
        """
        found, start = dict(self.copies), now / _SPAN
        after = max(start, _FIRST_STEP) if found else start
        before = min(found, default=now)
        for each in self._snapshots.of_branch():
            if after < each.step < before:
                found[each.step] = self._snapshots.store.state_of(each)["weights"]["model"]
        found = {step: found[step] for step in sorted(found) if start < step < now} | {now: {}}
        return [((step - last) / now, found[step]) for last, step in pairwise([0, *found])]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = [*model.named_parameters(), *model.named_buffers()]
    return {plain_name(name): each for name, each in named if not nn.parameter.is_lazy(each)}


@contextmanager
def swap_weights(model: nn.Module, weights: Weights) -> Iterator[None]:
    """Give the model these weights for the block, without writing to its own memory."""
    own = []
    try:
        for name, live in _tensors(model).items():
            saved = weights.get(name)
            if isinstance(saved, FrozenWeight):
                saved = None if saved.parameter is live else saved.value
            if isinstance(saved, Tensor) and saved.shape == live.shape:
                own.append((live, live.data))
                live.data = saved.to(live, copy=True)
        yield
    finally:
        for live, data in own:
            live.data = data
