"""When a checkpoint is due."""

from collections.abc import Callable

from ...core.every import Every, due
from ..protocols import AnyLoop

# Without checkpoint_every: at the ends of epochs, with this much training between two. The gap
# doubles with each, because a network drive may keep every file that is replaced.
_FIRST_GAP, _LONGEST_GAP, _LEAST_IN_WRITES, _MOST_SECONDS = 1.0, 300.0, 20, 600.0
_STEPS_BETWEEN_AGREEMENTS = 20


class Cadence:
    """A loop that counts its ``epochs`` for us may have none, so there any step will do."""

    def __init__(
        self, loop: AnyLoop, every: Every | None, epochs: Callable[[], int] | None = None
    ) -> None:
        self._loop, self._every, self._epochs = loop, every, epochs
        self.journal: object = None  # of the last checkpoint
        self._epoch, self._saved_at, self._cost = 0, 0.0, 0.0

    def is_due(self) -> bool:
        loop, at = self._loop, self._loop.record.progress
        epoch = self._epochs() if self._epochs else at.epoch
        epoch_ended, self._epoch = epoch != self._epoch, epoch
        if loop.record.events is not self.journal:  # at the start, and after a rewind
            return True
        if self._every:
            return due(self._every, step=at.step, epoch=epoch if epoch_ended else None)
        if not epoch_ended and loop.ranks > 1 and at.step % _STEPS_BETWEEN_AGREEMENTS:
            return False
        gap = min(max(self._saved_at, _FIRST_GAP), _LONGEST_GAP)
        least = min(max(gap, _LEAST_IN_WRITES * self._cost), _MOST_SECONDS)
        since = loop.timing.clock.now() - self._saved_at
        return loop.agree(since >= (least if epoch_ended or self._epochs else _MOST_SECONDS))

    def written(self, seconds: float) -> None:
        self._saved_at, self._cost = self._loop.timing.clock.now(), seconds
