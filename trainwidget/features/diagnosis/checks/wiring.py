"""Whether the gradient reaches the weights, and the optimizer uses it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ....torchutil import compat
from ....torchutil.hooks import ForwardHooks
from ....torchutil.optimizers import parameters_of
from ..case import Case, Verdict, listed
from ..lab import gradients_of, nodes_of


def not_in_optimizer(case: Case) -> Verdict:
    """Optimizing only a part may be meant. Holding the weights of an older model is not."""
    if hidden := list(_unregistered(case)):
        return (
            f"{listed(hidden)} will not train: a plain list or dict hides its layers from "
            "model.parameters(). Put them in an nn.ModuleList or an nn.ModuleDict."
        )
    recorded, named = case.needs_steps(), case.parameters()
    held = {id(x) for each in case.optimizers for x in parameters_of(each)}
    reached = set().union(*(step.with_gradient for step in recorded))
    stepped = held | case.moved_by_others()
    used = {name: id(each) for name, each in named.items() if id(each) in reached}
    left = [n for n, key in used.items() if key not in stepped]
    strangers = held - set(map(id, case.model.parameters())) - reached
    if left and strangers:
        return (
            f"{listed(left)} will not train: the optimizer holds other parameters, which are not "
            "in the model. Make the optimizer again, after the model and each of its layers."
        )
    if not reached & held and strangers and not set(map(id, named.values())) & held:
        return (
            f"The optimizer holds none of the model's {len(named):,} parameters, so nothing "
            "trains. Make it again, after the model."
        )
    if left and case.lab and len(recorded) > 1:
        # A body that is left out under a head that trains is fine-tuning.
        names = list(used)
        late = [n for n in left if any(used[x] in held for x in names[: names.index(n)])]
        if late and len(left) <= len(names) / 2:
            return (
                f"{listed(late)} get a gradient but never change: the optimizer does not hold "
                "them. Give it model.parameters(), or set requires_grad = False if that is meant."
            )
    return None


def _unregistered(case: Case) -> Iterator[str]:
    known = {id(x) for each in case.optimizers for x in parameters_of(each)}
    known |= set(map(id, case.model.parameters()))
    for path, module in case.model.named_modules():
        for name in sorted(vars(module).keys() - compat.MODULES_OWN):
            if isinstance(value := vars(module)[name], list | tuple | dict):
                items = value.values() if isinstance(value, Mapping) else value[:100]
                weights = [p for x in items if isinstance(x, nn.Module) for p in x.parameters()]
                if any(each.grad is not None and id(each) not in known for each in weights):
                    yield compat.plain_name(f"{path}.{name}").lstrip(".")


def no_gradient(case: Case) -> Verdict:
    for optimizer in case.optimizers:
        steps = [each for each in case.needs_steps() if each.optimizer is optimizer]
        held = {id(each) for each in parameters_of(optimizer)}
        is_alone = len(case.optimizers) == 1  # one of several may be waiting for its turn
        if is_alone and len(steps) > 1 and not any(x.with_gradient & held for x in steps):
            cure = "Call loss.backward() before optimizer.step()"
            if steps[-1].backwards:
                cure = (
                    "Look for a zero_grad() between backward() and step(), for a loss that is "
                    "detached from the model, and for requires_grad = False"
                )
            return f"None of the optimizer's {len(held):,} parameters has a gradient. {cure}."
    return _cut_off(case) if case.lab and len(case.optimizers) == 1 else None


def _cut_off(case: Case) -> Verdict:
    """Weights that change the loss, though their gradient says not. An unused layer does not."""
    lab, traced = case.needs_lab(), case.steps[-1].losses[0]
    held = set(map(id, parameters_of(case.optimizers[0])))
    named = {name: each for name, each in case.parameters().items() if id(each) in held}
    meant, closed = set[int](), list[bool]()

    def note(module: nn.Module, *_: object) -> None:
        if not torch.is_grad_enabled():  # someone has written no_grad
            meant.update(map(id, module.parameters()))

    def see(name: str, _: object, result: object) -> None:
        if "relu" in name and isinstance(result, torch.Tensor):
            closed.append(bool((result > 0).float().mean() < 0.02))

    with lab.untouched():
        with ForwardHooks(case.model.modules(), after=note):
            loss = lab.replay(traced, see=see).loss
        if not (named and loss.requires_grad and loss.isfinite().all()):
            return None
        found = gradients_of(loss, list(named.values()))
    gradients = dict(zip(named, found, strict=True))
    reached = set().union(*(step.with_gradient for step in case.recorded))
    cut = [n for n, p in named.items() if id(p) not in reached | meant and gradients[n] is None]
    cause = "a .detach(), .data, .numpy() or torch.tensor(...)"
    if not cut and not any(closed):
        cut = [n for n, g in gradients.items() if g is not None and not _has_any(g)]
        cause = "a step without a slope, such as round or sign,"
        cut = cut if _flat_step(loss) else []
    if not cut:
        return None
    with lab.training():
        for name in cut:
            weight, noise = named[name].data, torch.Generator().manual_seed(0)
            weight += 0.1 * torch.randn(weight.shape, generator=noise).to(weight)
        moved = lab.replay(traced).loss
    if torch.allclose(moved, loss, rtol=1e-5, atol=0):
        return None
    return (
        f"{listed(cut)} shape the loss but get no gradient, so {len(cut):,} of {len(named):,} "
        f"parameters never learn. Remove {cause} between them and the loss."
    )


def _has_any(gradient: torch.Tensor) -> bool:
    return bool(compat.stored_values(gradient).any())


def _flat_step(loss: torch.Tensor) -> bool:
    return any(
        x.name().startswith(("Round", "Sign", "Sgn", "Floor", "Ceil")) for x in nodes_of(loss)
    )


def gradients_not_cleared(case: Case) -> Verdict:
    case.losses()
    for optimizer in case.optimizers:
        steps = [
            x for x in case.recorded if x.optimizer is optimizer and x.backwards and x.is_whole
        ]
        stale = sum(not each.was_cleared for each in steps)
        if stale >= max(2, len(steps) / 2):
            return (
                f"In {stale} of {len(steps)} steps, backward() added to the gradients of the step "
                "before, so old gradients pile up. Call optimizer.zero_grad() once for each step."
            )
    return None


def wrong_mode(case: Case) -> Verdict:
    modes = case.modes
    case.needs_steps()
    if not modes.layers:
        return _always_drops(case)
    layers = f"{listed(list(modes.layers))} (dropout or BatchNorm)"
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
    return _always_drops(case)


def _always_drops(case: Case) -> Verdict:
    shares = []

    def see(name: str, keywords: Mapping[str, Any], _: object) -> None:
        if name.startswith("dropout") and keywords.get("training") and keywords.get("p"):
            shares.append(keywords["p"])

    traced = next((x for step in case.recorded for x in step.losses if x.has_values()), None)
    if not (case.lab and traced):
        return None
    if any("dropout" in getattr(x.function, "__name__", "") for x in traced.calls):
        return None  # dropout that the loop applies itself is not the model's
    with case.lab.untouched(evaluating=True):
        case.lab.replay(traced, see=see)
    if not shares:
        return None
    return (
        f"In eval mode the model still drops {shares[0]:.0%} of some units, so its predictions are "
        "noisy. Give F.dropout training=self.training, or use nn.Dropout."
    )
