"""One column's cells, and what people write in a cell that has no value."""

import re
import unicodedata
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd

from .table import Array, Table, rows_of, shown

_NO_VALUE = re.compile(
    r"[-–—?.*_ ]*|#[\w/¡¿ ]+[!?]|#n/[adv]|#nv|#+|err:\d+|n[./]?[ad]\.?|\\n|<na>"
    r"|na[nt]|null|none|nil|missing|unknown|tbd|not available",
    re.IGNORECASE,
)
# Invisible signs go, and full-width ones narrow. NFKC would also make 102 of "10²".
_SIGNS: dict[int, int | None] = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\0"))
_SIGNS |= {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}


def column_of(name: str, frame: pd.DataFrame, column: Hashable) -> Table:
    return Table(name, frame[column].to_numpy(), rows_of(frame), (column,))


def tidy(text: str) -> str:
    """Strip invisible characters, spare spaces, and the marks that make a spreadsheet cell text."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_SIGNS).split())
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text.removeprefix("'")


def means_no_value(cell: Any) -> bool:
    """Whether it is text such as "n/a", "?" or "#DIV/0!", which stands for a missing value."""
    return isinstance(cell, str) and _NO_VALUE.fullmatch(tidy(cell)) is not None


class Distinct:
    """A column's different values, so that each is worked on once."""

    def __init__(self, cells: Table) -> None:
        try:
            self.codes, values = pd.factorize(cells.values)
        except TypeError:
            nested = np.array([not pd.api.types.is_hashable(each) for each in cells.values])
            what = f"a {type(cells.values[nested][0]).__name__}"
            cells.refuse(nested, what, "Give each of its values a column, or drop that column.")
        self.values: list[Any] = list(pd.Index(values, dtype=values.dtype, tupleize_cols=False))
        self.counts: Array = np.bincount(self.codes[self.codes >= 0], minlength=len(values))

    def each(self, function: Callable[[Any], Any], dtype: Any = bool) -> Array:
        return np.array([function(value) for value in self.values], dtype)

    def to_rows(self, results: Array, missing: Any) -> Array:
        """From a result for each value to one for each row."""
        return np.append(results, np.array([missing], results.dtype))[self.codes]

    def mostly(self, fits: Array) -> bool:
        """Whether most rows or most values fit: "not measured" may fill most rows of numbers."""
        counted = ~self.each(means_no_value)
        by_rows = 2 * self.counts[fits].sum() >= self.counts[counted].sum()
        return bool(fits.any() and (by_rows or fits.sum() >= max(5, counted.sum() / 2)))


def first_of(cells: Table, chosen: Array) -> str:
    return shown(cells.values[chosen][0])[:40]


def overrule(cells: Table, kind: str) -> str:
    """The argument that has this column read as ``kind``."""
    assert cells.columns
    return f"columns={{{shown(cells.columns[0])}: {kind!r}}}"
