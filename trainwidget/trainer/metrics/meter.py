"""What is measured on each batch, and its exact mean over many."""

import copy
import math
import re
from collections.abc import Mapping
from operator import eq
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ...core import checks
from ...data.schema import DataSchema
from ...forward.losses import LossFacts, Number, number, quick, same_shape, true_count
from ...forward.objective import Outcome
from .readings import Reading, add_up, means_of
from .whole import BY_NAME, WholeMetric, is_scikit_learns

NAMED = ("accuracy", "f1", "auroc", "perplexity", "mae", "mse", "rmse")
# These are means over batches after all, so training can have their curves too.
_SAME_AS = {"mean_absolute_error": "mae", "mean_squared_error": "mse"}
_FEW_SCORES = 4096


def named_metrics(metrics: Any) -> dict[str, Any]:
    """``metrics=`` as a mapping from each chart's name to a name, a function or an object."""
    if hasattr(metrics, "items"):
        pairs = list(metrics.items())
    else:
        alone = isinstance(metrics, str) or callable(metrics)
        pairs = [(_name_of(metric), metric) for metric in ([metrics] if alone else metrics)]
    named: dict[str, Any] = {}
    for name, metric in pairs:
        if isinstance(metric, str):
            checks.choice("metrics", metric, NAMED)
        elif not callable(metric) or isinstance(metric, type):
            raise TypeError(
                f"metrics holds {metric!r}. Give a name, a function of (output, target) or a "
                "torchmetrics object."
            )
        if not isinstance(name, str) or name in ("", "<lambda>", "loss", "grad_norm", *named):
            raise ValueError(
                f"metrics: the name {name!r} is missing or taken. Name each metric with a "
                'mapping: metrics={"top-3": ...}.'
            )
        named[name] = _as_measured(metric)
    return named


def _as_measured(metric: Any) -> Any:
    if isinstance(metric, str):
        return WholeMetric(BY_NAME[metric]) if metric in BY_NAME else metric
    if is_scikit_learns(metric):
        return _SAME_AS.get(getattr(metric, "__name__", "")) or WholeMetric(metric)
    return metric


def _name_of(metric: Any) -> str:
    if isinstance(metric, str):
        return metric
    function = getattr(metric, "func", metric)  # of a partial
    kind = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(metric).__name__).lower()
    return getattr(function, "__name__", kind)


def _is(metric: Any, name: str) -> bool:
    return isinstance(metric, str) and metric == name  # torchmetrics gives == another meaning


def _keeps_state(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("update", "compute", "reset"))


