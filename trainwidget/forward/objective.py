"""From a batch to its loss, and to what the metrics need."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..torchutil.devices import callers_autocast
from ..torchutil.tensors import detached, to_device
from .broadcasts import BroadcastWatch, may_broadcast
from .calling import Caller
from .counting import CountCheck, DenominatorWatch, denominators_behind, samples_in
from .hints import hinted
from .losses import Number, facts_of, number

Forward = Callable[[Any, Any], Any]
Loss = Callable[[Any, Any], Tensor]
Loaded = Callable[[], int | None]  # how many samples a loader took for the batch
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_ROLES = ("loss", "output", "target", "count")


@dataclass(slots=True)
class Outcome:
    """What came of one batch's forward pass."""

    loss: Tensor
    count: Number  # what the loss is a mean, or a sum, over
    summed: bool
    output: Any  # detached. None if the forward gave only a loss
    target: Any
    classes: bool  # the output holds a score for each class
    extras: dict[str, Number]
    targets: Number  # what a metric is a mean over. Class weights belong to the loss alone
    filler: bool = False  # the batch only keeps this rank in step with the others


class Objective:
    """Runs a batch through the model and the loss, on the run's device and in its precision."""

    def __init__(
        self, model: nn.Module, loss: Loss | None, device: torch.device, precision: str | None
    ) -> None:
        self.caller, self.facts, self.device = Caller(model), facts_of(loss), device
        self._loss, self._half = loss, HALF_TYPES.get(precision or "") or callers_autocast(device)
        self._unwatched = self.facts.task == "unknown"
        self.count_check = CountCheck()
        self._counts_itself: set[int] = set()  # the forwards, by id, that give a count
        # torch keeps it for each thread, and this is still the user's.
        default = torch.get_default_device()
        self._default_device = None if default.type == "cpu" else default
        is_known = self.facts.task != "unknown" and self.facts.class_weights is None
        self._takes_pairs = is_known and not (self._half or self._default_device)

    def autocast(self) -> AbstractContextManager[Any]:
        """A block with the run's precision and default device, for the user's code."""
        if not (self._half or self._default_device):
            return nullcontext()
        stack = ExitStack()
        if self._half:
            stack.enter_context(torch.autocast(self.device.type, self._half))
        if self._default_device:
            stack.enter_context(self._default_device)
        return stack

    def __call__(
        self,
        model: Callable[..., Any],
        batch: Any,
        forward: Forward | None,
        loaded: Loaded = lambda: None,
    ) -> Outcome:
        batch = to_device(batch, self.device)
        is_pair = self._takes_pairs and type(batch) in (tuple, list) and len(batch) == 2
        if is_pair and forward is None and type(batch[0]) is type(batch[1]) is Tensor:
            try:
                output = model(batch[0])
            except (ValueError, RuntimeError):
                with hinted():
                    raise
            if type(output) is Tensor and batch[1].ndim:
                return self._of_pair(output, batch[1])
            return self._of_any(lambda _: output, batch, None, loaded)
        return self._of_any(model, batch, forward, loaded)

    def _of_pair(self, output: Tensor, target: Tensor) -> Outcome:
        """The usual case: an ``(x, y)`` batch and one of torch's losses, whose count is known."""
        facts, classes = self.facts, self.facts.task == "classes"
        loss = self._loss(output, target := facts.align(output, target))  # type: ignore[misc]
        if loss.numel() != 1:
            raise TypeError(_not_one_number(loss))
        count = facts.count(target, classes=classes)
        return Outcome(loss, count, facts.summed, output.detach(), target, classes, {}, count)

    def _of_any(self, model: Any, batch: Any, forward: Forward | None, loaded: Loaded) -> Outcome:
        """Any other case. What the loss is a mean over has to be found out."""
        watch = None if torch.is_grad_enabled() else DenominatorWatch()
        with self.autocast(), hinted():
            parts = self._forward(model, batch, forward, watch)
            loss, output, target = parts.get("loss"), parts.get("output"), parts.get("target")
            if not (own := loss is not None):
                loss, target = self._apply_loss(parts, watch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise TypeError(_not_one_number(loss))
        classes = self._has_classes(output, target, own)
        if "count" in parts:
            count = targets = number(parts["count"])
            self._counts_itself.add(id(forward))
        elif not own and self.facts.task != "unknown" and _has_rows(target):
            count = targets = self.facts.count(target, classes=classes)
            if self.facts.class_weights is not None:
                targets = number((target != self.facts.ignore_index).sum())
        else:
            found = watch.found if watch else denominators_behind(loss)
            if _has_rows(target) and (classes or self.facts.task != "unknown"):
                targets = self.facts.count(target, classes=classes)
            else:
                counted = target if _has_rows(target) else batch
                targets = samples_in(counted, loaded())
                if len(found) != 1:
                    self.count_check.check(forward, targets, counted, found)
            count = found[0] if len(found) == 1 else targets
        extras = {} if forward is None else extras_of(parts)
        summed = self.facts.summed and not own
        return Outcome(loss, count, summed, detached(output), target, classes, extras, targets)

    def _forward(
        self, model: Any, batch: Any, forward: Forward | None, watch: DenominatorWatch | None
    ) -> Mapping[str, Any]:
        computes_loss = forward is not None or self._loss is None
        watches = watch and computes_loss and id(forward) not in self._counts_itself
        with watch if watch and watches else nullcontext():
            given = (forward or self.caller.forward)(model, batch)
        return given if isinstance(given, Mapping) else {"loss": given}

    def _apply_loss(self, parts: Mapping[str, Any], watch: DenominatorWatch | None) -> Any:
        """The trainer's loss, and the target in the shape that the loss got."""
        output, target = parts.get("output"), parts.get("target")
        if self._loss is None or output is None:
            raise ValueError(_no_loss(parts, self._loss))
        if isinstance(output, Tensor) and isinstance(target, Tensor):
            target = self.facts.align(output, target)
        if self._unwatched and may_broadcast(output, target):
            self._unwatched = False
            with BroadcastWatch(output, parts["target"]):
                return self._loss(output, target), target
        if watch is None or self.facts.task != "unknown":
            return self._loss(output, target), target
        watch.found.clear()
        with watch:
            return self._loss(output, target), target

    def beats_zero(self, loss: Tensor | None, target: Any) -> bool:
        """Whether it is a regression's loss, and within twice that of predicting zero."""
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


def _has_rows(target: object) -> TypeGuard[Tensor]:
    return isinstance(target, Tensor) and target.ndim > 0


def extras_of(parts: Mapping[str, Any]) -> dict[str, Number]:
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
