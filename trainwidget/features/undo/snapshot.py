"""One copy of the whole state, and how it is known to lie on a branch."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...core import history
from ...core.history import History
from ...core.journal import Event

# Why it was taken: by the clock, on leaving a branch, or at the start or before a change.
Reason = Literal["automatic", "tip", "anchor"]


@dataclass(eq=False)
class Snapshot:
    step: int
    events: int  # the journal's length
    reach: dict[str, Any]  # the history's cursor
    mark: int
    size: int
    reason: Reason = "anchor"
    place: Any = None  # in a watched loop
    state: dict[str, Any] | None = None  # None: only in its file
    # The gradients of the step after it, for each setting of the knobs.
    next_steps: dict[object, Any] = field(default_factory=dict)
    # A watched loop's numbers after that step, for each setting of the knobs and the rate.
    next_counters: dict[object, dict[str, Any]] = field(default_factory=dict)
    on_disk: bool = False
    file: Path | None = None  # in the run's folder

    def lies_on(self, curves: History, events: Sequence[Event]) -> bool:
        """It goes by content, so it holds across forks, switches and resumes."""
        if len(events) < self.events:
            return False
        if len(events) > self.events and events[self.events]["step"] < self.step:
            return False
        have = history.cursor(curves)
        if any(have["points"].get(name, 0) < n for name, n in self.reach["points"].items()):
            return False
        return self.mark == mark_of(curves, self.reach, events, self.events)


def mark_of(curves: History, reach: Mapping[str, Any], events: Sequence[Event], count: int) -> int:
    """A checksum of the last events, losses and rates."""
    mark = zlib.crc32(json.dumps(events[max(count - 16, 0) : count], sort_keys=True).encode())
    for name, end in sorted(reach["points"].items()):
        if name.startswith(("train/", "lr")) and name in curves:
            values = curves[name].values[max(end - 64, 0) : end]
            values = values if np.isfinite(values).all() else np.nan_to_num(values)  # it is slow
            mark = zlib.crc32(values.tobytes(), mark)
    return mark
