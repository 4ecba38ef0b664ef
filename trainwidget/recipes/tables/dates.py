"""Dates as people write them. The column settles whether the day or the month comes first."""

import re
from datetime import date, timezone
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .cells import Distinct, first_of, means_no_value, tidy
from .table import Array, Table

ORDERS = ("day first", "month first", "year first")
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_YEAR, _TWELVE = r"[12]\d\d\d", r"(?:0[1-9]|1[0-2])"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_TIME = r"(?P<time>(?:,? |T| at )\d\d?(?::\d\d| ?[ap]m).*)?"
_IN_SOME_ORDER = re.compile(
    rf"{_WEEKDAY}(\d\d?)(?:[-/]|\. ?)(\d\d?)(?:[-/]|\. ?)(\d{{4}}|\d\d){_TIME}", re.IGNORECASE
)
_PLAIN_FORMS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",  # 2024-01-31
    rf"(?:19|20)\d\d{_TWELVE}(?:0[1-9]|[12]\d|3[01])",  # 20240131
    rf"{_DAY}[- /]?{_MONTH},?[- /]?(?:{_YEAR}|\d\d)",  # 31 Jan 2024
    rf"{_MONTH}[- /]{_DAY},?[- /](?:{_YEAR}|\d\d)",  # January 31, 2024
    rf"{_YEAR}[- /]{_MONTH}(?:[- /]\d\d?)?",  # 2024-Jan-31
    rf"{_MONTH},?[- /]{_YEAR}|{_YEAR}[-/]{_TWELVE}|(?:{_TWELVE}|[1-9])/{_YEAR}",  # months
    rf"{_YEAR}-?Q[1-4]",
)
_PLAIN = re.compile(rf"{_WEEKDAY}(?:{'|'.join(_PLAIN_FORMS)}){_TIME}", re.IGNORECASE)
_ZONE = re.compile(r"(:\d\d[\d.,]*(?: ?[apAP][mM])?) ?(?:Z|UTC|GMT|[-+]\d\d:?(?:\d\d)?)$")


class Dates(NamedTuple):
    times: pd.DatetimeIndex  # in UTC if they had a zone, with NaT for gaps and for strays
    strays: Array  # for each row, whether it holds something else than a date or a gap
    order: str  # one of ORDERS, or empty if no cell had need of one
    clock: pd.DatetimeIndex  # what a clock in the zone showed, or with no zone what is written
    zone: str  # the one that was asked for, or else the only one that the cells have


class AmbiguousDates(ValueError):
    """No cell shows which comes first. The caller adds the cure to the message."""


def _text(cell: Any) -> str:
    if isinstance(cell, pd.Period):
        cell = cell.to_timestamp()
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = cell.isoformat() if isinstance(cell, date) else tidy(str(cell))
    return re.sub(r"(UTC|GMT)(?=[-+])", "", text)  # or the parser turns the offset round


def _is_date(cell: Any) -> bool:
    text = _text(cell)
    return bool(_PLAIN.fullmatch(text) or _IN_SOME_ORDER.fullmatch(text))


def holds_dates(cells: Table) -> bool:
    """Whether most cells are dates. Numbers count only if all are dates such as 20240131."""
    if (kind := cells.values.dtype.kind) in "Mmb":
        return kind == "M"
    if kind in "iuf":
        given = cells.values[~np.isnan(cells.values)]
        return bool(len(given)) and all(map(_is_date, given))
    distinct = Distinct(cells)
    fits = distinct.each(_is_date)
    digits = distinct.each(lambda cell: _text(cell).isdigit())
    return distinct.mostly(fits) and not (digits & ~fits).sum() > fits.sum() / 10


