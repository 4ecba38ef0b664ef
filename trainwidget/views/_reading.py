"""What the views have in common: from batches to predictions, and from tensors to JSON."""

import base64
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.sample_set import SampleSet
from ..torchutil.tensors import tensors_in
from ._context import ViewContext, ViewError

MOST_POINTS = 400  # of a trace

Panel = dict[str, Any]  # a small plot, as data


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


def classified(context: ViewContext, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The classes' scores and the true class, for each prediction."""
    if not is_classifier(context, output, target):
        raise ViewError(
            "This view needs one class for each prediction. For values, use tw.views.Fit() or "
            "tw.views.Worst()."
        )
    if target.shape == output.shape and output.ndim > 1 and output.shape[1] > 1:
        target = target.argmax(1)
    truth = target.round() if target.is_floating_point() else target
    return class_scores(context, output), truth.long().reshape(-1)


def name_at(names: Sequence[str], index: int, otherwise: str) -> str:
    return names[index] if index < len(names) else otherwise


def numbers(values: Tensor) -> list[float | None]:
    """The values for JSON, with None for NaN and infinity."""
    return [float(f"{x:.7g}") if math.isfinite(x) else None for x in values.reshape(-1).tolist()]


def packed(values: Tensor, dtype: str) -> str:
    return base64.b64encode(np.asarray(values.numpy(), dtype).tobytes()).decode()


def trace(x: Tensor, y: Tensor, *, color: int | None, name: str = "", style: str = "line") -> Panel:
    """A series for a panel. ``color`` is an index or None for grey; styles: line, dashed, dots."""
    stride = math.ceil(len(x) / MOST_POINTS) or 1
    kept = torch.arange(len(x) - 1, -1, -stride).flip(0)
    points = {"x": numbers(x[kept]), "y": numbers(y[kept])}
    return {**points, "color": color, "name": name, "style": style}


def span(values: Tensor, margin: float = 0.08) -> tuple[float, float]:
    """An axis' limits: the range of the finite values, with a margin."""
    finite = values[values.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    room = margin * (high - low) or max(abs(low) / 10, 0.5)
    return low - room, high + room
