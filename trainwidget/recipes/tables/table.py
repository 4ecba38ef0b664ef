"""``Table``: any frame, array or list as a NumPy array whose errors name the row and column."""

import difflib
import inspect
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, NoReturn

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_BY_POSITION = "(position)"  # names an index that the user's data did not have
_TEXT_CURE = "Drop that column, or turn it into numbers."
_UNSPLIT = "Its columns seem to be one: was the file read with the right sep=?"


def warn(text: str) -> None:
    """Warn at the user's own line, however deep the call."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("trainwidget."):
        level, frame = level + 1, frame.f_back
    warnings.warn(text, stacklevel=level)


def shown(label: Any) -> str:
    """A row's, a column's or a class's label as its user wrote it."""
    if isinstance(label, pd.Timestamp):
        return str(label.date() if label == label.normalize() else label)
    plain = label.item() if isinstance(label, np.generic) else label
    return repr(str(plain)) if isinstance(plain, str) else str(plain)


def listed(labels: "Sequence[Any] | pd.Index[Any]", most: int = 8) -> str:
    rest = f" and {len(labels) - most:,} more" if len(labels) > most else ""
    return ", ".join(map(shown, labels[:most])) + rest


@dataclass(frozen=True)
class Table:
    """Values with a row for each sample, and the labels that pandas had for them."""

    name: str
    values: Array
    rows: "pd.Index[Any] | None" = None
    columns: tuple[Hashable, ...] | None = None

    def refuse(self, wrong: Array, what: str, cure: str) -> NoReturn:
        raise ValueError(self.complaint(wrong, what, cure))

    def complaint(self, wrong: Array, what: str, cure: str) -> str:
        """The text of an error or a warning, which names the first cell that is ``wrong``."""
        row, *rest = np.unravel_index(int(np.argmax(wrong)), wrong.shape)
        place = f"row {shown(row if self.rows is None else self.rows[int(row)])}"
        if self.columns is not None:
            place += f", column {shown(self.columns[rest[0] if rest else 0])}"
        elif len(rest) == 1:
            place += f", column {rest[0]}"
        elif rest:
            place += f", position {tuple(map(int, rest))}"
        more = f" (and {count - 1:,} more)" if (count := int(wrong.sum())) > 1 else ""
        return f"{self.name} has {what} in {place}{more}. {cure}"

    def check_finite(self, cure: str | None = "Fill it in, or drop the row.") -> None:
        """Raise at an infinite value, and at a missing one unless ``cure`` is None."""
        if self.values.dtype.kind != "f" or np.isfinite(self.values).all():
            return
        if (infinite := np.isinf(self.values)).any():
            self.refuse(infinite, "an infinite value", "Replace it, or drop the row.")
        if cure:
            self.refuse(np.isnan(self.values), "a missing value", cure)

    def tensor(self, dtype: torch.dtype) -> Tensor:
        if self.values.dtype.kind == "f" and self.values.size:
            largest = torch.finfo(dtype).max if dtype.is_floating_point else np.inf
            if float(max(self.values.max(), -self.values.min())) > largest:
                self.refuse(abs(self.values) > largest, f"a value beyond {dtype}", "Scale it down.")
        native = self.values.dtype.newbyteorder("=")
        return torch.from_numpy(np.array(self.values, native, order="C")).to(dtype)


def as_pandas(data: Any) -> Any:
    """Convert any library's frame or series, a dict or a list of dicts. Other data is unchanged."""
    if isinstance(data, pd.DataFrame | pd.Series | pd.Index):
        return data
    if isinstance(data, Mapping):
        columns = any(pd.api.types.is_list_like(each) for each in data.values())
        return unlabelled(pd.DataFrame(dict(data) if columns else [data]))
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        return unlabelled(pd.DataFrame(data))
    found = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.DataFrame):
        return unlabelled(pd.DataFrame({name: _series(found[name]) for name in found.columns}))
    if isinstance(found, nw.Series) and found.dtype != nw.Array:
        return unlabelled(_series(found))
    return data


def _series(column: "nw.Series[Any]") -> "pd.Series[Any]":
    """Convert a column through NumPy, since ``to_pandas`` needs pyarrow."""
    kind, name = column.dtype, column.name or None
    if kind in (nw.Categorical, nw.Enum):
        return pd.Series(
            pd.Categorical(column.to_list(), getattr(kind, "categories", None)), name=name
        )
    beyond_numpy = getattr(kind, "time_zone", None) or kind in (nw.Int128, nw.UInt128)
    cells = column.to_list() if beyond_numpy or kind.is_nested() else column.to_numpy()
    return pd.Series(cells, name=name)


def unlabelled(data: Any) -> Any:
    """Mark the index as ours, so that nothing takes it for the user's labels or times."""
    return data.set_axis(pd.RangeIndex(len(data), name=_BY_POSITION))


