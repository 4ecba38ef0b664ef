"""Recognising the call of a loss function, which shows a prediction and its target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CLASSES = ("cross_entropy", "nll_loss")
_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_VALUES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
LOSSES = {getattr(functional, name): name for name in (*_CLASSES, *_BINARY, *_VALUES)}
# A loss that is written by hand begins with one of these.
DIFFERENCES = frozenset({torch.sub, Tensor.sub, Tensor.__sub__, torch.subtract, Tensor.subtract})
_RESHAPES = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose")
_MOVES = (*_RESHAPES, "TBackward", "Clone", "ToCopy", "Slice", "Select", "Alias")


@dataclass(frozen=True)
class LossCall:
    name: str  # the function's name, or "difference"
    prediction: Tensor
    target: Tensor
    last_ops: tuple[str, ...]  # the prediction's last two operations, such as "Softmax"
    ignore_index: int = -100

    @property
    def is_regression(self) -> bool:
        return self.name not in (*_CLASSES, *_BINARY)

    @property
    def is_binary(self) -> bool:
        return self.name in _BINARY

    def without_prediction(self, target: Tensor | None) -> "LossCall":
        """A copy to keep. The prediction has only its shape, as has the target if that is None."""
        target = self.target.to("meta") if target is None else target
        return replace(self, prediction=self.prediction.to("meta"), target=target)

    def rows(self) -> tuple[Tensor, Tensor]:
        """The predictions and the targets as rows, without the ignored targets."""
        prediction, target = self.prediction.float(), self.target
        if self.name not in _CLASSES:
            width = target.shape[-1] if target.ndim > 1 else 1
            return prediction.reshape(-1, width), target.float().reshape(-1, width)
        if target.is_floating_point():
            target = target.argmax(1)
        prediction, target = prediction.movedim(1, -1).flatten(0, -2), target.flatten()
        counts = target != self.ignore_index
        return prediction[counts], target[counts]

    def labels(self) -> Tensor | None:
        """Each target's class, or None if the targets are no classes."""
        target = self.target
        if self.name in _CLASSES:
            target = target.argmax(1) if target.is_floating_point() else target
            return target[target != self.ignore_index].cpu()
        is_one_column = target.numel() == len(target) if target.ndim else False
        return target.flatten().round().long().cpu() if self.is_binary and is_one_column else None

    def predicted_classes(self) -> Tensor:
        scores = self.rows()[0].cpu()
        if self.is_binary:
            return (scores[:, 0] > (0 if self.name.endswith("logits") else 0.5)).long()
        return scores.argmax(1)

    def error(self) -> float:
        """The plain mean loss, without class weights or further terms."""
        prediction, target = self.rows()
        name = "mse_loss" if self.name == "difference" else self.name
        return float(getattr(functional, name)(prediction, target))


def baseline_error(all_of: Sequence[LossCall]) -> float:
    """The ``error`` of the best answer that ignores the input."""
    first = all_of[0]
    if first.name in _CLASSES:
        labels = torch.cat([x for each in all_of if (x := each.labels()) is not None])
        return float(torch.special.entr(labels.bincount() / len(labels)).sum())
    targets = torch.cat([x.target.float().reshape(-1, *x.target.shape[1:][-1:]) for x in all_of])
    mean = targets.mean(0).expand_as(targets)
    return LossCall(first.name.removesuffix("_with_logits"), mean, targets, ()).error()


def loss_call_of(
    func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> LossCall | None:
    """None unless the arguments are a tensor with a gradient and one without."""
    given = [*args[:2], *(kwargs[name] for name in ("input", "target") if name in kwargs)]
    if len(given) != 2 or not all(isinstance(each, Tensor) and each.ndim for each in given):
        return None
    target, prediction = sorted(given, key=lambda each: each.requires_grad)
    if target.requires_grad or not prediction.requires_grad:
        return None
    if func in DIFFERENCES and prediction.numel() != target.numel():
        return None
    name, ignore_index = LOSSES.get(func, "difference"), kwargs.get("ignore_index", -100)
    return LossCall(name, prediction.detach(), target, _last_operations(prediction), ignore_index)


def _last_operations(tensor: Tensor) -> tuple[str, ...]:
    """The names of the last two operations that computed it, leaving out reshapes and copies."""
    node, names = tensor.grad_fn, list[str]()
    while node is not None and len(names) < 2:
        if not node.name().startswith(_MOVES):
            names.append(node.name().partition("Backward")[0])
        node = node.next_functions[0][0] if node.next_functions else None
    return (*names, "", "")[:2]


def main_loss_call(found: Sequence[LossCall]) -> LossCall | None:
    """The only one, or None if there are several, as in a GAN or with two heads."""
    known = [each for each in found if each.name != "difference"] or found
    return known[0] if len(known) == 1 else None
