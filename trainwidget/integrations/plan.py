"""The phases and epochs that somebody else's loop has told us of, and how long they will be."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ..core.facts import PhaseStatus
from ..loop.position import Position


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
    """It begins at the position, in one phase, until ``add`` says otherwise."""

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
        if (phase := self.phase).lr is None:  # by now the loop has frozen and set what it wants
            phase.lr, phase.trainable = lr, self._count_trainable()
        elif lr > phase.lr and not typed:  # the plan shows the peak of a warm-up
            phase.lr = lr

    def add(self, lengths: Mapping[str, int | None]) -> None:
        """In place of any phases that have not begun."""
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
        at.begin_phase(at.phase + (not is_unused))
        begun = TrackedPhase(name, epochs, start=at.step, trainable=self._count_trainable())
        self._phases[at.phase : at.phase + 1] = [begun]

    def end_phase(self) -> None:
        at, phase = self._at, self.phase
        at.phase_cut = False
        if not phase.over:
            phase.over, phase.steps, phase.epochs = (
                True,
                at.step_in_phase,
                at.epoch_in_phase or None,
            )

    def expect(self, epochs: int | None, steps: int | None) -> None:
        """The phase has that far to go."""
        self.phase.epochs = epochs and self._at.epoch_in_phase + epochs
        self.phase.steps = steps and self._at.step_in_phase + steps

    def expect_batches(self, left: float, batches_a_step: int) -> None:
        """Until an epoch has shown its length in steps, its batches are the guide."""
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
        at, steps, per_epoch = self._at, phase.steps, self.steps_per_epoch
        if phase is not self.phase or phase.over:
            estimate = phase.epochs and per_epoch and phase.epochs * per_epoch
            return estimate if steps is None else steps
        if steps is None and phase.epochs and per_epoch:
            ahead = (phase.epochs - at.epoch_in_phase) * per_epoch
            steps = at.step_in_phase - at.step_in_epoch * at.epoch_open + ahead
        return steps and max(steps, at.step_in_phase)
