"""How far a model is from each sample's label, and what it answers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...data.sample_set import cloned
from ...forward.calling import TARGET_KEYS, Caller, logits_of
from ...forward.losses import same_shape
from ...torchutil import compat
from ...torchutil.tensors import tensors_in, to_device
from ...views._context import Subject

_MOST_VALUES = 32  # of a label that goes into the table. A mask or a text has more


class Judge:
    """A loop that keeps its loss to itself shows its task by the targets of ``trial``, a batch."""

    _is_sequence = False  # a sample has many classes, as a text or a mask does

    def __init__(self, subject: Subject, trial: Any) -> None:
        self._objective, self._facts = subject.objective, subject.objective.facts
        self._model = compat.uncompiled(subject.model)
        if subject.valid_forward is None:
            self._model = _callable_part(self._model)
        self._forward = subject.valid_forward or Caller(self._model).forward
        self.task, self._units = self._facts.task, subject.schema.target_units
        if self.task == "unknown":
            self.task = _task_of(*self._answer(trial))

    def __call__(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """For each sample its score, its label and the model's answer, on the CPU."""
        output, target = self._answer(batch)
        if self.task == "classes":
            score, label, answer = self._of_classes(output, target)
        else:
            target = same_shape(output, target).float()
            if self.task == "values":
                label, answer = (self._units(each.cpu()) for each in (target, output))
                score = (output - target).abs()
            else:
                logits = output if self.task == "logits" else output.logit(1e-7)
                score = nn.functional.softplus(logits) - logits * target
                label, answer = target.round().long(), (logits > 0).long()
        score, label, answer = (x.reshape(len(output), -1).cpu() for x in (score, label, answer))
        shown = slice(None if label.shape[1] <= _MOST_VALUES and not self._is_sequence else 0)
        return score.nanmean(1), label[:, shown], answer[:, shown]

    def _of_classes(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and not the margin: once a label is known by heart, it adds nothing more."""
        if target.shape == output.shape:
            target = target.argmax(1)
        elif target.numel() == len(target):
            target = target.reshape(-1)
        elif target.shape != output.shape[:1] + output.shape[2:]:
            output = output.movedim(-1, 1)
        self._is_sequence = target.ndim > 1
        label = target.long()
        known = (label >= 0) & (label < output.shape[1]) & (label != self._facts.ignore_index)
        loss = -output.log_softmax(1).gather(1, (label * known).unsqueeze(1))[:, 0]
        return loss.where(known, torch.nan), label, output.argmax(1)

    def _answer(self, batch: Any) -> tuple[Tensor, Tensor]:
        device = next(self._model.parameters()).device  # Lightning moves it back at its end
        batch, returned = to_device(cloned(batch), device), list[Any]()
        can_hook = not isinstance(self._model, torch.jit.ScriptModule)
        hook = can_hook and self._model.register_forward_hook(lambda *x: returned.append(x[-1]))
        try:
            with self._objective.autocast():
                parts = self._forward(self._model, batch)
        finally:
            if hook:
                hook.remove()
        parts = parts if isinstance(parts, Mapping) else {}
        target = parts.get("target", _target_in(batch))
        outputs = tensors_in([parts.get("output"), *map(logits_of, returned[-1:])])
        output = next((each for each in outputs if each.ndim), None)
        if output is None or not isinstance(target, Tensor) or target.shape[:1] != output.shape[:1]:
            raise ValueError("there is no output and target with a row for each sample")
        return output.float(), target


def _callable_part(model: nn.Module) -> nn.Module:
    """A LightningModule need have no ``forward``. Then its one network is what answers."""
    owner = next(each for each in type(model).__mro__ if "forward" in vars(each))
    if "forward" in vars(model) or owner.__name__ not in ("Module", "LightningModule"):
        return model
    inner = [each for each in model.children() if next(each.parameters(), None) is not None]
    return inner[0] if len(inner) == 1 else model


def _target_in(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in TARGET_KEYS if key in batch), None)
    return batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def _task_of(output: Tensor, target: Tensor) -> Any:
    if output.numel() > target.numel() and not target.is_floating_point():
        return "classes"
    if target.ndim == 2 and target.shape[1] > 1 and _are_shares(target.float()):
        return "classes"
    if not bool(((target == 0) | (target == 1)).all()):
        return "values"
    return "probabilities" if 0 <= output.min() <= output.max() <= 1 else "logits"


def _are_shares(target: Tensor) -> bool:
    return bool(target.min() >= 0 and (target.sum(1) - 1).abs().max() < 1e-4)
