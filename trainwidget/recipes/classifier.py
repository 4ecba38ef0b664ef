"""Classification: from labels to a task, and a run that answers in labels."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.run import Run
from ..data.meaning import Meaning
from . import models
from .continuing import Names, as_before, names_in, remember
from .inputs import Inputs, answer, input_table
from .labels import class_numbers, classes_of, label_table
from .recipe import Pair, Recipe, Task
from .scaling import Scale
from .splits import held_out, pair_of, share_of, split_mark
from .tables import Array, check_paired, listed, names_of


@dataclass(frozen=True)
class _Coding:
    inputs: Inputs
    classes: Array
    one_logit: bool

    def targets(self, numbers: Array) -> Tensor:
        return torch.tensor(numbers, dtype=torch.float32 if self.one_logit else torch.long)

    def pair(self, name: str, data: Any) -> Pair:
        X, y = pair_of(name, data)
        table, labels = self.inputs.table(f"{name}'s X", X), label_table(f"{name}'s y", y)
        check_paired(table, labels)
        return table.tensor(self.inputs.dtype), self.targets(class_numbers(labels, self.classes))


class ClassifierRun(Run):
    """A run that takes data as ``train_classifier`` does, and answers in its labels."""

    def __init__(self, coding: _Coding, valid: Pair | None, *parts: Any) -> None:
        super().__init__(*parts)
        self._coding, self._valid = coding, valid

    @property
    def classes(self) -> Array:
        """The labels, in the order of the model's outputs."""
        return self._coding.classes.copy()

    def predict(self, X: Any) -> Any:
        """The likeliest label for each row. Safe while training."""
        return answer(self._coding.classes[self._logits(X).argmax(1).numpy()], X)

    def predict_proba(self, X: Any) -> Any:
        """For each row, the probability of each of ``classes``."""
        return answer(self._logits(X).softmax(1), X)

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """The loss and each metric over an ``(X, y)`` pair, by default the validation data."""
        unsaid = data is None and self._valid is not None
        return super().evaluate(self._valid if unsaid else self._coding.pair("data", data))

    def _logits(self, X: Any) -> Tensor:
        logits: Tensor = super().predict(self._coding.inputs.tensor("X", X)).float()
        if self._coding.one_logit:
            return nn.functional.pad(logits.reshape(-1, 1), (1, 0))
        return logits.reshape(-1, len(self._coding.classes))


def classification(
    recipe: Recipe, model: nn.Module | None, X: Any, y: Any, valid: Any, given_classes: Any
) -> Task[ClassifierRun]:
    models.check_model(model)
    known = names_in(model)
    table, labels = input_table(as_before(X, known.columns)), label_table("y", y)
    check_paired(table, labels)
    if given_classes is None and known.classes is not None:
        familiar = set(labels.values.tolist()) <= set(known.classes.tolist())
        given_classes = known.classes if familiar else None
    classes = classes_of(labels, y, given_classes)
    numbers, share = class_numbers(labels, classes), share_of(valid)
    held = held_out(numbers, share, recipe.seed)
    with recipe.seeded():
        if model is None:
            scale = Scale.of(table.values[~held])
            model = models.small_network(table.values.shape[1:], len(classes), scale)
            model.to(models.dtype_for(recipe.allows_double, scale))
        inputs = Inputs.of(table, model)
        features = table.tensor(inputs.dtype)
        one_logit = _has_one_logit(models.output_shape(model, features), classes)
    if "loss" not in recipe.options:
        _check_gives_logits(model)
    coding = _Coding(inputs, classes, one_logit)
    targets = coding.targets(numbers)
    if share is None:
        validation: Pair | None = coding.pair("valid", valid)
    else:
        validation = (features[held], targets[held]) if share else None
    remember(model, Names(table.columns, classes=classes))
    return Task(
        model=model,
        loss=nn.BCEWithLogitsLoss() if one_logit else nn.CrossEntropyLoss(),
        train=(features[~held], targets[~held]),
        valid=validation,
        meaning=Meaning(
            classes=names_of(list(classes)),
            features=names_of(table.columns),
            split=split_mark(held),
        ),
        make_run=partial(ClassifierRun, coding, validation),
        stop_by="accuracy",
    )


def _has_one_logit(shape: tuple[int, ...], classes: Array) -> bool:
    count = len(classes)
    one_logit = count == 2 and shape in ((), (1,))
    if not one_logit and shape != (count,):
        spare = len(shape) == 1 and shape[0] > count
        raise ValueError(
            f"The model gives shape {models.shape_text(shape)}, but y has {count} classes: "
            f"{listed(list(classes))}. Make its last layer give (N, {count}), or "
            + ("list a label for every output in classes=." if spare else "give model=None.")
        )
    return one_logit


def _check_gives_logits(model: nn.Module) -> None:
    last = model
    while isinstance(last, nn.Sequential) and len(last):
        last = last[-1]
    text = f"The model ends in {type(last).__name__}, which the loss applies again. Take it out."
    if isinstance(last, nn.Sigmoid):
        raise ValueError(text)
    if isinstance(last, nn.Softmax):  # it learns slowly, but its labels are right
        warnings.warn(text, stacklevel=4)
