"""The training data: its values, its scale, and how long the loop waits for it."""

from statistics import median

import numpy as np
import torch
from torch import Tensor, nn

from ....torchutil import compat
from ....torchutil.hooks import ForwardHooks
from ..context import CheckContext, CheckResult
from ..replayer import SkipCheck

_MIN_HARMLESS = (
    10  # bad samples that a run has met unharmed, after which it is known to deal with them
)
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase)
_LARGE, _HUGE, _TINY = 20, 100, 0.02


def not_finite(ctx: CheckContext) -> CheckResult:
    """Find NaN or inf in the data, unless the model or the loss deals with it, as by masking."""
    if not ctx.columns:
        ctx.losses()
        raise SkipCheck("None of the data could be read.")
    losses, valid = ctx.record.history.get("train/loss"), ctx.curve("valid/loss")
    nan_steps = [x["step"] for x in ctx.record.events if x["kind"] == "skip_batch"]
    nan_steps += losses.steps[~np.isfinite(losses.values)][:1].tolist() if losses else []
    if not nan_steps and not all(each.isfinite().all() for each in ctx.parameters().values()):
        nan_steps = [0]  # the loop has not logged when
    given = (x.inputs() for step in ctx.recorded for x in step.losses)
    seen = min([ctx.step, *nan_steps]) * next((len(x[0].tensor) for x in given if x), 1)
    is_dealt_with = False
    for column in ctx.columns:
        bad = [x for x in column.values if not x.isfinite().all()]
        is_dealt_with |= column.is_training and seen * len(bad) / len(column.values) > _MIN_HARMLESS
        if not bad or is_dealt_with or (not column.is_training and np.isfinite(valid[:1]).any()):
            continue
        places = (~bad[0].isfinite()).nonzero()
        place = f", as in column {int(places[0])}" if places.shape == (1, 1) else ""
        kind = "NaN" if bad[0].isnan().any() else "infinite"
        return (
            f"The {column.part} of {column.name} are {kind} in {len(bad):,} of "
            f"{len(column.values):,} samples{place}, and one is enough to make a loss NaN. Fill "
            "them in or drop those samples, and look for a division by zero or a logarithm of "
            "zero where the data is prepared."
        )
    return None


def bad_targets(ctx: CheckContext) -> CheckResult:
    first = ctx.batches[0][1]
    targets = torch.cat([each.target.flatten().cpu().float() for _, each in ctx.batches])
    if not len(targets := targets[targets.isfinite()]):
        return None
    low, high = (float(each) for each in targets.aminmax())
    span = f"The targets span {low:.3g} to {high:.3g}"
    if first.is_binary:
        if low >= 0 and high <= 1:
            return None
        return f"{span}, but {first.name} takes them for probabilities. Make them 0 and 1."
    if not first.is_regression:
        if not first.target.is_floating_point():
            if low == high == first.ignore_index:
                return f"Every target is {low:g}, which the loss ignores. Mask fewer."
            return None
        sums = first.target.float().sum(1)
        if low >= 0 and float((sums[sums > 0] - 1).abs().mean()) < 0.05:
            return None
        return (
            f"{span} and add up to {float(sums.mean()):.3g} in a sample, but {first.name} takes "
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
    if float(targets.abs().median()) > 50 and ctx.error > 1.5 * ctx.baseline:
        ctx.skip_before_step(0 if ctx.error == np.inf else 100)
        return (
            f"{span}, far from where a model's outputs begin, and it still does worse than their "
            "mean would. Subtract that mean and divide by their standard deviation."
        )
    return None


def unscaled_inputs(ctx: CheckContext) -> CheckResult:
    """Judge the inputs at the first layer with weights, since a model may scale them itself."""
    replayer, seen = ctx.require_replayer(), list[tuple[nn.Module, Tensor]]()
    names = {layer: compat.plain_name(name) for name, layer in ctx.model.named_modules()}

    def note(layer: nn.Module, args: tuple[object, ...], _: object) -> None:
        is_first = layer is seen[0][0] if seen else isinstance(layer, (*_WEIGHTED, nn.Embedding))
        if is_first and args and isinstance(args[0], Tensor):
            seen.append((layer, args[0].detach()))

    with replayer.isolated(), ForwardHooks(names, before=note):
        for step in ctx.steps[:4]:
            replayer.replay(step.losses[0])
            if not (seen and seen[0][1].is_floating_point()):
                return None
    layer, is_table = seen[0][0], seen[0][1].ndim == 2 and seen[0][1].shape[1] <= 200
    values = torch.cat([x.float().reshape(-1, x.shape[1] if is_table else 1) for _, x in seen])
    sizes = values.square().mean(0).sqrt()
    size, column = float(sizes.max()), int(sizes.argmax())
    if _TINY < size < _LARGE or not size > 0:
        return None
    mean, spread = values.mean(0), values.std(0)
    spread = spread.clamp(min=1e-12).where(spread > 0, 1)
    proof, rate = "", float(ctx.curve("lr").max(initial=ctx.record.lr))
    try:
        own, start = ctx.trial(rate, from_earlier=True), ctx.earlier[1] if ctx.earlier else None
        with replayer.changing_input(layer, lambda x: ((x - mean) / spread).to(x.dtype)):
            scaled = replayer.train(ctx.trial_steps, rate, start)
        is_better = (
            scaled.final < 0.9 * own.final and own.final - scaled.final > 0.05 * ctx.baseline
        )
        if is_better and ctx.earlier:
            proof = f", and {len(own.errors)} steps end at a loss of {own.final:.3g} against "
            proof += f"{scaled.final:.3g} with scaled ones"
        elif own.errors[0] > 3 * max(scaled.errors[0], ctx.baseline) and ctx.earlier:
            proof = f", so the first loss is {own.errors[0]:.3g} against "
            proof += f"{scaled.errors[0]:.3g} with scaled ones"
        elif size < _LARGE or ctx.error < 0.5 * ctx.baseline:
            return None
    except SkipCheck:
        if size < _HUGE:
            raise
    low, high = (float(each) for each in values[:, column].aminmax())
    place, how = (f" in column {column}", ", column by column") if is_table else ("", "")
    return (
        f"The inputs of {names[layer] or 'the model'} span {low:.3g} to {high:.3g}"
        f"{place}{proof}. Subtract the training set's mean and divide "
        f"by its standard deviation{how}."
    )


def slow_data(ctx: CheckContext) -> CheckResult:
    ctx.losses()
    if ctx.record.speed_limit:
        raise SkipCheck("A speed limit is holding the run back.")
    steps = ctx.recorded[1:]  # the first may have started the workers
    if len(steps) < 2:
        raise SkipCheck("Too few steps were recorded.")
    # Slow data holds up nearly every step. A snapshot or a busy machine holds up only some.
    waited = sorted(each.waited for each in steps)[len(steps) // 5]
    worked = median(each.seconds - each.waited for each in steps)
    if waited < max(0.008, 2 * worked):
        return None
    return (
        f"A step waits {waited * 1000:,.0f} ms for its batch and computes for "
        f"{worked * 1000:,.1f} ms. Prepare the samples once, beforehand, or give the DataLoader "
        "num_workers."
    )
