"""What a loop may offer beyond its lifecycle: rates to hold, and steps to experiment with."""

from collections.abc import Generator
from typing import Any, Protocol

Settings = dict[str, Any]  # the largest group's "lr", and any options for all groups
# It gives each step's settings, and is sent that step's loss, or None if that was not finite.
RateSweep = Generator[Settings, float | None, None]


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

    def sweep(self, rates: RateSweep, *, same_batches: bool = False) -> None:
        """Take the steps, if asked and able on the very batches to come, and put all back."""

    def validate(self) -> dict[str, float]:
        """The validation figures now, if there are any, without a trace."""
