"""The inputs: their scale, and how long the loop waits for them."""

from statistics import median

import torch
from torch import Tensor, nn

from ....torchutil import compat
from ....torchutil.hooks import ForwardHooks
from ..case import Case, Verdict
from ..lab import CannotCheck

_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase)
_LARGE, _HUGE, _TINY = 20, 100, 0.02


def unscaled_inputs(case: Case) -> Verdict:
    """As the first layer with weights gets them, since a model may scale them by itself."""
    lab, seen = case.needs_lab(), list[tuple[nn.Module, Tensor]]()
    names = {layer: compat.plain_name(name) for name, layer in case.model.named_modules()}

    def note(layer: nn.Module, args: tuple[object, ...], _: object) -> None:
        is_first = layer is seen[0][0] if seen else isinstance(layer, (*_WEIGHTED, nn.Embedding))
        if is_first and args and isinstance(args[0], Tensor):
            seen.append((layer, args[0].detach()))

    with lab.untouched(), ForwardHooks(names, before=note):
        for step in case.steps[:4]:
            lab.replay(step.losses[0])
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
    proof, rate = "", float(case.curve("lr").max(initial=case.record.lr))
    try:
        own = case.trial(rate, from_earlier=True)
        with lab.changing_input(layer, lambda x: ((x - mean) / spread).to(x.dtype)):
            scaled = lab.trial(case.trial_steps, rate, case.earlier and case.earlier[1])
        is_better = scaled.end < 0.9 * own.end and own.end - scaled.end > 0.05 * case.chance
        if is_better and case.earlier:
            proof = f", and {len(own.errors)} steps end at a loss of {own.end:.3g} against "
            proof += f"{scaled.end:.3g} with scaled ones"
        elif own.errors[0] > 3 * max(scaled.errors[0], case.chance) and case.earlier:
            proof = f", so the first loss is {own.errors[0]:.3g} against "
            proof += f"{scaled.errors[0]:.3g} with scaled ones"
        elif size < _LARGE or case.error < 0.5 * case.chance:
            return None
    except CannotCheck:
        if size < _HUGE:
            raise
    low, high = (float(each) for each in values[:, column].aminmax())
    return (
        f"The inputs of {names[layer] or 'the model'} span {low:.3g} to {high:.3g}"
        f"{f' in column {column}' * is_table}{proof}. Subtract the training set's mean and divide "
        f"by its standard deviation{', column by column' * is_table}."
    )


def slow_data(case: Case) -> Verdict:
    case.losses()
    if case.record.speed_limit:
        raise CannotCheck("A speed limit is holding the run back.")
    steps = case.recorded[1:]  # the first may have started the workers
    if len(steps) < 2:
        raise CannotCheck("Too few steps were recorded.")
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
