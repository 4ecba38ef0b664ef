"""A value of the user's, with the control that turns it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

from ...core import checks
from ...core.checks import Scalar
from ...core.facts import KnobStatus

# A value, a function of the steps done, or the two ends of a ramp.
PhaseSchedule = Scalar | Callable[[int], Scalar] | tuple[float, float]
KnobSchedule = Callable[[int], Scalar] | Mapping[str, PhaseSchedule]


class Knob:
    """A value that can be turned while a run trains. Read ``knob.value`` where it is used.

    A bool gets a switch, ``options`` a menu, and a number with ``low`` and ``high`` a slider,
    which moves in whole numbers if all three are ints. ``on_change(value)`` is called between two
    steps whenever the value changes, also by an undo and when it is put back at the run's end.
    After the end it has the run's last value again during ``evaluate``, ``predict`` and ``hold``.

    ``schedule`` moves it: a function of the steps done, or a mapping from a phase's name to a
    value, a function of the steps done in it, or a ``(first, last)`` ramp over the length that the
    phase has as it begins. A ramp is geometric if ``log``. Values stay within ``low`` and ``high``.
    Other phases leave the knob as it is. A turn by hand holds until the next phase that is named.

    ``knobs=`` also takes the names "weight_decay", "momentum", "dropout" and "batch_size".

    With several groups or layers, the knob sets the largest value and the others keep their ratios.
    So a group without weight decay keeps none, unless all of them start at zero.

    After a change of batch size an epoch is still one pass over the data, so a phase in epochs
    takes more or fewer steps. ``"cosine"`` and ``"one_cycle"`` go on from where they are and end
    with the phase. Your own schedule that counts steps keeps its length, with a warning. With
    BatchNorm, a size of 1 is refused.

    When a turn reaches training data that reads the knob:

    - read in this process: at the next batch.
    - a DataLoader with workers, persistent or not: at the next epoch, as a note says.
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
        schedule: KnobSchedule | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f'name={name!r} cannot name a knob. Write Knob("noise", 0.1, ...).')
        if on_change is not None and not callable(on_change):
            raise TypeError(f"on_change={on_change!r} cannot be called. Give a function.")
        self._view = _view_of(name, checks.scalar(value), low, high, log, options)
        self._value = checked_value(self._view, self._view.value)
        self._on_change, self._schedule = on_change, _by_phase(self._view, schedule)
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
        schedule: KnobSchedule | None = None,
    ) -> "Knob":
        """A knob on ``owner.attribute``, such as a loss's ``label_smoothing``."""
        value = getattr(owner, attribute)
        if not isinstance(value, Scalar):
            raise TypeError(
                f"{attribute} is a {type(value).__name__}, which a knob would replace with a plain "
                "value. Use Knob(name, value, on_change=...) to write into it."
            )
        name = name or attribute
        knob = cls(name, value, low=low, high=high, log=log, options=options, schedule=schedule)
        knob._attribute = owner, attribute
        return knob

    @property
    def name(self) -> str:
        """Its label on the dashboard, and its name in ``set_knob``."""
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
        schedule = {} if get_spawning_popen() else self._schedule
        return {**vars(self), "_on_change": None, "_schedule": schedule}

    def __repr__(self) -> str:
        return f"Knob({self.name!r}, {self.value!r})"


def _by_phase(view: KnobStatus, schedule: KnobSchedule | None) -> dict[str | None, PhaseSchedule]:
    """Check ``schedule=``, and return it by phase. The key None stands for the whole run."""
    if schedule is None:
        return {}
    if callable(schedule):
        return {None: schedule}
    if not isinstance(schedule, Mapping) or not all(isinstance(key, str) for key in schedule):
        raise TypeError(
            f'Knob "{view.name}" has schedule={schedule!r}. Give a function of the step, or a '
            'mapping by phase, such as {"warm-up": (0.0, 1.0), "main": 1.0}.'
        )
    return {phase: _checked_schedule(view, given) for phase, given in schedule.items()}


def _checked_schedule(view: KnobStatus, given: Any) -> Any:
    if not isinstance(given, tuple | list):
        return given if callable(given) else checked_value(view, checks.scalar(given))
    if len(given) != 2 or view.kind != "slider" or isinstance(view.low, int):
        raise ValueError(
            f'Knob "{view.name}" cannot follow {given!r}. A ramp is (first, last), on a knob '
            "whose value, low or high is a float."
        )
    return tuple(checked_value(view, checks.scalar(end)) for end in given)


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


def checked_value(view: KnobStatus, value: Scalar) -> Scalar:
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
