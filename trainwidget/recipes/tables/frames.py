"""Any library's frame as a pandas one, so that columns are always read by name."""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
import pandas as pd

_BY_POSITION = "(position)"  # names an index that the user's data did not have


def as_pandas(data: Any) -> Any:
    """A frame, a series, a dict of columns, a row or a list of rows. Other data stays as it is."""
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
    """Through NumPy, since ``to_pandas`` needs pyarrow."""
    kind, name = column.dtype, column.name or None
    if kind in (nw.Categorical, nw.Enum):
        return pd.Series(
            pd.Categorical(column.to_list(), getattr(kind, "categories", None)), name=name
        )
    beyond_numpy = getattr(kind, "time_zone", None) or kind in (nw.Int128, nw.UInt128)
    cells = column.to_list() if beyond_numpy or kind.is_nested() else column.to_numpy()
    return pd.Series(cells, name=name)


def unlabelled(data: Any) -> Any:
    return data.set_axis(pd.RangeIndex(len(data), name=_BY_POSITION))


def rows_of(data: "pd.DataFrame | pd.Series[Any]") -> "pd.Index[Any] | None":
    """The labels that the user's rows have."""
    return None if data.index.name == _BY_POSITION else data.index
