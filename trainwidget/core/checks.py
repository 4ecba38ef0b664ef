"""Argument checks whose errors name the argument and the cure."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any

Rate = float | list[float]
Scalar = bool | int | float | str


def whole(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a whole number. Give an int of {least} or more.")
    if int(value) < least:
        raise ValueError(f"{name}={value} is too small. Give {least} or more.")
    return int(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}={value!r} is not a number. Give one, such as 1e-3.")
    return float(value)


def finite(name: str, value: Any) -> float:
    if not math.isfinite(number := _number(name, value)):
        raise ValueError(f"{name}={number} cannot be used. Give a finite number.")
    return number


def amount(name: str, value: Any, *, zero: bool = True) -> float:
    """A finite number that is not negative."""
    number = _number(name, value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not zero):
        bound = "of zero or more" if zero else "above zero"
        raise ValueError(f"{name}={number} cannot be used. Give a finite number {bound}.")
    return number


def rate(value: Any, name: str = "lr") -> Rate:
    """One learning rate, or one for each parameter group."""
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return amount(name, value)
    rates = [amount(name, each) for each in value]
    if not rates:
        raise ValueError(f"{name} is an empty list. Give a number, or one per parameter group.")
    return rates


def speed_limit(value: Any) -> float | None:
    return None if value is None else amount("speed_limit", value, zero=False)


def scalar(value: Any) -> Scalar:
    """What a knob can hold, as JSON-ready data."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(plain, Scalar):
        raise TypeError(f"value={value!r} does not fit a knob. Give a number, a bool or a string.")
    return finite("value", plain) if isinstance(plain, float) else plain


def positions(given: Any) -> list[int]:
    """Of samples: a list, a range, an array, a tensor or a pandas index."""
    plain = given.tolist() if hasattr(given, "tolist") else given
    plain = [each.item() if getattr(each, "ndim", None) == 0 else each for each in several(plain)]
    if wrong := [x for x in plain if isinstance(x, bool) or not isinstance(x, int) or x < 0]:
        raise ValueError(
            f"indices holds {wrong[0]!r}, which is no position. Give whole numbers from 0, such "
            "as run.suspects().index[:50]."
        )
    return sorted(set(plain))


def choice(name: str, value: Any, options: Iterable[Any]) -> None:
    known = list(options)
    if value not in known:
        raise ValueError(f"{name}={value!r} is unknown. Use {' or '.join(map(repr, known))}.")


def instance(name: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name}={value!r} cannot be used. Give a {kind.__name__}.")


def several(given: Any) -> tuple[Any, ...]:
    """One by itself stands for a list of it."""
    many = isinstance(given, Iterable) and not isinstance(given, str)
    return tuple(each for each in (given if many else [given]) if each is not None)
