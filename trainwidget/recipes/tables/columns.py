"""The ways in which a column becomes a model's inputs. Each is plain data, learnt from training."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .cells import Distinct, first_of, tidy
from .dates import AmbiguousDates, read_dates
from .numbers import Spelling, is_money, read_numbers
from .table import Array, Table, warn

AS_A_GAP = "That is read as a gap."
AS_THE_MEAN = "Training had none there, so it is read as the mean."
# In widths of the training range. A network goes on in a straight line, however far it is asked to.
_FAR, _TREND_GOES_ON = 1.0, 0.25


def key_of(cell: Any, *, keep_case: bool = False) -> str:
    """One text for a category however it was read: 7, 7.0 and "007", or True and "TRUE"."""
    text = tidy(str(cell))
    if whole := re.fullmatch(r"0*(\d+)(\.0)?", text):
        return whole[1]
    return text if keep_case else text.casefold()


def keys_of(cells: Table, *, keep_case: bool = False) -> Array:
    """The ``key_of`` each cell, and the empty string for a gap."""
    distinct = Distinct(cells)
    return distinct.to_rows(distinct.each(lambda c: key_of(c, keep_case=keep_case), object), "")


def words_of(key: str) -> set[str]:
    # Chinese and Japanese have no spaces, so each sign counts as a word.
    return set(re.findall(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+", key))


def commonest(counts: Counter[Any], least: int, most: int) -> tuple[Any, ...]:
    """Up to ``most`` values that occur at ``least`` so often, whatever the order of the rows."""
    ranked = sorted((-count, each) for each, count in counts.items() if count >= least)
    return tuple(sorted(each for _, each in ranked[:most]))


def _one_hot(values: Array, levels: Sequence[Any]) -> Array:
    places = pd.Index(levels, dtype=values.dtype).get_indexer(pd.Index(values, dtype=values.dtype))
    flags: Array = places[:, None] == np.arange(len(levels))
    return flags


def _report_strays(cells: Table, strays: Array, gaps: Array, kind: str) -> None:
    """Warn of cells that are not of the column's ``kind``, or raise if no cell is."""
    what = f"{first_of(cells, strays)} among {kind}"
    if gaps.all():  # so the column is written in another way, such as in pounds for kilograms
        cells.refuse(strays, what, "Write it as in the training data, or give None for a gap.")
    warn(cells.complaint(strays, what, AS_A_GAP))


def _beyond(values: Array, extent: tuple[float, ...], widths: float) -> Array:
    """How far each lies outside the extent, once that is widened. It is 0 for a gap."""
    if not extent or extent[0] == extent[1]:
        return np.zeros(len(values))
    margin = widths * (extent[1] - extent[0])
    excess: Array = np.nan_to_num(values - values.clip(extent[0] - margin, extent[1] + margin))
    return excess


@dataclass(frozen=True)
class Column:
    """A column that is left out, and the base of the others. The names of all fields are stored."""

    name: Hashable
    note: str  # how it is read, for people

    @property
    def reading(self) -> str:
        return self.note

    @property
    def features(self) -> list[str]:
        return []

    def encode(self, cells: Table) -> list[Array]:
        """Blocks of one or more features, each with a row for each cell."""
        return []


@dataclass(frozen=True)
class NumberColumn(Column):
    """A standard score, which is 0 in a gap, and flags for what the score cannot say."""

    mean: float
    spread: float
    spelling: Spelling = Spelling()  # noqa: RUF009
    gaps: bool = False
    levels: tuple[float, ...] = ()  # whole numbers that may be codes
    strays: tuple[str, ...] = ()  # such as "refused" or "<5"
    extent: tuple[float, ...] = ()  # the lowest and the highest in training

    @property
    def reading(self) -> str:
        codes = f", and {len(self.levels)} categories" if self.levels else ""
        return self.note.replace("numbers", f"numbers{codes}", 1)

    @property
    def features(self) -> list[str]:
        flags = [*(f"{each:.0f}" for each in self.levels), *self.strays]
        if self.gaps:
            flags.append("(gap)")
        return [str(self.name), *(f"{self.name}={each}" for each in flags)]

    def encode(self, cells: Table) -> list[Array]:
        values, strays, spelling = read_numbers(cells, self.spelling)
        if spelling.unit != self.spelling.unit and not is_money(spelling.unit):
            rows = ~np.isnan(values)
            cure = "The training data had bare numbers: write it in that way."
            cells.refuse(rows, f"a number with a unit, {first_of(cells, rows)},", cure)
        gaps = np.isnan(values)
        if strays.any() and (new := strays & ~np.isin(keys_of(cells), self.strays)).any():
            _report_strays(cells, new, gaps, "numbers")
        elif not self.gaps and gaps.any():
            warn(cells.complaint(gaps, "a missing value", AS_THE_MEAN))
        if (far := _beyond(values, self.extent, _FAR) != 0).any():
            cure = "Training had {:.4g} to {:.4g}, so the prediction there may be far off."
            what = f"an outlier, {first_of(cells, far)},"
            warn(cells.complaint(far, what, cure.format(*self.extent)))
        scores = np.where(gaps, 0.0, (values - self.mean) / self.spread)
        blocks = [scores, _one_hot(values, self.levels)]
        if self.strays:
            blocks.append(_one_hot(keys_of(cells), self.strays))
        return [*blocks, gaps] if self.gaps else blocks


