"""Where the loop is: all that it needs, beside its parts' states, to go on from there."""

from dataclasses import dataclass


@dataclass
class Position:
    step: int = 0
    epoch: int = 0
    phase: int = -1
    phase_open: bool = False
    phase_cut: bool = False  # it was told to end early
    epoch_open: bool = False
    validation_due: bool = False
    dropping: bool = False  # the next step's batches
    step_in_phase: int = 0
    epoch_in_phase: int = 0
    step_in_epoch: int = 0
    pass_goes_on: bool = False  # steps were added, and the next epoch is the rest of the last pass
    split_epochs: int = 0  # how often that has happened
