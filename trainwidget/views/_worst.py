import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..core import checks
from ..core.facts import Scene
from ._context import ViewContext, ViewError
from ._reading import Panel, classified, is_classifier, packed, predictions, trace
from ._view import BuiltInView

MOST = 32
MOST_CHANNELS = 6
MOST_PIXELS = 96
FEW_VALUES = 4  # these are written out


class Worst(BuiltInView):
    """The ``count`` samples that the model gets most wrong, by default of the validation data.

    A sample with three dimensions is drawn as an image, and a smaller one as series. ``shape``
    makes images of flat samples, as in ``shape=(8, 8)``.
    """

    def __init__(
        self,
        data: Any = None,
        *,
        count: int = 8,
        classes: Iterable[object] | None = None,
        shape: Sequence[int] | None = None,
        title: str = "worst predictions",
    ) -> None:
        super().__init__(data, title, classes)
        self._count = checks.whole("count", count)
        if count > MOST:
            raise ValueError(f"count={count} would not fit the page. Give {MOST} or fewer.")
        self._shape = None if shape is None else tuple(checks.whole("shape", n) for n in shape)
        if self._shape is not None and len(self._shape) not in (2, 3):
            raise ValueError(f"shape={shape} is no image's. Give ([channels,] height, width).")

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        samples = context.samples()
        candidates: list[tuple[float, Tensor, Tensor, Tensor]] = []
        for inputs, output, target in predictions(context, samples):
            badness = _badness(context, output, target).nan_to_num(math.inf)
            worst = badness.topk(min(self._count, len(badness)))
            for value, row in zip(worst.values.tolist(), worst.indices.tolist(), strict=True):
                one = slice(row, row + 1)
                candidates.append((value, inputs[one], output[one], target[one]))
        candidates.sort(key=lambda each: -each[0])
        panels = [
            {**self._picture(context, inputs), "lines": self._words(context, output, target)}
            for _, inputs, output, target in candidates[: self._count]
        ]
        return Scene("panels", {"panels": panels, "small": True}, f"of {samples.describe()}")

    def _picture(self, context: ViewContext, inputs: Tensor) -> Panel:
        sample = context.schema.input_units(inputs)[0]
        if self._shape is not None:
            if sample.numel() != math.prod(self._shape):
                raise ViewError(f"shape={self._shape} does not hold {sample.numel()} values.")
            sample = sample.reshape((1, *self._shape)[-3:])
        if sample.ndim == 3:
            channels_last = sample.shape[2] in (1, 3, 4) and sample.shape[0] > 4
            return {"image": _image(sample.movedim(2, 0) if channels_last else sample)}
        if sample.ndim > 3:
            raise ViewError(f"A sample of shape {tuple(sample.shape)} is no image or series.")
        if sample.numel() <= FEW_VALUES:
            return {"text": "\n".join(f"{value:.4g}" for value in sample.reshape(-1).tolist())}
        rows = sample.float().reshape(-1, sample.shape[-1])
        rows = rows.T if len(rows) > rows.shape[1] else rows  # time is the longer side
        time = torch.arange(rows.shape[1])
        return {"traces": [trace(time, row, color=i) for i, row in enumerate(rows[:MOST_CHANNELS])]}

    def _words(self, context: ViewContext, output: Tensor, target: Tensor) -> list[str]:
        if is_classifier(context, output, target):
            scores, truth = classified(context, output, target)
            if len(truth) > 1:
                return [f"{float((scores.argmax(1) == truth).float().mean()):.0%} right"]
            names, guess = self._class_names(context, scores.shape[1]), int(scores.argmax())
            true = names[int(truth)] if 0 <= int(truth) < len(names) else "unlabelled"
            return [f"true {true}", f"said {names[guess]} · {scores.softmax(1).max():.0%}"]
        if context.subject.objective.facts.task in ("logits", "probabilities"):
            return [f"loss {float(_badness(context, output, target)):.3g}"]
        said, true_values = map(context.schema.target_units, (output, target.reshape(output.shape)))
        if said.numel() == 1:
            return [f"true {float(true_values):.4g}", f"said {float(said):.4g}"]
        return [f"off by {float((said - true_values).abs().mean()):.3g}"]


def _image(pixels: Tensor) -> Panel:
    """RGBA from (channels, height, width), stretched from its darkest to its lightest value."""
    pixels = pixels.float().nan_to_num(0, 0, 0)
    if (shrink := max(pixels.shape[1:]) / MOST_PIXELS) > 1:
        size = [max(round(side / shrink), 1) for side in pixels.shape[1:]]
        pixels = nn.functional.interpolate(pixels[None], size, mode="area")[0]
    colors = pixels[:3] if len(pixels) in (3, 4) else pixels.mean(0, keepdim=True)
    colors = colors - colors.min()
    colors = (255 * colors / colors.max().clamp(min=1e-12)).round().expand(3, -1, -1)
    rgba = torch.cat([colors, torch.full_like(colors[:1], 255)]).movedim(0, -1)
    return {"width": rgba.shape[1], "height": rgba.shape[0], "rgba": packed(rgba, "u1")}


def _badness(context: ViewContext, output: Tensor, target: Tensor) -> Tensor:
    """For each sample, its cross-entropy or its squared error."""
    facts = context.subject.objective.facts
    if is_classifier(context, output, target):
        scores, truth = classified(context, output, target)
        known = (truth >= 0) & (truth < scores.shape[1]) & (truth != facts.ignore_index)
        each = -scores.log_softmax(1).gather(1, (truth * known)[:, None])[:, 0] * known
    elif output.numel() != target.numel():
        raise ViewError(
            f"An output of shape {tuple(output.shape)} cannot be compared with a target of shape "
            f"{tuple(target.shape)}."
        )
    elif facts.task in ("logits", "probabilities"):
        logits = output if facts.task == "logits" else torch.logit(output, 1e-7)
        each = nn.functional.softplus(logits) - logits * target
    else:
        each = (output - target.reshape(output.shape)) ** 2
    return each.reshape(len(output), -1).mean(1)
