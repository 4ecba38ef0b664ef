"""The user's labels, and the class numbers that stand for them."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from ..core import checks
from .tables.cells import tidy
from .tables.table import Array, Table, in_order, listed, raw_table, shown, unlabelled, warn

_MOST_FRACTIONS = 20  # half-star ratings are classes, and measurements are not
_MOST_RARE = 50  # labels that are checked for a slip
_SIGNS = ".,;:!?*_\"'"


def _is_several(cell: Any) -> bool:
    """Whether the cell holds several labels. A tuple does not count: it may be one label."""
    return isinstance(cell, list | set) or (isinstance(cell, np.ndarray) and cell.ndim == 1)


def _is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


def label_table(name: str, y: Any) -> Table:
    """For each row a label, a list of labels, or a 0 or 1 for each class."""
    if isinstance(y, list) and y and all(map(_is_several, y)):
        y = _from_rows(y)
    table = raw_table(name, y)
    if table.values.shape[1:] == (1,):
        table = replace(table, values=table.values[:, 0])
    absent = np.asarray(pd.isna(table.values))
    if table.values.dtype.kind in "OU" and name != "classes":  # a blank cell is no class
        absent = absent | np.vectorize(_is_blank, [bool])(table.values)
    if absent.any():
        table.refuse(absent, "a missing label", "Fill it in, or drop the row.")
    if _holds_lists(table):
        if (lone := np.array([not _is_several(each) for each in table.values])).any():
            table.refuse(lone, "a label that is in no list", "Give every row a list.")
        if not isinstance(rows := _from_rows(list(table.values)), pd.Series):
            table = label_table(name, np.array(rows))
    elif table.values.ndim > 1:
        cure = "Give one label for each sample, or a 0 or 1 for each class."
        if table.values.ndim > 2:
            raise ValueError(f"{name} has shape {table.values.shape}. {cure}")
        if (wrong := (table.values != 0) & (table.values != 1)).any():
            what = f"shape {table.values.shape}, and {shown(table.values[wrong][0])}"
            table.refuse(wrong, what, cure)
    return table


def _from_rows(rows: list[Any]) -> Any:
    """Rows of one length are a matrix, if they are single labels or only 0 and 1."""
    regular = len(set(map(len, rows))) == 1 and not any(isinstance(each, set) for each in rows)
    matrix = regular and (len(rows[0]) == 1 or np.isin(np.array(rows, object), (0, 1)).all())
    return rows if matrix else unlabelled(pd.Series(rows, dtype=object))


def _holds_lists(table: Table) -> bool:
    values = table.values
    return values.ndim == 1 and values.dtype == object and any(map(_is_several, values))


def _flattened(table: Table) -> Table:
    """Every label of every list, each with its row."""
    rows = pd.RangeIndex(len(table.values)) if table.rows is None else table.rows
    labels = pd.Series([label for row in table.values for label in row]).to_numpy()
    return replace(table, values=labels, rows=rows.repeat([len(row) for row in table.values]))


@dataclass(frozen=True)
class Labels:
    """Converts labels to class numbers and back. The names of the fields are stored."""

    classes: Array  # in the order of the model's outputs
    form: Literal["logits", "one logit", "flags", "lists"]  # the last two for several a row
    columns: tuple[Hashable, ...] | None = None  # of the flags

    @classmethod
    def of(cls, table: Table, y: Any, given: Any, earlier: Array | None) -> "Labels":
        if table.values.ndim == 2:
            return cls._of_flags(table, given, earlier)
        lists = _holds_lists(table)
        table = _flattened(table) if lists else table
        if given is None and earlier is not None:
            given = earlier if (_places(pd.unique(table.values), earlier) >= 0).all() else None
        return cls(_classes_of(table, y, given), "lists" if lists else "logits")

    @classmethod
    def _of_flags(cls, table: Table, given: Any, earlier: Array | None) -> "Labels":
        count, columns = table.values.shape[1], table.columns
        if (table.values.sum(1) == 1).all():
            raise ValueError(
                f"y has shape {table.values.shape}, with one 1 in every row. Give one label for "
                "each sample: for one-hot rows that is y.argmax(1), or a frame's y.idxmax(axis=1)."
            )
        if columns and given is None:
            given = earlier if earlier is not None and set(earlier) == set(columns) else None
        classes = pd.Series(list(columns or range(count)) if given is None else given).to_numpy()
        if len(classes) != count:
            raise ValueError(
                f"classes has {len(classes)} labels. Give one for each of y's {count}."
            )
        by_name = columns and set(columns) == set(classes)
        return cls(classes, "flags", tuple(classes.tolist()) if by_name else columns)

    @property
    def several(self) -> bool:
        return self.form in ("flags", "lists")

    def table(self, name: str, y: Any) -> Table:
        return label_table(name, in_order(name, y, self.columns))

    def numbers(self, table: Table) -> Array:
        """A class number for each row, or with several labels a flag for each row and class."""
        count, values = len(self.classes), table.values
        if self.form == "lists" and _holds_lists(table):
            flags = np.zeros((len(values), count), bool)
            rows = np.arange(len(values)).repeat([len(row) for row in values])
            flags[rows, _class_numbers(_flattened(table), self.classes)] = True
            return flags
        if self.several and values.shape[1:] == (count,):
            return values.astype(bool)
        if values.ndim > 1 or _holds_lists(table) or self.form == "flags":
            wanted = f"a 0 or 1 for each of {count} classes" if self.several else "one label"
            raise ValueError(f"{table.name} is not as in training. Give each sample {wanted}.")
        numbers = _class_numbers(table, self.classes)
        return np.eye(count, dtype=bool)[numbers] if self.several else numbers

    def groups(self, numbers: Array) -> Array:
        """Each row's stratum in the split: its class, or the rarest of its several labels."""
        if not self.several:
            return numbers
        rarity = np.where(numbers, numbers.sum(0), len(numbers) + 1)
        return np.where(numbers.any(1), rarity.argmin(1), len(self.classes))

    def targets(self, numbers: Array) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long if self.form == "logits" else torch.float32)

    def chosen(self, logits: Tensor) -> Array:
        if not self.several:
            return np.asarray(self.classes[logits.argmax(1).numpy()])
        flags: Array = (logits > 0).numpy()
        if self.form == "flags":
            return flags.astype(np.int64)
        return pd.Series([self.classes[row].tolist() for row in flags], dtype=object).to_numpy()

    def loss(self, numbers: Array, class_weight: Any) -> nn.Module:
        """The loss for this form of labels, weighted by the training rows' class ``numbers``."""
        weights = None if class_weight is None else self._weights(numbers, class_weight)
        if self.form == "logits":
            return nn.CrossEntropyLoss(weights)
        if weights is not None and self.form == "one logit":
            weights = weights[1:] / weights[0]
        return nn.BCEWithLogitsLoss(pos_weight=weights)

    def _weights(self, numbers: Array, class_weight: Any) -> Tensor:
        classes, rows = self.classes.tolist(), len(numbers)
        if isinstance(class_weight, Mapping):
            weights, places = torch.ones(len(classes)), _places(class_weight, self.classes)
            for place, (label, weight) in zip(places, class_weight.items(), strict=True):
                if place < 0:
                    raise ValueError(
                        f"class_weight has the unknown label {shown(label)}. The classes are "
                        f"{listed(classes)}."
                    )
                weights[place] = checks.amount(f"class_weight[{shown(label)}]", weight, zero=False)
            return weights
        if not isinstance(class_weight, str) or class_weight != "balanced":
            raise ValueError(
                f'class_weight={class_weight!r} is not known. Give "balanced", or a dict from '
                "label to weight."
            )
        if self.several:  # each label's rows against the rest
            counts = numbers.sum(0)
            return torch.tensor((rows - counts).clip(1) / counts.clip(1))
        counts = np.bincount(numbers, minlength=len(classes))
        return torch.tensor(rows / (np.count_nonzero(counts) * counts.clip(1)))


