"""From batches and outputs to what the views have in common: classes, values and their names."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.sample_set import SampleSet
from ..torchutil.tensors import tensors_in
from ._context import ViewContext, ViewError
from ._view import BuiltInView


class DataView(BuiltInView):
    def __init__(self, data: Any, title: str, classes: Iterable[object] | None = None) -> None:
        if isinstance(classes, str):
            raise TypeError(f"classes={classes!r} is one string. Give a name for each class.")
        self.data, self.title = data, str(title)
        self._classes = () if classes is None else tuple(map(str, classes))

    def _names(self, context: ViewContext, count: int) -> list[str]:
        names = self._classes or context.schema.classes
        if names and len(names) != count:
            raise ViewError(
                f"classes has {len(names)} names, but the model tells {count} classes apart. "
                "Give one name for each, in the order of their numbers."
            )
        return list(names or map(str, range(count)))


def predictions(
    context: ViewContext, samples: SampleSet
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The inputs, the output and the target of each batch, on the CPU."""
    for batch in samples.batches:
        outcome = context.outcome(batch)
        output, target = outcome.output, outcome.target
        if not isinstance(output, Tensor) or not isinstance(target, Tensor):
            raise ViewError(
                "This view needs the model's output and the target as tensors. Have forward "
                'return them too: {"loss": ..., "output": ..., "target": ...}.'
            )
        yield next(tensors_in(batch)), output.float().cpu(), target.cpu()


def is_classifier(context: ViewContext, output: Tensor, target: Tensor) -> bool:
    task = context.subject.objective.facts.task
    if task == "unknown":
        return not target.is_floating_point()
    several_labels = task != "classes" and output.numel() > len(output)
    return task != "values" and not several_labels


def class_scores(context: ViewContext, output: Tensor) -> Tensor:
    """Log-probabilities up to a constant, with a row for each prediction."""
    given = context.subject.objective.facts.task == "probabilities"
    if output.ndim < 2 or output.shape[1] == 1:
        logit = torch.logit(output.reshape(-1), 1e-7) if given else output.reshape(-1)
        return torch.stack([torch.zeros_like(logit), logit], 1)
    return output.movedim(1, -1).reshape(-1, output.shape[1])


def class_numbers(output: Tensor, target: Tensor) -> Tensor:
    if target.shape == output.shape and output.ndim > 1 and output.shape[1] > 1:
        return target.argmax(1).reshape(-1)
    return (target.round() if target.is_floating_point() else target).long().reshape(-1)


def classified(context: ViewContext, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if not is_classifier(context, output, target):
        raise ViewError(
            "This view needs one class for each prediction. For values, use tw.views.Fit() or "
            "tw.views.Worst()."
        )
    return class_scores(context, output), class_numbers(output, target)


def name_at(names: Sequence[str], index: int, otherwise: str) -> str:
    return names[index] if index < len(names) else otherwise


def numbers(values: Tensor) -> list[float | None]:
    """JSON has no NaN or infinity."""
    return [float(f"{x:.7g}") if math.isfinite(x) else None for x in values.reshape(-1).tolist()]


def packed(values: Tensor, dtype: str) -> str:
    return base64.b64encode(np.asarray(values.numpy(), dtype).tobytes()).decode()


def span(values: Tensor, margin: float = 0.08) -> tuple[float, float]:
    finite = values[values.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    room = margin * (high - low) or max(abs(low) / 10, 0.5)
    return low - room, high + room
