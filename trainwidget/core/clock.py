"""A run's time, with the pauses left out."""

from collections import deque
from time import perf_counter

# How often the record is brought up to date while a loop runs.
PUBLISH_SECONDS = 0.04


class Clock:
    def __init__(self) -> None:
        self._counted = 0.0
        self._since: float | None = None
        self._recent: deque[tuple[float, int]] = deque()
        self._publish_at = 0.0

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
        if (now := perf_counter()) < self._publish_at:
            return False
        self._publish_at = now + periods * PUBLISH_SECONDS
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
