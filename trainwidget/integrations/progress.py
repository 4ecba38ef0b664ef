"""What a watched loop reports of itself: its phases, epochs, values and times, for the record."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from ..core import history
from ..core.facts import PhaseStatus
from ..features.options import RunOptions
from ..loop.best import Goal, direction
from ..loop.loop import Loop
from ..loop.position import Position
from . import refusals


def goal_of(options: RunOptions) -> Goal:
    """What ``monitor`` means. A bare name is a validation figure, unless it says "train"."""
    given = options.monitor
    name = history.usual_name(given if "/" in given else f"train/{given}")
    name = f"valid/{given}" if name == f"train/{given}" else name
    return Goal(name, options.monitor_mode or direction("monitor", name.partition("/")[2]))


@dataclass(eq=False)
class TrackedPhase:
    name: str
    epochs: int | None = None
    steps: int | None = None
    start: int | None = None
    lr: float | None = None
    trainable: int = 0
    over: bool = False


class TrackedPlan:
    """The phases that the loop has told us of, and how long they will be.

    It begins at the position, in one phase, until ``add`` says otherwise.
    """

    def __init__(self, position: Position, trainable: Callable[[], int]) -> None:
        self._at, self._count_trainable, step = position, trainable, position.step
        earlier = [TrackedPhase("earlier", position.epoch, step, 0, over=True)] if step else []
        self._phases = [*earlier, TrackedPhase("train", start=step, trainable=trainable())]
        position.begin_phase(len(earlier))
        self.steps_per_epoch: int | None = None

    @property
    def phase(self) -> TrackedPhase:
        return self._phases[self._at.phase]

    def saw_rate(self, lr: float, *, typed: bool) -> None:
        """Note the rate of a step, for the plan's table."""
        if (phase := self.phase).lr is None:  # by now the loop has frozen and set what it wants
            phase.lr, phase.trainable = lr, self._count_trainable()
        elif lr > phase.lr and not typed:  # the plan shows the peak of a warm-up
            phase.lr = lr

    def add(self, lengths: Mapping[str, int | None]) -> None:
        """Plan these phases, with their epochs, in place of any that have not begun."""
        trainable = self._count_trainable()
        added = [
            TrackedPhase(name, epochs, trainable=trainable) for name, epochs in lengths.items()
        ]
        self._phases[self._at.phase + 1 :] = added

    def begin_phase(self, name: str, epochs: int | None) -> None:
        at = self._at
        is_unused = not (self.phase.over or at.step_in_phase or self.phase.name != "train")
        self.end_phase()
        if is_unused:
            del self._phases[at.phase]
        at.begin_phase(at.phase if is_unused else at.phase + 1)
        begun = TrackedPhase(name, epochs, start=at.step, trainable=self._count_trainable())
        self._phases[at.phase : at.phase + 1] = [begun]

    def end_phase(self) -> None:
        at, phase = self._at, self.phase
        at.phase_cut = False
        if not phase.over:
            phase.over = True
            phase.steps, phase.epochs = at.step_in_phase, at.epoch_in_phase or None

    def expect(self, epochs: int | None, steps: int | None) -> None:
        """Say how far the phase has yet to go."""
        self.phase.epochs = epochs and self._at.epoch_in_phase + epochs
        self.phase.steps = steps and self._at.step_in_phase + steps

    def expect_batches(self, left: float, batches_a_step: int) -> None:
        """Estimate the length from the batches left, until an epoch has shown it in steps."""
        at, steps = self._at, math.ceil(left / batches_a_step)
        if at.epoch_open:
            self.steps_per_epoch = at.step_in_epoch + steps
        else:
            self.phase.steps = at.step_in_phase + steps

    def state_dict(self) -> dict[str, Any]:
        return {"phases": list(map(asdict, self._phases)), "per_epoch": self.steps_per_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._phases = [TrackedPhase(**each) for each in state["phases"]]
        self.steps_per_epoch = state["per_epoch"]

    def views(self) -> tuple[PhaseStatus, ...]:
        return tuple(
            PhaseStatus(p.name, p.epochs, self.steps_of(p), p.lr, p.trainable, p.start, p.over)
            for p in self._phases
        )

    def steps_of(self, phase: TrackedPhase) -> int | None:
        """The phase's length in steps, as it went or as it is expected."""
        at, steps, per_epoch = self._at, phase.steps, self.steps_per_epoch
        if phase is not self.phase or phase.over:
            estimate = phase.epochs and per_epoch and phase.epochs * per_epoch
            return estimate if steps is None else steps
        if steps is None and phase.epochs and per_epoch:
            ahead = (phase.epochs - at.epoch_in_phase) * per_epoch
            steps = at.step_in_phase + ahead - (at.step_in_epoch if at.epoch_open else 0)
        return steps and max(steps, at.step_in_phase)


class ProgressTracker:
    """Keeps the position, the epoch rows and the best value up to date."""

    plan: TrackedPlan

    def __init__(self, loop: Loop, options: RunOptions) -> None:
        self._loop, self._record, self._at = loop, loop.record, loop.position
        self._has_default_monitor = options.monitor == "valid/loss"
        self.share_values: Callable[[], None] = lambda: None  # with other ranks

    def begin(self, epochs: int | None, steps: int | None) -> None:
        """Start a plan at the present position, with that far to go."""
        self._loop.log.first_step = self._timed_step = self._at.step
        self._timed_seconds = 0.0
        self.plan = TrackedPlan(self._at, self._count_trainable)
        self.plan.expect(epochs, steps)

    def _count_trainable(self) -> int:
        made = (x for x in self._loop.model.parameters() if not nn.parameter.is_lazy(x))
        return sum(each.numel() for each in made if each.requires_grad)

    def show(self) -> None:
        """Write the position to the record."""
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
        """Close the last epoch and phase, and warn if nothing was charted or monitored."""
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
