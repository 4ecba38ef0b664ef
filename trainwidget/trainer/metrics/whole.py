"""Metrics that are no mean over batches, such as F1 and AUROC. They see a whole set at once."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...forward.losses import LossFacts, same_shape

Array = NDArray[Any]
Part = tuple[Array, Array]  # a batch's truth, and what the model said
_SCORES = ("y_score", "y_prob", "y_proba", "probas_pred")
# What scikit-learn refuses to choose for more than two classes: its default, and our choice.
_FOR_MANY = {"average": ("binary", "macro"), "multi_class": ("raise", "ovr")}


def f1(y_true: Array, y_pred: Array, average: str = "binary") -> float:
    """Of class 1, or the mean over the classes that occur or over the labels."""
    if y_true.ndim == 2:
        hits, both = (y_true * y_pred).sum(0), (y_true + y_pred).sum(0)
    else:
        both = np.bincount(np.concatenate([y_true, y_pred]), minlength=2)
        hits = np.bincount(y_true[y_true == y_pred], minlength=len(both))
        counted = [1] if average == "binary" else np.flatnonzero(both)
        hits, both = hits[counted], both[counted]
    return float(np.mean(2 * hits / np.maximum(both, 1)))


def auroc(y_true: Array, y_score: Array) -> float:
    """The mean over the classes, each against the rest, that have samples on both sides."""
    if y_true.ndim < y_score.ndim:
        y_true = y_true[:, None] == np.arange(y_score.shape[1])
    areas = []
    for truth, scores in zip(np.atleast_2d(y_true.T), np.atleast_2d(y_score.T), strict=True):
        inside, outside = scores[truth == 1], np.sort(scores[truth == 0])
        if pairs := len(inside) * len(outside):
            below, up_to = outside.searchsorted(inside), outside.searchsorted(inside, "right")
            areas.append((below.sum() + up_to.sum()) / 2 / pairs)  # a tie counts half
    return float(np.mean(areas)) if areas else math.nan


BY_NAME: dict[str, Callable[..., float]] = {"f1": f1, "auroc": auroc}


def is_scikit_learns(metric: Any) -> bool:
    module = getattr(getattr(metric, "func", metric), "__module__", None) or ""
    return module.startswith("sklearn.metrics")


class WholeMetric:
    """A function of ``(truth, prediction)`` in scikit-learn's manner, or a partial of one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        inner = getattr(function, "func", function)
        if not inspect.isfunction(inner):
            raise TypeError(
                f"metrics holds the scorer {function!r}. Give its function, such as f1_score, "
                "with any options in a functools.partial."
            )
        self._function, self.__name__ = function, inner.__name__
        self._chosen = set(getattr(function, "keywords", ()))
        self._defaults = {n: p.default for n, p in inspect.signature(inner).parameters.items()}
        second = [*self._defaults, "", ""][1]
        scores = second in _SCORES or "log_loss" in self.__name__
        self._takes = "scores" if scores else "margins" if second == "pred_decision" else "labels"
        if inner.__module__.endswith("regression"):
            self._takes = "values"
        self.higher_is_better = not self.__name__.endswith(("loss", "error", "deviance"))

    def __repr__(self) -> str:
        return self.__name__

    def part(self, output: Any, target: Any, facts: LossFacts) -> tuple[Part, int]:
        """As little as is needed of a batch, and how many classes the model tells apart."""
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise TypeError(f"The metric {self} needs the output and the target as tensors.")
        output, target = output.detach().cpu(), target.detach().cpu()
        if self._takes == "values":
            output, target = _rows(output.double()), _rows(same_shape(output, target).double())
            if facts.task == "logits":
                output = output.sigmoid()
            return (target.numpy().copy(), output.numpy().copy()), 0
        if facts.task == "values":
            raise ValueError(f"The metric {self} is for classes, but the loss is a regression's.")
        if facts.task != "classes" and output.numel() == target.numel():
            truth, said = self._yes_or_no(output, target, facts)
            classes = 2 if truth.ndim == 1 else 0
        else:
            truth, said, classes = self._one_of(output, target, facts)
        return (truth.numpy().copy(), said.numpy().copy()), classes

    def _yes_or_no(self, output: Tensor, target: Tensor, facts: LossFacts) -> tuple[Tensor, Tensor]:
        truth, said = _rows(same_shape(output, target) > 0.5).long(), _rows(output.double())
        is_chance = facts.task == "probabilities"
        if self._takes == "labels":
            return truth, (said > (0.5 if is_chance else 0.0)).long()
        if self._takes == "margins":
            return truth, said.logit(1e-12) if is_chance else said
        return truth, said if is_chance else said.sigmoid()

    def _one_of(
        self, output: Tensor, target: Tensor, facts: LossFacts
    ) -> tuple[Tensor, Tensor, int]:
        if target.shape == output.shape:  # soft or one-hot
            target = target.argmax(1)
        if target.shape != output.shape[:-1] or target.shape[1:] == output.shape[2:]:
            output = output.movedim(1, -1)  # torch's losses have the classes second
        classes, truth = output.shape[-1], target.flatten().long()
        if output.numel() != classes * len(truth):
            raise ValueError(
                f"The metric {self} needs a score for each class and a class number for each "
                f"target, but got {output.numel()} scores for {len(truth)} targets."
            )
        counted = truth != facts.ignore_index
        truth, said = truth[counted], output.reshape(-1, classes)[counted]
        if self._takes == "labels":
            return truth, said.argmax(1), classes
        said = said.double()
        if self._takes == "margins":
            return truth, said[:, 1] - said[:, 0] if classes == 2 else said, classes
        if facts.task == "classes" or not _are_chances(said):
            said = said.softmax(1)
        return truth, said[:, 1] if classes == 2 else said, classes

    def __call__(self, parts: list[tuple[Part, int]]) -> Any:
        truth, said = (np.concatenate([part[side] for part, _ in parts]) for side in (0, 1))
        if not len(truth) or not np.isfinite(said).all():
            return math.nan
        classes, options = parts[0][1], dict[str, Any]()
        if classes != 2:
            options = {n: to for n, (was, to) in _FOR_MANY.items() if self._defaults.get(n) == was}
        if classes and self._takes != "labels" and "labels" in self._defaults:
            options["labels"] = np.arange(classes)  # the set may lack some
        unchosen = {name: value for name, value in options.items() if name not in self._chosen}
        return self._function(truth, said, **unchosen)


def _rows(tensor: Tensor) -> Tensor:
    """A column for each label or value. More axes, as of a mask or a forecast, are all one."""
    return tensor if tensor.ndim == 2 and tensor.shape[1] > 1 else tensor.flatten()


def _are_chances(scores: Tensor) -> bool:
    return bool((scores >= 0).all() and torch.allclose(scores.sum(1), scores.new_ones(()), 1e-4))
