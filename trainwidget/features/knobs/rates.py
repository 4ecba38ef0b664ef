"""The rate of each optimizer after the first, which is a knob."""

from ...core import checks
from ...core.checks import Scalar
from ...core.facts import KnobStatus
from ...loop.rates import SteeredRate
from .bindings import KnobBinding


class RateKnob(KnobBinding):
    def __init__(self, rate: SteeredRate) -> None:
        self._rate, self.view = rate, KnobStatus(rate.name, "rate", 0.0)

    def checked(self, value: Scalar) -> Scalar:
        return checks.amount(self._rate.name, value)

    def read(self) -> float:
        return self._rate.read()

    def turn(self, value: Scalar) -> None:
        self._rate.set(float(value))

    def write(self, value: Scalar) -> None:
        """The rate has a state of its own, and the groups have held theirs all along."""
