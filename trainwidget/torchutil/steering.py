"""How a rate set by hand composes with a schedule: typed × (schedule now / schedule when typed)."""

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
    """Rates are lists, with one for each parameter group."""

    def __init__(self) -> None:
        self.typed: list[float] | None = None
        self._anchor: list[float] = []
        self._ratios: list[float] = []  # outlive a rate of zero

    def spread(self, rate: Rate, present: Sequence[float]) -> list[float]:
        """One number sets the largest of the ``present`` rates; the others keep their ratios."""
        check_groups(rate, len(present))
        if (largest := max(present)) > 0:
            self._ratios = [each / largest for each in present]
        elif len(self._ratios) != len(present):
            self._ratios = [1.0] * len(present)
        return list(rate) if isinstance(rate, list) else [rate * each for each in self._ratios]

    def take(self, typed: Sequence[float], scheduled: Sequence[float]) -> None:
        self.typed, self._anchor = list(typed), list(scheduled)

    def let_go(self) -> None:
        self.typed = None

    def rates(self, scheduled: Sequence[float]) -> list[float]:
        if self.typed is None:
            return list(scheduled)
        steered = zip(self.typed, scheduled, self._anchor, strict=False)
        rates = [typed * (now / then) if then > 0 else typed for typed, now, then in steered]
        return rates + list(scheduled[len(rates) :])

    def state_dict(self) -> dict[str, Any]:
        return {"typed": self.typed, "anchor": self._anchor, "ratios": self._ratios}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.typed, self._anchor, self._ratios = state["typed"], state["anchor"], state["ratios"]
