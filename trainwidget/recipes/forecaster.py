"""Forecasting: from a series to a task, and a run that continues the series."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..core import checks
from ..core.present import text
from ..data.schema import DataSchema
from ..forward.objective import Loss
from ..torchutil.tensors import dtype_of
from . import models
from .continuing import Names, layer_of, names_in
from .inputs import answer
from .recipe import Pair, Recipe, Task, TaskRun
from .scaling import RelativeSquaredError, Scale
from .series.reading import (
    TimeSeries,
    continuation,
    series_of,
    target_channels,
    warn_of_date_channels,
)
from .series.windows import Windowing
from .splits import share_of
from .tables.table import as_pandas, names_of, number_table

_ERRORS = {"model": "mae", "naive": "naive_mae", "seasonal naive": "seasonal_naive_mae"}


@dataclass(frozen=True)
class ForecasterCoding:
    """Converts a series to the model's tensors and back. The names of the fields are stored."""

    series: TimeSeries
    windowing: Windowing
    targets: list[int]
    flat: bool  # the forecast is one column, without a second axis
    scale: Scale
    dtype: torch.dtype
    output_shape: tuple[int, ...]

    def names(self) -> Names:
        return Names(self.series.columns)

    def read(self, name: str, data: Any) -> TimeSeries:
        return series_of(name, data, self.windowing.missing, self.series)

    def with_context(self, later: TimeSeries) -> TimeSeries:
        """Prepend the series' last window if ``later`` continues it, so all of it is forecast."""
        grid, past = self.series.grid, self.series.rows(-self.windowing.window)
        if grid and later.grid and grid.after(1)[0] == later.grid.times[0]:
            values = np.concatenate([past.values, later.values])
            later = replace(later, values=values, observed=np.r_[past.observed, later.observed])
        self.windowing.check_length(later)
        return later

    def encode(self, values: Tensor) -> Tensor:
        return self.scale.apply(values).to(self.dtype)

    def decode(self, outputs: Tensor) -> Tensor:
        shaped = outputs.reshape(-1, len(self.targets), self.windowing.horizon)
        return Scale(self.scale.mean[self.targets], self.scale.spread[self.targets]).undo(shaped)

    def pair(self, series: TimeSeries, rows: slice | Tensor = slice(None)) -> Pair:
        values = self.encode(torch.tensor(series.values.T))
        inputs, outputs = self.windowing.pair(values, self.targets)
        if not len(inputs[rows]):
            raise ValueError(f"{series.name} has only gaps to be judged on. Give it more rows.")
        return inputs[rows], outputs[rows].reshape(-1, *self.output_shape)

    def naive_errors(self, series: TimeSeries) -> dict[str, Tensor]:
        """The mean absolute error of each naive forecast, for each target."""
        values, rows = torch.tensor(series.values.T)[self.targets], self.windowing.scored(series)
        inputs, truth = self.windowing.pair(values, list(range(len(self.targets))))
        return {
            name: (forecast[rows] - truth[rows]).abs().mean((0, 2))
            for name, forecast in self.windowing.naive_forecasts(inputs).items()
        }


class Forecasting:
    """What a forecaster answers, in its run or loaded from a folder."""

    _coding: ForecasterCoding
    _output: Callable[[Tensor], Tensor]
    hold: Callable[[], AbstractContextManager[None]]

    def forecast(self, series: Any = None, *, steps: int | None = None) -> Any:
        """What follows ``series``, by default the one that was trained on, with its index.

        More ``steps`` than the horizon are reached by forecasting from the forecast.
        """
        if isinstance(series, Integral):
            raise TypeError(
                f"series is a number. For that many rows, use forecast(steps={series})."
            )
        coding, windowing = self._coding, self._coding.windowing
        past = coding.series if series is None else coding.read("series", series)
        steps = windowing.horizon if steps is None else checks.whole("steps", steps)
        if len(past) < windowing.window:
            raise ValueError(f"series has {len(past)} rows. Give a window of {windowing.window}.")
        values = torch.tensor(past.values[-windowing.window :].T)
        if steps > windowing.horizon and len(set(coding.targets)) < len(values):
            raise ValueError(
                f"steps={steps} is beyond horizon={windowing.horizon}, and the other columns are "
                "not forecast. Train with a longer horizon, or with every column as a target."
            )
        with self.hold():
            while values.shape[1] < windowing.window + steps:
                ahead = values.new_zeros(len(values), windowing.horizon)
                ahead[coding.targets] = self._ahead(values[None, :, -windowing.window :])[0]
                values = torch.cat([values, ahead], 1)
        future = values[coding.targets, windowing.window :][:, :steps].T.numpy()
        return continuation(past, future, coding.targets, flat=coding.flat)

    def predict(self, X: Any) -> Any:
        """From windows ``(N, channels, window)`` to ``(N, targets, horizon)``, in their units.

        For a series it is ``forecast(X)``.
        """
        channels, window = self._coding.series.values.shape[1], self._coding.windowing.window
        if isinstance(as_pandas(X), pd.Series | pd.DataFrame):
            return self.forecast(X)
        table = number_table("X", X)
        if channels == 1 < window and table.values.shape[1:] == (window,):
            table = replace(table, values=table.values[:, None])
        if table.values.ndim < 3:
            return self.forecast(X)
        if table.values.shape[1:] != (channels, window):
            raise ValueError(
                f"X has shape {table.values.shape}. Give windows, (N, {channels}, {window})."
            )
        table.check_finite()
        return answer(self._ahead(table.tensor(torch.float64)), X)

    def _ahead(self, windows: Tensor) -> Tensor:
        return self._coding.decode(self._output(self._coding.encode(windows)))


