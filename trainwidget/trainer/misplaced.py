"""Errors for arguments that are in the wrong place, with the right one."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from ..torchutil.arrays import is_array, is_numbers

P = ParamSpec("P")
R = TypeVar("R")
_RATE = (
    "The rate goes to the optimizer, as in torch.optim.Adam(model.parameters(), lr=...), or to a "
    "phase, as in phases=[tw.Phase(..., lr=...)]."
)
_ELSEWHERE = {
    "lr": _RATE,
    "learning_rate": _RATE,
    **dict.fromkeys(("weight_decay", "momentum", "betas"), "Give it to the optimizer."),
    **dict.fromkeys(("trainable", "on_begin"), "Give it to a tw.Phase in fit's phases."),
    "patience": "Give fit until=tw.Plateau(...).",
}


def names_misplaced(method: Callable[P, R]) -> Callable[P, R]:
    """Make one of Trainer's methods say where an unknown option belongs."""
    here, known = method.__name__.replace("__init__", "Trainer"), _parameters(method)

    @functools.wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for name in sorted(kwargs.keys() - known):
            raise TypeError(f"{name} is not an option of {here}. {_cure(name, known, args[0])}")
        if here != "Trainer" and len(args) > 3:
            raise TypeError(
                f"{here} takes only train and valid by position. Pair the data and name the "
                f"rest: {here}((X, y), (X_valid, y_valid), epochs=10)."
            )
        return method(*args, **kwargs)

    return call


def with_options_of(model: Callable[P, R]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """The method gets each of ``model``'s arguments by name, and Shift-Tab explains them."""
    signature, options = inspect.signature(model), (model.__doc__ or "").split("\n\n")[1:]

    def decorate(method: Callable[..., R]) -> Callable[P, R]:
        @functools.wraps(method)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            (given := signature.bind(*args, **kwargs)).apply_defaults()
            return method(**given.arguments)

        call.__doc__ = "\n\n".join([method.__doc__ or "", *options])
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _cure(name: str, known: list[str], trainer: Any) -> str:
    for place, method in (("tw.Trainer(...)", trainer.__init__), ("fit or start", trainer.fit)):
        if name in _parameters(method):
            return f"Give it to {place}."
    if name in _ELSEWHERE:
        return _ELSEWHERE[name]
    if near := difflib.get_close_matches(name, known, 1):
        return f"Did you mean {near[0]}?"
    return f"help(tw.{'Trainer.fit' if 'train' in known else 'Trainer'}) lists them."


def check_pairing(method: str, train: Any, valid: Any, *, has_forward: bool) -> None:
    """Refuse a bare array, unless a ``forward`` trains on it and ``valid`` is of its kind."""
    if not (is_array(train) or (isinstance(train, list) and is_numbers(train))):
        return
    axes = {getattr(each, "ndim", None) for each in (train, valid)} - {None}
    if not has_forward or len(axes) > 1:
        raise TypeError(
            f"train is one {type(train).__name__}, with no target beside it. Give X and y as a "
            f"pair: {method}((X, y), ...). To train without targets, give Trainer a forward."
        )
