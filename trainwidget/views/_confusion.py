from collections.abc import Iterable
from typing import Any

import torch

from ..core.facts import Scene
from ._context import ViewContext, ViewError
from ._reading import classified, predictions
from ._view import BuiltInView

MOST_CLASSES = 16


class Confusion(BuiltInView):
    """How often each class is taken for each other one, by default on the validation data."""

    def __init__(
        self,
        data: Any = None,
        *,
        classes: Iterable[object] | None = None,
        title: str = "confusion matrix",
    ) -> None:
        super().__init__(data, title, classes)

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        samples, pairs, count = context.samples(), [], 0
        for _, output, target in predictions(context, samples):
            scores, truth = classified(context, output, target)
            if scores.isnan().any():
                raise ViewError("The model's output is NaN, so it predicts no class.")
            count = scores.shape[1]
            counted = (truth >= 0) & (truth < count)
            counted &= truth != context.subject.objective.facts.ignore_index
            pairs.append(torch.stack([truth, scores.argmax(1)])[:, counted])
        truth, guess = torch.cat(pairs, 1)
        names, wrong = self._class_names(context, count), truth != guess
        right = 1 - int(wrong.sum()) / max(len(truth), 1)
        caption = f"{right:.1%} right on {samples.describe()}"
        shown = torch.arange(count)
        if count > MOST_CLASSES:
            mistakes = torch.bincount(torch.cat([truth[wrong], guess[wrong]]), minlength=count)
            shown = mistakes.argsort(descending=True, stable=True)[:MOST_CLASSES].sort().values
            caption += f" · the {MOST_CLASSES} most confused of {count:,} classes"
        counts = [torch.bincount(guess[truth == row], minlength=count) for row in shown]
        content = {
            "classes": [names[index] for index in shown.tolist()],
            "counts": [row[shown].tolist() for row in counts],
            "totals": [int(row.sum()) for row in counts],
        }
        return Scene("matrix", content, caption)
