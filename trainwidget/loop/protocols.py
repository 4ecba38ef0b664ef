"""What a loop may offer beyond its lifecycle: rates to hold, and steps to experiment with."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

Settings = dict[str, Any]  # the largest group's "lr", and any options for all groups
TrialStep = Callable[[Settings], float]  # returns the loss, which is not finite after divergence


class HeldRate(Protocol):
    """One optimizer's rates, by group."""

    @property
    def present(self) -> list[float]: ...

    def hold(self, rates: list[float] | None) -> None:
        """Whatever the schedule says, until None lets go."""


class Trials(Protocol):
    """Steps at other rates, of which neither the user's code nor the record hears."""

    def prepare(self) -> str:
        """Call it before the others. It returns why there can be no trial now, with the cure."""

    def longest_trial(self, wanted: int) -> int:
        """How many of that many steps can be judged fairly. It may be none."""

    def trial(self, *, same_batches: bool = False) -> AbstractContextManager[TrialStep]:
        """A block that gives a function to take steps with, and then restores everything.

        With ``same_batches`` the steps get the batches that the run is about to get, if possible.
        """

    def validate(self) -> dict[str, float]:
        """The validation figures now, if there are any, without a trace."""
