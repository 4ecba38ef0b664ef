"""Ranking the training samples by their loss, averaged over the weights along the run."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...data.indexed import IndexedSet
from ...data.sample_set import cloned
from ...forward.calling import TARGET_KEYS, Caller, logits_of
from ...forward.losses import same_shape
from ...torchutil import compat
from ...torchutil.tensors import size_of, tensors_in, to_device
from ...views._context import Subject
from .previews import previews
from .weight_history import Weights, swap_weights

_PROBE_SAMPLES = 32
_MAX_BYTES = 128 * 2**20  # of batches that are read once and kept
_MIN_BATCH = 8
_MAX_VALUES = 32  # of a label that goes into the table. A mask or a text has more


def ranking(
    subject: Subject,
    data: IndexedSet,
    checkpoints: list[tuple[float, Weights]],
    shown: int,
    check_stop: Callable[[], None],
) -> dict[str, Any]:
    """The samples, worst first, as JSON-ready columns, with previews of the first ``shown``.

    ``check_stop`` is called before each batch, and may raise to cancel the ranking.
    """
    rows, size, schema = data.rows, max(data.batch_size, _MIN_BATCH), subject.schema
    probe_rows = rows[:: len(rows) // min(_PROBE_SAMPLES, 2 * size) + 1]
    scorer = SampleScorer(subject, data.batch(probe_rows))
    kept, budget = dict[int, Any](), _MAX_BYTES
    score, predictions = torch.zeros(len(rows), device="cpu"), []
    for share, weights in checkpoints:
        results = []
        with swap_weights(subject.model, weights):
            for start in range(0, len(rows), size):
                check_stop()
                if (batch := kept.get(start)) is None:
                    batch = data.batch(rows[start : start + size])
                    if (budget := budget - size_of(batch)) >= 0:
                        kept[start] = batch
                results.append(scorer(batch))
        scores, label, prediction = map(torch.cat, zip(*results, strict=True))
        score += share * scores
        predictions.append(prediction)
    shares = torch.tensor([share for share, _ in checkpoints], device="cpu")[:, None, None]
    if scorer.task == "values":
        prediction = (shares * torch.stack(predictions)).sum(0)
    else:
        prediction = _vote(torch.stack(predictions), shares.sqrt())  # late weights have memorised
    order = score.nan_to_num(-torch.inf).argsort(descending=True, stable=True)
    worst = [rows[each] for each in order.tolist()]
    return {
        "index": [schema.rows[row] for row in worst] if schema.rows else worst,
        "score": [each if abs(each) < torch.inf else None for each in score[order].tolist()],
        "label": _cells(label[order]),
        "predicted": _cells(prediction[order]),
        "classes": list(schema.classes),
        "portraits": previews(data, worst[:shown], schema, subject.tokenizer),
    }


def _vote(predictions: Tensor, shares: Tensor) -> Tensor:
    """For each sample, the prediction that has the largest share of the votes."""
    support = torch.stack([(shares * (predictions == each)).sum(0) for each in predictions])
    return predictions.gather(0, support.argmax(0, keepdim=True))[0]


def _cells(values: Tensor) -> list[Any]:
    return [row[0] if len(row) == 1 else row or None for row in values.tolist()]


class SampleScorer:
    """Computes each sample's loss. An unknown task is inferred from the batch ``probe``."""

    _is_sequence = False  # a sample has many classes, as a text or a mask does

    def __init__(self, subject: Subject, probe: Any) -> None:
        self._objective, self._facts = subject.objective, subject.objective.facts
        self._model = compat.uncompiled(subject.model)
        if subject.valid_forward is None:
            self._model = _callable_part(self._model)
        self._forward = subject.valid_forward or Caller(self._model).forward
        self.task, self._units = self._facts.task, subject.schema.target_units
        if self.task == "unknown":
            self.task = _task_of(*self._output_and_target(probe))

    def __call__(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """For each sample its score, its label and the model's prediction, on the CPU."""
        output, target = self._output_and_target(batch)
        if self.task == "classes":
            score, label, prediction = self._of_classes(output, target)
        else:
            target = same_shape(output, target).float()
            if self.task == "values":
                label, prediction = (self._units(each.cpu()) for each in (target, output))
                score = (output - target).abs()
            else:
                logits = output if self.task == "logits" else output.logit(1e-7)
                score = nn.functional.softplus(logits) - logits * target
                label, prediction = target.round().long(), (logits > 0).long()
        score, label, prediction = (
            x.reshape(len(output), -1).cpu() for x in (score, label, prediction)
        )
        shown = slice(None if label.shape[1] <= _MAX_VALUES and not self._is_sequence else 0)
        return score.nanmean(1), label[:, shown], prediction[:, shown]

    def _of_classes(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Score by cross-entropy: unlike a margin, it stops changing once a label is memorised."""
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

    def _output_and_target(self, batch: Any) -> tuple[Tensor, Tensor]:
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
    """The model, or the one network inside a LightningModule that has no ``forward``."""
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
    if target.ndim == 2 and target.shape[1] > 1 and _are_probabilities(target.float()):
        return "classes"
    if not bool(((target == 0) | (target == 1)).all()):
        return "values"
    return "probabilities" if 0 <= output.min() <= output.max() <= 1 else "logits"


def _are_probabilities(target: Tensor) -> bool:
    return bool(target.min() >= 0 and (target.sum(1) - 1).abs().max() < 1e-4)
