"""Where somebody else's loop is: its step, and the epochs and phases that it has told us of."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..core import history
from ..core.facts import PhaseStatus, Progress
from ..core.record import Record
from ..core.timing import Timing
from .logbook import Logbook

_POSITION = ("step", "epoch", "cut", "_epoch_in_phase", "_epoch_start")


@dataclass(eq=False)
class TrackedPhase:
    name: str
    epochs: int | None = None
    steps: int | None = None
    start: int | None = None
    lr: float | None = None
    trainable: int = 0
    over: bool = False


class Tracker:
    """It begins at the record's progress, in one phase, until ``plan`` says otherwise."""

    def __init__(
        self, record: Record, logbook: Logbook, timing: Timing, trainable: Callable[[], int]
    ) -> None:
        self._record, self._logbook, self._timing = record, logbook, timing
        self._count_trainable = trainable
        self.step, self.epoch = record.progress.step, record.progress.epoch
        self.first_step = self.step
        self.batches_a_step = 1
        self.cut = False  # the phase is to end early
        self.phase = TrackedPhase("train", start=self.step, trainable=trainable())
        earlier = (
            [TrackedPhase("earlier", self.epoch, self.step, 0, over=True)] if self.step else []
        )
        self._phases = [*earlier, self.phase]
        self._epoch_in_phase, self._had_epoch = 0, False
        self._epoch_start: int | None = None
        self._steps_per_epoch: int | None = None
        self.show()

    def show(self) -> None:
        name = self.phase.name
        self._record.progress = Progress(self.step, self.epoch, name, self._epoch_in_phase)

    def add_step(self, lr: float, *, typed: bool) -> None:
        self.step += 1
        if self.phase.lr is None:  # by now the loop has frozen and set what it wants
            self.phase.lr, self.phase.trainable = lr, self._count_trainable()
        elif lr > self.phase.lr and not typed:  # the plan shows the peak of a warm-up
            self.phase.lr = lr

    def plan(self, lengths: Mapping[str, int | None]) -> list[TrackedPhase]:
        """Add these phases, in place of any that have not taken a step."""
        if not self.phase.over and self.phase.start == self.step:
            self._phases.remove(self.phase)
        self._phases = [phase for phase in self._phases if phase.start is not None]
        trainable = self._count_trainable()
        added = [
            TrackedPhase(name, epochs, trainable=trainable) for name, epochs in lengths.items()
        ]
        self._phases += added
        return added

    def begin_phase(self, phase: TrackedPhase) -> None:
        self.end_phase()
        self.phase, phase.start, self._epoch_in_phase = phase, self.step, 0
        self.show()

    def end_phase(self) -> None:
        self.end_epoch()
        phase, self.cut = self.phase, False
        if not phase.over:
            phase.over, phase.steps = True, self.step - (phase.start or 0)
            phase.epochs = self._epoch_in_phase or None

    def expect_epochs(self, count: int | None) -> int | None:
        """This phase has that many more. None leaves it at its planned length."""
        self.end_epoch()
        if count is not None:
            self.phase.epochs = self._epoch_in_phase + count
        return self.phase.epochs and self.phase.epochs - self._epoch_in_phase

    def try_again(self, epochs: int | None, steps: int | None) -> None:
        """The loop has begun anew, with the weights as they are, and has that far to go."""
        if self._epoch_start == self.step:
            self._epoch_start = None
        self.expect_epochs(epochs)
        self.phase.steps = steps and self.step - (self.phase.start or 0) + steps

    def expect_batches(self, done: int, total: int | None) -> None:
        """Until an epoch has shown its length in steps, its batches are the guide."""
        if self._epoch_start is not None and self.step == self._epoch_start + 1:
            self.batches_a_step = done = self.batches_a_step if self.epoch else done
            self._steps_per_epoch = total and math.ceil(total / done)

    def state_dict(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _POSITION}
        phases = [dict(vars(each)) for each in self._phases]
        return own | {"phases": phases, "current": self._phases.index(self.phase)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _POSITION})
        for phase, saved in zip(self._phases, state["phases"], strict=False):
            vars(phase).update(saved)
        self.phase = self._phases[state["current"]]
        self.show()

    @property
    def may_have_epochs(self) -> bool:
        """Before its first step, a loop has had no chance to say."""
        return self._had_epoch or self.step == self.first_step

    def begin_epoch(self) -> None:
        self.end_epoch()
        self._epoch_start, self._had_epoch = self.step, True
        self._logbook.begin_epoch(self.epoch + 1)
        self._timing.begin_epoch()

    def end_epoch(self) -> None:
        start, self._epoch_start = self._epoch_start, None
        if start is None:
            return
        self.epoch, self._epoch_in_phase = self.epoch + 1, self._epoch_in_phase + 1
        self.show()
        if not self.cut:
            self._steps_per_epoch = self.step - start
        row = {"epoch": self.epoch, "phase": self.phase.name, "step": self.step}
        row |= {"steps": self.step - start, "seconds": self._timing.end_epoch()}
        history.add_epoch(self._record.history, {**row, **self._logbook.epoch_values()})

    def views(self) -> tuple[PhaseStatus, ...]:
        return tuple(
            PhaseStatus(p.name, p.epochs, self._steps_of(p), p.lr, p.trainable, p.start, p.over)
            for p in self._phases
        )

    def _steps_of(self, phase: TrackedPhase) -> int | None:
        steps, per_epoch = phase.steps, self._steps_per_epoch
        if phase is not self.phase or phase.over:
            estimate = phase.epochs and per_epoch and phase.epochs * per_epoch
            return estimate if steps is None else steps
        done = self.step - (phase.start or 0)
        if steps is None and phase.epochs and per_epoch:
            in_epoch = 0 if self._epoch_start is None else self.step - self._epoch_start
            steps = done - in_epoch + (phase.epochs - self._epoch_in_phase) * per_epoch
        return steps and max(steps, done)
