"""A value of the user's, with the control that turns it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ...core import checks
from ...core.checks import Scalar
from ...core.record import KnobStatus


class Knob:
    """A value that can be turned while a run trains. Read ``knob.value`` where it is used.

    A bool gets a switch, ``options`` a menu, and a number with ``low`` and ``high`` a slider,
    which moves in whole numbers if all three are ints. ``on_change(value)`` is called between two
    steps whenever the value changes, also by an undo and when it is put back at the run's end.
    """

    def __init__(
        self,
        name: str,
        value: Scalar,
        *,
        low: float | None = None,
        high: float | None = None,
        log: bool = False,
        options: Iterable[Scalar] | None = None,
        on_change: Callable[[Any], object] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f'name={name!r} cannot name a knob. Write Knob("noise", 0.1, ...).')
        if on_change is not None and not callable(on_change):
            raise TypeError(f"on_change={on_change!r} cannot be called. Give a function.")
        self._view = _view_of(name, checks.scalar(value), low, high, log, options)
        self._value = fitted(self._view, self._view.value)
        self._on_change = on_change
        self._attribute: tuple[Any, str] | None = None

    @classmethod
    def attribute(
        cls,
        owner: object,
        attribute: str,
        *,
        name: str | None = None,
        low: float | None = None,
        high: float | None = None,
        log: bool = False,
        options: Iterable[Scalar] | None = None,
    ) -> "Knob":
        """A knob on ``owner.attribute``, such as a loss's ``label_smoothing``."""
        value = getattr(owner, attribute)
        if not isinstance(value, Scalar):
            raise TypeError(
                f"{attribute} is a {type(value).__name__}, which a knob would replace with a plain "
                "value. Use Knob(name, value, on_change=...) to write into it."
            )
        knob = cls(name or attribute, value, low=low, high=high, log=log, options=options)
        knob._attribute = owner, attribute
        return knob

    @property
    def name(self) -> str:
        return self._view.name

    @property
    def value(self) -> Any:
        """The present value. ``run.set_knob(name, value)`` changes it."""
        return getattr(*self._attribute) if self._attribute else self._value

    def _set(self, value: Scalar) -> None:
        if self._attribute:
            setattr(*self._attribute, value)
        elif value != self._value:
            self._value = value
            if self._on_change:
                self._on_change(value)

    def __getstate__(self) -> dict[str, Any]:
        # A dataset that holds a knob is pickled for spawned workers, which only read it.
        return {**vars(self), "_on_change": None}

    def __repr__(self) -> str:
        return f"Knob({self.name!r}, {self.value!r})"


def _view_of(
    name: str, value: Scalar, low: Any, high: Any, log: bool, options: Iterable[Scalar] | None
) -> KnobStatus:
    ranged = low is not None or high is not None or log
    if options is not None:
        if ranged or isinstance(options, str):
            raise ValueError(f'Knob "{name}" takes a list of options, or else low and high.')
        return KnobStatus(name, "menu", value, options=tuple(map(checks.scalar, options)))
    if isinstance(value, bool) and not ranged:
        return KnobStatus(name, "switch", value)
    if isinstance(value, bool | str) or low is None or high is None:
        raise ValueError(
            f'Knob "{name}" has no control for {value!r}. Give a number with low and high, a '
            "value with options, or a bool."
        )
    least, most = checks.finite("low", low), checks.finite("high", high)
    if least >= most or (log and least <= 0):
        order = "0 < low < high" if log else "low < high"
        raise ValueError(f'Knob "{name}" has low={low} and high={high}. It needs {order}.')
    view = KnobStatus(name, "slider", value, least, most, log)
    whole = all(isinstance(each, int) for each in (value, low, high))
    return replace(view, low=low, high=high) if whole else view


def fitted(view: KnobStatus, value: Scalar) -> Scalar:
    """The value as this control holds it, or an error that says what would fit."""
    name = view.name
    if view.kind == "menu":
        checks.choice(name, value, view.options)
        return view.options[view.options.index(value)]
    if view.kind == "switch":
        if not isinstance(value, bool):
            raise TypeError(f"{name}={value!r} does not fit a switch. Give True or False.")
        return value
    number = checks.finite(name, value)
    if not view.low <= number <= view.high:
        raise ValueError(f"{name}={value} is out of range. Give {view.low:g} to {view.high:g}.")
    if isinstance(view.low, int) and not number.is_integer():
        raise ValueError(
            f"{name}={value} is not a whole number. For fractions, give the knob a float, as in "
            f"high={float(view.high)}."
        )
    return int(number) if isinstance(view.low, int) else number
