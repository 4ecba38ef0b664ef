"""Whether the signal gets through the layers, forwards and backwards."""

from torch import Tensor, nn

from ....torchutil import compat
from ....torchutil.hooks import ForwardHooks
from ..case import Case, Verdict
from ..lab import gradients_of

_RELUS = {"relu", "relu_", "relu6"}
_FEWEST_ROWS = 64


def dead_units(case: Case) -> Verdict:
    lab, losses = case.needs_lab(), [traced for step in case.steps for traced in step.losses]
    weighted = {x: n for n, x in case.model.named_modules() if list(x.parameters(recurse=False))}
    alive: dict[tuple[str, int], Tensor] = {}
    latest: list[nn.Module] = []

    def note(layer: nn.Module, *_: object) -> None:
        if not isinstance(layer, compat.BatchNorm):
            latest[:] = [layer]

    def see(name: str, _: object, result: object) -> None:
        if name in _RELUS and isinstance(result, Tensor) and latest and result.ndim > 1:
            units = result.movedim(-1 if isinstance(latest[0], nn.Linear) else 1, 0).flatten(1)
            key = compat.plain_name(weighted[latest[0]]), len(units)
            alive[key] = (units != 0).any(1) | alive.get(key, False)

    with lab.untouched(), ForwardHooks(weighted, after=note):
        rows = 0
        for traced in losses:
            lab.replay(traced, see=see)
            rows += len(traced.inputs()[0].tensor)
            if rows >= 4 * _FEWEST_ROWS or all(x.float().mean() > 0.5 for x in alive.values()):
                break
    for (layer, count), units in alive.items():
        dead = count - int(units.sum())
        if dead >= 0.8 * count and (case.is_stuck or dead >= 0.95 * count):
            if dead < count and case.error < 0.3 * case.chance:
                continue  # it needs no more
            return (
                f"{dead:,} of the {count:,} ReLU units after {layer} are zero for every sample, so "
                "they pass nothing on and cannot learn. Start again with torch's own "
                "initialisation and a lower rate, or use LeakyReLU."
            )
    return None


def vanishing_gradients(case: Case) -> Verdict:
    lab = case.needs_lab()
    tables = {id(x.weight) for x in case.model.modules() if isinstance(x, nn.Embedding)}
    every = {name: each for name, each in case.parameters().items() if id(each) not in tables}
    named = {name: each for name, each in every.items() if each.ndim > 1}
    if len(named) < 2 or not case.is_stuck:
        return None
    with lab.untouched():
        loss = lab.replay(case.steps[0].losses[0]).loss
        found = gradients_of(loss, list(case.parameters().values()))
    pairs = zip(case.parameters(), found, strict=True)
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
    is_gated = case.step < 10 and not all(each.any() for each in case.parameters().values())
    # One weight may get little though the gradient flows past it, as attention's queries do.
    early = [*norms][: max(len(norms) // 5, [*norms].index(first) + 1)]
    first, last = max(early, key=norms.__getitem__), max(norms, key=norms.__getitem__)
    weakest = norms[first]
    share = 1e-3 if case.step >= 30 and len(named) > 3 else 1e-5
    if weakest < share * norms[last] and not (is_gated and not weakest):
        return (
            f"The gradient's norm is {weakest:.1e} at {first} against {norms[last]:.1e} at {last}, "
            "so the first layers hardly learn. Use ReLU in place of sigmoid or tanh, torch's own "
            "initialisation, and fewer layers or residual connections."
        )
    return None
