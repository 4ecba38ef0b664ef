"""Regression: from values to a task, and a run that answers in their shape and units."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.run import Run
from ..data.meaning import Meaning
from ..forward.objective import Loss
from . import models
from .continuing import Names, as_before, layer_of, names_in, remember
from .inputs import Inputs, answer, input_table
from .recipe import Pair, Recipe, Task
from .scaling import RelativeSquaredError, Scale, ToUnits
from .splits import held_out, pair_of, share_of, split_mark
from .tables import Table, check_paired, in_order, names_of, number_table


def _target_table(name: str, y: Any) -> Table:
    table = number_table(name, y)
    table.check_finite()
    return table


@dataclass(frozen=True)
class _Coding:
    inputs: Inputs
    columns: tuple[Hashable, ...] | None
    shape: tuple[int, ...]  # of a row of y
    output_shape: tuple[int, ...]  # of the same values from the model
    dtype: torch.dtype

    def targets(self, table: Table) -> Tensor:
        if math.prod(table.values.shape[1:]) != math.prod(self.shape):
            raise ValueError(
                f"{table.name} has shape {table.values.shape}. Give it the shape of the training "
                f"targets, {models.shape_text(self.shape)}."
            )
        return table.tensor(self.dtype).reshape(-1, *self.output_shape)

    def pair(self, name: str, data: Any) -> Pair:
        X, y = pair_of(name, data)
        table = self.inputs.table(f"{name}'s X", X)
        targets = _target_table(f"{name}'s y", in_order(f"{name}'s y", y, self.columns))
        check_paired(table, targets)
        return table.tensor(self.inputs.dtype), self.targets(targets)


class RegressorRun(Run):
    """A run that takes data as ``train_regressor`` does, and answers in its units."""

    def __init__(self, coding: _Coding, valid: Pair | None, *parts: Any) -> None:
        super().__init__(*parts)
        self._coding, self._valid = coding, valid

    def predict(self, X: Any) -> Any:
        """A row shaped like those of ``y`` for each row of ``X``. Safe while training."""
        output = super().predict(self._coding.inputs.tensor("X", X))
        return answer(output.reshape(-1, *self._coding.shape), X)

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The loss and each metric over an ``(X, y)`` pair, by default the validation data."""
        unsaid = data is None and self._valid is not None
        return super().evaluate(self._valid if unsaid else self._coding.pair("data", data))


def regression(
    recipe: Recipe, model: nn.Module | None, X: Any, y: Any, valid: Any
) -> Task[RegressorRun]:
    models.check_model(model)
    known = names_in(model)
    table = input_table(as_before(X, known.columns))
    values = _target_table("y", as_before(y, known.targets))
    check_paired(table, values)
    count, shape, share = len(values.values), values.values.shape[1:], share_of(valid)
    held = held_out(np.zeros(count, int), share, recipe.seed)
    loss: Loss = nn.MSELoss()
    wanted = shape or (1,)
    with recipe.seeded():
        if model is None:
            scales = (
                Scale.of(table.values[~held]),
                Scale.of(values.values.reshape(count, -1)[~held]),
            )
            dtype = models.dtype_for(recipe.allows_double, *scales)
            model = models.small_network(table.values.shape[1:], math.prod(shape), *scales).to(
                dtype
            )
        inputs = Inputs.of(table, model)
        features = table.tensor(inputs.dtype)
        given = models.output_shape(model, features)
    if (units := layer_of(model, ToUnits)) and given == units.spread.shape:  # a small model
        wanted, loss = (math.prod(shape),), RelativeSquaredError(units.spread.clone())
    models.check_output(given, wanted, f"y has shape {models.shape_text(shape)}")
    coding = _Coding(inputs, values.columns, shape, given, models.dtype_of(model))
    targets = coding.targets(values)
    if len(shape) == 0:  # a Series' name does not bind the frame that is evaluated later
        coding = replace(coding, columns=None)
    if share is None:
        validation: Pair | None = coding.pair("valid", valid)
    else:
        validation = (features[held], targets[held]) if share else None
    remember(model, Names(table.columns, values.columns))
    return Task(
        model=model,
        loss=loss,
        train=(features[~held], targets[~held]),
        valid=validation,
        meaning=Meaning(
            features=names_of(table.columns),
            targets=names_of(values.columns),
            split=split_mark(held),
        ),
        make_run=partial(RegressorRun, coding, validation),
        metrics={"mae": "mae", "rmse": "rmse"},
    )
