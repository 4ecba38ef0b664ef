"""The forward pass: whether its output fits the loss, its modes, and what an output depends on."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ....torchutil import compat
from ....torchutil.hooks import ForwardHooks
from ....torchutil.tensors import tensors_in
from ..context import CheckContext, CheckResult, abridged
from ..loss_calls import LossCall
from ..recording import Input, RecordedLoss
from ..replayer import SkipCheck

_RANGES = {
    "Relu": ("a ReLU", 0, math.inf),
    "Softplus": ("a softplus", 0, math.inf),
    "Sigmoid": ("a sigmoid", 0, 1),
    "Softmax": ("a softmax", 0, 1),
    "LogSoftmax": ("a log-softmax", -math.inf, 0),
    "Tanh": ("a tanh", -1, 1),
}
_ON_LOGITS = ("cross_entropy", "binary_cross_entropy_with_logits")


def _loss_calls(ctx: CheckContext) -> list[LossCall]:
    if not (found := [each for recorded in ctx.losses()[-4:] for each in recorded.loss_calls]):
        raise SkipCheck("The loss uses none of torch's usual functions.")
    return found


def double_softmax(ctx: CheckContext) -> CheckResult:
    for each in _loss_calls(ctx):
        last, before = each.last_ops
        if each.name == "nll_loss" and last in ("Softmax", "Addmm"):
            given = "probabilities" if last == "Softmax" else "a linear layer's raw scores"
            return (
                f"nll_loss is given {given}, but takes log-probabilities. End the model with "
                "log_softmax, or give the raw scores to cross_entropy."
            )
        if last == "LogSoftmax" or each.name == "binary_cross_entropy":
            last = before if last in ("LogSoftmax", "Sigmoid") else ""
        elif each.name not in _ON_LOGITS:
            continue
        if last in ("Softmax", "Sigmoid"):
            classes = 1 if each.is_binary else each.prediction.shape[1] - 1
            again = "sigmoid" if each.is_binary else "softmax"
            return (
                f"The output has been through a {last.lower()}, and a {again} is applied again "
                f"for {each.name}, so the model can never be more than "
                f"{math.e / (math.e + classes):.0%} sure. Remove the model's last {last.lower()}."
            )
    return None


def broadcast_loss(ctx: CheckContext) -> CheckResult:
    for each in _loss_calls(ctx):
        own, target = tuple(each.prediction.shape), tuple(each.target.shape)
        count = each.target.numel()
        if each.is_regression and own != target and each.prediction.numel() == count > 1:
            pairs = (each.prediction.new_empty(own, device="meta") - each.target.to("meta")).numel()
            if pairs > count:
                return (
                    f"The loss compares an output of shape {own} with a target of shape {target}, "
                    f"which makes {pairs:,} pairs instead of {count:,}, so the model learns only "
                    "the mean. Make the shapes match, as with output.squeeze(-1)."
                )
    return None


def limited_output(ctx: CheckContext) -> CheckResult:
    for each in _loss_calls(ctx):
        last = each.last_ops[0]
        if last not in _RANGES:
            continue
        name, low, high = _RANGES[last]
        if each.name in _ON_LOGITS and last in ("Relu", "Tanh"):
            return (
                f"The scores for {each.name} have been through {name}, so none can go under {low} "
                "to rule an answer out. Remove that last activation."
            )
        if last == "Softmax" and each.prediction.numel() == len(each.prediction):
            return (
                "A softmax over one column gives the same output, whatever the input. Use a "
                "sigmoid for two classes, and no activation for a number."
            )
        if (each.is_regression or each.is_binary) and not each.target.is_meta:
            target = each.target.float()
            margin = 0.25 * float(target.std().nan_to_num())  # noise may stray a little
            beyond = float(((target < low - margin) | (target > high + margin)).float().mean())
            if beyond > 0.15:
                return (
                    f"The model ends in {name}, which cannot reach {beyond:.0%} of a batch's "
                    f"targets: they span {float(target.min()):.3g} to {float(target.max()):.3g}. "
                    "Remove that last activation, or scale the targets to its range."
                )
    return None


def wrong_mode(ctx: CheckContext) -> CheckResult:
    modes = ctx.modes
    ctx.require_steps()
    if not modes.layers:
        return _always_drops(ctx)
    layers = f"{abridged(list(modes.layers))} (dropout or BatchNorm)"
    # BatchNorm alone in eval mode, in a model that trains, is a way to fine-tune.
    is_meant = modes.root_trains and all(
        isinstance(each, compat.BatchNorm) for each in modes.layers.values()
    )
    if (since := modes.in_eval_since) and not is_meant:
        return (
            f"The model has trained in eval mode since step {since:,}, which switches off {layers}."
            " Call model.train() before training, and again after each validation."
        )
    if modes.validated_training:
        return (
            f"The model is validated in training mode, so {layers} make its validation figures "
            "noisy and wrong. Call model.eval() before validating, and model.train() afterwards."
        )
    return _always_drops(ctx)


def _always_drops(ctx: CheckContext) -> CheckResult:
    """Find a functional dropout that stays on in eval mode."""
    shares = []

    def on_call(name: str, keywords: Mapping[str, Any], _: object) -> None:
        if name.startswith("dropout") and keywords.get("training") and keywords.get("p"):
            shares.append(keywords["p"])

    recorded = next((x for step in ctx.recorded for x in step.losses if x.has_values()), None)
    if not (ctx.replayer and recorded):
        return None
    if any("dropout" in getattr(x.function, "__name__", "") for x in recorded.calls):
        return None  # dropout that the loop applies itself is not the model's
    with ctx.replayer.isolated(eval_mode=True):
        ctx.replayer.replay(recorded, on_call=on_call)
    if not shares:
        return None
    return (
        f"In eval mode the model still drops {shares[0]:.0%} of some units, so its predictions are "
        "noisy. Give F.dropout training=self.training, or use nn.Dropout."
    )


def _outputs(
    ctx: CheckContext, recorded: RecordedLoss, swapped: dict[Input, Tensor]
) -> dict[str, Tensor]:
    """Each layer's output by name, and the prediction under "". In eval mode, for BatchNorm."""
    replayer, found = ctx.require_replayer(), dict[str, Tensor]()
    names = {layer: compat.plain_name(name) for name, layer in ctx.model.named_modules()}

    def note(layer: nn.Module, *call: object) -> None:
        output = next(tensors_in(call[-1]), None)
        if names.get(layer) and output is not None and output.numel() < 2**18:
            found.setdefault(names[layer], output.detach().clone())

    with replayer.isolated(eval_mode=True), ForwardHooks(names, after=note):
        if (call := replayer.replay(recorded, swapped).loss_call) is None:
            raise SkipCheck("The loss does not hold one prediction against one target.")
    prediction, has_classes = call.prediction, not (call.is_regression or call.is_binary)
    return found | {"": prediction.movedim(1, -1) if has_classes else prediction}


