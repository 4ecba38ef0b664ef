"""The data itself: its values, what its targets can mean, and its validation set's likeness."""

import numpy as np
import torch
from torch import Tensor

from ..case import Case, Verdict
from ..datasets import BLOCKS, Rows
from ..lab import CannotCheck

_SURE = 10  # bad samples that a run has met unharmed, after which it is known to deal with them
_BEYOND_CHANCE = 4  # standard errors


def not_finite(case: Case) -> Verdict:
    """Unless the model or the loss deals with them, as by masking."""
    if not case.rows:
        case.losses()
        raise CannotCheck("None of the data could be read.")
    losses, valid = case.record.history.get("train/loss"), case.curve("valid/loss")
    harmed = [x["step"] for x in case.record.events if x["kind"] == "skip_batch"]
    harmed += losses.steps[~np.isfinite(losses.values)][:1].tolist() if losses else []
    if not harmed and not all(each.isfinite().all() for each in case.parameters().values()):
        harmed = [0]  # the loop has not logged when
    given = (x.inputs() for step in case.recorded for x in step.losses)
    seen = min([case.step, *harmed]) * next((len(x[0].tensor) for x in given if x), 1)
    is_dealt_with = False
    for rows in case.rows:
        bad = [x for x in rows.values if not x.isfinite().all()]
        is_dealt_with |= rows.is_training and seen * len(bad) / len(rows.values) > _SURE
        if not bad or is_dealt_with or (not rows.is_training and np.isfinite(valid[:1]).any()):
            continue
        columns = (~bad[0].isfinite()).nonzero()
        place = f", as in column {int(columns[0])}" if columns.shape == (1, 1) else ""
        return (
            f"The {rows.part} of {rows.name} are {'NaN' if bad[0].isnan().any() else 'infinite'} "
            f"in {len(bad):,} of {len(rows.values):,} samples{place}, and one is enough to make a "
            "loss NaN. Fill them in or drop those samples, and look for a division by zero or a "
            "logarithm of zero where the data is prepared."
        )
    return None


def bad_targets(case: Case) -> Verdict:
    first = case.batches[0][1]
    targets = torch.cat([each.target.flatten().cpu().float() for _, each in case.batches])
    if not len(targets := targets[targets.isfinite()]):
        return None
    low, high = (float(each) for each in targets.aminmax())
    span = f"The targets span {low:.3g} to {high:.3g}"
    if first.is_binary:
        if low >= 0 and high <= 1:
            return None
        return f"{span}, but {first.loss} takes them for probabilities. Make them 0 and 1."
    if not first.of_values:
        if not first.target.is_floating_point():
            is_empty = low == high == first.ignored
            return (
                f"Every target is {low:g}, which the loss ignores. Mask fewer."
                if is_empty
                else None
            )
        sums = first.target.float().sum(1)
        if low >= 0 and float((sums[sums > 0] - 1).abs().mean()) < 0.05:
            return None
        return (
            f"{span} and add up to {float(sums.mean()):.3g} in a sample, but {first.loss} takes "
            "them for probabilities that add up to 1. Give each class's index as an integer, or "
            "for several labels a sample use binary_cross_entropy_with_logits."
        )
    values = torch.unique(targets)
    for odd, rest in ((low, values[1:]), (high, values[:-1])):
        count = int((targets == odd).sum())
        if len(rest) >= 10 and count > 1 and (rest - odd).abs().min() > 5 * (rest[-1] - rest[0]):
            return (
                f"{count:,} of {len(targets):,} targets are {odd:g}, and the others lie between "
                f"{float(rest[0]):.3g} and {float(rest[-1]):.3g}. If that stands for a missing "
                "value, drop those samples or mask them in the loss."
            )
    if float(targets.abs().median()) > 50 and case.error > 1.5 * case.chance:
        case.needs_age(0 if case.error == np.inf else 100)
        return (
            f"{span}, far from where a model's outputs begin, and it still does worse than their "
            "mean would. Subtract that mean and divide by their standard deviation."
        )
    return None


def validation_differs(case: Case) -> Verdict:
    """Only where the validation loss shows it too, since the loop may scale a set by itself."""
    held_out = [x for x in case.rows if not x.is_training and len(x.values) >= 30]
    if not held_out:
        raise CannotCheck("No validation data of 30 samples or more could be read.")
    valid, train = case.curve("valid/loss")[-1:], case.curve("train/loss")[-20:]
    if len(valid) and len(train) and 0.5 * train.mean() < valid[0] < 1.2 * train.mean():
        return None
    for rows in sorted(held_out, key=lambda each: each.part == "inputs"):
        alike = (x for x in case.rows if x.is_training and x.part == rows.part)
        found = [_difference(rows, x) for x in alike if x.values[0].shape == rows.values[0].shape]
        if found and all(found):
            return f"The validation {rows.part}, in {rows.name}, {found[0]}"
    return None


def _difference(valid: Rows, train: Rows) -> str:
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
        if (is_moved and _differ(own.mean(1), other.mean(1))) or (is_scaled and _differ(*spreads)):
            return (
                f"have another scale{place}: {own.mean():.3g} ± {own.std():.3g}, against "
                f"{other.mean():.3g} ± {other.std():.3g} in training. Prepare both sets "
                "alike, with the training set's mean and standard deviation."
            )
    return ""


def _differ(valid: Tensor, train: Tensor) -> bool:
    """By far more than the training set's own blocks do, which in a time series is a lot."""
    blocks = torch.stack([train[each::BLOCKS].mean() for each in range(BLOCKS)])
    error = (valid.var() / len(valid) + blocks.var()).sqrt()
    return bool((valid.mean() - train.mean()).abs() > _BEYOND_CHANCE * error)
