"""The even steps of a series' index: what is missing from it, and what comes next."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..tables.cells import first_of
from ..tables.dates import ORDERS, AmbiguousDates, holds_dates, read_dates
from ..tables.table import Array, Table, listed, raw_table, shown

_SPARSEST = 10  # steps for each row. Beyond it the times are uneven, not a series with gaps
_BY_ROW = "reset_index(drop=True) to count in rows"


@dataclass(frozen=True)
class Grid:
    """Evenly spaced ``times``, and the places in them of the rows that were given."""

    times: "pd.Index[Any]"
    step: Any
    places: Array

    def after(self, count: int) -> "pd.Index[Any]":
        return _range(self.times, self.times[-1], self.step, count + 1)[1:]


def _range(like: "pd.Index[Any]", start: Any, step: Any, count: int) -> "pd.Index[Any]":
    if isinstance(like, pd.DatetimeIndex):
        return pd.date_range(start, periods=count, freq=step, name=like.name, unit=like.unit)
    if isinstance(like, pd.PeriodIndex):
        ordinals = start.ordinal + step * np.arange(count)
        periods = pd.arrays.PeriodArray(ordinals, dtype=like.dtype)  # type: ignore[arg-type]
        return pd.Index(periods, name=like.name)
    values: Array = start + step * np.arange(count)
    return pd.Index(values, name=like.name)


def with_times(name: str, data: Any, order: str) -> tuple[Any, str]:
    """``data`` with its dates as its index, and their order (such as "day first") if text."""
    if not isinstance(data, pd.DataFrame | pd.Series) or data.empty:
        return data, order
    index = data.index
    if isinstance(data, pd.DataFrame) and index.dtype.kind in "iu":
        tables = (raw_table(name, data.iloc[:, place]) for place in range(data.shape[1]))
        dated = [each.values.dtype.kind in "OM" and holds_dates(each) for each in tables]
        if sum(dated) > 1:
            raise ValueError(
                f"{name} has dates in the columns {listed(data.columns[dated])}. Make one its "
                "index with set_index, and drop the others."
            )
        if any(dated):
            # A spreadsheet's export may end in bare separators, below and on the right.
            data = data.dropna(how="all")
            index = pd.Index(data.iloc[:, dated.index(True)])
            bare = data.isna().all().to_numpy() & data.columns.astype(str).str.match("Unnamed: ")
            data = data.iloc[:, ~(bare | dated)]
    if index.inferred_type in ("string", "categorical", "mixed"):
        cells = Table(name, index.to_numpy(), None, None if index.name is None else (index.name,))
        if holds_dates(cells):
            times, order = _times_of(cells, order)
            index = times.rename(index.name)
    return data.set_axis(index), order


def _times_of(cells: Table, order: str) -> tuple[pd.DatetimeIndex, str]:
    try:
        times, strays, order, _, zone = read_dates(cells, order)
    except AmbiguousDates as doubt:
        # 01/02 and 01/03 are months apart or days apart. A series without gaps shows which.
        even = []
        for each in ORDERS:
            with suppress(ValueError):
                times = read_dates(cells, each).times
                if len(grid_of(cells.name, times).times) == len(times):
                    even.append((times, each))
        if even and all(times.equals(even[0][0]) for times, _ in even):
            return even[0]
        cure = "Convert it with pandas.to_datetime(..., dayfirst=True or False)."
        raise ValueError(f"{doubt} {cure}") from None
    if strays.any():
        cells.refuse(
            strays, f"{first_of(cells, strays)} for a date", "Correct it, or drop the row."
        )
    return times.tz_convert(zone) if zone else times, order


def grid_of(name: str, index: "pd.Index[Any]", like: Grid | None = None) -> Grid:
    if index.dtype == object and index.inferred_type in ("date", "datetime"):
        index = pd.DatetimeIndex(index)
    if not isinstance(index, pd.PeriodIndex) and index.dtype.kind not in "iufmM":
        raise TypeError(
            f"{name} has an index that is not times or numbers: it begins with {shown(index[0])}. "
            f"Convert it with pandas.to_datetime, or use {_BY_ROW}."
        )
    _check_order(name, index)
    if isinstance(index, pd.DatetimeIndex):
        return _calendar_grid(name, index, like)
    periods = isinstance(index, pd.PeriodIndex)
    values = index.asi8 if periods else index.to_numpy()  # type: ignore[attr-defined]
    values = values.astype(np.int64) if values.dtype.kind == "u" else values
    gaps = np.diff(values)
    step = gaps.min() if len(gaps) else 1
    ratios = gaps / step if len(gaps) else np.zeros(0)
    if values.dtype.kind == "f" and len(gaps):  # such as years, rounded to a few digits
        ratios = gaps / gaps[ratios < 1.5].mean()
        step = gaps.sum() / ratios.round().sum()
    places = np.concatenate([[0], ratios.round().cumsum()]).astype(int)
    uneven = abs(ratios - ratios.round()) > (0.15 if values.dtype.kind == "f" else 1e-9)
    if uneven.any() or places[-1] >= _SPARSEST * len(index):
        raise _uneven(name, index, gaps)
    return Grid(_range(index, index[0], step, places[-1] + 1), step, places)


def _check_order(name: str, index: "pd.Index[Any]") -> None:
    if index.hasnans:
        raise ValueError(f"{name} has no time in row {index.isna().argmax()}. Drop that row.")
    if (repeated := index.duplicated()).any():
        raise ValueError(
            f"{name} repeats the time {shown(index[int(repeated.argmax())])}. Keep one row for "
            "each time, for example with groupby(level=0).mean()."
        )
    if not index.is_monotonic_increasing:
        at = int(np.argmax(index[1:] < index[:-1]))
        raise ValueError(
            f"{name} is not sorted by time: {shown(index[at + 1])} comes after "
            f"{shown(index[at])}. Sort it with sort_index(), or use {_BY_ROW}."
        )


def _uneven(name: str, index: "pd.Index[Any]", gaps: Array) -> ValueError:
    sizes, counts = np.unique(gaps, return_counts=True)
    at = int(np.argmax(gaps != sizes[counts.argmax()]))
    return ValueError(
        f"{name} is not evenly spaced: the step from {shown(index[at])} to {shown(index[at + 1])} "
        f"is not its usual one. Resample it, or use {_BY_ROW}."
    )


def _calendar_grid(name: str, index: pd.DatetimeIndex, like: Grid | None) -> Grid:
    """The calendar of ``like``, or else the sparsest one that holds every time."""
    if like and isinstance(like.times, pd.DatetimeIndex):
        if (zone := like.times.tz) is not None:
            index = index.tz_convert(zone) if index.tz else index.tz_localize(zone, "infer")
        if grid := _on_calendar(index, like.step):
            return grid
        raise ValueError(
            f"{name} does not keep the step of the training data, {like.step}. Resample it."
        )
    if index.freq or len(index) == 1:
        return Grid(index, index.freq or pd.offsets.Day(), np.arange(len(index)))
    grids = filter(None, (_on_calendar(index, step) for step in _possible_steps(index)))
    grid = min(grids, key=lambda each: len(each.times), default=None)
    if grid is None or len(grid.times) > _SPARSEST * len(index):
        raise _uneven(name, index, (index[1:] - index[:-1]).to_numpy())
    return grid


def _on_calendar(index: pd.DatetimeIndex, step: Any) -> Grid | None:
    times = pd.date_range(index[0], index[-1], freq=step, name=index.name, unit=index.unit)
    places = times.get_indexer(index)
    return Grid(times, step, places) if places.min() >= 0 else None


def _possible_steps(index: pd.DatetimeIndex) -> Iterator[Any]:
    """The frequencies to try, in order of preference."""
    offsets, wall = pd.offsets, index.tz_localize(None)
    month_gaps = np.diff(wall.year * 12 + wall.month)
    if month_gaps.min() > 0:
        months = math.gcd(*month_gaps.tolist())
        kinds = (offsets.MonthBegin, offsets.MonthEnd, offsets.BMonthBegin, offsets.BMonthEnd)
        yield from (kind(months) for kind in kinds)
        yield pd.DateOffset(months=months)
    least = (index[1:] - index[:-1]).min()
    if (index[-1] - index[0]) / least >= _SPARSEST * len(index):
        return
    days = (wall[1:] - wall[:-1]).min().days  # by the wall clock, which daylight saving moves
    if days and days % 7 == 0:
        yield offsets.Week(days // 7, weekday=index[0].weekday())
    if days:
        yield pd.DateOffset(days=days) if index.tz else offsets.Day(days)
    yield least
    if days == 1:
        yield offsets.BDay()
    if 13 <= days <= 17:
        yield from (offsets.SemiMonthBegin(), offsets.SemiMonthEnd())
    if least == pd.Timedelta(hours=1) and wall.hour.min() >= 9 and wall.hour.max() < 17:
        yield offsets.BusinessHour()
