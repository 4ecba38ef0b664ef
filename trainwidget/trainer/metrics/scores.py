"""Judging validations: the best one so far, and plateaus."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from typing import Any

from torch import Tensor, nn

from ...core.facts import Best, Notice
from ...core.record import Record
from ...torchutil.tensors import Frozen, copied
from ...torchutil.weights import Weights
from ..schedule.phase import Mode, Plateau
from ..trainer_config import TrainerConfig
from .whole import WholeMetric

_LOWER = "loss error err mae mse rmse mape nll perplexity ppl wer cer fid"
_HIGHER = "accuracy acc f1 auc auroc precision recall iou dice r2 bleu rouge psnr ssim reward"


@dataclass(frozen=True)
class Goal:
    """A curve, and which way is better."""

    name: str
    mode: Mode
    logged_as: tuple[str, ...] = ()  # the loop may not measure it, and a callback may log these

    def name_in(self, values: Mapping[str, float]) -> str | None:
        return next((name for name in (self.name, *self.logged_as) if name in values), None)

    def value(self, values: Mapping[str, float]) -> float:
        if (name := self.name_in(values)) is None:
            raise ValueError(f"There is no metric {self.name!r}. Use one of {list(values)}.")
        return values[name]

    def beats(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        if not math.isfinite(value):
            return False
        return best is None or (best - value if self.mode == "min" else value - best) > margin


def goal_of(
    argument: str,
    name: str,
    mode: Mode | None,
    config: TrainerConfig,
    splits: Mapping[str, str],
    may_log: bool,
) -> Goal:
    """``splits`` has the validation sets' prefixes, by name. "valid" stands for the first."""
    given, _, metric = name.partition("/")
    first, validates = next(iter(splits.values()), "valid"), bool(splits)
    prefixes = {**splits, "train": "train", "valid": first}
    prefixes |= {f"valid_{each}": prefix for each, prefix in splits.items()}
    if metric and given in prefixes:
        split = prefixes[given]
    elif metric and len(splits) > 1 and metric in ("loss", "accuracy", *config.metrics):
        raise ValueError(f"{argument}={name!r} names no set. Use one of {list(splits.values())}.")
    else:
        split, metric = first if validates else "train", name
    if split == "train" and isinstance(config.metrics.get(metric), WholeMetric):
        raise ValueError(
            f"{argument}={name!r} is measured on validation data only. Give valid, and use "
            f"'valid/{metric}'."
        )
    known = ["loss", "accuracy", *config.metrics]
    is_slip = get_close_matches(metric, known, cutoff=0.9)
    if may_log and (not is_slip or (metric in known and split == "valid" and not validates)):
        names = (name,) if "/" in name else (f"valid/{name}", f"train/{name}")
        return Goal(f"{split}/{metric}", mode or _direction(argument, metric, None), names)
    if split == "valid" and not validates:
        raise ValueError(
            f"{argument}={name!r} needs validation data. Give valid, or use 'train/{metric}'."
        )
    if metric not in known and not (config.forward or config.valid_forward or config.step):
        raise ValueError(f"{argument}={name!r} is not measured. Use one of {known}, or add it.")
    return Goal(
        f"{split}/{metric}", mode or _direction(argument, metric, config.metrics.get(metric))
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
    def __init__(
        self,
        record: Record,
        config: TrainerConfig,
        weights: Weights,
        goal: Goal,
        keep_weights: bool,
    ) -> None:
        self.goal, self.keep_weights = goal, keep_weights
        self.best_weights: Frozen | None = None
        self._best_others = Frozen()
        self._record, self._config, self._weights = record, config, weights
        self._last: tuple[Frozen, Frozen] | None = None  # while the best are in the model
        self._notice: Notice | None = None
        self.reset_patience()

    def reset_patience(self) -> None:
        self._level: float | None = None
        self._waited = 0

    def judge(self, values: Mapping[str, float], *, epoch: int, step: int) -> float:
        value, best = self.goal.value(values), self._record.best
        if self.goal.beats(value, best.value if best else None):
            self._record.best = Best(epoch, step, value)
            if self.keep_weights:
                self.best_weights, self._best_others = self._copy()
        return value

    def has_plateaued(self, until: Plateau, goal: Goal, values: Mapping[str, float]) -> bool:
        if goal.beats(value := goal.value(values), self._level, until.min_delta):
            self._level, self._waited = value, 0
        else:
            self._waited += 1
        return self._waited >= until.patience

    def restore_best(self, *, finished: bool) -> None:
        record = self._record
        if record.best and self.best_weights is not None:
            self._last = self._copy()
            self._load(self.best_weights, self._best_others)
            self._tell(f"The model has the weights of its best epoch, {record.best.epoch}.")
        elif finished:
            record.warn(
                f"restore_best left the last weights, since {self.goal.name} never had a finite "
                "value. If the run was shorter than validate_every, validate more often."
            )
            self._notice = record.notice
        elif record.progress.step:
            self._tell("The model has its last weights, since there is no best epoch yet.")

    def restore_last(self) -> None:
        if self._last is not None:
            self._load(*self._last)
            self._last = None
        if self._record.notice is self._notice:
            self._record.notice = None

    def _tell(self, text: str) -> None:
        if (present := self._record.notice) is None or present.level == "info":
            self._notice = self._record.notice = Notice("info", text)

    def _others(self) -> dict[str, Tensor]:
        """What is learned outside the model, such as a loss's temperature."""
        config, loss = self._config, self._config.loss
        held = config.held() - {id(each) for each in config.model.parameters()}
        if not held:
            return {}
        others = {name: p for name, p in self._weights.parameters().items() if id(p) in held}
        if isinstance(loss, nn.Module) and any(id(each) in held for each in loss.parameters()):
            others |= {f"(loss).{name}": each for name, each in loss.named_buffers()}
        return others

    def _copy(self) -> tuple[Frozen, Frozen]:
        return Frozen(copied(self._weights.of_model())), Frozen(copied(self._others()))

    def _load(self, weights: Frozen, others: Frozen) -> None:
        self._weights.load_model(weights)
        for name, tensor in self._others().items():
            if name in others and others[name].shape == tensor.shape:
                tensor.detach().copy_(others[name])

    def state_dict(self) -> dict[str, Any]:
        best = self._record.best
        return {
            "best": best and asdict(best),
            "weights": self.best_weights,
            "others": self._best_others,
            "level": self._level,
            "waited": self._waited,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.best = state["best"] and Best(**state["best"])
        weights = state["weights"]
        self.best_weights = weights if isinstance(weights, Frozen | None) else Frozen(weights)
        others = state["others"]
        self._best_others = others if isinstance(others, Frozen) else Frozen(others)
        self._level, self._waited = state["level"], state["waited"]