def read_dates(cells: Table, order: str = "", zone: str | None = None) -> Dates:
    if cells.values.dtype.kind == "M":
        times = pd.DatetimeIndex(cells.values)
        return Dates(times, np.zeros(len(times), bool), order, times, zone or "")
    distinct = Distinct(cells)
    texts = [_text(each) for each in distinct.values]
    found = [_IN_SOME_ORDER.fullmatch(each) for each in texts]
    if any(found):
        order = _infer_order(cells, distinct, found, order)
    plain = [
        _year_first(match, order) if match else text if _PLAIN.fullmatch(text) else ""
        for text, match in zip(texts, found, strict=True)
    ]
    plain.append("")  # for the gaps
    parse: Any = partial(pd.to_datetime, format="mixed", errors="coerce", utc=True)
    bare = [_ZONE.sub(r"\1", text) for text in plain]
    times = clock = parse(pd.Index(bare)).tz_localize(None)
    if (zoned := np.not_equal(bare, plain)).any():
        times = parse(pd.Index(plain))
        if zone is None:
            zone = _zone_of(distinct.values, (clock - times.tz_localize(None))[zoned].dropna())
        if zone:
            clock = clock.where(~zoned, times.tz_convert(zone).tz_localize(None))
    strays = distinct.to_rows(times.isna()[:-1] & ~distinct.each(means_no_value), False)
    return Dates(times[distinct.codes], strays, order, clock[distinct.codes], zone or "")


def zone_name(time: Any) -> str | None:
    zone = getattr(time, "tzinfo", None)
    return getattr(zone, "key", None) or getattr(zone, "zone", None)


def _zone_of(values: list[Any], offsets: pd.TimedeltaIndex) -> str:
    if len(names := set(map(zone_name, values))) == 1 and (name := names.pop()):
        return name
    return str(timezone(offsets[0].to_pytimedelta())) if offsets.nunique() == 1 else ""


def _year_first(match: re.Match[str], order: str) -> str:
    """The date in ISO order, or "" for a month over 12, which pandas would swap with the day."""
    places = {"day first": (3, 2, 1), "month first": (3, 1, 2), "year first": (1, 2, 3)}[order]
    year, month, day = (int(match[each]) for each in places)
    year += 0 if year >= 100 else 2000 if year < 69 else 1900  # as strptime does
    return f"{year:04}-{month:02}-{day:02}{match['time'] or ''}" if month <= 12 else ""


def _infer_order(
    cells: Table, distinct: Distinct, found: list[re.Match[str] | None], order: str
) -> str:
    """Which of ``ORDERS`` the cells have. Raise if they contradict each other or do not tell."""
    parts = np.array([[int(n) for n in each.group(1, 2, 3)] if each else [0] * 3 for each in found])
    first, second, third = (distinct.to_rows(each, 0) for each in parts.T)
    proofs = {
        "day first": (first > 12) & (first <= 31) & (second <= 12),
        "month first": (second > 12) & (second <= 31) & (first <= 12),
        "year first": (first > 31) & (second <= 12) & (third <= 31),
    }
    proved = [each for each, rows in proofs.items() if rows.any()]
    if "year first" in (order, *proved) and "day first" in proved and third.max() <= 31:
        proved.remove("day first")  # those were years
    usual = order or max(proved, key=lambda each: int(proofs[each].sum()), default="")
    for other in proved:
        if other != usual:
            what = f"a date with the {other}, {first_of(cells, proofs[other])},"
            cure = f"The others have the {usual}. Write them all in one way."
            cells.refuse(proofs[other], what, cure)
    if order:
        return order
    given = first > 0
    # In 24-01-31 both ends could be the year, which is seldom the one that varies more.
    short = third.max() <= 31 and second.max() <= 12
    if short and usual == "day first" and len(set(third[given])) > len(set(first[given])):
        doubt, rows = "the day or the year", given
    elif not usual:
        doubt, rows = "the day or the month", first != second if (first != second).any() else given
    else:
        return usual
    what = f"a date that could have {doubt} first, {first_of(cells, rows)},"
    raise AmbiguousDates(cells.complaint(rows, what, "No row settles it."))
