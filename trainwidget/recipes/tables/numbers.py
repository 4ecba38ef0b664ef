"""Numbers as people write them: "1,000.5", "1.000,5", "$12", "(3)", "40%", "7 kg", "1:30"."""

import math
import re
from dataclasses import dataclass
from datetime import time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .cells import Distinct, first_of, means_no_value, tidy
from .table import Array, Table

_MONEY = r"[A-Z]{0,2}[$¢-¥₠-₿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<money>{_MONEY})? ?(?P<inner>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,']| \d{3})*)(?P<power>[eE][-+]?\d+)?(?P<last>-?)"
    r" ?(?P<unit>[^\d\s]{0,12})"
)
_CLOCK = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?", re.IGNORECASE)
_SIGNS = str.maketrans("−–’", "--'")
_WITH_DECIMAL = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{group} ']\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})([{mark}]\d*)?"
    )
    for mark, group in (".,", ",.")
}
_FEW = 12


class _Number(NamedTuple):
    point: float  # its value if the decimal mark is a point, or NaN if it cannot be
    comma: float
    unit: str = ""

    @property
    def is_readable(self) -> bool:
        return not (math.isnan(self.point) and math.isnan(self.comma))


_NONE = _Number(math.nan, math.nan)


def _number(cell: Any) -> _Number:
    if isinstance(cell, Real | Decimal | np.bool_):
        return _Number(float(cell), float(cell))
    if isinstance(cell, timedelta):
        return _Number(hours := cell.total_seconds() / 3600, hours, "hours")
    if not isinstance(cell, str | time):
        return _NONE
    text = tidy(str(cell)).translate(_SIGNS)
    if clock := _CLOCK.fullmatch(text):
        hour = int(clock[1]) % 12 + 12 * (clock[4] in "pP") if clock[4] else int(clock[1])
        hours = hour + int(clock[2]) / 60 + float(clock[3] or 0) / 3600
        return _Number(hours, hours, "hours")
    text, owed = re.subn(r"^([^\d(]{0,4})\((.*)\)$", r"\1\2", text)  # an accountant's minus
    if not (found := _NUMBER.fullmatch(text)):
        return _NONE
    sign = -1 if owed or "-" in (found["sign"], found["inner"], found["last"]) else 1
    point, comma = (sign * _value(found["digits"], mark, found["power"] or "") for mark in ".,")
    return _Number(point, comma, (found["money"] or "") + found["unit"])


def _value(digits: str, mark: str, power: str) -> float:
    if not _WITH_DECIMAL[mark].fullmatch(digits) or digits.count(mark) > 1:
        return math.nan
    return float(re.sub(rf"[^\d{mark}]", "", digits).replace(",", ".") + power)


def is_money(unit: str) -> bool:
    return re.fullmatch(_MONEY, unit) is not None


def holds_numbers(cells: Table) -> bool:
    if cells.values.dtype.kind != "O":
        return cells.values.dtype.kind in "biufm"
    distinct = Distinct(cells)
    numbers = [_number(each) for each in distinct.values]
    words = {each.unit for each in numbers if each.unit.isalpha() and not is_money(each.unit)}
    if len(words) > 1 and len(numbers) <= _FEW:  # "1st", "2nd", "3rd"
        return False
    return distinct.mostly(np.array([each.is_readable for each in numbers], bool))


@dataclass(frozen=True)
class Spelling:
    """How a column writes its numbers. What is empty is not known yet."""

    decimal: str = ""
    unit: str = ""


class Numbers(NamedTuple):
    values: Array  # with NaN for gaps and for strays
    strays: Array  # for each row, whether it holds something else than a number or a gap
    spelling: Spelling


def read_numbers(cells: Table, known: Spelling = Spelling()) -> Numbers:
    if cells.values.dtype.kind in "biuf":
        cells.check_finite(None)
        if known.unit == "%" and (bare := abs(cells.values) > 0).any():
            cure = "The training data had percentages: write them in that way, such as '40%'."
            cells.refuse(bare, f"the bare number {first_of(cells, bare)}", cure)
        return Numbers(cells.values.astype(float), np.zeros(len(cells.values), bool), known)
    distinct = Distinct(cells)
    numbers = [_number(each) for each in distinct.values]
    points, commas = np.array([each[:2] for each in numbers], float).reshape(-1, 2).T
    units = np.array([each.unit for each in numbers], object)
    readable = ~(np.isnan(points) & np.isnan(commas))
    unit = known.unit or _usual_unit(units[readable], distinct.counts[readable])
    decimal = known.decimal or _decimal_mark(cells, distinct, points, commas, unit)
    if unit == "hours":
        _check_clocks(cells, distinct, points)
    values = commas if decimal == "," else points
    fits = (units == unit) | (values == 0) | ((units == "") & is_money(unit))
    values = np.where(fits, values, np.nan)
    strays = np.isnan(values) & ~distinct.each(means_no_value)
    read = Table(cells.name, distinct.to_rows(values, np.nan), cells.rows, cells.columns)
    read.check_finite(None)
    return Numbers(read.values, distinct.to_rows(strays, False), Spelling(decimal, unit))


def check_points(cells: Table) -> None:
    """Refuse "12.345" in a table with decimal commas: pandas has read it as a fraction."""
    values = cells.values
    if values.dtype.kind != "f" or not (rows := np.nan_to_num(values) % 1 != 0).any():
        return
    sizes = abs(values[rows])
    if ((sizes > 1) & (sizes < 1000) & (sizes == sizes.round(3))).all():
        cure = (
            "Other columns have a decimal comma. If this point marks thousands, read the file "
            'with pandas.read_csv(..., decimal=",", thousands="."). If not, convert those first.'
        )
        cells.refuse(rows, f"an ambiguous number, {first_of(cells, rows)},", cure)


def _check_clocks(cells: Table, distinct: Distinct, hours: Array) -> None:
    """Refuse 59:30 beside 1:02:03, since it is probably minutes and not hours."""
    colons = distinct.each(lambda cell: cell.count(":") if isinstance(cell, str) else 0, int)
    if (colons == 2).any() and (
        rows := distinct.to_rows((colons == 1) & (hours > 24), False)
    ).any():
        cure = "Others have hours, minutes and seconds. Write them all in that way, as in 0:59:30."
        cells.refuse(rows, f"an ambiguous time, {first_of(cells, rows)},", cure)


def _usual_unit(units: Array, counts: Array) -> str:
    """The commonest unit. A currency also wins over more frequent bare numbers."""
    ranked = [*pd.Series(units.repeat(counts)).value_counts().index, ""]
    return ranked[0] or next(filter(is_money, ranked), "")


def _decimal_mark(cells: Table, distinct: Distinct, points: Array, commas: Array, unit: str) -> str:
    only_point = distinct.counts[np.isnan(commas) & ~np.isnan(points)].sum()
    only_comma = distinct.counts[np.isnan(points) & ~np.isnan(commas)].sum()
    if only_point or only_comma:
        return "," if only_comma > only_point else "."
    if not (either := abs(points - commas) > 0).any():
        return ""
    doubtful = either & ((abs(points) > abs(commas)) | (unit in ("€", "EUR")))
    if doubtful.any() and unit not in ("$", "£"):
        rows = distinct.to_rows(doubtful, False)
        cure = (
            f"No row settles whether it is {points[doubtful][0]:g} or {commas[doubtful][0]:g}. "
            'Read the file with pandas.read_csv(..., thousands=","), or with decimal="," and '
            'thousands=".".'
        )
        cells.refuse(rows, f"an ambiguous number, {first_of(cells, rows)},", cure)
    return "."
