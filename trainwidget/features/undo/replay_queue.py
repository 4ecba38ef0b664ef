"""A replay's commands follow the run wherever it goes."""

from collections import deque
from collections.abc import Callable

from ...core.replay import ScheduledCommand, read_replay
from ...loop.loop import Loop


class ReplayQueue:
    def __init__(self, loop: Loop, planned: list[ScheduledCommand]) -> None:
        self._loop, self.planned = loop, planned

    def line_up(self) -> None:
        """What it has still to do, given the journal so far."""
        record, step = self._loop.record, self._loop.record.progress.step
        done = sum(e["step"] == step and e["source"] == "replay" for e in record.events)
        self._loop.control.scheduled = deque([c for c in self.planned if c.step >= step][done:])

    def repeat_changes(self) -> None:
        """Plan those made so far again, for a training that differs only in its samples."""
        made = read_replay(self._loop.record.events)
        kept = [each for each in made if each.command.kind not in ("stop", "drop_samples")]
        self.planned = [*kept, *self._loop.control.scheduled]

    def strike(self, matches: Callable[[int, str], bool], *, last_only: bool = False) -> None:
        struck = [each for each in self.planned if matches(each.step, each.command.kind)]
        self.planned = [each for each in self.planned if each not in struck[-last_only:]]
