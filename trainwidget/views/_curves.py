from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.facts import Scene
from ..data.sample_set import SampleSet
from ._context import ViewContext, ViewError
from ._reading import Panel, is_classifier, name_at, predictions, span, trace
from ._view import BuiltInView

CURVE_POINTS = 200
MOST_WINDOWS = 6


class _ValuesView(BuiltInView):
    def __init__(self, data: Any, title: str, target: int) -> None:
        super().__init__(data, title)
        self._target = checks.whole("target", target, least=0)

    def _check(self, context: ViewContext, output: Tensor, target: Tensor) -> None:
        if is_classifier(context, output, target) or output.numel() != target.numel():
            raise ViewError(
                "This view needs an output with a value for each value of the target. For "
                "classes, use tw.views.Confusion()."
            )

    def _chosen(self, values: Tensor) -> Tensor:
        if self._target >= values.shape[1]:
            raise ViewError(f"target={self._target}, but the last one is {values.shape[1] - 1}.")
        return values[:, self._target]


class Fit(_ValuesView):
    """A regression against the truth, by default on the validation data.

    With one input feature it draws the fitted curve through the data, and with more the
    predictions against the true values. ``target`` picks one of several outputs.
    """

    def __init__(self, data: Any = None, *, target: int = 0, title: str = "fit") -> None:
        super().__init__(data, title, target)

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        samples, schema = context.samples(), context.schema
        inputs, outputs, targets = zip(*predictions(context, samples), strict=True)
        self._check(context, outputs[0], targets[0])
        said = self._values(context, torch.cat(outputs))
        true = self._values(context, torch.cat(targets).reshape(torch.cat(outputs).shape))
        name, floats = name_at(schema.targets, self._target, ""), inputs[0].is_floating_point()
        if sum(map(torch.numel, inputs)) == len(true) == samples.count and floats:
            panel = self._curve(context, torch.cat(inputs), true)
            panel["axes"] = [name_at(schema.features, 0, "input"), name]
        else:
            ends = torch.tensor(span(true))
            traces = [
                trace(ends, ends, color=None, name="perfect", style="dashed"),
                trace(true, said, color=0, name="sample", style="dots"),
            ]
            axes = [f"true {name}".strip(), f"predicted {name}".strip()]
            panel = {"traces": traces, "span": span(true, 0.15), "axes": axes}
        error = float((said - true).abs().mean())
        caption = f"mean error {error:.3g} on {samples.describe()}"
        return Scene("panels", {"panels": [panel]}, caption)

    def _values(self, context: ViewContext, values: Tensor) -> Tensor:
        values = context.schema.target_units(values.float())
        return self._chosen(values if values.ndim > 1 else values[:, None]).reshape(-1)

    def _curve(self, context: ViewContext, inputs: Tensor, true: Tensor) -> Panel:
        grid = torch.linspace(*span(inputs, 0.04), CURVE_POINTS, dtype=inputs.dtype)
        grid = grid.reshape(-1, *inputs.shape[1:])
        x, along = (context.schema.input_units(each).reshape(-1) for each in (inputs, grid))
        traces = [
            trace(x, true, color=0, name="data", style="dots"),
            trace(along, self._values(context, context.output(grid).cpu()), color=1, name="model"),
        ]
        return {"traces": traces, "span": span(true, 0.15)}


class Forecast(_ValuesView):
    """``count`` windows, spread over the validation data, each with its forecast and the truth.

    Inputs are (batch, channels, time) or (batch, time), and forecasts likewise. ``target`` picks
    one of several forecast series, and ``channel`` is the input channel that it continues.
    """

    def __init__(
        self,
        data: Any = None,
        *,
        count: int = 2,
        target: int = 0,
        channel: int | None = None,
        title: str = "forecast",
    ) -> None:
        super().__init__(data, title, target)
        self._count = checks.whole("count", count)
        if count > MOST_WINDOWS:
            raise ValueError(f"count={count} would not fit the page. Give {MOST_WINDOWS} or fewer.")
        self._channel = None if channel is None else checks.whole("channel", channel, least=0)

    def draw(self, context: ViewContext) -> Scene:
        """The picture of the model as it is now. The run calls this."""
        samples = context.samples()
        places = torch.linspace(samples.count - 1, 0, self._count).round().long().tolist()
        panels = [self._window(context, samples, place) for place in sorted(set(places))]
        name = name_at(context.schema.targets, self._target, "")
        caption = f"{len(panels)} of {samples.describe().split(' of ')[-1]}"
        return Scene("panels", {"panels": panels}, f"{name} in {caption}" if name else caption)

    def _window(self, context: ViewContext, samples: SampleSet, place: int) -> Panel:
        schema, (one, row) = context.schema, samples.around(place)
        inputs, output, target = next(predictions(context, one))
        self._check(context, output, target)
        said, true = (
            self._chosen(_channels(schema.target_units(each.float().reshape(output.shape))))[row]
            for each in (output, target)
        )
        known = _channels(schema.input_units(inputs).float())[row]
        channel = self._channel
        if channel is None:
            channel = (schema.target_channels or range(self._target + 1))[self._target]
        if channel >= len(known):
            raise ViewError(f"channel={channel}, but the inputs' last one is {len(known) - 1}.")
        past = known[channel][-max(4 * len(true), 24) :]
        # Both lines set out from the last known value, so that a single step shows as well.
        ahead, last = torch.arange(len(true) + 1), past[-1:]
        traces = [
            trace(torch.arange(1 - len(past), 1), past, color=None, name="known"),
            trace(ahead, torch.cat([last, true]), color=0, name="truth"),
            trace(ahead, torch.cat([last, said]), color=1, name="forecast", style="dashed"),
        ]
        limits = span(torch.cat([past, true]), 0.2)
        return {"traces": traces, "span": limits, "axes": ["steps ahead", ""]}


def _channels(batch: Tensor) -> Tensor:
    if batch.ndim > 3:
        raise ViewError(f"A batch of shape {tuple(batch.shape)} is not (batch, channels, time).")
    return batch if batch.ndim == 3 else batch.reshape(len(batch), 1, -1)
