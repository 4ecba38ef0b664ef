"""Optimizers that are not quite torch's: wrappers, those with modes, and rates held in tensors."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .tensors import copied

Optimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
_METHODS = ("step", "zero_grad", "state_dict", "load_state_dict")
_in_eval_mode: weakref.WeakSet[Any] = weakref.WeakSet()


def is_optimizer(value: object) -> bool:
    """True for anything that acts as one, since not every wrapper is a subclass."""
    return hasattr(value, "param_groups") and all(hasattr(value, name) for name in _METHODS)


def by_rate_name(given: object) -> dict[str, Any]:
    """One optimizer or several, by the name of each one's rate: "lr", and then "lr/<name>"."""
    if isinstance(given, Mapping):
        items = list(given.items())
    else:
        items = list(enumerate(given if isinstance(given, list | tuple) else [given], 1))
    if not items:
        raise ValueError("optimizer is empty. Give an optimizer, or a list or dict of them.")
    if len({id(each) for _, each in items}) < len(items):
        raise ValueError("An optimizer was given twice. Give each one once, under its own name.")
    return {f"lr/{name}" if index else "lr": each for index, (name, each) in enumerate(items)}


def layers_of(optimizer: Any) -> Iterator[Any]:
    """The optimizer, then the one that it wraps, and so on."""
    while optimizer is not None:
        yield optimizer
        groups, held = optimizer.param_groups, vars(optimizer).values()
        optimizer = next((x for x in held if is_optimizer(x) and x.param_groups is groups), None)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def write_rate(group: dict[str, Any], rate: float) -> None:
    """Set the rate, in place if it is a tensor: a compiled step keeps reading the first one."""
    if isinstance(group["lr"], Tensor):
        group["lr"].detach().fill_(rate)
    else:
        group["lr"] = rate


# A schedule-free optimizer trains at one set of weights, and its eval() puts in those to be used.


def _with_modes(optimizer: Any) -> Any:
    for each in layers_of(optimizer):
        if callable(getattr(each, "train", None)) and callable(getattr(each, "eval", None)):
            return each
    return None


def has_modes(optimizer: Any) -> bool:
    return _with_modes(optimizer) is not None


def in_training_mode(optimizer: Any) -> bool:
    """True for a schedule-free optimizer after ``train()``, and False for any other."""
    if (found := _with_modes(optimizer)) is None:
        return False
    for each in layers_of(found):
        for place in (vars(each), each.param_groups[0]):
            if "train_mode" in place:
                return bool(place["train_mode"])
    return found not in _in_eval_mode


def set_mode(optimizer: Any, *, training: bool) -> None:
    if (found := _with_modes(optimizer)) is not None:
        (found.train if training else found.eval)()
        (_in_eval_mode.discard if training else _in_eval_mode.add)(found)


class OptimizerMode:
    """Keeps a schedule-free optimizer in training mode while a run lives.

    ``eval()`` and ``train()`` round the weights, so they are kept for a run that goes on later.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._left: list[tuple[Tensor, Tensor, Tensor]] = []  # each weight, to train and to use

    def open(self) -> None:
        left, self._left = self._left, []
        unedited = [(each, trained) for each, trained, used in left if each.cpu().equal(used)]
        set_mode(self._optimizer, training=True)
        with torch.no_grad():
            for each, trained in unedited:
                each.copy_(trained)

    def close(self) -> None:
        if in_training_mode(self._optimizer):
            weights = parameters_of(self._optimizer)
            trained = copied(weights)
            set_mode(self._optimizer, training=False)
            self._left = list(zip(weights, trained, copied(weights), strict=True))


def peak_rates(optimizer: Optimizer) -> list[float]:
    """For each group, the rate that a scheduler on it scales."""
    return [float(g.get("max_lr", g.get("initial_lr", g["lr"]))) for g in optimizer.param_groups]
