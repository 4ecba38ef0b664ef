"""From a batch to its loss, and to what the metrics need."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..torchutil.tensors import detached, tensors_in, to_device
from .broadcasts import BroadcastWatch, may_broadcast
from .calling import Caller
from .losses import Number, facts_of, number

Forward = Callable[[Any, Any], Any]
Loss = Callable[[Any, Any], Tensor]
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ROLES = ("loss", "output", "target", "count")


@dataclass(slots=True)
class Outcome:
    loss: Tensor
    count: Number  # what the loss is a mean, or a sum, over
    summed: bool
    output: Any  # detached. None if the forward gave only a loss
    target: Any
    classes: bool  # the output holds a score for each class
    extras: dict[str, Number]


class Objective:
    def __init__(
        self, model: nn.Module, loss: Loss | None, device: torch.device, precision: str | None
    ) -> None:
        self.caller, self.facts, self.device = Caller(model), facts_of(loss), device
        self._loss, self._half = loss, HALF_TYPES.get(precision or "")
        self._unwatched = self.facts.task == "unknown"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._half) if self._half else nullcontext()

    def __call__(self, model: Callable[..., Any], batch: Any, forward: Forward | None) -> Outcome:
        batch = to_device(batch, self.device)
        with self.autocast():
            given = (forward or self.caller.forward)(model, batch)
            parts = given if isinstance(given, Mapping) else {"loss": given}
            loss, output, target = parts.get("loss"), parts.get("output"), parts.get("target")
            own = loss is not None
            if loss is None:
                if self._loss is None or output is None:
                    raise ValueError(_no_loss(parts, self._loss))
                if isinstance(output, Tensor) and isinstance(target, Tensor):
                    target = self.facts.align(output, target)
                if self._unwatched and may_broadcast(output, target):
                    self._unwatched = False
                    with BroadcastWatch(output, parts["target"]):
                        loss = self._loss(output, target)
                else:
                    loss = self._loss(output, target)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(_not_one_number(loss))
        classes = self._has_classes(output, target, own)
        if "count" in parts:
            count = number(parts["count"])
        elif isinstance(target, Tensor) and target.ndim:
            count = self.facts.count(target, classes=classes)
        else:
            count = _samples_in(batch)
        extras = {} if forward is None else _extras(parts)
        summed = self.facts.summed and not own
        return Outcome(loss, count, summed, detached(output), target, classes, extras)

    def beats_zero(self, loss: Tensor | None, target: Any) -> bool:
        """It is a regression's, and within twice that of predicting zero."""
        if self.facts.task != "values" or self._loss is None or not isinstance(target, Tensor):
            return False
        target = target.detach().float()
        return loss is not None and bool(loss <= 2 * self._loss(torch.zeros_like(target), target))

    def _has_classes(self, output: object, target: object, own_loss: bool) -> bool:
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            return False
        if self.facts.task == "classes" and not own_loss:
            return True
        return (
            output.ndim > 1
            and output.shape[1] > 1
            and target.dtype == torch.long
            and target.shape == output.shape[:1] + output.shape[2:]
        )


def _samples_in(batch: Any) -> int:
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def _extras(parts: Mapping[str, Any]) -> dict[str, Number]:
    """The further numbers that a forward returned. Arrays, such as logits, are not curves."""
    return {
        str(name): number(detached(value))
        for name, value in parts.items()
        if name not in _ROLES
        and hasattr(value, "__float__")
        and math.prod(getattr(value, "shape", ())) == 1
    }


def _no_loss(parts: Mapping[str, Any], loss: Loss | None) -> str:
    if loss is None:
        return "The model returned no loss, and the trainer has none. Give Trainer a loss."
    given = [name for name, value in parts.items() if value is not None]
    return (
        f"forward returned {given or None}. Return the loss, "
        'or a mapping with "loss", or with "output" and "target".'
    )


def _not_one_number(loss: object) -> str:
    if isinstance(loss, Tensor):
        return f'The loss has shape {tuple(loss.shape)}. Make it one number: reduction="mean".'
    return f"The loss is a {type(loss).__name__}. Return a tensor, without .item()."
