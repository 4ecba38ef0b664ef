"""The validation data: whether it is new to the model, and how the model fares on it."""

from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from ..case import Case, Verdict
from ..datasets import role_of, samples_of, training_sets
from ..lab import CannotCheck

_MOST_TRAINING, _MOST_HELD_OUT, _SECONDS = 20_000, 2000, 2.0


def _hashes(case: Case, rows: Iterable[Tensor]) -> list[int]:
    lab, found, end = case.needs_lab(), list[int](), perf_counter() + _SECONDS
    for row in rows:
        found.append(hash(row.cpu().float().numpy().tobytes()))
        if len(found) % 64 == 0:
            lab.go_on()
            if perf_counter() > end:
                break
    return found


def validation_leak(case: Case) -> Verdict:
    def rows_of(data: object, most: int) -> Iterable[Tensor]:
        return (inputs for inputs, _ in samples_of(data, most))

    held_out = {name: x for name, x in case.data.items() if role_of(name) == "valid"}
    if not held_out:
        raise CannotCheck("No validation data was found.")
    sets = (rows_of(x, _MOST_TRAINING) for x in training_sets(case.data))
    trained = max((_hashes(case, each) for each in sets), key=len, default=[])
    is_whole, known = bool(trained), set(trained)
    if not is_whole:
        inputs = (row for step in case.steps for x in step.losses for row in x.inputs()[0].tensor)
        known = set(_hashes(case, inputs))
    repeats, checked = 1 - len(known) / len(trained) if is_whole else 0, False
    for name, data in held_out.items():
        rows = [row for row in rows_of(data, _MOST_HELD_OUT) if row.numel() > 1 or is_whole]
        if len(rows) < 10:
            continue
        checked, shared = True, sum(each in known for each in _hashes(case, rows))
        # Rows of a few plain values also meet by chance, as they do within the training set.
        is_rich = np.median([torch.unique(x).numel() for x in rows[:: len(rows) // 10]]) >= 8
        natural = 0.03 + (0 if is_rich else 3 * repeats if is_whole else 1)
        if shared >= 3 and shared / len(rows) > natural:
            return (
                f"{'' if is_whole else 'At least '}{shared:,} of {len(rows):,} samples of {name} "
                "are also in the training data, so the validation figures flatter the model. Split "
                "the data once, before any copying or augmenting."
            )
    if not checked:
        raise CannotCheck("The validation data cannot be read by index.")
    return None


def overfitting(case: Case) -> Verdict:
    history = case.record.history
    valid, train = case.curve("valid/loss"), case.curve("train/loss")
    if len(valid) < 4 or len(train) < 4:
        raise CannotCheck("It needs a training loss, and four validation losses.")
    if case.keeps_best or not np.isfinite(valid).all():
        return None
    steps, trained_at = np.array(history["valid/loss"].steps), np.array(history["train/loss"].steps)
    smooth = np.median(np.lib.stride_tricks.sliding_window_view(valid, 3), axis=1)
    best, now, scale = int(valid.argmin()), float(smooth[-1]), abs(float(valid[0]))
    with suppress(CannotCheck):
        scale = case.chance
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
