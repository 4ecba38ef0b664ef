"""When a checkpoint is due."""

from ...core.every import Every, due, next_multiple
from ...core.journal import is_by_hand
from ...loop.loop import Loop

# Without checkpoint_every: at the ends of epochs, with this much training between two. The gap
# doubles with each, because a network drive may keep every file that is replaced.
_FIRST_GAP, _LONGEST_GAP = 1.0, 300.0
_MOST_SECONDS = 600.0  # then one is written even in mid-epoch
_TRAINING_PER_WRITE = 20  # so that writing takes at most 5% of the time
_STEPS_BETWEEN_AGREEMENTS = 20  # of the ranks, about the clock


class Cadence:
    """Decides when to checkpoint. ``at_any_step`` is for a loop that may have no epochs."""

    def __init__(self, loop: Loop, every: Every | None, *, at_any_step: bool = False) -> None:
        self._loop, self._every, self._at_any_step = loop, every, at_any_step
        self._journal: object = None  # of the last checkpoint
        self._events_read, self._has_change = 0, False  # by hand, since the last checkpoint
        self._next_change_at = 0.0
        self._epoch, self._saved_at, self._write_seconds = 0, 0.0, 0.0

    def next_step(self, step: int) -> float:
        """The next step at which ``checkpoint_every`` asks for one."""
        return next_multiple(step, self._every.steps if self._every else None)

    def is_due(self) -> bool:
        loop, at = self._loop, self._loop.record.progress
        epoch = loop.epochs_passed()
        epoch_ended, self._epoch = epoch != self._epoch, epoch
        if loop.record.events is not self._journal:  # at the start, and after a rewind
            return True
        if self._change_is_due():
            return True
        if self._every:
            return due(self._every, step=at.step, epoch=epoch if epoch_ended else None)
        if not epoch_ended and loop.ranks > 1 and at.step % _STEPS_BETWEEN_AGREEMENTS:
            return False
        gap = min(max(self._saved_at, _FIRST_GAP), _LONGEST_GAP)
        least = min(max(gap, _TRAINING_PER_WRITE * self._write_seconds), _MOST_SECONDS)
        apart = least if epoch_ended or self._at_any_step else _MOST_SECONDS
        return loop.has_passed((self, epoch_ended), self._saved_at + apart)

    def _change_is_due(self) -> bool:
        """A change by hand is saved at once. Those that follow closely wait, and share a write."""
        loop, events = self._loop, self._loop.record.events
        self._has_change |= any(map(is_by_hand, events[self._events_read :]))
        self._events_read = len(events)
        if not (self._has_change and loop.has_passed((self, "change"), self._next_change_at)):
            return False
        wait = min(_TRAINING_PER_WRITE * self._write_seconds, _LONGEST_GAP)
        self._next_change_at = loop.timing.clock.now() + wait
        return True

    def begin(self) -> None:
        """Note that a checkpoint is about to be written, with the journal as it is now."""
        self._journal = events = self._loop.record.events
        self._events_read, self._has_change = len(events), False

    def written(self, seconds: float) -> None:
        self._saved_at, self._write_seconds = self._loop.timing.clock.now(), seconds
