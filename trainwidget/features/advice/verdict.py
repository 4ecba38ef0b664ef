"""Which of the values that were tried is kept, by which figure, and how that is put."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...core.checks import Scalar
from ...core.facts import Branch
from ...core.present.text import knob_text, rate_text, value_text
from .outlook import Outlook, objection

_OF_THE_OPTIMIZER = ("lr", "weight_decay", "momentum")  # they leave any batch's loss as it is
_BLIND = "the rate is still rising, by a schedule that cannot be read ahead"
_CHOOSE = "The run is back where they began: compare the branches, and switch to the one you like."


@dataclass(eq=False)
class Attempt:
    value: Scalar
    branch: Branch
    outlook: Outlook
    valid: dict[str, float]  # at its tip
    first_loss: list[float]
    valid_before: dict[str, float]  # with the knob turned, and the weights not yet changed


@dataclass(eq=False)
class Trial:
    name: str
    present: Scalar
    asked: list[Scalar]
    monitor: str
    maximizes: bool
    has_rivals: bool  # several optimizers, whose summed losses say nothing
    first_loss: float = 0.0  # of the run
    is_blind: bool = False  # the rate is rising, and nothing tells how far
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def candidates(self) -> list[Scalar]:
        return self.asked if any(map(self.is_present, self.asked)) else [*self.asked, self.present]

    def words(self, value: Any) -> str:
        return f"{self.name} {rate_text(value) if self.name == 'lr' else knob_text(value)}"

    def _figures(self) -> tuple[str, list[float]]:
        """The name of the one that decides, and each attempt's."""
        sound = [each for each in self.attempts if math.isfinite(each.outlook.loss)]
        is_cooled = bool(sound) and all(each.outlook.measured for each in sound)
        if is_cooled and all(self.monitor in each.outlook.valid for each in sound):
            name, found = self.monitor, [x.outlook.valid.get(self.monitor) for x in self.attempts]
        elif not is_cooled and sound and all(self.monitor in each.valid for each in sound):
            name, found = self.monitor, [each.valid.get(self.monitor) for each in self.attempts]
        elif is_cooled:
            name, found = "train/loss", [each.outlook.loss for each in self.attempts]
        else:
            name, found = "train/loss", [_mean(each.outlook.tip) for each in self.attempts]
        pairs = zip(found, self.attempts, strict=True)
        figures = [x if x is not None and each in sound else math.nan for x, each in pairs]
        return f"{name} once cooled" if is_cooled else name, figures

    def rows(self) -> list[dict[str, Any]]:
        name, figures = self._figures()
        return [
            {self.name: each.value, "branch": each.branch.name, **each.valid}
            | {"train/loss": _mean(each.outlook.tip)}
            | ({name: figure} if name.endswith("cooled") else {})
            for each, figure in zip(self.attempts, figures, strict=True)
        ][: len(self.asked)]

    def _why_unranked(self, figure: str, inexact: str) -> str:
        def differ(lists: list[Any]) -> bool:
            return any(each != lists[0] for each in lists)

        if inexact:
            return f"The values did not see the same batches, so none is kept. {inexact}"
        if self.has_rivals and figure.startswith("train/"):
            return "The sum of several optimizers' losses is no basis for a ranking."
        before = [each.valid_before.get(figure) for each in self.attempts]
        moves_loss = self.name not in _OF_THE_OPTIMIZER and differ(
            [x.first_loss for x in self.attempts]
        )
        if figure.startswith("train/"):
            moves_figure = moves_loss
        else:
            is_unknown = before[0] is None and "loss" in figure and self.name != "dropout"
            moves_figure = moves_loss if is_unknown else differ(before)
        return (
            f"{self.name} changes {figure} itself, which so cannot rank its values." * moves_figure
        )

    def verdict(self, inexact: str) -> tuple[Attempt | None, str]:
        name, figures = self._figures()
        sign = -1 if self.maximizes and not name.startswith("train/") else 1
        ranked = sorted((sign * x, i) for i, x in enumerate(figures) if math.isfinite(x))
        old = next((i for _, i in ranked if self.is_present(self.attempts[i].value)), None)
        if all(index >= len(self.asked) for _, index in ranked):
            return None, "Every value diverged, so the run is back where they began."
        if why := self._why_unranked(name, inexact):
            return None, f"{why} {_CHOOSE}"

        def told(index: int) -> str:
            return value_text(name, figures[index])

        if old is None:
            kept = self.attempts[best := ranked[0][1]]
            return kept, f"Kept {self.words(kept.value)}, the best by {name}: {told(best)}."
        # A score near its ceiling gains little as a share of itself.
        size = abs(1 - figures[old] if sign < 0 and 0 <= figures[old] < 1 else figures[old]) or 1.0
        present, reason = self.attempts[old], ""
        for score, index in ranked:
            new, gain = self.attempts[index], (sign * figures[old] - score) / size
            if gain <= 0:
                break
            why = objection(new.outlook, present.outlook, gain, self.first_loss)
            if not (why := _BLIND if self.is_blind else why):
                text = f"{name} is {told(index)}, against {told(old)}"
                return new, f"Kept {self.words(new.value)}: {text}."
            reason = reason or f" With {self.words(new.value)} it is {told(index)}, but {why}."
        text = f"Kept {self.words(present.value)}, as it was: {name} is {told(old)}."
        return present, text + (reason or " No other value does better.")

    def is_present(self, value: Scalar) -> bool:
        if isinstance(value, float) and isinstance(self.present, float):
            return math.isclose(value, self.present, rel_tol=5e-3)
        return value == self.present


def _mean(losses: Any) -> float:
    return float(np.mean(losses)) if len(losses) else math.nan
