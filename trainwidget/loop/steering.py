"""How a rate set by hand composes with a schedule: typed × (schedule now / schedule when typed).

While the schedule still rises, that would carry a raised rate far too high. So the rate never
passes the higher of itself and the schedule's own peak, and falls with the schedule from there.
"""

from collections.abc import Sequence
from typing import Any

from ..core.checks import Rate


def check_groups(rate: Rate, groups: int) -> None:
    if isinstance(rate, list) and len(rate) != groups:
        raise ValueError(
            f"lr has {len(rate)} rates, but the optimizer has {groups} parameter groups. "
            "Give one number, or one for each group."
        )


class Steering:
    """Turns scheduled rates into steered ones. Rates are lists, with one for each group."""

    def __init__(self) -> None:
        self.typed: list[float] | None = None
        self.held: list[float] | None = None  # by a cool-down
        self._anchor: list[float] = []
        self._highest: list[float] = []  # of the schedule, since then
        self._ratios: list[float] = []  # outlive a rate of zero

    def spread(self, rate: Rate, present: Sequence[float]) -> list[float]:
        """A rate for each group. One number sets the largest, and the others keep their ratios."""
        check_groups(rate, len(present))
        if (largest := max(present)) > 0:
            self._ratios = [each / largest for each in present]
        elif len(self._ratios) != len(present):
            self._ratios = [1.0] * len(present)
        return list(rate) if isinstance(rate, list) else [rate * each for each in self._ratios]

    def take(self, typed: Sequence[float], anchor: Sequence[float]) -> None:
        """Steer so that the rates are ``typed`` where the schedule is at ``anchor``."""
        self.typed, self._anchor, self._highest = list(typed), list(anchor), list(anchor)

    def let_go(self) -> None:
        self.typed = None

    def follow(self, scheduled: Sequence[float]) -> list[float]:
        """The steered rates, now that the schedule has come to these."""
        self._highest = list(map(max, self._highest, scheduled))
        return self.rates(scheduled)

    def rates(self, scheduled: Sequence[float]) -> list[float]:
        """The steered rates for these scheduled ones. It changes nothing."""
        if self.held is not None:
            return self.held + list(scheduled[len(self.held) :])
        if self.typed is None:
            return list(scheduled)
        rates = list(map(_steered, self.typed, self._anchor, self._highest, scheduled))
        return rates + list(scheduled[len(rates) :])

    def state_dict(self) -> dict[str, Any]:
        kept = {"anchor": self._anchor, "highest": self._highest, "ratios": self._ratios}
        return {"typed": self.typed, "held": self.held, **kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.typed, self._anchor, self._ratios = state["typed"], state["anchor"], state["ratios"]
        self._highest, self.held = state.get("highest", self._anchor), state.get("held")


def _steered(typed: float, then: float, highest: float, now: float) -> float:
    if typed == then > 0:
        return now
    if typed < then or not typed:
        return typed * (now / then) if then else 0.0
    highest = max(highest, now)
    return max(typed, highest) * (now / highest) if highest else typed
