"""What a watched loop reports of itself: its epochs, its values and its times, for the record."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn

from ..core import history
from ..features.options import RunOptions
from ..loop.best import Goal, direction
from ..loop.loop import Loop
from . import refusals
from .plan import TrackedPlan


def goal_of(options: RunOptions) -> Goal:
    """A bare name that does not say otherwise is a validation figure."""
    given = options.monitor
    name = history.usual_name(given if "/" in given else f"train/{given}")
    name = f"valid/{given}" if name == f"train/{given}" else name
    return Goal(name, options.monitor_mode or direction("monitor", name.partition("/")[2]))


class ProgressTracker:
    plan: TrackedPlan

    def __init__(self, loop: Loop, options: RunOptions) -> None:
        self._loop, self._record, self._at = loop, loop.record, loop.position
        self._has_default_monitor = options.monitor == "valid/loss"
        self.share_values: Callable[[], None] = lambda: None  # with other ranks

    def begin(self, epochs: int | None, steps: int | None) -> None:
        """The loop has that far to go from the present position."""
        self._loop.log.first_step = self._timed_step = self._at.step
        self._timed_seconds = 0.0
        self.plan = TrackedPlan(self._at, self._count_trainable)
        self.plan.expect(epochs, steps)

    def _count_trainable(self) -> int:
        made = (x for x in self._loop.model.parameters() if not nn.parameter.is_lazy(x))
        return sum(each.numel() for each in made if each.requires_grad)

    def show(self) -> None:
        self._record.progress = self._at.progress(self.plan.phase.name)

    def update_record(self) -> None:
        record, timing, step = self._record, self._loop.timing, self._at.step
        self.show()
        self._loop.log.flush(whole=self._loop.control.paused)
        self._timed_step = min(self._timed_step, step)
        if step > self._timed_step:
            now = timing.clock.now()
            timing.add_batches(step - self._timed_step, now - self._timed_seconds)
            self._timed_step, self._timed_seconds = step, now
        record.plan, record.times = self.plan.views(), timing.times()
        timing.note_time(record)
        record.speed = timing.clock.speed(step)

    def begin_epoch(self) -> None:
        if not (self._loop.control.is_resuming or self._loop.control.ending):
            self.end_epoch()
            self._at.epoch_open, self._at.step_in_epoch = True, 0
            self._loop.log.begin_epoch()
            self._loop.timing.begin_epoch()

    def end_epoch(self) -> None:
        loop, at, goal = self._loop, self._at, self._loop.scores.goal
        if not at.epoch_open or loop.control.is_resuming:
            return
        self.share_values()
        row: dict[str, Any] = at.end_epoch(self.plan.phase.name)
        row["seconds"] = loop.timing.end_epoch()
        if not at.phase_cut:
            self.plan.steps_per_epoch = row["steps"]
        self.show()
        loop.plugins.wake()
        if goal.name in (row := loop.log.add_epoch(row)) and goal.name.startswith("train/"):
            loop.scores.judge(row[goal.name], epoch=at.epoch, step=at.step)

    def finish(self) -> None:
        self.end_epoch()
        self.plan.end_phase()
        record = self._record
        with suppress(Warning):
            if not self._at.step:
                record.warn(refusals.NO_STEP)
            elif not self._has_default_monitor and record.monitor not in record.history:
                record.warn(
                    f"The monitor {record.monitor!r} was never logged, so there is no best step. "
                    f"Use one of {list(record.history)}."
                )

    # What the metric log calls.

    def on_unusual_value(self) -> None:
        self._loop.plugins.wake()

    def on_held_out(self, series: str, step: int, mean: float) -> None:
        loop, record, at = self._loop, self._record, self._at
        loop.plugins.on_validation()
        loop.plugins.wake()
        is_default = self._has_default_monitor and record.monitor == "valid/loss"
        if is_default and series.startswith("valid_") and series.endswith("/loss"):
            record.monitor = record.monitor if record.best else series  # the first of several sets
        if series == record.monitor:
            loop.scores.judge_so_far(mean, epoch=at.epoch + at.epoch_open, step=step)
