"""The small models for ``model=None``, and a first look at the user's own."""

import math
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ..forward.calling import logits_of
from ..torchutil import owners
from ..torchutil.compat import plain_name
from ..torchutil.modes import evaluating
from .scaling import Scale, Standardise, ToUnits

_WIDTH = 256


class CannotTake(ValueError):
    """The model raised on a batch of the data."""


def _dense(inputs: int, outputs: int, width: int = _WIDTH) -> list[nn.Module]:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return [*hidden, nn.Linear(width, outputs)]


def _convolutional(shape: tuple[int, ...], outputs: int) -> list[nn.Module]:
    channels, *sizes = shape
    series = len(sizes) == 1
    convolve = nn.Conv1d if series else nn.Conv2d
    normalise = nn.BatchNorm1d if series else nn.BatchNorm2d
    shrink = nn.MaxPool1d if series else nn.MaxPool2d
    layers: list[nn.Module] = []
    for width in (32, 32, 64):
        layers += [convolve(channels, width, 7 if series else 3, padding="same")]
        layers += [normalise(width), nn.ReLU()]
        if min(sizes) >= 8:
            layers.append(shrink(2))
            sizes = [size // 2 for size in sizes]
        channels = width
    # A coarse grid keeps where something happened, which one average over everything loses.
    pool = nn.AdaptiveAvgPool1d(8) if series else nn.AdaptiveAvgPool2d(3)
    return [*layers, pool, nn.Flatten(), nn.Linear(channels * (8 if series else 9), outputs)]


def small_network(
    shape: tuple[int, ...], outputs: int, scale: Scale, target_scale: Scale | None = None
) -> nn.Module:
    """Convolutional for series and images, and dense for the rest. It takes unscaled inputs."""
    if len(shape) in (2, 3):
        layers = _convolutional(shape, outputs)
    else:
        flatten = [nn.Flatten()] if len(shape) > 1 else []
        layers = [*flatten, *_dense(math.prod(shape), outputs)]
    last = [ToUnits(target_scale)] if target_scale else []
    return nn.Sequential(Standardise(scale), *layers, *last)


class SmallForecaster(nn.Module):
    """The last value plus a learned change, so it starts as the naive forecast and follows trends.

    ``pace`` is the size of each channel's usual change within a window.
    """

    pace: Tensor

    def __init__(
        self, scale: Scale, pace: Tensor, window: int, horizon: int, targets: list[int]
    ) -> None:
        super().__init__()
        self.level, self.targets = Standardise(scale), targets
        self.register_buffer("pace", pace)
        inputs, outputs = len(pace) * window, len(targets) * horizon
        self.linear = nn.Linear(inputs, outputs)
        self.dense = nn.Sequential(*_dense(inputs, outputs, _WIDTH // 2))
        for parameter in [*self.linear.parameters(), *self.dense[-1].parameters()]:
            nn.init.zeros_(parameter)

    def forward(self, windows: Tensor) -> Tensor:
        last = windows[..., -1:]
        # A trend takes the level out of the range that training saw. It stops counting there.
        level = self.level(last).clamp(-3, 3)
        features = torch.cat([(windows[..., :-1] - last) / self.pace, level], -1).flatten(1)
        change: Tensor = (self.linear(features) + self.dense(features)).unflatten(
            1, (len(self.targets), -1)
        )
        return last[:, self.targets] + change * self.pace[self.targets]


def layers_of(model: nn.Module) -> list[str]:
    """Each innermost module's name and class, whether or not the model is compiled."""
    leaves = [(n, each) for n, each in model.named_modules() if next(each.children(), None) is None]
    return [f"{plain_name(name)}: {type(each).__name__}" for name, each in leaves]


def check_model(model: object) -> None:
    if model is None:
        return
    if not isinstance(model, nn.Module):
        kind = "a class" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"model is {kind}. Give a torch.nn.Module, or None for a small one.")
    if next(model.parameters(), None) is None:
        raise ValueError("model has no parameters to train. Give another, or None for a small one.")


def output_shape(model: nn.Module, inputs: Tensor) -> tuple[int, ...]:
    """What the model gives for one sample. It also settles the shapes of lazy layers."""
    batch = inputs[[0, -1]].to(next(model.parameters()).device)
    owner = owners.owner_of(model)
    with owner.link.hold() if owner else nullcontext(), evaluating(model), torch.no_grad():
        try:
            output = logits_of(model(batch))
        except (RuntimeError, ValueError, IndexError) as error:
            raise CannotTake(
                f"The model cannot take a batch of shape {shape_text(batch.shape[1:])}: {error} "
                "Change its first layer or the data's shape, or give model=None."
            ) from error
    if not isinstance(output, Tensor):
        raise TypeError(f"The model returns a {type(output).__name__}. Make it return one tensor.")
    if output.shape[:1] != (2,):
        raise ValueError(
            f"The model gives shape {tuple(output.shape)} for a batch of shape "
            f"{tuple(batch.shape)}. Make it give one row for each sample."
        )
    return tuple(output.shape[1:])


def shape_text(shape: tuple[int, ...]) -> str:
    return f"(N, {', '.join(map(str, shape))})" if shape else "(N,)"


def check_output(given: tuple[int, ...], wanted: tuple[int, ...], why: str) -> None:
    """Axes of size one may be left out or added."""
    if [n for n in given if n != 1] != [n for n in wanted if n != 1]:
        raise ValueError(
            f"The model gives shape {shape_text(given)}, but {why}. Make its last layer give "
            f"{shape_text(wanted)}, or give model=None."
        )