class ForecasterRun(Forecasting, TaskRun):
    """A run that takes a series as ``train_forecaster`` does, and answers in its units."""

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The errors over every window of a series, by default the validation data.

        "mae" and "naive_mae" are in the series' units. With several targets each also has its own.
        """
        coding = self._coding
        if data is None and self._valid is None:
            raise ValueError("This run had no validation data. Give a series to evaluate.")
        series = self._valid if data is None else coding.with_context(coding.read("data", data))
        inputs, truth = coding.pair(series, coding.windowing.scored(series))
        naive = {f"{name}_mae": errors for name, errors in coding.naive_errors(series).items()}
        with self.hold():
            report = super().evaluate((inputs, truth))
            report |= {name: float(errors.mean()) for name, errors in naive.items()}
            if len(coding.targets) > 1:
                misses = coding.decode(self._output(inputs)) - coding.decode(truth)
                for name, errors in {"mae": misses.abs().mean((0, 2)), **naive}.items():
                    for column, error in zip(_names(coding), errors.tolist(), strict=True):
                        report[f"{name}/{column}"] = error
        return report

    def summary(self) -> str:
        return text.Summary("\n".join([super().summary(), *error_lines(self)]))


def error_lines(run: ForecasterRun) -> list[str]:
    """For each target, the model's error beside the naive ones."""
    valid, coding = run._valid, run._coding  # noqa: SLF001
    if valid is None or run.state == "failed":
        return []
    report, lines = run.evaluate(), []
    for column in _names(coding) if len(coding.targets) > 1 else [None]:
        end, of = ("", "") if column is None else (f"/{column}", f" of {column}")
        errors = {kind: report[key + end] for kind, key in _ERRORS.items() if key + end in report}
        lines.append(f"Mean absolute error{of} in validation: {text.values_text(errors)}")
    return lines


def _names(coding: ForecasterCoding) -> list[str]:
    return [str(coding.series.labels[each]) for each in coding.targets]


def forecasting(
    recipe: Recipe,
    model: nn.Module | None,
    data: Any,
    valid: Any,
    target: Any,
    windowing: Windowing,
) -> Task[ForecasterRun]:
    models.check_model(model)
    data = as_pandas(data)
    series = series_of("series", data, windowing.missing, earlier=names_in(model).columns)
    warn_of_date_channels(series)
    targets = target_channels(series, target, list(getattr(data, "columns", ())))
    share = share_of(valid)
    train, held = windowing.split(series, share) if share else (series, None)
    windowing.check_length(train)
    scale, wanted = Scale.of(train.values, trailing=1), (len(targets), windowing.horizon)
    loss: Loss = nn.MSELoss()
    with recipe.seeded():
        if model is None:
            model = _small_model(recipe, train, scale, targets, windowing)
        dtype = dtype_of(model)
        if small := layer_of(model, models.SmallForecaster):  # it scales for itself
            _check_targets(small, series, targets)
            unit = _usual_change(train, scale, windowing.horizon)[targets]
            loss, scale = RelativeSquaredError(unit.to(dtype)), Scale.unit(*scale.mean.shape)
        first = scale.apply(torch.tensor(train.values[: windowing.window].T)).to(dtype)
        given = models.output_shape(model, first[None])
    models.check_output(given, wanted, "a forecaster gives (N, targets, horizon)")
    names_one = target is not None and len(targets) == 1 and not isinstance(target, list)
    flat = series.flat or names_one
    coding = ForecasterCoding(series, windowing, targets, flat, scale, dtype, given)
    if share is None:
        later = coding.read("valid", valid)
        if series.overlaps(later):
            raise ValueError("valid has times that series has too. Give it only later ones.")
        held = coding.with_context(later)
    naive = {} if held is None else coding.naive_errors(held)
    levels = {name.replace("_", " "): float(errors.mean()) for name, errors in naive.items()}
    return Task(
        model=model,
        loss=loss,
        train=coding.pair(train),
        valid=None if held is None else coding.pair(held, windowing.scored(held)),
        schema=DataSchema(
            features=names_of(series.columns),
            targets=tuple(_names(coding)) if series.columns else (),
            target_channels=tuple(targets),
            input_units=scale.undo,
            target_units=coding.decode,
        ),
        coding=replace(coding, series=series.last(windowing.window)),
        make_run=partial(ForecasterRun, coding, held),
        metrics={"mae": "mae"},
        baselines=levels,
    )


def _usual_change(train: TimeSeries, scale: Scale, longest: int) -> Tensor:
    """Each channel's root-mean-square change, over lags of up to ``longest`` rows."""
    scores = scale.apply(torch.tensor(train.values.T))
    lags = np.unique(np.linspace(1, longest, 16).round().astype(int)).tolist()
    squares = [(scores[:, lag:] - scores[:, :-lag]).square().mean(1) for lag in lags]
    change = torch.stack(squares).mean(0).sqrt()[:, None]
    return torch.where(change > 1e-9, change, 1.0) * scale.spread


def _small_model(
    recipe: Recipe, train: TimeSeries, scale: Scale, targets: list[int], windowing: Windowing
) -> nn.Module:
    pace, unit = (_usual_change(train, scale, n) for n in (windowing.window, windowing.horizon))
    model = models.SmallForecaster(scale, pace, windowing.window, windowing.horizon, targets)
    return model.to(recipe.dtype_for(scale, Scale(scale.mean, unit)))


def _check_targets(model: models.SmallForecaster, series: TimeSeries, targets: list[int]) -> None:
    if model.targets != targets and len(model.pace) == len(series.labels):
        raise ValueError(
            f"The model was built for target={[series.labels[each] for each in model.targets]}. "
            "Give that, or model=None."
        )