def _changed(before: Tensor, after: Tensor) -> Tensor:
    return (before.float() - after.float()).abs() > 1e-4 * before.float().abs().mean() + 1e-7


def _scores(ctx: CheckContext, recorded: RecordedLoss, swapped: dict[Input, Tensor]) -> Tensor:
    return _outputs(ctx, recorded, swapped)[""]


def mixes_samples(ctx: CheckContext) -> CheckResult:
    recorded, call = ctx.batches[0]
    inputs = recorded.inputs()
    given, count = inputs[0], len(call.target)
    tensor = given.tensor
    norms = [x for x in ctx.model.modules() if isinstance(x, compat.BatchNorm)]
    if any(each.running_mean is None for each in norms):
        raise SkipCheck("A BatchNorm without running statistics mixes samples by design.")
    is_square = call.prediction.shape == (count, count)
    is_graph = any(x.tensor.is_sparse or x.tensor.shape[0] == 2 != len(tensor) for x in inputs)
    everywhere = [x.tensor for x in inputs] + list(ctx.model.buffers())
    is_graph |= any(x.shape == (count, count) for x in everywhere if x is not tensor)
    if is_graph or (is_square and torch.equal(call.target.cpu(), torch.arange(count))):
        raise SkipCheck("The samples of a graph or a contrastive loss are meant to meet.")
    # Where the samples lie: first, or second after the positions.
    axes = [axis for axis, size in enumerate(tensor.shape[:2]) if size == count]
    if call.target.numel() > count or not axes:
        axes = [axis for axis, size in enumerate(tensor.shape[:2]) if count % size == 0] or axes
        stated = ctx.record.config.get("batch_size")
        axes = [0] if len(tensor) == stated and 0 in axes else axes
    if not axes or min(tensor.shape[axis] for axis in axes) < 4:
        raise SkipCheck("It needs a batch with four samples or more, each with its target.")
    before, found = _outputs(ctx, recorded, {}), []
    for axis in axes:
        size, changed = tensor.shape[axis], tensor.clone()
        changed.select(axis, size // 2).copy_(_other_sample(tensor, axis, size // 2))
        after = _outputs(ctx, recorded, {given: changed})
        moved = _changed(before[""], after[""])
        rows = moved.reshape(-1, moved.shape[-1] if moved.ndim > 1 else 1).any(1)
        if (share := float(rows.float().mean())) <= 1.5 / size:
            return None
        wide = (
            n for n in before if n and _changed(before[n], after[n]).float().mean() > 1.5 / size
        )
        found.append((share, next(wide, "")))
    if _changed(before[""], _scores(ctx, recorded, {})).any():
        raise SkipCheck("The model does not give the same output twice.")
    share, layer = found[0]
    place = f", first at {layer}" if layer else ""
    return (
        f"Changing one sample of a batch moves {share:.0%} of the batch's outputs"
        f"{place}. Look for a missing batch_first=True, a view or "
        "reshape in place of a permute, or a softmax or mean over dim=0."
    )


def _other_sample(tensor: Tensor, axis: int, index: int) -> Tensor:
    """Another slice along the axis that differs from this one, so the model can take it."""
    own = tensor.select(axis, index)
    return next((each for each in tensor.unbind(axis) if not each.equal(own)), own)


def sees_future(ctx: CheckContext) -> CheckResult:
    recorded, call = ctx.batches[0]
    for given, axis, target, shift in _sequences(recorded, call):
        tensor, length = given.tensor, given.tensor.shape[axis]
        changed, half = tensor.clone(), length // 2
        later = changed.narrow(axis, half, length - half)
        later.copy_(later.roll((1, 1), (0, 1)))
        before, after = (_scores(ctx, recorded, x) for x in ({}, {given: changed}))
        moved = _changed(before, after).reshape(*target.shape[:2], -1).any(2)
        if not moved.any():
            continue
        share = float(moved.narrow(axis, 0, half).float().mean())
        if shift and share:
            return (
                f"Changing the input from position {half} on moves {share:.0%} of the predictions "
                "before it, so the model can read its answers. Give attention a causal mask, pad "
                "convolutions on the left only, and use no bidirectional RNN."
            )
        if not (shift or share or tensor.is_floating_point()):
            return (
                "Each position's target is its own input token, so the model learns only to copy. "
                "Shift the targets by one position: tokens[:, :-1] predict tokens[:, 1:]."
            )
    return _target_in_input(ctx)


def _target_in_input(ctx: CheckContext) -> CheckResult:
    """Find an input value that equals the target, as when a window ends on its own answer."""
    first = ctx.batches[0][0].inputs()[0].tensor
    pairs = [(recorded.inputs()[0].tensor, each.target) for recorded, each in ctx.batches[:8]]
    if not all(x.shape[1:] == first.shape[1:] and y.numel() == len(x) for x, y in pairs):
        return None
    inputs, targets = (
        torch.cat([x.reshape(len(x), -1) for x in part]) for part in zip(*pairs, strict=True)
    )
    same = (inputs == targets).all(0).nonzero()
    if not len(same) or len(targets) < 32 or torch.unique(targets).numel() < 3:
        return None
    return (
        f"In all {len(targets):,} samples tried, value {int(same[0])} of the input is the target "
        "itself, so the model only copies it. End each window sooner, or drop that column."
    )


def _sequences(recorded: RecordedLoss, call: LossCall) -> Iterator[tuple[Input, int, Tensor, int]]:
    """Each input that holds the targets, with its time axis, the targets and their shift."""
    for given in recorded.inputs():
        tensor = given.tensor
        for axis in (1, 0) if tensor.ndim > 1 and not tensor.is_sparse else ():
            for dropped in (0, 1):
                shape = list(tensor.shape)
                shape[axis] -= dropped
                if shape[axis] < 4 or torch.Size(shape).numel() != call.target.numel():
                    continue
                target = call.target.reshape(shape)
                for shift in (1, 0):
                    span = min(shape[axis], tensor.shape[axis] - shift)
                    own, said = target.narrow(axis, 0, span), tensor.narrow(axis, shift, span)
                    counts = own != call.ignore_index
                    if torch.unique(own[counts]).numel() > 1 and (own == said)[counts].all():
                        yield given, axis, target, shift
                        break
