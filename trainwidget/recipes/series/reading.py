"""A series as an even table of times and channels, with its gaps refused or filled."""

import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ..continuing import as_before
from ..tables.dates import holds_dates
from ..tables.numbers import Spelling
from ..tables.table import Array, Table, as_pandas, in_order, listed, number_table, shown, warn
from ..tables.targets import with_numbers
from .times import Grid, grid_of, with_times

_FILL = 'Give missing="interpolate" to fill gaps with straight lines.'
_SERIALS = (1e4, 8e4), (1e8, 4e9), (1e11, 4e12)  # a spreadsheet's days, and Unix time in s and ms
_NAMES_A_DATE = re.compile("date|time|year|month|week|day", re.IGNORECASE)


@dataclass(frozen=True)
class TimeSeries:
    name: str
    values: Array  # (time, channels), in float64
    observed: Array  # for each time, whether no channel was filled in
    columns: tuple[Hashable, ...] | None
    grid: Grid | None  # if it came from pandas
    flat: bool  # it came as one column, without a second axis
    spellings: tuple[Spelling, ...]  # of each column's numbers
    order: str  # of its dates, if they were text

    def __len__(self) -> int:
        return len(self.values)

    @property
    def labels(self) -> list[Hashable]:
        """The name of each channel, or else its number."""
        return list(self.columns or range(self.values.shape[1]))

    def rows(self, start: int, stop: int | None = None) -> "TimeSeries":
        part = slice(start, stop)
        return replace(self, values=self.values[part], observed=self.observed[part], grid=None)

    def last(self, count: int) -> "TimeSeries":
        """The last ``count`` rows and the last time, which is all that a forecast needs."""
        grid = Grid(self.grid.times[-1:], self.grid.step, np.zeros(1, int)) if self.grid else None
        return replace(self.rows(-count), grid=grid)

    def overlaps(self, other: "TimeSeries") -> bool:
        """Whether they share a time. Row numbers do not count: they start again in every frame."""
        if not (self.grid and other.grid) or self.grid.times.dtype.kind in "iuf":
            return False
        return bool(other.grid.times.isin(self.grid.times).any())


def series_of(
    name: str,
    data: Any,
    missing: str,
    like: TimeSeries | None = None,
    earlier: Sequence[Hashable] | None = None,
) -> TimeSeries:
    """Read ``data``, in the form of the training series if that is given as ``like``.

    ``earlier`` is the order of the columns that a model which is trained further knows.
    """
    data, order = with_times(name, as_pandas(data), "" if like is None else like.order)
    data = as_before(data, earlier) if like is None else in_order(name, data, like.columns)
    data, spellings = with_numbers(name, data, () if like is None else like.spellings)
    table = number_table(name, data)
    if table.values.ndim > 2:
        raise ValueError(
            f"{name} has shape {table.values.shape}. Give (time,) or (time, channels)."
        )
    grid = None if table.rows is None else grid_of(name, table.rows, like.grid if like else None)
    table.check_finite(_FILL if missing == "error" else None)
    values = table.values.astype(float).reshape(len(table.values), -1)
    if like is not None and values.shape[1] != like.values.shape[1]:
        raise ValueError(
            f"{name} has shape {table.values.shape}. Give it the channels of the training data, "
            f"(time, {like.values.shape[1]})."
        )
    if grid and len(grid.times) > len(values):
        if missing == "error":
            absent = np.setdiff1d(np.arange(len(grid.times)), grid.places)
            raise ValueError(
                f"{name} has a gap: no row for {listed(grid.times[absent], 3)}. {_FILL}"
            )
        given, values = values, np.full((len(grid.times), values.shape[1]), np.nan)
        values[grid.places] = given
    known = ~np.isnan(values)
    for channel in np.flatnonzero(~known.all(0)):
        if not len(rows := np.flatnonzero(known[:, channel])):
            label = table.columns[channel] if table.columns else channel
            raise ValueError(f"{name} has no values in column {shown(label)}. Drop that column.")
        values[:, channel] = np.interp(np.arange(len(values)), rows, values[rows, channel])
    start = known.argmax(0).max()  # before it, some channel had not begun
    flat = table.values.ndim == 1
    observed = known.all(1)[start:]
    return TimeSeries(name, values[start:], observed, table.columns, grid, flat, spellings, order)


def warn_of_date_channels(series: TimeSeries) -> None:
    """Warn of a channel that seems to hold dates, such as 20240131 or a spreadsheet's 45322."""
    if series.flat or (series.grid and series.grid.times.dtype.kind not in "iuf"):
        return
    for name, values in zip(series.labels, series.values.T, strict=True):
        steps = np.diff(values[series.observed])
        if not len(steps) or not ((steps > 0).all() or (steps < 0).all()):
            continue
        is_even = len(np.unique(steps.round(4))) <= len(steps) / 8 + 1
        is_serial = any(low < values.min() and values.max() < high for low, high in _SERIALS)
        is_date = holds_dates(Table(series.name, values[series.observed]))
        if is_date or (is_even and (is_serial or _NAMES_A_DATE.search(str(name)))):
            warn(
                f"{series.name} seems to have dates in column {shown(name)}, but they are numbers "
                "and are read as a channel. Convert them with pandas.to_datetime, or drop them."
            )


def target_channels(series: TimeSeries, target: Any, given: list[Hashable]) -> list[int]:
    """The channels that ``target`` names. A position counts the ``given`` columns, times too."""
    columns = series.labels
    if target is None:
        return list(range(len(columns)))
    given = given or columns
    several = isinstance(target, Iterable) and not isinstance(target, str | tuple)
    several = several or (isinstance(target, tuple) and target not in columns)
    channels = []
    for each in target if several else [target]:
        is_position = isinstance(each, Integral) and -len(given) <= int(each) < len(given)
        column = given[int(each)] if is_position and each not in columns else each
        if column not in columns:
            raise ValueError(f"target={each!r} is not a column. Use one of {listed(columns)}.")
        channels.append(columns.index(column))
    if not channels:
        raise ValueError(f"target is empty. Name one or more of {listed(columns)}.")
    return channels


def continuation(series: TimeSeries, values: Array, targets: list[int], *, flat: bool) -> Any:
    """``values``, of shape (time, targets), in the form that the series came in."""
    if series.grid is None:
        return values[:, 0] if flat else values
    index = series.grid.after(len(values))
    names = [series.columns[each] for each in targets] if series.columns else None
    if flat:
        return pd.Series(values[:, 0], index, name=names[0] if names else None)
    return pd.DataFrame(values, index, names)
