"""Judging validations: the best one so far, and plateaus."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ..core.facts import Best, Notice
from ..core.record import Record
from ..torchutil.memory_budget import copied_to_disk
from ..torchutil.tensors import Frozen, copied, size_of
from ..torchutil.weights import Weights

Mode = Literal["min", "max"]
_LARGE_BYTES = 64 * 2**20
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


def direction(argument: str, name: str, metric: Any = None) -> Mode:
    """Whether lower or higher is better, from the metric or its name. It raises if unclear."""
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
    """The best value so far, with its weights. Those of a large model are kept on disk."""

    def __init__(self, record: Record, weights: Weights, goal: Goal) -> None:
        self._record, self._weights, self.goal = record, weights, goal
        self._best: tuple[Frozen, Frozen] | None = None  # the model's, and what is outside it
        self._beaten: tuple[Best | None, tuple[Frozen, Frozen] | None] = None, None
        self._last: tuple[Frozen, Frozen] | None = None  # while the best are in the model
        self._notice: Notice | None = None
        record.beats = goal.beats
        self.reset_patience()

    def reset_patience(self) -> None:
        self._level: float | None = None
        self._waited = 0

    def judge(self, value: float, *, epoch: int, step: int) -> None:
        """Keep the value and the weights, if it is the best so far."""
        best = self._record.best
        if self.goal.beats(value, best.value if best else None):
            self._record.best, self._best = Best(epoch, step, value), self._copy()

    def judge_so_far(self, mean: float, *, epoch: int, step: int) -> None:
        """Like ``judge``, for a mean that a later one at the same step may replace."""
        record, own = self._record, None
        if record.best and record.best.step == step:
            own, (record.best, self._best) = self._best, self._beaten
        if self.goal.beats(mean, record.best.value if record.best else None):
            self._beaten = record.best, self._best
            record.best, self._best = Best(epoch, step, mean), own or self._copy()

    def has_plateaued(self, goal: Goal, value: float, margin: float, patience: int) -> bool:
        if goal.beats(value, self._level, margin):
            self._level, self._waited = value, 0
        else:
            self._waited += 1
        return self._waited >= patience

    def restore_best(self, *, finished: bool) -> None:
        record = self._record
        if record.best and self._best is not None:
            self._last = self._copy()
            self._load(*self._best)
            best = record.best
            when = f"epoch, {best.epoch}" if best.epoch else f"step, {best.step:,}"
            self._tell(f"The model has the weights of its best {when}.")
        elif finished:
            record.warn(
                f"restore_best left the last weights, since {self.goal.name} never had a finite "
                "value. If the run was shorter than validate_every, validate more often."
            )
            self._notice = record.notice
        elif record.progress.step:
            self._tell("The model has its last weights, since there is no best epoch yet.")

    def best_weights(self) -> Frozen | None:
        return self._best[0] if self._best else None

    def last_weights(self) -> Frozen | None:
        """The last weights, while the best have taken their place in the model. Otherwise None."""
        return self._last[0] if self._last else None

    def restore_last(self) -> None:
        """Undo ``restore_best``."""
        if self._last is not None:
            self._load(*self._last)
            self._last = None
        if self._record.notice is self._notice:
            self._record.notice = None

    def _tell(self, text: str) -> None:
        if (present := self._record.notice) is None or present.level == "info":
            self._notice = self._record.notice = Notice("info", text)

    def _copy(self) -> tuple[Frozen, Frozen]:
        live, own = {"model": self._weights.of_model(), "others": self._weights.outside()}, None
        if size_of(live) > _LARGE_BYTES:
            with suppress(OSError):
                own = copied_to_disk(live)
        own = own or copied(live)
        return Frozen(own["model"]), Frozen(own["others"])

    def _load(self, weights: Frozen, others: Frozen) -> None:
        self._weights.load_model(weights)
        for name, tensor in self._weights.outside().items():
            if name in others and others[name].shape == tensor.shape:
                tensor.detach().copy_(others[name])

    def state_dict(self) -> dict[str, Any]:
        best = self._record.best
        return {
            "best": best and asdict(best),
            "weights": self._best and self._best[0],
            "others": self._best[1] if self._best else Frozen(),
            "level": self._level,
            "waited": self._waited,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._record.best = state["best"] and Best(**state["best"])
        kept = state["weights"]
        self._best = None if kept is None else (Frozen(kept), Frozen(state["others"]))
        self._beaten = self._record.best, self._best
        self._level, self._waited = state["level"], state["waited"]
