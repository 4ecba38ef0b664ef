"""What may be logged, and under which names."""

from collections.abc import Mapping
from typing import Any

MOST_CHARACTERS, MOST_IN_A_NAME = 20_000, 1000
_NUMBER = "Log one number under each name, such as a loss or a mean."


def named_values(values: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError('log needs a name for each value: log(loss=x) or log({"loss": x}).')
    return {**(values or {}), **named}


def series_of(name: Any) -> str:
    """The series for a logged name. A bare one, such as "loss", belongs to ``train/``."""
    if not isinstance(name, str) or not all(name.split("/")):
        raise ValueError(f'{name!r} cannot name a series. Use "loss" or "valid/loss".')
    if name.startswith("lr/"):
        raise ValueError(f"{name!r} is kept for an optimizer's rate, which is charted already.")
    return name if "/" in name else f"train/{name}"


def number(name: str, value: Any) -> float:
    if any(side != 1 for side in getattr(value, "shape", ())):
        raise ValueError(f"{name} has the shape {tuple(value.shape)}. {_NUMBER}")
    if isinstance(value, str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} is a {type(value).__name__}. {_NUMBER}")
    return float(value.item() if hasattr(value, "item") else value)


def numbers(values: Any) -> dict[str, float]:
    return {series_of(name): number(name, x) for name, x in named_values(values, {}).items()}


def sample_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f'The name comes first, as in log_text("story", text). This is a {type(name).__name__}.'
        )
    if not 0 < len(name) <= MOST_IN_A_NAME:
        raise ValueError(f'{name[:40]!r} cannot name samples. Give a short name, such as "story".')
    return name


def text(given: Any) -> str:
    """One text of limited length. Several become its paragraphs."""
    parts = given if isinstance(given, list | tuple) else [given]
    for part in parts:
        if not isinstance(part, str):
            raise TypeError(
                f"text is a {type(part).__name__}. Give a str or a list of them; decode any tokens."
            )
    whole = "\n\n".join(parts)
    return whole if len(whole) <= MOST_CHARACTERS else whole[: MOST_CHARACTERS - 1] + "…"
