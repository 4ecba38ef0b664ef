"""Guessing what kind of column this is, and learning its encoding.

All rows count in finding how the cells are spelled. Only the training rows give the categories, the
words, the scale, and whether the column is of any use.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...core.present.text import count_text
from ..scaling import mean_and_spread
from .cells import Distinct, first_of, means_no_value, overrule
from .columns import (
    AS_A_GAP,
    CategoryColumn,
    Column,
    DateColumn,
    NumberColumn,
    TextColumn,
    commonest,
    days_of,
    keys_of,
    words_of,
)
from .dates import ORDERS, AmbiguousDates, holds_dates, read_dates
from .numbers import Spelling, holds_numbers, read_numbers
from .table import Array, Table, listed, shown, warn

KINDS = ("number", "category", "date", "text", "drop", *ORDERS)
FEW = 20  # different values, which are categories whatever they look like
_MOST_CODES, _ROWS_A_CODE = 100, 10
_MOST_STRAYS = 10
_DECADE = 3653  # days
_MOST_FLAGS, _MOST_CELLS = 1000, 20_000_000  # for one column; the second bounds its memory
NAMES_A_ROW = re.compile(r"(?i:(^|[\W_])(id|index|key|no|nr|number|row)\W*$|^unnamed)|[a-z]I[dD]$")
_NAMES_A_TIME = re.compile(r"year|month|week|day|date|hour|time|step|\bage\b|^t$", re.IGNORECASE)


def _without_placeholders(days: Array) -> Array:
    """Drop far-off dates such as 9999-12-31, which would squeeze all others into one point."""
    different = np.unique(days)
    middle = np.median(different)
    reach = max(20 * float(np.median(abs(different - middle))), _DECADE)
    near: Array = days[abs(days - middle) <= reach]
    return near if len(np.unique(near)) > 1 else days


@dataclass(frozen=True)
class ColumnLearner:
    name: Hashable
    cells: Table
    train: Array  # for each row, whether it is trained on
    warn: Callable[[str], None] = warn

    def column(self, kind: str | None, *, categorical: bool) -> Column:
        """Learn the column as the ``kind`` that ``columns=`` gives, or guess it if that is None."""
        if kind == "drop":
            return self._left_out("as asked")
        if kind == "number":
            return self._numbers(guessed=False)
        if kind == "category":
            return self._categories(keep_case=True)
        if kind == "text":
            return self._words()
        if kind is not None:
            return self._dates(kind if kind in ORDERS else "")
        if categorical and len(Distinct(self.cells).values) <= FEW:
            return self._categories()
        if holds_dates(self.cells):
            return self._dates("")
        is_text = self.cells.values.dtype.kind == "O"
        if (is_text or not categorical) and holds_numbers(self.cells) and not self._is_padded():
            return self._numbers(guessed=True)
        return self._categories() if categorical else self._text()

    def _left_out(self, why: str) -> Column:
        return Column(self.name, f"left out: {why}")

    @property
    def _most_flags(self) -> int:
        return int(np.clip(_MOST_CELLS // len(self.train), 50, _MOST_FLAGS))

    def _is_padded(self) -> bool:
        """Whether the cells are digits with leading zeros, such as "00501", and so are codes."""
        if self.cells.values.dtype.kind != "O":
            return False
        values = Distinct(self.cells).values
        digits = all(isinstance(each, str) and each.isdigit() for each in values)
        return digits and any(re.match(r"0\d", each) for each in values)

    def _numbers(self, *, guessed: bool) -> Column:
        cells, train = self.cells, self.train
        values, strays, spelling = read_numbers(cells)
        odd = keys_of(cells)[strays] if strays.any() else np.zeros(0, object)
        if guessed and len(set(odd)) > _MOST_STRAYS and len(odd) > len(values) / 10:
            what = f"{first_of(cells, strays)} among numbers"
            cure = f"The column is left out. Clean it, or give {overrule(cells, 'category')}."
            self.warn(cells.complaint(strays, what, cure))
            return self._left_out(f"it has {what}")
        flagged = commonest(Counter(odd[train[strays]]), 2, _MOST_STRAYS)
        if guessed and flagged:  # the other strays are named when they are encoded
            rows = np.isin(keys_of(cells), flagged)
            cure = f"{AS_A_GAP} If the numbers are codes, give {overrule(cells, 'category')}."
            self.warn(cells.complaint(rows, f"{first_of(cells, rows)} among numbers", cure))
        known, gaps = values[train & ~np.isnan(values)], np.isnan(values[train])
        levels = np.unique(known)
        if len(levels) + gaps.any() < 2 and (guessed or not len(levels)):
            return self._left_out("it is constant" if len(levels) else "it is empty")
        whole = guessed and spelling == Spelling() and not (levels % 1).any()
        if whole and self._is_identifier(known, levels):
            return self._left_out("it is an identifier")
        codes = whole and 2 < len(levels) <= min(_MOST_CODES, len(known) / _ROWS_A_CODE)
        note = f"numbers in {spelling.unit}" if spelling.unit else "numbers"
        if spelling.decimal == ",":
            note += " with a decimal comma"
        return NumberColumn(
            self.name,
            note + self._gaps_text(np.isnan(values)),
            *mean_and_spread(known),
            spelling,
            bool(gaps.any()),
            tuple(levels.tolist()) if codes else (),
            flagged,
            (float(levels[0]), float(levels[-1])),
        )

    def _is_identifier(self, known: Array, levels: Array) -> bool:
        if len(levels) < len(known) or len(known) < FEW:
            return False
        if NAMES_A_ROW.search(str(self.name)):
            return True
        # Measurements that lay so close together would repeat.
        dense = len(known) >= 2 * FEW and levels[-1] - levels[0] < 2 * len(known)
        return bool(dense and not _NAMES_A_TIME.search(str(self.name)))

    def _gaps_text(self, gaps: Array) -> str:
        if not gaps.any():
            return ""
        written = [*dict.fromkeys(c for c in self.cells.values[gaps] if isinstance(c, str))]
        examples = f" ({listed(written, 3)})" if any(written) else ""
        return f"; {count_text(int(gaps.sum()), 'gap')}{examples}"

    def _dates(self, order: str) -> Column:
        cells = self.cells
        try:
            _, _, order, times, zone = read_dates(cells, order)
        except AmbiguousDates as doubt:
            cure = f"Give {overrule(cells, 'day first')}, or 'month first' or 'year first'."
            raise ValueError(f"{doubt} {cure}") from None
        days = days_of(times)
        known, gaps = days[self.train & ~np.isnan(days)], bool(np.isnan(days[self.train]).any())
        if len(np.unique(known)) + gaps < 2:
            return self._left_out("it is constant" if len(known) else "it has no dates")
        self._warn_of_short_years(times, known)
        known = _without_placeholders(known)  # they are named when they are encoded
        span, weekdays = np.ptp(known), len(np.unique(np.floor(known) % 7))
        cycles = {
            "year": span >= 365 and times[self.train].month.nunique() > 1,
            "week": weekdays > 1 and np.diff(np.unique(known)).min() < 7 <= span,
            "day": span >= 1 and np.ptp(known % 1) > 1e-6,
        }
        first, last = (shown(each.normalize()) for each in (times.min(), times.max()))
        note = f"dates{f', {order},' if order else ''} from {first} to {last}"
        return DateColumn(
            self.name,
            note + self._gaps_text(np.isnan(days)),
            *mean_and_spread(known),
            order,
            tuple(cycle for cycle, seen in cycles.items() if seen),
            gaps,
            (float(known.min()), float(known.max())),
            zone,
        )

    def _warn_of_short_years(self, times: pd.DatetimeIndex, known: Array) -> None:
        """Warn of a two-digit year in the future: up to 68 it is read as 20xx, even for a birth."""
        today = time.time() / 86400
        late = days_of(times) > np.clip(np.median(known) + _DECADE, today, today + _DECADE)
        cells = zip(times.year[late], self.cells.values[late], strict=True)
        late[late] = [f"{year:.0f}" not in str(cell) for year, cell in cells]
        if late.any():
            what = f"a year of two digits, {first_of(self.cells, late)},"
            cure = f"It is read as {times[late][0].year}. Write the years with four digits."
            self.warn(self.cells.complaint(late, what, cure))

    def _text(self) -> Column:
        keys = [key for key in keys_of(self.cells)[self.train] if not means_no_value(key)]
        different = set(keys)
        if len(different) <= FEW and not len(different) == len(keys) == self.train.sum():
            return self._categories()
        spaced = np.mean(
            [len(words_of(key)) if " " in key or not key.isascii() else 1 for key in different]
        )
        share = len(different) / len(keys)
        if (spaced >= 2 and share > 0.5) or (spaced >= 3 and share > 0.1):
            return self._words()
        if share <= 0.5:
            return self._categories()
        return self._left_out(f"it is an identifier, with {len(different):,} different values")

    def _categories(self, *, keep_case: bool = False) -> Column:
        keys = keys_of(self.cells, keep_case=keep_case)
        counts = Counter(keys[self.train])
        if len(counts) < 2:
            return self._left_out("it is constant" if any(counts) else "it is empty")
        levels = commonest(counts, 1 if len(counts) <= FEW or keep_case else 2, self._most_flags)
        named = [each for each in levels if each]
        spellings = dict(zip(keys[::-1], self.cells.values[::-1], strict=True))
        examples = listed([spellings[each] for each in named], 3)
        note = f"{len(named):,} categor{'y' if len(named) == 1 else 'ies'}"
        if 0 < len(examples) <= 50:
            note += f" ({examples})"
        if rare := len(counts.keys() - {"", *levels}):
            note += f", and {rare:,} rarer ones as one"
        if not keep_case and len(set(keys_of(self.cells, keep_case=True))) > len(set(keys)):
            note += ", whatever their case"
        return CategoryColumn(self.name, note + self._gaps_text(keys == ""), levels, keep_case)

    def _words(self) -> Column:
        keys = keys_of(self.cells)
        counts = Counter(word for key in keys[self.train] for word in words_of(key))
        # A word needs some rows before it says more about the target than about those rows.
        least = int(np.clip(self.train.sum() // 100, 2, 5))
        if not (words := commonest(counts, least, self._most_flags)):
            return self._left_out("it is text in which no word is common")
        note = f"text, by {count_text(len(words), 'common word')}{self._gaps_text(keys == '')}"
        return TextColumn(self.name, note, words)
