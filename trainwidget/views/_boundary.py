from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.facts import Scene
from ..data.sample_set import SampleSet
from ._context import ViewContext, ViewError
from ._reading import class_scores, classified, name_at, numbers, packed, predictions, span
from ._view import BuiltInView

GRID = 48
MOST_CLASSES = 10
MOST_POINTS = 1000


class Boundary(BuiltInView):
    """The class that the model gives to each point of the plane, for inputs with two features.

    ``data`` is drawn on top, by default the training data.
    """

    prefers_training_data = True
    portions = 4  # it has to move smoothly
    _laid_out: tuple[SampleSet, int] | None = None

    def __init__(
        self,
        data: Any = None,
        *,
        classes: Iterable[object] | None = None,
        title: str = "decision boundary",
    ) -> None:
        super().__init__(data, title, classes)

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        samples = context.samples()
        if self._laid_out != (samples, samples.count):
            self._lay_out(context, samples)
        scores = class_scores(context, context.output(self._grid).float().cpu())
        if not scores.isfinite().all():
            raise ViewError("The model's output is not finite, so there is no boundary to draw.")
        # How far each class is behind the leader. The page finds the border between grid points.
        behind = scores.amax(1, keepdim=True) - scores
        steps = 65535 / max(float(behind.max()), 1e-6)
        content = {"size": GRID, "behind": packed((behind * steps).round(), "<u2"), "steps": steps}
        return Scene("boundary", content, samples.describe(), self._backdrop)

    def _lay_out(self, context: ViewContext, samples: SampleSet) -> None:
        inputs, labels, count = [], [], 0
        for given, output, target in predictions(context, samples):
            if given.shape[1:] != (2,):
                raise ViewError(
                    f"A decision boundary needs inputs with two features, and a batch has shape "
                    f"{tuple(given.shape)}. tw.views.Confusion() suits any classifier."
                )
            scores, truth = classified(context, output, target)
            inputs.append(given)
            labels.append(truth)
            count = scores.shape[1]
        if count > MOST_CLASSES:
            raise ViewError(
                f"A boundary shows up to {MOST_CLASSES} classes, and the model has {count}. "
                "Use tw.views.Confusion()."
            )
        points, classes = torch.cat(inputs), torch.cat(labels)
        spans = [span(column) for column in points.unbind(1)]
        across, up = (torch.linspace(*each, GRID, dtype=points.dtype) for each in spans)
        self._grid: Tensor = torch.cartesian_prod(up.flip(0), across).flip(1)
        known = (classes >= 0) & (classes < count) & points.isfinite().all(1)
        points, classes = points[known], classes[known]
        shown = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
        shown = shown[:MOST_POINTS]
        units, features = context.schema.input_units, context.schema.features
        x, y = units(points[shown]).unbind(1)
        corners = units(torch.tensor(spans, dtype=points.dtype).T)
        self._backdrop = {
            "classes": self._class_names(context, count),
            "x": numbers(x),
            "y": numbers(y),
            "labels": classes[shown].tolist(),
            "spans": corners.T.tolist(),
            "axes": [name_at(features, axis, "") for axis in (0, 1)],
        }
        self._laid_out = samples, samples.count
