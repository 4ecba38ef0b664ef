"""A whole frame as a model's inputs, and the account of how each column is read."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from .cells import column_of
from .columns import Column, NumberColumn
from .guessing import KINDS, ColumnLearner
from .numbers import check_points
from .table import Array, Table, check_columns, listed, names_of, rows_of, shown

_MOST_LINES = 40
_MOST_CODES = 500  # flags for whole numbers that may be codes, in all


class Readings(dict[Hashable, str]):
    """For each column, how it is read or why it is left out. It prints as a line for each."""

    def __repr__(self) -> str:
        plain = [name for name, note in self.items() if note == "numbers"]
        folded = plain if len(self) > _MOST_LINES else []
        notes = {str(name): note for name, note in self.items() if name not in folded}
        width = min(max(map(len, notes), default=0), 30)
        lines = [f"{name:<{width}}  {note}" for name, note in notes.items()]
        if folded:
            lines.append(f"{listed(folded, 4)}: numbers")
        return "\n".join(lines)


@dataclass(frozen=True)
class Encoding:
    columns: tuple[Column, ...]
    chosen: tuple[tuple[Hashable, str], ...] = ()  # the user's columns=

    @classmethod
    def learn(
        cls, frame: pd.DataFrame, train: Array, chosen: Mapping[Hashable, str], targets: list[Any]
    ) -> "Encoding":
        _check_unique("X", frame)
        check_columns("X", frame, list(chosen), "Correct its name in columns=.")
        columns = []
        for name in frame.columns:
            if name in targets:
                columns.append(Column(name, "left out: it is the target"))
                continue
            learner = ColumnLearner(name, column_of("X", frame, name), train)
            categorical = isinstance(frame[name].dtype, pd.CategoricalDtype)
            columns.append(learner.column(chosen.get(name), categorical=categorical))
        numbers = [each for each in columns if isinstance(each, NumberColumn)]
        if any(each.spelling.decimal == "," for each in numbers):
            for each in numbers:
                check_points(column_of("X", frame, each.name))
        if sum(len(each.levels) for each in numbers) > _MOST_CODES:  # such as pixels or counts
            columns = [replace(c, levels=()) if isinstance(c, NumberColumn) else c for c in columns]
        encoding = cls(tuple(columns), chosen=tuple(chosen.items()))
        if not encoding.used:
            raise ValueError(
                f"X has no column to learn from. Add one, or overrule with columns=.\n"
                f"{encoding.readings}"
            )
        return encoding

    @property
    def used(self) -> tuple[Hashable, ...]:
        return tuple(each.name for each in self.columns if each.features)

    @property
    def features(self) -> tuple[str, ...]:
        return names_of([name for each in self.columns for name in each.features])

    @property
    def readings(self) -> Readings:
        return Readings({each.name: each.reading for each in self.columns})

    def table(self, name: str, frame: pd.DataFrame) -> Table:
        cure = f"Give it those of the training data: {listed(self.used)}."
        check_columns(name, frame, self.used, cure)
        _check_unique(name, frame[list(self.used)])
        if not len(frame):
            raise ValueError(f"{name} is empty: it has no rows. Give it some data.")
        blocks: list[Array] = []
        for column in self.columns:
            if column.features:
                blocks += column.encode(column_of(name, frame, column.name))
        shaped = [each.reshape(len(frame), -1) for each in blocks]
        values = np.concatenate(shaped, 1, dtype=np.float32)
        table = Table(name, values, rows_of(frame), self.features)
        table.check_finite()
        return table

    def in_units(self, batch: Tensor) -> Tensor:
        """Undo the standard scores of numbers, for the views' axes."""
        batch, place = batch.cpu().double().clone(), 0
        for column in self.columns:
            if isinstance(column, NumberColumn):
                batch[..., place] = batch[..., place] * column.spread + column.mean
            place += len(column.features)
        return batch


def kinds_in(columns: Any) -> dict[Hashable, str]:
    """The user's ``columns=``, checked."""
    if not isinstance(columns, Mapping | None):
        raise TypeError(
            f"columns is a {type(columns).__name__}. Give a kind for each column to overrule, "
            "such as {'zip': 'category', 'notes': 'drop'}."
        )
    for name, kind in (columns or {}).items():
        if kind not in KINDS:
            raise ValueError(f"columns has {kind!r} for {shown(name)}. Use one of {listed(KINDS)}.")
    return dict(columns or {})


def _check_unique(name: str, frame: pd.DataFrame) -> None:
    if len(twice := frame.columns[frame.columns.duplicated()]):
        raise ValueError(f"{name} has two columns named {shown(twice[0])}. Rename or drop one.")