class Meter:
    """Measures the batches of one split, and keeps their means until it is reset."""

    def __init__(self, metrics: Mapping[str, Any], facts: LossFacts, device: torch.device) -> None:
        self._facts = facts
        self.units = DataSchema().target_units  # what asked-for metrics are measured in
        self._whole = {n: each for n, each in metrics.items() if isinstance(each, WholeMetric)}
        self._powers = {name for name, each in metrics.items() if _is(each, "perplexity")}
        apart = {*self._whole, *self._powers}
        self._plain = {n: m for n, m in metrics.items() if not (n in apart or _keeps_state(m))}
        self._objects = {
            name: copy.deepcopy(each).to(device)
            for name, each in metrics.items()
            if _keeps_state(each)
        }
        self._roots = {name for name, each in self._plain.items() if each == "rmse"}
        self._asked_accuracy = "accuracy" in metrics
        self._sums: dict[str, list[float]] = {}
        self.reset()

    def reset(self) -> None:
        self._sums = {}
        self._parts: dict[str, list[Any]] = {name: [] for name in self._whole}
        for metric in self._objects.values():
            metric.reset()

    def read(self, outcome: Outcome, *, curve: bool = True) -> list[Reading]:
        """The batch's readings. Without ``curve``, only their means will be asked for.

        Only then is the batch kept for the metrics of a whole set: an epoch would be too much.
        """
        count = outcome.count
        readings: list[Reading] = [("loss", number(outcome.loss), count, outcome.summed)]
        if not self._asked_accuracy and (outcome.classes or self._is_binary(outcome)):
            readings.append(("accuracy", *self._accuracy(outcome), True))
        if outcome.extras:
            readings = [each for each in readings if each[0] not in outcome.extras]
            readings += [(name, value, count, False) for name, value in outcome.extras.items()]
        if self._powers:
            entropy = self._cross_entropy(outcome)
            readings += [(name, *entropy) for name in self._powers]
        if self._plain or self._objects or (self._whole and not curve):
            readings += self._read_asked(outcome, curve)
        return readings

    def _is_binary(self, outcome: Outcome) -> bool:
        binary = self._facts.task in ("logits", "probabilities")
        return binary and isinstance(outcome.output, Tensor)

    @torch.no_grad()
    def _cross_entropy(self, outcome: Outcome) -> tuple[Number, Number, bool]:
        """The cross-entropy of the scores, since the loss may be smoothed or have a penalty."""
        if self._facts.task == "values":
            raise ValueError("perplexity is for classes or tokens, but the loss is a regression's.")
        if not outcome.classes:
            return number(outcome.loss), outcome.count, outcome.summed
        scores, target, ignored = outcome.output.float(), outcome.target, self._facts.ignore_index
        total = F.cross_entropy(scores, target, ignore_index=ignored, reduction="sum")
        return number(total), LossFacts(ignore_index=ignored).count(target, classes=True), True

    @torch.no_grad()
    def _read_asked(self, outcome: Outcome, curve: bool) -> list[Reading]:
        """The readings of the metrics that ``metrics=`` has asked for."""
        output, target = outcome.output, outcome.target
        if output is None:
            raise ValueError(
                "metrics need the model's output, but forward gave only a loss. Return "
                '{"loss": ..., "output": ..., "target": ...}.'
            )
        if isinstance(output, Tensor) and output.dtype in (torch.float16, torch.bfloat16):
            output = output.float()
        output, target = self.units(output), self.units(target)
        count = outcome.targets
        readings: list[Reading] = []
        for name, whole in () if curve else self._whole.items():
            self._parts[name].append(whole.part(output, target, self._facts))
        for name, metric in self._plain.items():
            if metric == "accuracy":
                readings.append((name, *self._accuracy(outcome), True))
            elif isinstance(metric, str):
                errors = output - same_shape(output, target).to(output.dtype)
                sizes = errors.abs() if metric == "mae" else errors.square()
                readings.append((name, number(sizes.sum()), errors.numel(), True))
            else:
                readings.append((name, _one_number(name, metric(output, target)), count, False))
        if self._objects and not (curve and not math.isfinite(outcome.loss.item())):
            if self._facts.task in ("logits", "probabilities") and target.equal(target.round()):
                target = target.long()  # the loss needs floats, and torchmetrics' AUROC labels
            for name, metric in self._objects.items():
                value = metric(output, target) if curve else metric.update(output, target)
                readings.append((name, _one_number(name, value) if curve else 0.0, count, False))
        return readings

    def _accuracy(self, outcome: Outcome) -> tuple[Number, Number]:
        """How many predictions are right, and of how many."""
        output, target, ignored = outcome.output, outcome.target, self._facts.ignore_index
        has_labels = outcome.classes and output.is_cpu and (output.ndim, target.ndim) == (2, 1)
        if has_labels and ignored < 0 and output.numel() <= _FEW_SCORES:
            guesses, truths = output.argmax(1).tolist(), target.tolist()  # quicker than tensors
            return sum(map(eq, guesses, truths)), len(truths) - truths.count(ignored)
        binary = self._facts.task in ("logits", "probabilities")
        if not outcome.classes and (binary or output.ndim < 2 or output.shape[1] == 1):
            threshold = 0.5 if self._facts.task == "probabilities" else 0.0
            hits = (quick(output) > threshold) == (quick(same_shape(output, target)) > 0.5)
            return true_count(hits), output.numel()
        chosen, labels = quick(output).argmax(1), quick(target.detach())
        if target.shape == output.shape:  # soft or one-hot
            return true_count(chosen == labels.argmax(1)), output.numel() // output.shape[1]
        labels = labels.reshape(chosen.shape)
        counted = labels != ignored
        return true_count((chosen == labels) & counted), true_count(counted)

    def add(self, readings: list[Reading]) -> dict[str, float]:
        """Count readings that are plain numbers, and return their own means."""
        add_up(readings, self._sums)
        own = {n: value / w if summed else value for n, value, w, summed in readings if w}
        one_batch = len(own) == len(readings)
        return self.finish(cast(dict[str, float], own) if one_batch else means_of(readings))

    def means(self) -> dict[str, float]:
        means = self.finish({name: total / n for name, (total, n) in self._sums.items()})
        for name in self._objects.keys() & means.keys():
            means[name] = float(_one_number(name, self._objects[name].compute()))
        for name, parts in self._parts.items():
            if parts:
                means[name] = float(_one_number(name, self._whole[name](parts)))
                parts.clear()
        return means

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        """Turn means into the metrics that are a root or a power of one."""
        for name in self._roots:
            if name in means:
                means[name] = math.sqrt(means[name])
        for name in self._powers:
            if name in means:
                means[name] = math.inf if means[name] > 700 else math.exp(means[name])
        return means

    def state_dict(self) -> dict[str, Any]:
        objects = {
            name: [{**part.metric_state, "_update_count": part.update_count} for part in parts]
            for name, parts in self._stateful_parts().items()
        }
        return {"sums": self._sums, "objects": objects}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.reset()
        self._sums = copy.deepcopy(state["sums"])
        for name, parts in self._stateful_parts().items():
            for part, saved in zip(parts, state["objects"].get(name, ()), strict=False):
                for attribute, value in copy.deepcopy(saved).items():
                    setattr(part, attribute, value)
                part.to(part.device)

    def _stateful_parts(self) -> dict[str, list[Any]]:
        return {
            name: [part for part in metric.modules() if hasattr(part, "metric_state")]
            for name, metric in self._objects.items()
        }


def _one_number(name: str, value: Any) -> Number:
    if value is None or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(
            f"The metric {name!r} gave {getattr(value, 'shape', value)}, not one number. "
            "Average it over the batch and the classes."
        )
    return number(value)
