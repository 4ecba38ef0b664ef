"""The three calls, and ``load``. The rest of the package loads on use, since it needs pandas."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from .recipe import R, Recipe, Task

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
    columns: Mapping[Any, str] | None = None,
    classes: Any = None,
    class_weight: Literal["balanced"] | Mapping[Any, float] | None = None,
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

    ``X`` may be a frame as it was read, and ``y`` the name of its target; ``valid`` is then a frame
    too. ``run.columns`` says how each column is read, and ``columns`` overrules it with "number",
    "category", "text", "drop", "date", "day first", "month first" or "year first".

    For several labels a row, ``y`` has a list of labels for each row, or a column of 0 and 1 for
    each label, or is the names of such columns. Accuracy then counts each row's every label.
    ``class_weight`` is a weight for each label, or "balanced" to weigh each by its rarity in the
    training rows. With several labels it weighs the rows that have a label against the rest.
    """
    from .classifier import classification
    from .inputs import TrainingData
    from .stored import resumed

    recipe = Recipe(epochs, lr, weight_decay, clip_norm, patience, device, seed, options)
    data = TrainingData(model, X, y, columns, resumed(options), numbers=False)
    return _fit(recipe, classification(recipe, data, valid, classes, class_weight))


def train_regressor(
    model: nn.Module | None,
    X: Any,
    y: Any,
    *,
    valid: Any = None,
    columns: Mapping[Any, str] | None = None,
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
    A raw frame, ``y`` by name and ``columns`` are as for ``train_classifier``.
    """
    from .inputs import TrainingData
    from .regressor import regression
    from .stored import resumed

    recipe = Recipe(epochs, lr, weight_decay, clip_norm, patience, device, seed, options)
    data = TrainingData(model, X, y, columns, resumed(options), numbers=True)
    return _fit(recipe, regression(recipe, data, valid))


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
    The times are the index, or a frame's one column of dates. They may be text.

    The split:

    No training window holds a validation row, and every validation target comes after the cut. The
    inputs of the first validation windows reach back into the training rows, as a real forecast's
    do. The same goes for a ``valid`` or an evaluated series whose index goes on where ``series``
    ended.

    The index and its gaps:

    The index may hold dates, periods, durations or numbers, or a frame may have one column of
    dates. Dates and numbers may be text, as in tables. Without a ``freq``, the step is worked out:
    fixed, workdays, office hours, half months or whole months. Repeated, unsorted and unevenly
    spaced times are refused by name. For trading days, whose holidays are not gaps, use
    ``reset_index(drop=True)``.

    Interpolation drops the rows before every column has begun, and holds the last value to the end.
    It never carries a validation value into training. A window that ends inside a gap is left out
    of the errors, since the filled value was made from its answer. Filled targets do count.
    """
    from .forecaster import error_lines, forecasting
    from .series.windows import Windowing

    recipe = Recipe(epochs, lr, weight_decay, clip_norm, patience, device, seed, options)
    windowing = Windowing(window, horizon, season, missing)
    run = _fit(recipe, forecasting(recipe, model, series, valid, target, windowing))
    if options.get("show", True):
        for line in error_lines(run):
            print(line)
    return run


def load(folder: str | os.PathLike[str], *, model: nn.Module | None = None) -> Any:
    """The model that one of the three calls kept in ``folder``, ready for data as it was given.

    The result has the run's ``predict`` and ``model``, and as the call has them ``predict_proba``,
    ``classes``, ``columns`` and ``forecast``. The weights are those that the run ended with, or
    for one that has not ended, those that it would end with at its last checkpoint.

    No code is read from the folder. So for a model of your own, build it again and give it as
    ``model``: it gets the weights, and stays on its device. A label of a type other than text,
    numbers, times and intervals comes back as its text.
    """
    from .loading import loaded

    return loaded(folder, model)


def _fit(recipe: Recipe, task: Task[R]) -> R:
    """Train, and keep the coding with the model and in every checkpoint."""
    from .continuing import remember
    from .models import layers_of
    from .stored import Description, to_json

    remember(task.model, task.coding.names())
    description = Description(task.coding, layers_of(task.model), recipe.restores_best(task))
    return recipe.fit(replace(task, schema=replace(task.schema, recipe=to_json(description))))
