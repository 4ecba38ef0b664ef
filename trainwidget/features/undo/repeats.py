"""Checking that going back is exact: the step after a snapshot must come out as it did before.

Its gradients depend on the weights, the batch and the dropout, and not on the rate.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.commands import CHANGES, arguments_in
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...torchutil import compat
from ...torchutil.transfers import as_floats
from .snapshots import SnapshotKeeper
from .store import Snapshot

_SAMPLED = 4  # parameters, at each end of the model
_MOVE_THE_DATA = {"drop_batch", "skip_batch", "roll_back"}
_MOVE_THE_RATE = {"set_lr", "cool_down"}
UNKNOWN_CAUSE = (
    "Something outside the snapshots differs: another user of the random generators, a change made "
    "in a cell, or an object that keeps state of its own. List that in state=. Under Trainer, "
    "give it a state_dict and list it in callbacks=."
)


class RepeatCheck(Plugin):
    def __init__(self, loop: Loop, state: LoopState, snapshots: SnapshotKeeper) -> None:
        self._loop, self._record, self._state = loop, loop.record, state
        self._snapshots = snapshots
        self._pair: tuple[Any, Any] | None = None  # what the step gave the first time, and now
        self._is_proven = False  # the last step that was repeated came out the same
        self._after: tuple[Snapshot, object] | None = None  # where this step began, and the changes
        self._warned_of: set[str] = set()

    def due(self, step: int) -> float:
        return step + 1 if self._snapshots.current else math.inf

    def on_update(self, scheduled: float) -> None:
        if (snapshot := self._snapshots.current) is None:
            return
        self._snapshots.current = None
        setting, own = self._changes_since(snapshot), [scheduled, *self._gradient_norms()]
        first = snapshot.next_gradients.setdefault(setting, own)
        self._pair = None if first is own else (first, own)
        self._after = snapshot, setting

    def _changes_since(self, snapshot: Snapshot) -> tuple[object, ...]:
        """What has been done since the snapshot that could give the step other gradients."""
        # The last gradients of L-BFGS come after some updates, so those do depend on the rate.
        optimizers = self._state.weights.optimizers
        has_inner_steps = any(isinstance(each, torch.optim.LBFGS) for each in optimizers)
        kinds = (CHANGES | _MOVE_THE_DATA) - (set() if has_inner_steps else _MOVE_THE_RATE)
        events = (x for x in self._record.events[snapshot.events :] if x["kind"] in kinds)
        done = (f"{x['kind']} {arguments_in(x)}" for x in events if x["kind"] != "set_knob")
        return self._record.knobs, *done

    def _gradient_norms(self) -> list[Tensor]:
        """Of the first and last few parameters, left on the device until they are compared."""
        found = [p.grad for p in self._state.weights.parameters().values() if p.grad is not None]
        ends = found[:_SAMPLED] + found[_SAMPLED:][-_SAMPLED:]
        return [_l1_norm(compat.stored_values(each.detach())) for each in ends]

    def on_boundary(self) -> None:
        record, doubt = self._record, self._state.doubt()
        if self._pair:
            pair, self._pair = self._pair, None
            same = _repeats(*pair, tolerance=0 if self._state.is_exact else 1e-2)
            self._is_proven = self._loop.agree(same)
            if not self._is_proven:
                text = f"Step {record.progress.step:,} did not come out as it had the first time"
                causes = " ".join(self._state.caveats())
                record.doubt(f"{text}, so going back is not exact. {causes or UNKNOWN_CAUSE}")
            elif doubt and doubt in record.inexact:
                record.inexact = ""
        if self._after:
            self._compare_counters(*self._after)
        self._after = None
        if doubt and not (self._is_proven or record.inexact):
            record.inexact = f"Going back may not be exact. {doubt}"

    def _compare_counters(self, snapshot: Snapshot, setting: object) -> None:
        """Warn of each number in the loop's variables that differs from the first time."""
        record, own = self._record, self._state.counters()
        changes = [str(e) for e in record.events[snapshot.events :] if e["kind"] in CHANGES]
        first = snapshot.next_counters.setdefault((setting, *changes), own)
        if record.inexact:
            return
        for name in sorted(first.keys() & own.keys() - self._warned_of):
            is_comparable = self._state.is_exact or type(own[name]) is int
            if is_comparable and repr(first[name]) != repr(own[name]):
                self._warned_of.add(name)
                cure = " ".join(self._state.caveats()) or UNKNOWN_CAUSE
                record.warn(
                    f"After step {record.progress.step:,}, `{name}` is {own[name]!r}, and the "
                    f"first time it was {first[name]!r}. {cure}"
                )


def _l1_norm(gradient: Tensor) -> Tensor:
    """In at least float32, since half precision could overflow, but with no copy of it."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    total: Tensor = torch.linalg.vector_norm(gradient, 1, dtype=wide)
    return total


def _repeats(first: list[Any], again: list[Any], tolerance: float) -> bool:
    """Whether two steps agree. Each is given as its rate, and then its gradients' norms.

    The tolerance is a share of the largest norm. A gradient that should be zero, as of a bias
    before BatchNorm, is all rounding error, and on a GPU another one each time.
    """
    if len(first) != len(again) or not math.isclose(first[0], again[0], rel_tol=tolerance):
        return False
    one, other = np.reshape(as_floats(first[1:] + again[1:]), (2, -1))
    largest = one[np.isfinite(one)].max(initial=0)
    return np.allclose(one, other, 0, tolerance * largest, equal_nan=True)
