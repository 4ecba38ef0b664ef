"""What an output depends on: change one sample, or the later positions, and see what moves."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ....torchutil import compat
from ....torchutil.hooks import ForwardHooks
from ....torchutil.tensors import tensors_in
from ..case import Case, Verdict
from ..comparisons import Comparison
from ..lab import CannotCheck
from ..replay import Input, RecordedLoss


def _outputs(case: Case, traced: RecordedLoss, swapped: dict[Input, Tensor]) -> dict[str, Tensor]:
    """In eval mode, where BatchNorm does not mix. Each layer's in order, and last the model's."""
    lab, found = case.needs_lab(), dict[str, Tensor]()
    names = {layer: compat.plain_name(name) for name, layer in case.model.named_modules()}

    def note(layer: nn.Module, *call: object) -> None:
        output = next(tensors_in(call[-1]), None)
        if names.get(layer) and output is not None and output.numel() < 2**18:
            found.setdefault(names[layer], output.detach().clone())

    with lab.untouched(evaluating=True), ForwardHooks(names, after=note):
        if (compared := lab.replay(traced, swapped).comparison) is None:
            raise CannotCheck("The loss does not hold one prediction against one target.")
    prediction, has_classes = compared.prediction, not (compared.of_values or compared.is_binary)
    return found | {"": prediction.movedim(1, -1) if has_classes else prediction}


def _moved(before: Tensor, after: Tensor) -> Tensor:
    return (before.float() - after.float()).abs() > 1e-4 * before.float().abs().mean() + 1e-7


def _scores(case: Case, traced: RecordedLoss, swapped: dict[Input, Tensor]) -> Tensor:
    return _outputs(case, traced, swapped)[""]


def mixes_samples(case: Case) -> Verdict:
    traced, compared = case.batches[0]
    inputs = traced.inputs()
    given, count = inputs[0], len(compared.target)
    tensor = given.tensor
    norms = [x for x in case.model.modules() if isinstance(x, compat.BatchNorm)]
    if any(each.running_mean is None for each in norms):
        raise CannotCheck("A BatchNorm without running statistics mixes samples by design.")
    is_square = compared.prediction.shape == (count, count)
    is_graph = any(x.tensor.is_sparse or x.tensor.shape[0] == 2 != len(tensor) for x in inputs)
    everywhere = [x.tensor for x in inputs] + list(case.model.buffers())
    is_graph |= any(x.shape == (count, count) for x in everywhere if x is not tensor)
    if is_graph or (is_square and torch.equal(compared.target.cpu(), torch.arange(count))):
        raise CannotCheck("The samples of a graph or a contrastive loss are meant to meet.")
    # Where the samples lie: first, or second after the positions.
    axes = [axis for axis, size in enumerate(tensor.shape[:2]) if size == count]
    if compared.target.numel() > count or not axes:
        axes = [axis for axis, size in enumerate(tensor.shape[:2]) if count % size == 0] or axes
        stated = case.record.config.get("batch_size")
        axes = [0] if len(tensor) == stated and 0 in axes else axes
    if not axes or min(tensor.shape[axis] for axis in axes) < 4:
        raise CannotCheck("It needs a batch with four samples or more, each with its target.")
    before, found = _outputs(case, traced, {}), []
    for axis in axes:
        size, changed = tensor.shape[axis], tensor.clone()
        changed.select(axis, size // 2).copy_(_other(tensor, axis, size // 2))
        after = _outputs(case, traced, {given: changed})
        moved = _moved(before[""], after[""])
        rows = moved.reshape(-1, moved.shape[-1] if moved.ndim > 1 else 1).any(1)
        if (share := float(rows.float().mean())) <= 1.5 / size:
            return None
        wide = (n for n in before if n and _moved(before[n], after[n]).float().mean() > 1.5 / size)
        found.append((share, next(wide, "")))
    if _moved(before[""], _scores(case, traced, {})).any():
        raise CannotCheck("The model does not give the same output twice.")
    share, layer = found[0]
    return (
        f"Changing one sample of a batch moves {share:.0%} of the batch's outputs"
        f"{layer and f', first at {layer}'}. Look for a missing batch_first=True, a view or "
        "reshape in place of a permute, or a softmax or mean over dim=0."
    )


def _other(tensor: Tensor, axis: int, index: int) -> Tensor:
    """Values that the model can take, and that differ from that slice."""
    own = tensor.select(axis, index)
    return next((each for each in tensor.unbind(axis) if not each.equal(own)), own)


def sees_future(case: Case) -> Verdict:
    traced, compared = case.batches[0]
    for given, axis, target, shift in _sequences(traced, compared):
        tensor, length = given.tensor, given.tensor.shape[axis]
        changed, half = tensor.clone(), length // 2
        later = changed.narrow(axis, half, length - half)
        later.copy_(later.roll((1, 1), (0, 1)))
        before, after = (_scores(case, traced, x) for x in ({}, {given: changed}))
        moved = _moved(before, after).reshape(*target.shape[:2], -1).any(2)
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
    return _holds_target(case)


def _holds_target(case: Case) -> Verdict:
    """As when a window of a series ends on the very value that is to be predicted."""
    first = case.batches[0][0].inputs()[0].tensor
    pairs = [(traced.inputs()[0].tensor, each.target) for traced, each in case.batches[:8]]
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


def _sequences(
    traced: RecordedLoss, compared: Comparison
) -> Iterator[tuple[Input, int, Tensor, int]]:
    """Inputs whose own later values are the targets: with the axis of time, and how much later."""
    for given in traced.inputs():
        tensor = given.tensor
        for axis in (1, 0) if tensor.ndim > 1 and not tensor.is_sparse else ():
            for dropped in (0, 1):
                shape = list(tensor.shape)
                shape[axis] -= dropped
                if shape[axis] < 4 or torch.Size(shape).numel() != compared.target.numel():
                    continue
                target = compared.target.reshape(shape)
                for shift in (1, 0):
                    span = min(shape[axis], tensor.shape[axis] - shift)
                    own, said = target.narrow(axis, 0, span), tensor.narrow(axis, shift, span)
                    counts = own != compared.ignored
                    if torch.unique(own[counts]).numel() > 1 and (own == said)[counts].all():
                        yield given, axis, target, shift
                        break