def rows_of(data: "pd.DataFrame | pd.Series[Any]") -> "pd.Index[Any] | None":
    """The labels that the user's rows have."""
    return None if data.index.name == _BY_POSITION else data.index


def raw_table(name: str, data: Any) -> Table:
    """``data`` as a table, with its cells unconverted."""
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame):
        return Table(name, data.to_numpy(), rows_of(data), tuple(data.columns))
    if isinstance(data, pd.Series):
        columns = None if data.name is None else (data.name,)
        return Table(name, data.to_numpy(), rows_of(data), columns)
    if isinstance(data, list | tuple) and data and isinstance(data[0], Tensor):
        data = [each.detach().cpu().numpy() for each in data]
    if isinstance(data, Tensor):
        data = data.detach().cpu()
        data = data.float() if data.dtype == torch.bfloat16 else data
    try:
        values = np.asarray(data)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Pad or cut them to one.") from None
    if values.ndim == 0:
        raise TypeError(
            f"{name} is a {type(data).__name__}. Give an array, a tensor, a list or a frame, "
            "with a row for each sample. For a Dataset or a DataLoader, use tw.Trainer."
        )
    if values.dtype.kind in "US" and isinstance(data, list | tuple):
        values = np.asarray(data, object)  # NumPy made text of the numbers beside the text
    if np.ma.is_masked(data):
        values = np.where(np.ma.getmaskarray(data), np.nan, values)
    return Table(name, values)


def number_table(name: str, data: Any) -> Table:
    """``data`` as a table of bools, integers or floats, with NaN for what is missing."""
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame) and data.size and data.dtypes.nunique() > 1:
        # By column, or a single bool among floats would turn every cell into an object.
        parts = [number_table(name, data.iloc[:, [i]]).values for i in range(data.shape[1])]
        return Table(name, np.hstack(parts), rows_of(data), tuple(data.columns))
    table = raw_table(name, data)
    values = table.values
    if isinstance(data, pd.DataFrame) and len(data) and not values.size:
        raise ValueError(f"{name} is empty: it has no column besides the target. {_UNSPLIT}")
    if not values.size:
        raise ValueError(f"{name} is empty: its shape is {values.shape}. Give it some data.")
    if values.dtype.kind in "biuf":
        return table
    if values.dtype.kind in "mM":
        cure = "Turn times into numbers, or make a series' times its index with set_index."
        table.refuse(np.ones(values.shape, bool), "a time", cure)
    absent = np.asarray(pd.isna(values))
    is_number = np.frompyfunc(lambda cell: isinstance(cell, Real | Decimal | np.bool_), 1, 1)
    if (wrong := ~(is_number(values).astype(bool) | absent)).any():
        first = values[wrong][0]
        kind = "text" if isinstance(first, str | bytes) else f"a {type(first).__name__}"
        unsplit = table.columns and any(sign in str(table.columns[0]) for sign in ";\t|")
        table.refuse(wrong, f"{kind}, {shown(first)[:40]},", _UNSPLIT if unsplit else _TEXT_CURE)
    return Table(name, np.where(absent, np.nan, values).astype(float), table.rows, table.columns)


def in_order(name: str, data: Any, columns: tuple[Hashable, ...] | None) -> Any:
    """A frame's ``columns`` alone, in that order. Other data goes by position."""
    data = as_pandas(data)
    if columns is None or not isinstance(data, pd.DataFrame) or tuple(data.columns) == columns:
        return data
    check_columns(name, data, columns, f"Give it those of the training data: {listed(columns)}.")
    return data[list(columns)]


def check_columns(name: str, frame: pd.DataFrame, columns: Sequence[Hashable], cure: str) -> None:
    if not (absent := [each for each in columns if each not in frame.columns]):
        return
    others = {str(each).strip().lower(): each for each in frame.columns if each not in columns}
    if near := difflib.get_close_matches(str(absent[0]).strip().lower(), others, 1, 0.8):
        cure = f"Is it {shown(others[near[0]])}? {cure}"
    if frame.shape[1] == 1 and str(absent[0]) in str(frame.columns[0]) and not near:
        cure = _UNSPLIT
    raise ValueError(f"{name} lacks the column {listed(absent)}. {cure}")


def check_paired(X: Table, y: Table) -> None:
    if len(X.values) != len(y.values):
        raise ValueError(
            f"{X.name} has {len(X.values):,} rows and {y.name} has {len(y.values):,}. "
            "Give each one row for each sample."
        )
    if X.rows is None or y.rows is None or X.rows.equals(y.rows):
        return
    if X.rows.is_unique and X.rows.nlevels == y.rows.nlevels and X.rows.isin(y.rows).all():
        raise ValueError(
            f"{X.name} and {y.name} have the same index in different orders. Give y.loc[X.index] "
            "to pair the rows by label, or y.to_numpy() to pair them by position."
        )


def names_of(columns: Sequence[Hashable] | None) -> tuple[str, ...]:
    return tuple(map(str, columns or ()))
