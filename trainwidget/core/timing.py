"""Batch, epoch and total times."""

from typing import Any

from .clock import Clock
from .record import Times


class Timing:
    def __init__(self) -> None:
        self.clock = Clock()
        self._epoch_began = 0.0
        self._epochs = self._batches = 0
        self._epoch_seconds = self._batch_seconds = 0.0

    def add_batches(self, count: int, seconds: float) -> None:
        self._batches += count
        self._batch_seconds += seconds

    def begin_epoch(self) -> None:
        self._epoch_began = self.clock.now()

    def end_epoch(self) -> float:
        seconds = self.clock.now() - self._epoch_began
        self._epochs += 1
        self._epoch_seconds += seconds
        return seconds

    def times(self) -> Times:
        epoch = self._epoch_seconds / max(self._epochs, 1)
        return Times(self.clock.now(), epoch, self._batch_seconds / max(self._batches, 1))

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": self.clock.now(),
            "in_epoch": self.clock.now() - self._epoch_began,
            "epochs": [self._epochs, self._epoch_seconds],
            "batches": [self._batches, self._batch_seconds],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A resume takes over the time before it. A rewind gives none back.
        self.clock.add(max(state["total"] - self.clock.now(), 0))
        self._epoch_began = self.clock.now() - state["in_epoch"]
        self._epochs, self._epoch_seconds = state["epochs"]
        self._batches, self._batch_seconds = state["batches"]
