"""The target: taken out of a frame by name, and read as numbers."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from .cells import column_of, first_of, means_no_value, tidy
from .numbers import Spelling, check_points, holds_numbers, read_numbers
from .table import Array, Table, as_pandas, check_columns, listed, raw_table, warn

Target = Hashable | list[Hashable]


def target_in(X: Any, y: Any) -> Target | None:
    """``y``, if it names a column or several and is not the values themselves."""
    if not isinstance(X, pd.DataFrame):
        if isinstance(y, str):
            raise TypeError(f"y={y!r} names a column, but X is not a frame. Give y's values.")
        return None
    if isinstance(y, list):
        names = 0 < len(y) != len(X) and all(map(pd.api.types.is_hashable, y))
        few = len(y) < X.shape[1] and all(isinstance(each, str) for each in y)
        return y if names and (few or all(each in X.columns for each in y)) else None
    if isinstance(y, tuple):
        return y if len(y) == X.columns.nlevels > 1 and y in X.columns else None
    return y if isinstance(y, str | int | np.integer) else None


def copies_in(X: Any, y: Any) -> list[Hashable]:
    """The columns of ``X`` that ``y`` was taken from, perhaps without their names."""
    if isinstance(X, pd.DataFrame) and isinstance(y, pd.DataFrame):
        shared = ((name, cells) for name, cells in X.items() if name in y.columns)
        return [name for name, cells in shared if _are_equal(cells.to_numpy(), y[name].to_numpy())]
    with suppress(TypeError, ValueError):  # it is reported when they are read
        target = raw_table("y", y).values.squeeze()
        if isinstance(X, pd.DataFrame):
            return [name for name, cells in X.items() if _are_equal(cells.to_numpy(), target)]
        if target.ndim == 1 and (values := raw_table("X", X).values).ndim == 2:
            return [place for place, cells in enumerate(values.T) if _are_equal(cells, target)]
    return []


def _are_equal(one: Array, other: Array) -> bool:
    if one.dtype.kind == other.dtype.kind == "f" and one.dtype != other.dtype:
        one, other = one.astype(np.float32), other.astype(np.float32)  # as y.float() made it
    with suppress(TypeError):  # pandas' NA is neither equal nor unequal
        return np.array_equal(one[:8], other[:8]) and np.array_equal(one, other)
    return False


def take_target(
    name: str, frame: pd.DataFrame, target: Target, *, numbers: bool
) -> tuple[Any, Any]:
    """X and y. A row without its target is left out, with a warning."""
    names = target if isinstance(target, list) else [target]
    check_columns(name, frame, names, f"Name the target among {listed(frame.columns)}.")
    if frame[names].shape[1] > len(set(names)):
        raise ValueError(f"{name} has the target {listed(names)} twice. Rename or drop one.")
    kept = np.ones(len(frame), bool)
    for each in names:
        cells = column_of(name, frame, each)
        gaps = pd.isna(cells.values)
        if cells.values.dtype.kind == "O":  # "none" and "unknown" are fine labels
            gaps |= np.array([_is_gap(cell, numbers) for cell in cells.values], bool)
        if gaps.any() and gaps.all():
            cells.refuse(gaps, "no target", "Name a column that has values.")
        if gaps.any():
            warn(cells.complaint(gaps, "no target", "Such rows are left out."))
        kept &= ~gaps
    frame = frame if kept.all() else frame[kept].infer_objects()
    return frame.drop(columns=names), frame[target]


def _is_gap(cell: Any, numbers: bool) -> bool:
    return means_no_value(cell) and (numbers or tidy(cell)[:1] in ("", "#") or cell == "?")


def with_numbers(
    name: str, data: Any, known: Sequence[Spelling] = ()
) -> tuple[Any, tuple[Spelling, ...]]:
    """``data`` with the numbers that were text parsed, and how each column spelled them."""
    data = as_pandas(data)
    if not isinstance(data, pd.DataFrame | pd.Series):
        return data, ()
    frame = data.to_frame() if isinstance(data, pd.Series) else data.copy(deep=False)
    spellings = list(known) if len(known) == frame.shape[1] else [Spelling()] * frame.shape[1]
    for place, spelling in enumerate(spellings):
        cells = raw_table(name, data if isinstance(data, pd.Series) else data.iloc[:, place])
        if _has_text(cells) and holds_numbers(cells):
            values, strays, spellings[place] = read_numbers(cells, spelling)
            if strays.any():
                cure = "Write it as the column's other numbers are, or make it a gap."
                cells.refuse(strays, f"text, {first_of(cells, strays)},", cure)
            frame.isetitem(place, values)
    if isinstance(data, pd.Series):
        return pd.Series(frame.iloc[:, 0].array, data.index, name=data.name), tuple(spellings)
    if any(each.decimal == "," for each in spellings):
        for place in range(data.shape[1]):
            check_points(raw_table(name, data.iloc[:, place]))
    return frame, tuple(spellings)


def _has_text(cells: Table) -> bool:
    return cells.values.dtype.kind == "O" and any(isinstance(each, str) for each in cells.values)
