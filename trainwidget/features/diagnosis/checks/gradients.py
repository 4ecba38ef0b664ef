"""Whether the gradient gets through the layers to the weights, and the optimizer uses it."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from ....torchutil import compat
from ....torchutil.graphs import graph_nodes
from ....torchutil.hooks import ForwardHooks
from ....torchutil.optimizers import parameters_of
from ..context import CheckContext, CheckResult, abridged
from ..replayer import gradients_of

_FLAT_OPS = ("Round", "Sign", "Sgn", "Floor", "Ceil")  # their gradient is zero everywhere
_RELUS = {"relu", "relu_", "relu6"}
_MIN_ROWS = 64


def not_in_optimizer(ctx: CheckContext) -> CheckResult:
    """Find weights that no optimizer holds, unless that looks like deliberate fine-tuning."""
    if hidden := list(_unregistered(ctx)):
        return (
            f"{abridged(hidden)} will not train: a plain list or dict hides its layers from "
            "model.parameters(). Put them in an nn.ModuleList or an nn.ModuleDict."
        )
    recorded, named = ctx.require_steps(), ctx.parameters()
    held = {id(x) for each in ctx.optimizers for x in parameters_of(each)}
    reached = set().union(*(step.with_gradient for step in recorded))
    stepped = held | ctx.moved_by_others()
    used = {name: id(each) for name, each in named.items() if id(each) in reached}
    left = [n for n, key in used.items() if key not in stepped]
    foreign = held - set(map(id, ctx.model.parameters())) - reached
    if left and foreign:
        return (
            f"{abridged(left)} will not train: the optimizer holds other parameters, which are not "
            "in the model. Make the optimizer again, after the model and each of its layers."
        )
    if not reached & held and foreign and not set(map(id, named.values())) & held:
        return (
            f"The optimizer holds none of the model's {len(named):,} parameters, so nothing "
            "trains. Make it again, after the model."
        )
    if left and ctx.replayer and len(recorded) > 1:
        # A body that is left out under a head that trains is fine-tuning.
        names = list(used)
        late = [n for n in left if any(used[x] in held for x in names[: names.index(n)])]
        if late and len(left) <= len(names) / 2:
            return (
                f"{abridged(late)} get a gradient but never change: the optimizer does not hold "
                "them. Give it model.parameters(), or set requires_grad = False if that is meant."
            )
    return None


def _unregistered(ctx: CheckContext) -> Iterator[str]:
    """The plain lists and dicts that hide layers with gradients from ``model.parameters()``."""
    known = {id(x) for each in ctx.optimizers for x in parameters_of(each)}
    known |= set(map(id, ctx.model.parameters()))
    for path, module in ctx.model.named_modules():
        for name in sorted(vars(module).keys() - compat.MODULES_OWN):
            if isinstance(value := vars(module)[name], list | tuple | dict):
                items = value.values() if isinstance(value, Mapping) else value[:100]
                weights = [p for x in items if isinstance(x, nn.Module) for p in x.parameters()]
                if any(each.grad is not None and id(each) not in known for each in weights):
                    yield compat.plain_name(f"{path}.{name}").lstrip(".")


def no_gradient(ctx: CheckContext) -> CheckResult:
    for optimizer in ctx.optimizers:
        steps = [each for each in ctx.require_steps() if each.optimizer is optimizer]
        held = {id(each) for each in parameters_of(optimizer)}
        is_alone = len(ctx.optimizers) == 1  # one of several may be waiting for its turn
        if is_alone and len(steps) > 1 and not any(x.with_gradient & held for x in steps):
            cure = "Call loss.backward() before optimizer.step()"
            if steps[-1].backwards:
                cure = (
                    "Look for a zero_grad() between backward() and step(), for a loss that is "
                    "detached from the model, and for requires_grad = False"
                )
            return f"None of the optimizer's {len(held):,} parameters has a gradient. {cure}."
    return _cut_off(ctx) if ctx.replayer and len(ctx.optimizers) == 1 else None


def _cut_off(ctx: CheckContext) -> CheckResult:
    """Find weights that get no gradient although perturbing them changes the loss."""
    replayer, recorded = ctx.require_replayer(), ctx.steps[-1].losses[0]
    held = set(map(id, parameters_of(ctx.optimizers[0])))
    named = {name: each for name, each in ctx.parameters().items() if id(each) in held}
    no_grad, dead_relus = set[int](), list[bool]()

    def note(module: nn.Module, *_: object) -> None:
        if not torch.is_grad_enabled():  # someone has written no_grad
            no_grad.update(map(id, module.parameters()))

    def on_call(name: str, _: object, result: object) -> None:
        if "relu" in name and isinstance(result, Tensor):
            dead_relus.append(bool((result > 0).float().mean() < 0.02))

    with replayer.isolated():
        with ForwardHooks(ctx.model.modules(), after=note):
            loss = replayer.replay(recorded, on_call=on_call).loss
        if not (named and loss.requires_grad and loss.isfinite().all()):
            return None
        found = gradients_of(loss, list(named.values()))
    gradients = dict(zip(named, found, strict=True))
    reached = set().union(*(step.with_gradient for step in ctx.recorded))
    cut = [n for n, p in named.items() if id(p) not in reached | no_grad and gradients[n] is None]
    cause = "a .detach(), .data, .numpy() or torch.tensor(...)"
    has_flat_op = any(node.name().startswith(_FLAT_OPS) for node in graph_nodes([loss]))
    if not cut and has_flat_op and not any(dead_relus):
        values = {n: compat.stored_values(g) for n, g in gradients.items() if g is not None}
        cut = [name for name, each in values.items() if not each.any()]
        cause = "a step without a slope, such as round or sign,"
    if not cut:
        return None
    with replayer.trial():
        for name in cut:
            weight, noise = named[name].data, torch.Generator().manual_seed(0)
            weight += 0.1 * torch.randn(weight.shape, generator=noise).to(weight)
        moved = replayer.replay(recorded).loss
    if torch.allclose(moved, loss, rtol=1e-5, atol=0):
        return None
    return (
        f"{abridged(cut)} shape the loss but get no gradient, so {len(cut):,} of {len(named):,} "
        f"parameters never learn. Remove {cause} between them and the loss."
    )


def gradients_not_cleared(ctx: CheckContext) -> CheckResult:
    ctx.losses()
    for optimizer in ctx.optimizers:
        steps = [x for x in ctx.recorded if x.optimizer is optimizer and x.backwards and x.is_whole]
        stale = sum(not each.was_cleared for each in steps)
        if stale >= max(2, len(steps) / 2):
            return (
                f"In {stale} of {len(steps)} steps, backward() added to the gradients of the step "
                "before, so old gradients pile up. Call optimizer.zero_grad() once for each step."
            )
    return None


def dead_units(ctx: CheckContext) -> CheckResult:
    replayer, losses = (
        ctx.require_replayer(),
        [recorded for step in ctx.steps for recorded in step.losses],
    )
    weighted = {x: n for n, x in ctx.model.named_modules() if list(x.parameters(recurse=False))}
    alive: dict[tuple[str, int], Tensor] = {}
    latest: list[nn.Module] = []

    def note(layer: nn.Module, *_: object) -> None:
        if not isinstance(layer, compat.BatchNorm):
            latest[:] = [layer]

    def on_call(name: str, _: object, result: object) -> None:
        if name in _RELUS and isinstance(result, Tensor) and latest and result.ndim > 1:
            units = result.movedim(-1 if isinstance(latest[0], nn.Linear) else 1, 0).flatten(1)
            key = compat.plain_name(weighted[latest[0]]), len(units)
            alive[key] = (units != 0).any(1) | alive.get(key, False)

    with replayer.isolated(), ForwardHooks(weighted, after=note):
        rows = 0
        for recorded in losses:
            replayer.replay(recorded, on_call=on_call)
            rows += len(recorded.inputs()[0].tensor)
            if rows >= 4 * _MIN_ROWS or all(x.float().mean() > 0.5 for x in alive.values()):
                break
    for (layer, count), units in alive.items():
        dead = count - int(units.sum())
        if dead >= 0.8 * count and (ctx.is_stuck or dead >= 0.95 * count):
            if dead < count and ctx.error < 0.3 * ctx.baseline:
                continue  # it needs no more
            return (
                f"{dead:,} of the {count:,} ReLU units after {layer} are zero for every sample, so "
                "they pass nothing on and cannot learn. Start again with torch's own "
                "initialisation and a lower rate, or use LeakyReLU."
            )
    return None


def vanishing_gradients(ctx: CheckContext) -> CheckResult:
    replayer = ctx.require_replayer()
    tables = {id(x.weight) for x in ctx.model.modules() if isinstance(x, nn.Embedding)}
    every = {name: each for name, each in ctx.parameters().items() if id(each) not in tables}
    named = {name: each for name, each in every.items() if each.ndim > 1}
    if len(named) < 2 or not ctx.is_stuck:
        return None
    with replayer.isolated():
        loss = replayer.replay(ctx.steps[0].losses[0]).loss
        found = gradients_of(loss, list(ctx.parameters().values()))
    pairs = zip(ctx.parameters(), found, strict=True)
    values = {n: compat.stored_values(g) for n, g in pairs if g is not None and n in every}
    norms = {n: float(g.cpu().double().norm()) for n, g in values.items()}  # MPS has no float64
    first = next((name for name in norms if name in named), None)
    if first is None:
        return None
    if not any(each.any() for each in named.values()):
        return (
            f"All {len(named)} weight matrices are zero, so no gradient passes through them. Keep "
            "torch's own random initialisation."
        )
    # A new adapter or gate begins at zero, and so does the gradient behind it.
    is_gated = ctx.step < 10 and not all(each.any() for each in ctx.parameters().values())
    # One weight may get little though the gradient flows past it, as attention's queries do.
    early = [*norms][: max(len(norms) // 5, [*norms].index(first) + 1)]
    first, last = max(early, key=norms.__getitem__), max(norms, key=norms.__getitem__)
    weakest = norms[first]
    share = 1e-3 if ctx.step >= 30 and len(named) > 3 else 1e-5
    if weakest < share * norms[last] and not (is_gated and not weakest):
        return (
            f"The gradient's norm is {weakest:.1e} at {first} against {norms[last]:.1e} at {last}, "
            "so the first layers hardly learn. Use ReLU in place of sigmoid or tanh, torch's own "
            "initialisation, and fewer layers or residual connections."
        )
    return None
