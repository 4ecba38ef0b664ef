"""The three calls. The rest of the package loads on use, since it needs pandas."""

from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from .recipe import Recipe

if TYPE_CHECKING:
    from .classifier import ClassifierRun
    from .forecaster import ForecasterRun
    from .regressor import RegressorRun


def train_classifier(
    model: nn.Module | None,
    X: Any,
    y: Any,
    *,
    valid: Any = None,
    classes: Any = None,
    epochs: int | None = None,
    lr: float = 1e-3,
    weight_decay: float = 0.01,
    clip_norm: float | None = 1.0,
    patience: int | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    **options: Any,
) -> "ClassifierRun":
    """Train ``model``, or a small one if it is None, to give the labels ``y``. Waits like ``fit``.

    The recipe is 25 epochs of AdamW on a one-cycle schedule, with the best epoch restored.
    ``valid`` is an ``(X, y)`` pair, or the share to hold out: a fifth of each class by default.
    ``classes`` lists the labels in the order of the model's outputs; by default they are sorted.
    ``patience`` stops early, by accuracy. Further options go to ``Trainer`` and ``fit``.
    """
    from .classifier import classification

    recipe = Recipe(epochs, lr, weight_decay, clip_norm, patience, device, seed, options)
    return recipe.fit(classification(recipe, model, X, y, valid, classes))


def train_regressor(
    model: nn.Module | None,
    X: Any,
    y: Any,
    *,
    valid: Any = None,
    epochs: int | None = None,
    lr: float = 1e-3,
    weight_decay: float = 0.01,
    clip_norm: float | None = 1.0,
    patience: int | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    **options: Any,
) -> "RegressorRun":
    """Train ``model``, or a small one if it is None, to give the values ``y``. Waits like ``fit``.

    The recipe is 25 epochs of AdamW on a one-cycle schedule, with the best epoch restored.
    ``valid`` is an ``(X, y)`` pair, or the share to hold out: a fifth by default.
    ``patience`` stops early, by loss. Further options go to ``Trainer`` and ``fit``.
    """
    from .regressor import regression

    recipe = Recipe(epochs, lr, weight_decay, clip_norm, patience, device, seed, options)
    return recipe.fit(regression(recipe, model, X, y, valid))


def train_forecaster(
    model: nn.Module | None,
    series: Any,
    *,
    window: int,
    horizon: int = 1,
    target: Any = None,
    season: int | None = None,
    missing: Literal["error", "interpolate"] = "error",
    valid: Any = None,
    epochs: int | None = None,
    lr: float = 1e-3,
    weight_decay: float = 0.01,
    clip_norm: float | None = 1.0,
    patience: int | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    **options: Any,
) -> "ForecasterRun":
    """Train ``model``, or a small one if it is None, to continue ``series``. Waits like ``fit``.

    ``series`` has a row for each time and a column for each channel. The model maps
    ``(N, channels, window)`` to ``(N, targets, horizon)``; ``target`` picks the columns, by default
    all. ``season``, in rows, adds the seasonal-naive forecast to the report. ``valid`` is a later
    series, or the share to hold out: the last fifth by default. The rest is as for the regressor.
    """
    from .forecaster import error_lines, forecasting
    from .windows import Windowing

    recipe = Recipe(epochs, lr, weight_decay, clip_norm, patience, device, seed, options)
    windowing = Windowing(window, horizon, season, missing)
    run = recipe.fit(forecasting(recipe, model, series, valid, target, windowing))
    for line in error_lines(run) if options.get("show", True) else ():
        print(line)
    return run