def _classes_of(table: Table, y: Any, given: Any) -> Array:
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
    if given is None:
        commonest = [label for label, _ in Counter(table.values.tolist()).most_common()]
        spellings = {_key(label): label for label in reversed(commonest)}
        classes = classes[[spellings.get(_key(each), each) == each for each in classes.tolist()]]
        _warn_of_misspellings(table, classes)
    if len(classes) < 2:
        raise ValueError(f"y has only the label {listed(list(classes))}. Give two classes or more.")
    return classes


def _warn_of_misspellings(table: Table, classes: Array) -> None:
    """Warn of a rare label that is a common one with a stray sign, or with one letter wrong."""
    counts = Counter(map(_key, table.values.tolist()))
    labels = {_key(each): each for each in classes.tolist() if isinstance(each, str)}
    for key in sorted(labels, key=counts.__getitem__)[:_MOST_RARE]:
        common = [each for each in labels if counts[each] >= 5 * counts[key]]
        near = [each for each in common if each.strip(_SIGNS) == key.strip(_SIGNS)]
        if counts[key] <= 2 and key.isalpha():
            alike = (each for each in common if abs(len(each) - len(key)) <= 1)
            near += difflib.get_close_matches(key, alike, 1, 0.75)
        if near:
            rows = np.array([_key(each) == key for each in table.values.tolist()])
            cure = f"Is it {shown(labels[near[0]])}? Correct it, or list the classes in classes=."
            warn(table.complaint(rows, f"the rare label {shown(labels[key])}", cure))


def _key(label: Any) -> Any:
    """The same for labels that differ only in case, spaces or Unicode form, and for 1 and "1"."""
    if not isinstance(label, str | int):
        return label
    return tidy(unicodedata.normalize("NFKC", str(label)).casefold()).replace(" ", "")


def _places(labels: Iterable[Any], classes: Array) -> Array:
    """Each label's class number, or -1. An exact match wins: "a" and "A" may be two classes."""
    exact = {label: place for place, label in enumerate(classes.tolist())}
    alike = {_key(label): place for label, place in exact.items()}
    labels = labels.tolist() if isinstance(labels, np.ndarray) else labels
    return np.array([exact.get(each, alike.get(_key(each), -1)) for each in labels], np.int64)


def _class_numbers(table: Table, classes: Array) -> Array:
    codes, labels = pd.factorize(table.values)
    numbers = _places(labels, classes)[codes]
    if (unknown := numbers < 0).any():
        table.refuse(
            unknown,
            f"the unknown label {shown(table.values[unknown][0])}",
            f"The classes are {listed(list(classes))}. Correct it, or list them all in classes=.",
        )
    return numbers
