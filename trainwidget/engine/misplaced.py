"""Errors for arguments that are in the wrong place, with the right one."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from typing import Any

from ..torchutil.arrays import is_array, is_numbers

_RATE = (
    "The rate goes to the optimizer, as in torch.optim.Adam(model.parameters(), lr=...), or to a "
    "phase, as in phases=[tw.Phase(..., lr=...)]."
)
_ELSEWHERE = {
    "lr": _RATE,
    "learning_rate": _RATE,
    **dict.fromkeys(("weight_decay", "momentum", "betas"), "Give it to the optimizer."),
    **dict.fromkeys(("steps", "trainable", "on_begin"), "Give it to a tw.Phase in fit's phases."),
    "patience": "Give fit until=tw.Plateau(...).",
}


def check_keywords(
    given: Iterable[str],
    here: tuple[str, Callable[..., Any]],
    other: tuple[str, Callable[..., Any]],
) -> None:
    """``here`` and ``other`` are each a name for the user, and what takes its keywords."""
    known = inspect.signature(here[1]).parameters
    for name in given:
        if name in known:
            continue
        if name in inspect.signature(other[1]).parameters:
            cure = f"Give it to {other[0]}."
        elif name in _ELSEWHERE:
            cure = _ELSEWHERE[name]
        elif near := difflib.get_close_matches(name, known, 1):
            cure = f"Did you mean {near[0]}?"
        else:
            cure = f"help(tw.{'Trainer' if here[0] == 'Trainer' else 'Trainer.fit'}) lists them."
        raise TypeError(f"{name} is not an option of {here[0]}. {cure}")


def check_pairing(method: str, train: Any, valid: Any, *, has_forward: bool) -> None:
    """Only a ``forward`` can train on a bare array, and then ``valid`` is more of the same."""
    if not (is_array(train) or (isinstance(train, list) and is_numbers(train))):
        return
    axes = {getattr(each, "ndim", None) for each in (train, valid)} - {None}
    if not has_forward or len(axes) > 1:
        raise TypeError(
            f"train is one {type(train).__name__}, with no target beside it. Give X and y as a "
            f"pair: {method}((X, y), ...). To train without targets, give Trainer a forward."
        )
