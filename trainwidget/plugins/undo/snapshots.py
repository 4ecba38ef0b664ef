"""Copies of the whole state, for going back: when they are taken, and which are kept."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

from ...core import history
from ...core.commands import Command
from ...core.every import due
from ...core.journal import AUTOMATIC_SOURCES
from ...core.record import Notice
from ...torchutil.tensors import copied, size_of
from ..needs import AnyLoop, Restorable
from ..options import Snapshots
from ..plugin import Plugin

_SHARE_OF_TIME = 0.012
_MOST = 64


@dataclass(frozen=True)
class Snapshot:
    step: int
    events: int  # the journal's length
    reach: dict[str, Any]  # the history's cursor
    state: dict[str, Any]
    size: int


class SnapshotKeeper(Plugin):
    def __init__(self, loop: AnyLoop, state: Restorable, options: Snapshots) -> None:
        self._loop, self._state, self._options = loop, state, options
        self._stretch: object = None  # the epoch and the phase
        self._kept: list[Snapshot] = []
        self._spent = 0.0
        self._begun = False
        self.why_none = "No snapshot has been taken yet."

    def between_steps(self) -> None:
        loop, at = self._loop, self._loop.record.progress
        before, self._stretch = self._stretch, (at.epoch, at.phase)
        if before == self._stretch and self._begun and not due(self._options.every, step=at.step):
            return
        if not self._begun:
            self.take()
        elif not loop.control.ending and loop.agree(self._has_time()):
            began = perf_counter()
            self.take()
            self._spent += perf_counter() - began

    def _has_time(self) -> bool:
        return self._spent <= _SHARE_OF_TIME * self._loop.timing.clock.now()

    def before_change(self, command: Command) -> None:
        if command.source not in AUTOMATIC_SOURCES:
            self.take()

    def take(self) -> None:
        loop, record, step = self._loop, self._loop.record, self._loop.record.progress.step
        # A stop is not in the state, and while retraining the journal is not the final one.
        if loop.control.retraining or loop.control.ending in ("stopped", "failed"):
            return
        self._begun = True
        if not self._state.repeatable:
            self.why_none = "The training data is a generator, which cannot be read twice."
            self.superseded()
            return
        if self._kept and (self._kept[-1].step, self._kept[-1].events) == (
            step,
            len(record.events),
        ):
            return
        state = self._state.state_dict()
        if self._make_room(size := loop.agree(size_of(state))):
            reach = history.cursor(record.history)
            self._kept.append(Snapshot(step, len(record.events), reach, copied(state), size))
        self._tell()

    def _make_room(self, size: int) -> bool:
        budget, kept = self._options.megabytes * 2**20, self._kept
        if size > budget:
            text = (
                f"A snapshot takes {size / 2**20:,.1f} MB, and the budget is "
                f"{self._options.megabytes:,g} MB. For undo, raise tw.Snapshots(megabytes=...)."
            )
            if budget and not self.why_none.startswith("A snapshot takes"):
                self._loop.record.notice = Notice("info", text)
            self.why_none = text
            return False
        while kept and (len(kept) >= _MOST or sum(each.size for each in kept) + size > budget):
            del kept[self._least_missed()]
        return True

    def _least_missed(self) -> int:
        """The first stays as long as it can. Gaps may grow with their age."""
        kept, now = self._kept, self._loop.record.progress.step
        steps = [each.step for each in kept] + [now]
        return min(
            range(1, len(kept)),
            key=lambda i: (steps[i + 1] - steps[i - 1]) / (now - steps[i] + 1),
            default=0,
        )

    def latest(self, step: int, events: int) -> Snapshot | None:
        return next(
            (s for s in reversed(self._kept) if s.step <= step and s.events <= events), None
        )

    def drop_after(self, snapshot: Snapshot) -> None:
        del self._kept[[id(each) for each in self._kept].index(id(snapshot)) + 1 :]

    def superseded(self) -> None:
        self._kept = []
        self._tell()

    def _tell(self) -> None:
        earliest = self._kept[0].step if self._kept else None
        if earliest != self._loop.record.earliest:
            self._loop.record.earliest = earliest
            self._loop.control.refresh()
