"""Regression: from values to a task, and a run that answers in their shape and units."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..data.schema import DataSchema
from ..forward.objective import Loss
from ..torchutil.tensors import dtype_of
from . import models
from .continuing import Names, as_before, layer_of
from .inputs import Inputs, TableRun, Tabular, TrainingData, answer
from .recipe import Pair, Recipe, Task
from .scaling import RelativeSquaredError, ToUnits
from .tables.numbers import Spelling
from .tables.table import Table, check_paired, in_order, names_of, number_table
from .tables.targets import with_numbers


def _target_table(name: str, y: Any) -> Table:
    table = number_table(name, y)
    table.check_finite()
    return table


@dataclass(frozen=True)
class RegressorCoding:
    inputs: Inputs
    columns: tuple[Hashable, ...] | None
    shape: tuple[int, ...]  # of a row of y
    output_shape: tuple[int, ...]  # of the same values from the model
    dtype: torch.dtype
    spellings: tuple[Spelling, ...]  # of y's columns

    def targets(self, table: Table) -> Tensor:
        if math.prod(table.values.shape[1:]) != math.prod(self.shape):
            raise ValueError(
                f"{table.name} has shape {table.values.shape}. Give it the shape of the training "
                f"targets, {models.shape_text(self.shape)}."
            )
        return table.tensor(self.dtype).reshape(-1, *self.output_shape)

    def pair(self, name: str, data: Any) -> Pair:
        X, y = self.inputs.split(name, data, numbers=True)
        table, name = self.inputs.table(f"{name}'s X", X), f"{name}'s y"
        y, _ = with_numbers(name, in_order(name, y, self.columns), self.spellings)
        targets = _target_table(name, y)
        check_paired(table, targets)
        return table.tensor(self.inputs.dtype), self.targets(targets)

    def names(self) -> Names:
        return self.inputs.names(targets=self.columns)


class Regressing(Tabular):
    """What a regressor answers, in its run or loaded from a folder."""

    _coding: RegressorCoding
    _output: Callable[[Tensor], Tensor]

    def predict(self, X: Any) -> Any:
        """A row shaped like those of ``y`` for each row of ``X``. Safe while training."""
        output = self._output(self._coding.inputs.tensor("X", X))
        return answer(output.reshape(-1, *self._coding.shape), X)


class RegressorRun(Regressing, TableRun):
    """A run that takes data as ``train_regressor`` does, and answers in its units."""


def regression(recipe: Recipe, data: TrainingData, valid: Any) -> Task[RegressorRun]:
    y, spellings = with_numbers("y", as_before(data.y, data.remembered.targets))
    values = _target_table("y", y)
    check_paired(data.table, values)
    count, shape = len(values.values), values.values.shape[1:]
    data.split(np.zeros(count, int), valid, recipe)
    loss: Loss = nn.MSELoss()
    wanted = shape or (1,)
    flat = values.values.reshape(count, -1)
    model, inputs, output = data.prepare_model(recipe, math.prod(shape), flat)
    if (units := layer_of(model, ToUnits)) and output == units.spread.shape:  # a small model
        wanted, loss = (math.prod(shape),), RelativeSquaredError(units.spread.clone())
    models.check_output(output, wanted, f"y has shape {models.shape_text(shape)}")
    columns = values.columns if shape else None  # a Series' name does not bind a later frame
    coding = RegressorCoding(inputs, columns, shape, output, dtype_of(model), spellings)
    targets, schema = coding.targets(values), DataSchema(targets=names_of(values.columns))
    metrics = {"mae": "mae", "rmse": "rmse"}
    return data.task(RegressorRun, coding, targets, schema, model=model, loss=loss, metrics=metrics)
