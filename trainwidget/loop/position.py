"""Where a loop is: all that it needs, beside its parts' states, to go on from there."""

from dataclasses import asdict, dataclass
from typing import Any

from ..core.facts import Progress


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    phase: int = -1
    phase_open: bool = False
    phase_cut: bool = False  # it was told to end early
    finishing: bool = False  # a watched loop was told to end for good
    epoch_open: bool = False
    validation_due: bool = False
    dropping: bool = False  # the next step's batches
    step_in_phase: int = 0
    epoch_in_phase: int = 0
    step_in_epoch: int = 0
    pass_goes_on: bool = False  # steps were added, and the next epoch is the rest of the last pass
    split_epochs: int = 0  # how often that has happened

    def add_step(self) -> None:
        self.step += 1
        self.step_in_phase += 1
        self.step_in_epoch += 1

    def begin_phase(self, index: int) -> None:
        self.phase, self.phase_open, self.phase_cut = index, True, False
        self.step_in_phase = self.epoch_in_phase = 0

    def end_epoch(self, phase: str) -> dict[str, Any]:
        """Count the epoch, and return the first columns of its row."""
        steps, self.step_in_epoch, self.epoch_open = self.step_in_epoch, 0, False
        self.epoch, self.epoch_in_phase = self.epoch + 1, self.epoch_in_phase + 1
        return {"epoch": self.epoch, "phase": phase, "step": self.step, "steps": steps}

    def progress(self, phase: str) -> Progress:
        return Progress(self.step, self.epoch, phase, self.epoch_in_phase)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
