"""Cutting a series into windows and what followed them, and the forecasts that need no model."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...core import checks
from ..recipe import Pair
from .reading import TimeSeries


@dataclass(frozen=True)
class Windowing:
    window: int
    horizon: int
    season: int | None
    missing: str

    def __post_init__(self) -> None:
        for name in ("window", "horizon"):
            object.__setattr__(self, name, checks.whole(name, getattr(self, name)))
        checks.choice("missing", self.missing, ("error", "interpolate"))
        if self.season is not None and checks.whole("season", self.season) > self.window:
            raise ValueError(
                f"season={self.season} is longer than window={self.window}, so the model could "
                "not see it. Make the window at least one season long."
            )

    def check_length(self, series: TimeSeries, held: int = 0) -> None:
        if len(series) < (least := self.window + self.horizon + held):
            parts = f"window={self.window} and horizon={self.horizon}"
            raise ValueError(
                f"{series.name} has {len(series):,} rows, but {parts} need {least:,}"
                f"{' with validation' if held else ''}. Shorten them, or give more rows."
            )

    def split(self, series: TimeSeries, share: float) -> tuple[TimeSeries, TimeSeries]:
        """Cut in time: no training window has a row after the cut, no validation target before."""
        self.check_length(series, held=self.horizon)
        least = self.window + self.horizon
        cut = max(len(series) - max(round(len(series) * share), self.horizon), least)
        # A gap across the cut was filled with the help of a later value, so it goes to validation.
        ends = np.flatnonzero(series.observed[:cut]) + 1
        if not len(ends) or ends[-1] < least:
            raise ValueError(
                f"{series.name} has too few whole rows before its last {len(series) - cut:,} to "
                "train on. Shorten the window, or give more rows."
            )
        return series.rows(0, ends[-1]), series.rows(ends[-1] - self.window)

    def pair(self, values: Tensor, targets: list[int]) -> Pair:
        """Windows and targets from ``(channels, time)``. They are views, and cost no memory."""
        inputs = values[:, : -self.horizon].unfold(1, self.window, 1)
        outputs = values[targets, self.window :].unfold(1, self.horizon, 1)
        return inputs.transpose(0, 1), outputs.transpose(0, 1)

    def scored(self, series: TimeSeries) -> slice | Tensor:
        """The windows that count in errors. One that ends in a filled gap has seen its answer."""
        ends = series.observed[self.window - 1 : -self.horizon]
        return slice(None) if ends.all() else torch.tensor(ends)

    def naive_forecasts(self, inputs: Tensor) -> dict[str, Tensor]:
        """The last value again, and the last season again."""
        forecasts = {"naive": inputs[..., -1:]}
        if self.season:
            rows = self.window - self.season + torch.arange(self.horizon) % self.season
            forecasts["seasonal_naive"] = inputs[..., rows]
        return forecasts
