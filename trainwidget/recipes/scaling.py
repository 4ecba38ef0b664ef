"""Standard scores for each column or channel, and a loss that does not depend on the units."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F


def mean_and_spread(values: NDArray[Any]) -> tuple[float, float]:
    """The mean and the standard deviation. For constant values the second is their size, or 1."""
    size = max(-float(values.min()), float(values.max())) or 1.0
    small = values.astype(float) / size  # so that no square overflows or vanishes
    spread = float(small.std())
    # What varies only by rounding is constant, and must not be blown up.
    return float(small.mean()) * size, spread * size if spread > 1e-14 else size


@dataclass(frozen=True)
class Scale:
    """Each channel's mean and standard deviation, in float64, shaped to broadcast over a batch."""

    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, values: NDArray[Any], *, trailing: int | None = None) -> "Scale":
        """``trailing`` counts a batch's axes after the channels; by default as in ``values``."""
        shape = (-1, *[1] * (values.ndim - 2 if trailing is None else trailing))
        pairs = [mean_and_spread(channel) for channel in np.moveaxis(values, 1, 0)]
        mean, spread = (
            torch.tensor(each, dtype=torch.float64) for each in zip(*pairs, strict=True)
        )
        return cls(mean.reshape(shape), spread.reshape(shape))

    @classmethod
    def unit(cls, *shape: int) -> "Scale":
        return cls(torch.zeros(shape, dtype=torch.float64), torch.ones(shape, dtype=torch.float64))

    def apply(self, values: Tensor) -> Tensor:
        return (values.cpu().double() - self.mean) / self.spread

    def undo(self, scores: Tensor) -> Tensor:
        scores = scores.cpu() if scores.is_mps else scores  # which has no float64
        return scores.double() * self.spread.to(scores.device) + self.mean.to(scores.device)

    @property
    def needs_double(self) -> bool:
        """Whether float32 would blur the differences between values, or overflow their squares."""
        blurred = self.mean.abs() > 1e4 * self.spread
        return bool((blurred | (self.spread.log10().abs() > 15)).any())


class Standardise(nn.Module):
    """Turns values into standard scores. The scale is in buffers, so it is saved with weights."""

    mean: Tensor
    spread: Tensor

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        self.register_buffer("mean", scale.mean.clone())
        self.register_buffer("spread", scale.spread.clone())
        self.names: dict[str, Any] = {}  # of the model's columns and classes, for a later call

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.spread


class ToUnits(Standardise):
    """The inverse of ``Standardise``, for a model's output."""

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.mean, values, self.spread)


class RelativeSquaredError(nn.Module):
    """The mean squared error, with each target counted in its own ``unit``."""

    unit: Tensor

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.register_buffer("unit", unit, persistent=False)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output / self.unit, target / self.unit)
