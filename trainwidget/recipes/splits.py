"""Holding samples out for validation."""

import math
import zlib
from collections.abc import Hashable, Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from .tables.columns import keys_of
from .tables.guessing import FEW, NAMES_A_ROW, ColumnLearner
from .tables.table import Array, Table, raw_table

SHARE = 0.2
_MOST_COPIES = 5  # of the average row. With more, a table of all combinations holds categories


def share_of(valid: Any) -> float | None:
    """The share to hold out, or None if ``valid`` is data."""
    if valid is None or valid is True:
        return SHARE
    if not isinstance(valid, Real):
        return None
    if not 0 <= float(valid) < 1:
        raise ValueError(f"valid={valid} is not a share. Give one below 1, such as 0.2, or data.")
    return float(valid)


def _codes(name: Hashable, cells: "pd.Series[Any]", kind: str | None) -> Array:
    """A code for each cell, equal where the model gets the same input. An id column is constant."""
    table, every = raw_table("X", cells), np.ones(len(cells), bool)
    texts = table.values.dtype == "O" and Table("X", np.array([*map(str, cells)], object))
    codes: Array = pd.factorize(keys_of(texts) if texts else cells)[0]
    unused = kind == "drop" or (codes.max() == len(codes) - 1 and NAMES_A_ROW.search(str(name)))
    if not (unused or kind) and codes.max() >= len(codes) / 2:
        with suppress(ValueError):  # errors and warnings are left to the encoding
            quiet = ColumnLearner(name, table, every, warn=lambda text: None)
            unused = not quiet.column(None, categorical=False).features
    return every if unused else codes


def without_ids(X: Array | pd.DataFrame) -> Array | pd.DataFrame:
    """Drop an array's id columns: with no names, those of whole numbers that never repeat."""
    if isinstance(X, pd.DataFrame) or X.ndim != 2:
        return X
    whole = np.flatnonzero(X[0] % 1 == 0)
    ids = [i for i in whole if len(np.unique(X[:, i])) == len(X) and not (X[:, i] % 1).any()]
    return np.delete(X, ids, 1) if 0 < len(ids) < X.shape[1] else X


def first_equal_rows(X: Array | pd.DataFrame, kinds: Mapping[Hashable, str] | None = None) -> Array:
    """For each row, the position of the first row that equals it, whatever their ids."""
    if isinstance(X, pd.DataFrame):
        X = np.stack([_codes(name, cells, (kinds or {}).get(name)) for name, cells in X.items()], 1)
    rows = X.reshape(len(X), -1)
    _, firsts, places = np.unique(row_hashes(rows), return_index=True, return_inverse=True)
    # Rows of a few categories are equal by chance, and training needs every one of those.
    by_chance = len(firsts) <= FEW or (
        len(rows) > _MOST_COPIES * len(firsts)
        and math.prod(len(np.unique(each)) for each in rows[firsts].T) <= 2 * len(firsts)
    )
    return np.arange(len(X)) if by_chance else firsts[places]


def held_out(groups: Array, share: float, seed: int, originals: Array | None = None) -> Array:
    """A mask with that share of each group. Every group keeps a sample for training."""
    if originals is not None:  # equal rows go together, to training if they are a tenth of all
        firsts, places, copies = np.unique(originals, return_inverse=True, return_counts=True)
        held = held_out(groups[firsts], share, seed) & (copies <= max(len(groups) / 10, 1))
        return np.asarray(held[places])
    mask = np.zeros(len(groups), bool)
    sizes = np.bincount(groups)
    room, due = np.maximum(sizes - 1, 0), sizes * share
    counts = np.minimum(due.astype(int), room)
    # What rounding down left over goes to the groups that lost most by it.
    takers = [each for each in np.argsort(counts - due, kind="stable") if counts[each] < room[each]]
    counts[takers[: max(round(len(groups) * share), 1) - counts.sum()]] += 1
    if not counts.any():
        raise ValueError(
            "There are too few samples to hold any out for validation. Give valid=(X, y), or "
            "valid=0 to train without."
        )
    order = np.random.default_rng(seed).permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    for start, count in zip(np.cumsum(sizes) - sizes, counts, strict=True):
        mask[order[start : start + count]] = True
    return mask


def row_hashes(X: Array | pd.DataFrame) -> Array:
    """A hash of each row, by which a later call in this process recognises it."""
    if isinstance(X, pd.DataFrame):
        cells = (np.asarray(each) for _, each in X.items())
        plain = (x if x.dtype.kind in "biuf" else np.array([*map(ascii, x)], object) for x in cells)
        columns = map(pd.util.hash_array, plain)
        return np.asarray(sum(each * (2 * i + 1) for i, each in enumerate(columns)))
    return np.array([hash(row.tobytes()) for row in X])


def without_trained_rows(held: Array, hashes: Array, earlier: tuple[Array, Array]) -> Array:
    """``held``, or the earlier call's split if ``held`` has rows that the model has trained on."""
    was_trained, was_held = (np.isin(hashes, each) for each in earlier)
    if not (held & was_trained & ~was_held).any():
        return held
    held = np.where(was_trained == was_held, held, was_held)
    if not held.any():
        raise ValueError(
            "This model has trained on the rows that would validate it. Give valid=(X, y) with "
            "other rows, or valid=0 to train without."
        )
    return held


def split_checksum(held: Array) -> tuple[int, ...]:
    """The number of rows and a checksum, by which a resume knows that the split is the same."""
    return (len(held), zlib.crc32(held.tobytes())) if held.any() else ()
