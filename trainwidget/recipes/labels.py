"""The user's labels, and the class numbers that stand for them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from .tables import Array, Table, listed, raw_table, shown

_MOST_FRACTIONS = 20  # half-star ratings are classes, and measurements are not


def label_table(name: str, y: Any) -> Table:
    table = raw_table(name, y)
    if table.values.shape[1:] == (1,):
        table = replace(table, values=table.values[:, 0])
    if table.values.ndim != 1:
        raise ValueError(
            f"{name} has shape {table.values.shape}. Give one label for each sample; for one-hot "
            "rows that is y.argmax(1)."
        )
    if (absent := np.asarray(pd.isna(table.values))).any():
        table.refuse(absent, "a missing label", "Fill it in, or drop the row.")
    return table


def classes_of(table: Table, y: Any, given: Any) -> Array:
    """In the order of the model's outputs."""
    if given is not None:
        classes = label_table("classes", given).values
        if len(pd.unique(classes)) < len(classes):
            raise ValueError(f"classes repeats a label: {listed(list(classes))}. Name each once.")
    elif isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        classes = pd.Categorical(y).remove_unused_categories().categories.to_numpy()
    else:
        classes = np.asarray(pd.factorize(table.values, sort=True)[1])
        if classes.dtype.kind == "f" and len(classes) > _MOST_FRACTIONS and (classes % 1).any():
            raise ValueError(
                f"y has {len(classes):,} different values with fractions, which are hardly "
                "classes. Use tw.train_regressor, or list them in classes=."
            )
    if len(classes) < 2:
        raise ValueError(f"y has only the label {listed(list(classes))}. Give two classes or more.")
    return classes


def class_numbers(table: Table, classes: Array) -> Array:
    known = {label: number for number, label in enumerate(classes.tolist())}
    codes, labels = pd.factorize(table.values)
    numbers = np.array([known.get(label, -1) for label in labels.tolist()], np.int64)[codes]
    if (unknown := numbers < 0).any():
        table.refuse(
            unknown,
            f"the unknown label {shown(table.values[unknown][0])}",
            f"The classes are {listed(list(classes))}. Correct it, or list them all in classes=.",
        )
    return numbers
