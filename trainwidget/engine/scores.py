"""Judging validations: the best one so far, and plateaus."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from ..core.record import Best, Record
from .phase import Mode, Plateau
from .setup import Setup
from .tensors import Frozen, copied
from .weights import load_weights, weights_of

_LOWER = "loss error err mae mse rmse mape nll perplexity ppl wer cer"
_HIGHER = "accuracy acc f1 auc auroc precision recall iou dice r2 bleu rouge psnr ssim reward"


@dataclass(frozen=True)
class Goal:
    """A curve, and which way is better."""

    name: str
    mode: Mode

    def value(self, values: Mapping[str, float]) -> float:
        if self.name not in values:
            raise ValueError(f"There is no metric {self.name!r}. Use one of {list(values)}.")
        return values[self.name]

    def beats(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        if not math.isfinite(value):
            return False
        return best is None or (best - value if self.mode == "min" else value - best) > margin


def goal_of(argument: str, name: str, mode: Mode | None, setup: Setup, validates: bool) -> Goal:
    split, _, metric = name.partition("/")
    if split not in ("train", "valid") or not metric:
        split, metric = "valid" if validates else "train", name
    if split == "valid" and not validates:
        raise ValueError(
            f"{argument}={name!r} needs validation data. Give valid, or use 'train/{metric}'."
        )
    known = ["loss", "accuracy", *setup.metrics]
    if metric not in known and setup.forward is None and setup.valid_forward is None:
        raise ValueError(f"{argument}={name!r} is not measured. Use one of {known}, or add it.")
    return Goal(
        f"{split}/{metric}", mode or _direction(argument, metric, setup.metrics.get(metric))
    )


def _direction(argument: str, name: str, metric: Any) -> Mode:
    if (higher := getattr(metric, "higher_is_better", None)) is not None:
        return "max" if higher else "min"
    words = set(re.split(r"[^a-z0-9]+", (metric if isinstance(metric, str) else name).lower()))
    if words & set(_LOWER.split()):
        return "min"
    if words & set(_HIGHER.split()):
        return "max"
    keyword = "monitor_mode" if argument == "monitor" else "mode"
    raise ValueError(
        f'{argument}: is a higher {name!r} better or worse? Say {keyword}="max" or {keyword}="min".'
    )


class Scores:
    def __init__(self, record: Record, model: nn.Module, goal: Goal, keep_weights: bool) -> None:
        self.goal, self.keep_weights = goal, keep_weights
        self.best_weights: Frozen | None = None
        self._record, self._model = record, model
        self._last_weights: dict[str, Any] | None = None  # while the best are in the model
        self.reset_patience()

    def reset_patience(self) -> None:
        self._level: float | None = None
        self._waited = 0

    def judge(self, values: Mapping[str, float], *, epoch: int, step: int) -> float:
        value, best = self.goal.value(values), self._record.best
        if self.goal.beats(value, best.value if best else None):
            self._record.best = Best(epoch, step, value)
            if self.keep_weights:
                self.best_weights = Frozen(copied(weights_of(self._model)))
        return value

    def has_plateaued(self, until: Plateau, goal: Goal, values: Mapping[str, float]) -> bool:
        if goal.beats(value := goal.value(values), self._level, until.min_delta):
            self._level, self._waited = value, 0
        else:
            self._waited += 1
        return self._waited >= until.patience

    def restore_best(self) -> None:
        if self.best_weights is not None:
            self._last_weights = copied(weights_of(self._model))
            load_weights(self._model, self.best_weights)

    def restore_last(self) -> None:
        if self._last_weights is not None:
            load_weights(self._model, self._last_weights)
            self._last_weights = None

    def state_dict(self) -> dict[str, Any]:
        best = self._record.best
        return {
            "best": best and asdict(best),
            "weights": self.best_weights,
            "level": self._level,
            "waited": self._waited,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.best = state["best"] and Best(**state["best"])
        weights = state["weights"]
        self.best_weights = weights if isinstance(weights, Frozen | None) else Frozen(weights)
        self._level, self._waited = state["level"], state["waited"]
