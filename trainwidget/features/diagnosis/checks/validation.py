"""The validation data: whether it is new to the model, and how the model fares on it."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..context import CheckContext, CheckResult
from ..datasets import BLOCKS, Column, indexable, row_hash, samples_of
from ..replayer import SkipCheck

_NO_TRAINING_SET = (
    "It is not known which of the loop's data it trains on. Loop over run.batches(loader), or "
    "take a few steps first."
)
_BEYOND_CHANCE = 4  # standard errors
_MAX_TRAINING, _MAX_HELD_OUT, _SECONDS = 20_000, 2000, 2.0


def _hashes(ctx: CheckContext, rows: Iterable[Tensor]) -> list[int]:
    replayer, found, end = ctx.require_replayer(), list[int](), perf_counter() + _SECONDS
    for row in rows:
        found.append(row_hash(row))
        if len(found) % 64 == 0:
            replayer.check_interrupt()
            if perf_counter() > end:
                break
    return found


def _held_out(ctx: CheckContext) -> dict[str, Any]:
    if ctx.splits.train is None and ctx.data.found:
        raise SkipCheck(_NO_TRAINING_SET)
    return ctx.splits.held_out


def _first_fault(ctx: CheckContext, faults: Collection[str]) -> CheckResult:
    """The first set's fault. Sets from the loop's variables must all have one.

    The run cannot tell which of those the loop validates on.
    """
    if ctx.data.found and not all(faults):
        return None
    return next(filter(None, faults), None)


def validation_leak(ctx: CheckContext) -> CheckResult:
    if not (held_out := _held_out(ctx)):
        raise SkipCheck("No validation data was found.")
    trained = _hashes(ctx, (x for x, _ in samples_of(ctx.splits.train, _MAX_TRAINING)))
    is_whole, known = bool(trained), set(trained)
    if not is_whole:
        inputs = (row for step in ctx.steps for x in step.losses for row in x.inputs()[0].tensor)
        known = set(_hashes(ctx, inputs))
    repeats, faults = 1 - len(known) / len(trained) if is_whole else 0, dict[str, str]()
    for name, data in held_out.items():
        rows = [x for x, _ in samples_of(data, _MAX_HELD_OUT) if x.numel() > 1 or is_whole]
        if len(rows) < 10:
            continue
        hashes, faults[name] = _hashes(ctx, rows), ""
        shared = sum(each in known for each in hashes)
        # The loop may train on only a part of a set that was inferred to be its training set.
        if ctx.splits.trained_on and ctx.splits.trained_on.isdisjoint(hashes):
            continue
        # Rows of a few plain values also meet by chance, as they do within the training set.
        is_rich = np.median([torch.unique(x).numel() for x in rows[:: len(rows) // 10]]) >= 8
        natural = 0.03 + (0 if is_rich else 3 * repeats if is_whole else 1)
        if shared >= 3 and shared / len(rows) > natural:
            faults[name] = (
                f"{'' if is_whole else 'At least '}{shared:,} of {len(rows):,} samples of {name} "
                "are also in the training data, so the validation figures flatter the model. Split "
                "the data once, before any copying or augmenting."
            )
            if shared < len(rows) and len(trained) == len(indexable(ctx.splits.train)) > 0:
                return faults[name]  # partly new, so it is no sample of the training set
    if not faults:
        raise SkipCheck("The validation data cannot be read by index.")
    return _first_fault(ctx, faults.values())


def validation_differs(ctx: CheckContext) -> CheckResult:
    """Reported only if the validation loss shows it too, since the loop may rescale a set."""
    held_out = [x for x in ctx.columns if not x.is_training and len(x.values) >= 30]
    if not (held_out and _held_out(ctx)):
        raise SkipCheck("No validation data of 30 samples or more could be read.")
    valid, train = ctx.curve("valid/loss")[-1:], ctx.curve("train/loss")[-20:]
    if len(valid) and len(train) and 0.5 * train.mean() < valid[0] < 1.2 * train.mean():
        return None
    training, faults = {x.part: x for x in ctx.columns if x.is_training}, dict[str, str]()
    for column in sorted(held_out, key=lambda each: each.part == "inputs"):  # the targets first
        text = _difference(column, training[column.part]) if column.part in training else ""
        if text:
            text = f"The validation {column.part}, in {column.name}, {text}"
        faults[column.name] = faults.get(column.name) or text
    return _first_fault(ctx, faults.values())


def _difference(valid: Column, train: Column) -> str:
    if len({each.shape for each in (*valid.values, *train.values)}) > 1:
        return ""
    new, old = (torch.stack(x.values).reshape(len(x.values), -1) for x in (valid, train))
    if new.dtype == old.dtype and not new.is_floating_point():  # classes, or tokens
        unknown = ~torch.isin(new, old)
        is_classes = valid.part == "targets" and len(old) > 20 * len(torch.unique(old))
        if not is_classes or (share := float(unknown.float().mean())) < 0.05:
            return ""
        return (
            f"have classes that the training set lacks, such as {int(new[unknown][0])}, in "
            f"{share:.0%} of the samples. Shuffle before you split, and number the classes once."
        )
    new, old = new.float(), old.float()
    parts = [("", new, old, 1.0)]
    if valid.values[0].ndim == 1 and 1 < new.shape[1] <= 200:  # one of many must be further off
        parts += [(f" in column {i}", new[:, [i]], old[:, [i]], 3.0) for i in range(new.shape[1])]
    for place, own, other, bar in parts:
        spreads = [(each - each.mean()).abs().mean(1) for each in (own, other)]
        wide, usual = (float(each.mean()) for each in spreads)
        is_moved = abs(own.mean() - other.mean()) > bar * max(min(wide, usual), usual / 2)
        is_scaled = wide > 1.7 * bar * usual or (not place and usual > 1.7 * wide)
        if (is_moved and _means_differ(own.mean(1), other.mean(1))) or (
            is_scaled and _means_differ(*spreads)
        ):
            return (
                f"have another scale{place}: {own.mean():.3g} ± {own.std():.3g}, against "
                f"{other.mean():.3g} ± {other.std():.3g} in training. Prepare both sets "
                "alike, with the training set's mean and standard deviation."
            )
    return ""


def _means_differ(valid: Tensor, train: Tensor) -> bool:
    """Whether the means differ by far more than those of the training set's own blocks.

    In a time series, those blocks differ a lot.
    """
    blocks = torch.stack([train[each::BLOCKS].mean() for each in range(BLOCKS)])
    error = (valid.var() / len(valid) + blocks.var()).sqrt()
    return bool((valid.mean() - train.mean()).abs() > _BEYOND_CHANCE * error)


def overfitting(ctx: CheckContext) -> CheckResult:
    history = ctx.record.history
    valid, train = ctx.curve("valid/loss"), ctx.curve("train/loss")
    if len(valid) < 4 or len(train) < 4:
        raise SkipCheck("It needs a training loss, and four validation losses.")
    if ctx.keeps_best or not np.isfinite(valid).all():
        return None
    steps, trained_at = np.array(history["valid/loss"].steps), np.array(history["train/loss"].steps)
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(valid, 3), axis=1)
    best, now, scale = int(valid.argmin()), float(smooth[-1]), abs(float(valid[0]))
    with suppress(SkipCheck):
        scale = ctx.baseline
    span = max(len(train) // 20, 1)
    then = float(train[trained_at <= max(steps[best], trained_at[0])][-span:].mean())
    last = float(train[-span:].mean())
    has_risen = now - smooth.min() > max(0.2 * abs(smooth.min()), 0.06 * scale)
    if not (has_risen and last < 0.8 * then and last < 0.6 * now):
        return None
    return (
        f"Since step {int(steps[best]):,} the validation loss has risen from {valid[best]:.3g} to "
        f"{valid[-1]:.3g} while the training loss fell to {last:.3g}: the model is learning its "
        "samples by heart. Keep the best weights with restore_best=True, and add data, dropout or "
        "weight decay."
    )
