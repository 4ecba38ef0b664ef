"""Which of the values of a ``try_out`` is kept, and the sentence that says why."""

import math
from dataclasses import dataclass, field
from typing import Any

from ...core.checks import Scalar
from ...core.facts import Branch
from ...core.present.text import knob_text, rate_text, value_text
from .rollout import Rollout, mean, reason_to_reject

_OPTIMIZER_SETTINGS = ("lr", "weight_decay", "momentum")  # they leave any batch's loss as it is
_UNKNOWN_RISE = "the rate is still rising, by a schedule that cannot be read ahead"
_CHOOSE = "The run is back where they began: compare the branches, and switch to the one you like."


@dataclass(eq=False)
class Candidate:
    """A value that has been tried, on a branch of its own."""

    value: Scalar
    branch: Branch
    rollout: Rollout
    valid: dict[str, float]  # at the end of its steps
    first_loss: list[float]
    valid_before: dict[str, float]  # with the knob set, and the weights not yet changed


@dataclass(eq=False)
class Selection:
    """The choice among the ``asked`` values for the rate or a knob, and its ``present`` value."""

    name: str
    present: Scalar
    asked: list[Scalar]
    monitor: str
    maximizes: bool
    has_several_optimizers: bool  # as in a GAN, where the sum of the losses says nothing
    first_loss: float = 0.0  # of the run
    has_unknown_rise: bool = False  # the rate is rising, and nothing tells how far
    tried: list[Candidate] = field(default_factory=list)

    @property
    def values(self) -> list[Scalar]:
        """All that are to be tried, in order."""
        return self.asked if any(map(self.is_present, self.asked)) else [*self.asked, self.present]

    def is_present(self, value: Scalar) -> bool:
        if isinstance(value, float) and isinstance(self.present, float):
            return math.isclose(value, self.present, rel_tol=5e-3)
        return value == self.present

    def label(self, value: Any) -> str:
        return f"{self.name} {rate_text(value) if self.name == 'lr' else knob_text(value)}"

    def _scores(self) -> tuple[str, list[float]]:
        """The name of the metric that decides, and each candidate's value. NaN if it diverged."""
        finite = [each for each in self.tried if math.isfinite(each.rollout.loss)]
        is_cooled = bool(finite) and all(each.rollout.eval_losses for each in finite)
        valid = {each: each.rollout.valid if is_cooled else each.valid for each in finite}
        if finite and all(self.monitor in each for each in valid.values()):
            name, scores = self.monitor, {each: valid[each][self.monitor] for each in finite}
        elif is_cooled:
            name, scores = "train/loss", {each: each.rollout.loss for each in finite}
        else:
            name, scores = "train/loss", {each: mean(each.rollout.train_losses) for each in finite}
        name = f"{name} once cooled" if is_cooled else name
        return name, [scores.get(each, math.nan) for each in self.tried]

    def rows(self) -> list[dict[str, Any]]:
        """The table that ``run.try_out`` returns."""
        metric, scores = self._scores()
        return [
            {self.name: each.value, "branch": each.branch.name, **each.valid}
            | {"train/loss": mean(each.rollout.train_losses)}
            | ({metric: score} if metric.endswith("cooled") else {})
            for each, score in zip(self.tried, scores, strict=True)
        ][: len(self.asked)]

    def _why_unranked(self, metric: str, inexact: str) -> str:
        """Why the metric cannot rank the candidates. Empty if it can."""
        if inexact:
            return f"The values did not see the same batches, so none is kept. {inexact}"
        if self.has_several_optimizers and metric.startswith("train/"):
            return "The sum of several optimizers' losses is no basis for a ranking."
        # A knob such as label smoothing changes the metric before any weight has moved.
        before: list[Any] = [each.valid_before.get(metric) for each in self.tried]
        is_unmeasured = before[0] is None and "loss" in metric and self.name != "dropout"
        if metric.startswith("train/") or is_unmeasured:
            before = [] if self.name in _OPTIMIZER_SETTINGS else [x.first_loss for x in self.tried]
        if any(each != before[0] for each in before):
            return f"{self.name} changes {metric} itself, which so cannot rank its values."
        return ""

    def choose(self, inexact: str) -> tuple[Candidate | None, str]:
        """The candidate to keep, if any, and the message for the user."""
        metric, scores = self._scores()
        sign = -1 if self.maximizes and not metric.startswith("train/") else 1
        ranked = sorted((sign * x, i) for i, x in enumerate(scores) if math.isfinite(x))
        old = next((i for _, i in ranked if self.is_present(self.tried[i].value)), None)
        if all(index >= len(self.asked) for _, index in ranked):
            return None, "Every value diverged, so the run is back where they began."
        if why := self._why_unranked(metric, inexact):
            return None, f"{why} {_CHOOSE}"

        def shown(index: int) -> str:
            return value_text(metric, scores[index])

        if old is None:
            kept = self.tried[best := ranked[0][1]]
            return kept, f"Kept {self.label(kept.value)}, the best by {metric}: {shown(best)}."
        # A score near its ceiling gains little as a share of itself.
        size = abs(1 - scores[old] if sign < 0 and 0 <= scores[old] < 1 else scores[old]) or 1.0
        present, reason = self.tried[old], ""
        for score, index in ranked:
            new, gain = self.tried[index], (sign * scores[old] - score) / size
            if gain <= 0:
                break
            if self.has_unknown_rise:
                why = _UNKNOWN_RISE
            elif not (why := reason_to_reject(new.rollout, present.rollout, gain, self.first_loss)):
                text = f"{metric} is {shown(index)}, against {shown(old)}"
                return new, f"Kept {self.label(new.value)}: {text}."
            reason = reason or f" With {self.label(new.value)} it is {shown(index)}, but {why}."
        text = f"Kept {self.label(present.value)}, as it was: {metric} is {shown(old)}."
        return present, text + (reason or " No other value does better.")
