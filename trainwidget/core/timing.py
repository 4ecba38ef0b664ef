"""A run's times, with the pauses left out: in all, for an epoch and for a batch."""

from collections import deque
from time import perf_counter
from typing import Any

from .facts import Times
from .history import SECONDS, extend
from .present.axes import MAX_POINTS, times_of
from .record import Record

# How often the record is brought up to date while a loop runs.
PUBLISH_SECONDS = 0.04
# Publishing waits for a device. That leaves room for validation's and snapshots' waits within five
# a second.
PERIODS_ON_A_DEVICE = 8


class Clock:
    """Counts the seconds of training, and says when it is time to publish."""

    def __init__(self) -> None:
        self._counted = 0.0
        self._since: float | None = None
        self._recent: deque[tuple[float, int]] = deque()
        self.publish_at = 0.0

    @property
    def is_counting(self) -> bool:
        return self._since is not None

    def now(self) -> float:
        since = self._since
        return self._counted if since is None else self._counted + perf_counter() - since

    def start(self) -> None:
        self._counted, self._since = self.now(), perf_counter()

    def stop(self) -> None:
        self._counted, self._since = self.now(), None

    def add(self, seconds: float) -> None:
        """Count time that was spent before a resume."""
        self._counted += seconds

    def publish_is_due(self, periods: int = 1) -> bool:
        """Whether it is time. If so, the next time is ``periods`` of ``PUBLISH_SECONDS`` away."""
        if (now := perf_counter()) < self.publish_at:
            return False
        self.publish_at = now + periods * PUBLISH_SECONDS
        return True

    def speed(self, step: int) -> float:
        """Steps a second over the last two seconds or so."""
        now, recent = self.now(), self._recent
        if recent and step < recent[-1][1]:
            recent.clear()
        if not recent or (step > recent[-1][1] and now - recent[-1][0] >= PUBLISH_SECONDS / 2):
            recent.append((now, step))
        while len(recent) > 2 and now - recent[1][0] > 2:
            recent.popleft()
        (then, first), (lately, last) = recent[0], recent[-1]
        return (last - first) / (lately - then) if lately > then else 0.0


class Timing:
    """The clock, with the means for an epoch and a batch. It is a piece of the loop's state."""

    def __init__(self) -> None:
        self.clock = Clock()
        self._epoch_began = self._noted_at = 0.0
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

    def note_time(self, record: Record) -> None:
        """Add a point to the branch's time axis. They grow sparser as the run grows long."""
        curves, step, now = record.history, record.progress.step, self.clock.now()
        if SECONDS not in curves:
            steps, seconds = times_of(record, curves)
            extend(curves, SECONDS, steps.astype("i4"), seconds)
            self._noted_at = now
        times, passed = curves[SECONDS], now - self._noted_at
        if record.retraining:  # these steps keep the times that they first had
            self._noted_at = now
        elif step > times.steps[-1] and passed > times.values[-1] / MAX_POINTS:
            extend(curves, SECONDS, [step], [round(times.values[-1] + passed, 6)])
            self._noted_at = now

    def state_dict(self) -> dict[str, Any]:
        return {
            "total": self.clock.now(),
            "in_epoch": self.clock.now() - self._epoch_began,
            "since_noted": self.clock.now() - self._noted_at,
            "epochs": [self._epochs, self._epoch_seconds],
            "batches": [self._batches, self._batch_seconds],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A resume takes over the time before it. A rewind gives none back.
        self.clock.add(max(state["total"] - self.clock.now(), 0))
        self._epoch_began = self.clock.now() - state["in_epoch"]
        self._noted_at = self.clock.now() - state.get("since_noted", 0.0)
        self._epochs, self._epoch_seconds = state["epochs"]
        self._batches, self._batch_seconds = state["batches"]
