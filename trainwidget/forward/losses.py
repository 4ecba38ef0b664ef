"""What a loss says about the task: how targets line up, and how many of them count."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Task = Literal["classes", "logits", "probabilities", "values", "unknown"]
# On the CPU a number. On another device it stays a tensor until a batch of them is fetched.
Number = float | Tensor

_TASKS: dict[Task, tuple[tuple[type, ...], tuple[Any, ...]]] = {
    "classes": ((nn.CrossEntropyLoss, nn.NLLLoss), (F.cross_entropy, F.nll_loss)),
    "logits": ((nn.BCEWithLogitsLoss,), (F.binary_cross_entropy_with_logits,)),
    "probabilities": ((nn.BCELoss,), (F.binary_cross_entropy,)),
    "values": (
        (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss),
        (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    ),
}
FUNCTIONS = frozenset(each for _, functions in _TASKS.values() for each in functions)


def quick(tensor: Tensor) -> Any:
    """A NumPy view on the CPU, where small reductions take a third of the time of torch's."""
    if not tensor.is_cpu:
        return tensor
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def number(value: Any) -> Number:
    """A float, or on a device a tensor of one element, which is fetched later."""
    if not isinstance(value, Tensor):
        return float(value)
    # A copy, since it may be a parameter, or memory that the next step writes to.
    return float(value.item()) if value.is_cpu else value.detach().reshape(()).clone()


def true_count(flags: Any) -> Number:
    """How many are true, in a comparison of ``quick`` values."""
    return flags.sum() if isinstance(flags, Tensor) else int(np.count_nonzero(flags))


def same_shape(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape, so that (N, 1) against (N,) does not broadcast."""
    if output.shape == target.shape:
        return target
    if [n for n in output.shape if n != 1] == [n for n in target.shape if n != 1]:
        return target.reshape(output.shape)
    raise ValueError(
        f"The model's output has shape {tuple(output.shape)} and the target has shape "
        f"{tuple(target.shape)}. Make them match, so that each value meets its own target."
    )


@dataclass(frozen=True)
class LossFacts:
    """What is known of the loss function, if it is one of torch's."""

    task: Task = "unknown"
    ignore_index: int = -100
    class_weights: Tensor | None = None
    summed: bool = False

    def align(self, output: Tensor, target: Tensor) -> Tensor:
        """The target in the shape and type that the loss needs."""
        if self.task == "classes":
            if target.shape == output.shape and output.shape[1:2] != (1,):
                return target if target.is_floating_point() else target.float()
            if target.ndim == output.ndim > 1 and target.shape[1] == 1:
                target = target.squeeze(1)
            return target if target.dtype == torch.long else _class_numbers(target)
        if self.task == "unknown":
            return target
        target = same_shape(output, target)
        wide = torch.float64 if output.dtype == torch.float64 else torch.float32
        return target if target.is_floating_point() else target.to(wide)

    def count(self, target: Tensor, *, classes: bool) -> Number:
        """What the loss divides by."""
        if not classes:
            return target.numel()
        if target.is_floating_point():
            return target.numel() // target.shape[min(1, target.ndim - 1)]
        if self.class_weights is None:
            if target.ndim == 1 and target.is_cpu and target.numel() <= 256:
                labels = target.tolist()  # quicker than any tensor operation
                return len(labels) - labels.count(self.ignore_index)
            return true_count(quick(target) != self.ignore_index)
        counted = target != self.ignore_index
        return number((self.class_weights[target * counted] * counted).sum())


def _class_numbers(target: Tensor) -> Tensor:
    if target.is_floating_point() and not torch.equal(target, target.round()):
        raise ValueError(
            "The loss needs class numbers, but the targets have fractions or NaN. "
            "Give whole numbers from 0, or use a regression loss such as MSELoss."
        )
    return target.long()


def facts_of(loss: object) -> LossFacts:
    function, settings = (loss.func, loss.keywords) if isinstance(loss, partial) else (loss, {})

    def setting(name: str, default: Any) -> Any:
        return settings.get(name, getattr(loss, name, default))

    summed = setting("reduction", "mean") == "sum"
    for task, (modules, functions) in _TASKS.items():
        # A subclass with a forward of its own may take other shapes.
        kind: Any = type(function)
        stock = any(isinstance(function, m) and kind.forward is vars(m)["forward"] for m in modules)
        if stock or function in functions:
            weights = setting("weight", None) if task == "classes" and not summed else None
            return LossFacts(task, setting("ignore_index", -100), weights, summed)
    ignored = setting("ignore_index", -100)
    return LossFacts(ignore_index=ignored if isinstance(ignored, int) else -100, summed=summed)