@dataclass(frozen=True)
class CategoryColumn(Column):
    """A flag for each category. One that training lacked raises none."""

    levels: tuple[str, ...]
    keep_case: bool = False

    @property
    def features(self) -> list[str]:
        return [f"{self.name}={each or '(gap)'}" for each in self.levels]

    def encode(self, cells: Table) -> list[Array]:
        keys = keys_of(cells, keep_case=self.keep_case)
        # Keys are stored, and those of negative codes have a ".0" if a gap made them floats.
        alike = {f"{each}.0": each for each in self.levels if each.startswith("-")}
        alike |= {each.removesuffix(".0"): each for each in self.levels if each.startswith("-")}
        alike |= dict(zip(self.levels, self.levels, strict=True))
        flags = _one_hot(np.array([alike.get(each) for each in keys], object), self.levels)
        if len(keys) >= 20 and keys.astype(bool).all() and not flags.any():
            what = f"only categories that training lacked, such as {first_of(cells, keys != '')}"
            warn(cells.complaint(keys != "", f"{what},", "Is it written as it was then?"))
        return [flags]


@dataclass(frozen=True)
class TextColumn(Column):
    """Which of the commonest words a cell has, scaled so that long texts weigh no more."""

    words: tuple[str, ...]

    @property
    def features(self) -> list[str]:
        return [f"{self.name} has {each}" for each in self.words]

    def encode(self, cells: Table) -> list[Array]:
        places = {word: place for place, word in enumerate(self.words)}
        block = np.zeros((len(cells.values), len(places)), np.float32)
        for row, key in zip(block, keys_of(cells), strict=True):
            if found := [places[word] for word in words_of(key) if word in places]:
                row[found] = min(1, 2 / len(found) ** 0.5)
        return [block]


def days_of(times: pd.DatetimeIndex) -> Array:
    """Days since 1970, with NaN for gaps."""
    days: Array = (times.to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "D")
    return days


@dataclass(frozen=True)
class DateColumn(Column):
    """A standard score of the time, and its place in those ``cycles`` that training went round."""

    mean: float  # in days
    spread: float
    order: str
    cycles: tuple[str, ...]  # of "year", "week" and "day"
    gaps: bool
    extent: tuple[float, ...] = ()
    zone: str = "UTC"  # whose clock counts, as in version 1. If empty, each cell's own

    @property
    def features(self) -> list[str]:
        counts = {cycle: 7 if cycle == "week" else 4 for cycle in self.cycles}
        places = [f"{self.name} in the {c}, {i + 1}" for c, n in counts.items() for i in range(n)]
        gap = [f"{self.name}=(gap)"] if self.gaps else []
        return [str(self.name), *places, *gap]

    def encode(self, cells: Table) -> list[Array]:
        try:
            _, strays, _, times, _ = read_dates(cells, self.order, self.zone)
        except AmbiguousDates as doubt:
            raise ValueError(f"{doubt} Convert the column with pandas.to_datetime.") from None
        if strays.any():
            _report_strays(cells, strays, np.asarray(times.isna()), "dates")
        days = days_of(times)
        if (far := _beyond(days, self.extent, _FAR) != 0).any():
            cure = "It is read as lying just outside them."
            what = f"a date far from those of training, {first_of(cells, far)},"
            warn(cells.complaint(far, what, cure))
        held = days - _beyond(days, self.extent, _TREND_GOES_ON)
        blocks = [(held - self.mean) / self.spread]
        for cycle in self.cycles:
            if cycle == "week":
                blocks.append(_one_hot(np.floor(days) % 7, range(7)))
            else:
                turns = days[:, None] / (365.2425 if cycle == "year" else 1) * [1, 2]
                blocks += [np.sin(2 * np.pi * turns), np.cos(2 * np.pi * turns)]
        if self.gaps:
            blocks.append(np.isnan(days))
        return [np.nan_to_num(each) for each in blocks]
