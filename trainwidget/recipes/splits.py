"""Holding samples out for validation."""

import zlib
from numbers import Real
from typing import Any

import numpy as np

from .tables.arrays import Array

SHARE = 0.2


def share_of(valid: Any) -> float | None:
    """The share to hold out, or None if ``valid`` is data."""
    if valid is None or valid is True:
        return SHARE
    if not isinstance(valid, Real):
        return None
    if not 0 <= float(valid) < 1:
        raise ValueError(f"valid={valid} is not a share. Give one below 1, such as 0.2, or data.")
    return float(valid)


def held_out(groups: Array, share: float | None, seed: int | None) -> Array:
    """A mask with that share of each group. Every group keeps a sample for training."""
    mask = np.zeros(len(groups), bool)
    if not share:
        return mask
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
    order = np.random.default_rng(seed or 0).permutation(len(groups))
    order = order[np.argsort(groups[order], kind="stable")]
    for start, count in zip(np.cumsum(sizes) - sizes, counts, strict=True):
        mask[order[start : start + count]] = True
    return mask


def split_mark(held: Array) -> tuple[int, ...]:
    """By which a resume knows whether the same rows are held out."""
    return (len(held), zlib.crc32(held.tobytes())) if held.any() else ()
