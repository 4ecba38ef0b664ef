"""Classification: from labels to a task, and a run that answers in labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from ..data.schema import DataSchema
from ..torchutil.tensors import dtype_of
from . import models
from .continuing import Names
from .inputs import Inputs, TableRun, Tabular, TrainingData, answer
from .labels import Labels, label_table
from .recipe import Pair, Recipe, Task
from .tables.table import Array, check_paired, listed, names_of


@dataclass(frozen=True)
class ClassifierCoding:
    inputs: Inputs
    labels: Labels

    def pair(self, name: str, data: Any) -> Pair:
        X, y = self.inputs.split(name, data, numbers=False)
        table = self.inputs.table(f"{name}'s X", X)
        labels = self.labels.table(f"{name}'s y", y)
        check_paired(table, labels)
        return table.tensor(self.inputs.dtype), self.labels.targets(self.labels.numbers(labels))

    def names(self) -> Names:
        return self.inputs.names(classes=self.labels.classes)


class Classifying(Tabular):
    """What a classifier answers, in its run or loaded from a folder."""

    _coding: ClassifierCoding
    _output: Callable[[Tensor], Tensor]

    @property
    def classes(self) -> Array:
        """The labels, in the order of the model's outputs."""
        return self._coding.labels.classes.copy()

    def predict(self, X: Any) -> Any:
        """The likeliest label for each row. Safe while training.

        With several labels a row, those that are more likely than not, in the form that ``y`` had.
        """
        return answer(self._coding.labels.chosen(self._logits(X)), X)

    def predict_proba(self, X: Any) -> Any:
        """For each row, the probability of each of ``classes``."""
        logits = self._logits(X)
        return answer(logits.sigmoid() if self._coding.labels.several else logits.softmax(1), X)

    def _logits(self, X: Any) -> Tensor:
        logits = self._output(self._coding.inputs.tensor("X", X)).float()
        if self._coding.labels.form == "one logit":
            return nn.functional.pad(logits.reshape(-1, 1), (1, 0))
        return logits.reshape(-1, len(self._coding.labels.classes))


class ClassifierRun(Classifying, TableRun):
    """A run that takes data as ``train_classifier`` does, and answers in its labels."""

    def suspects(self) -> pd.DataFrame:
        """As for any run, with the positions of the rows of ``X``, and the labels of ``y``."""
        table, classes = super().suspects(), self.classes
        for name in ("label", "predicted"):
            if self._coding.labels.several:
                table[name] = table[name].map(lambda on: on and list(classes[np.flatnonzero(on)]))
            else:
                table[name] = classes[table[name].to_numpy()]
        return table


def classification(
    recipe: Recipe, data: TrainingData, valid: Any, classes: Any, class_weight: Any
) -> Task[ClassifierRun]:
    if class_weight is not None and "loss" in recipe.options:
        raise ValueError("class_weight cannot go with loss. Give the weights to your loss.")
    table = label_table("y", data.y)
    check_paired(data.table, table)
    labels = Labels.of(table, data.y, classes, data.remembered.classes)
    if labels.columns:  # in the order of the classes
        table = labels.table("y", data.y)
    numbers = labels.numbers(table)
    data.split(labels.groups(numbers), valid, recipe)
    model, inputs, output = data.prepare_model(recipe, len(labels.classes))
    coding = ClassifierCoding(inputs, _for_output(labels, output))
    if "loss" not in recipe.options:
        _check_gives_logits(model)
    targets = coding.labels.targets(numbers)
    loss = coding.labels.loss(numbers[data.train], class_weight).to(dtype_of(model))
    schema = DataSchema(classes=names_of(list(labels.classes)))
    return data.task(
        ClassifierRun, coding, targets, schema, model=model, loss=loss, stop_by="accuracy"
    )


def _for_output(labels: Labels, shape: tuple[int, ...]) -> Labels:
    count = len(labels.classes)
    if count == 2 and shape in ((), (1,)) and not labels.several:
        return replace(labels, form="one logit")
    if shape != (count,):
        spare = len(shape) == 1 and shape[0] > count
        raise ValueError(
            f"The model gives shape {models.shape_text(shape)}, but y has {count} classes: "
            f"{listed(list(labels.classes))}. Make its last layer give (N, {count}), or "
            + ("list a label for every output in classes=." if spare else "give model=None.")
        )
    return labels


def _check_gives_logits(model: nn.Module) -> None:
    last = model
    while isinstance(last, nn.Sequential) and len(last):
        last = last[-1]
    if isinstance(last, nn.Sigmoid | nn.Softmax):
        raise ValueError(
            f"The model ends in {type(last).__name__}, which the loss applies again. Take it out."
        )
