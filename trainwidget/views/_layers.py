import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.facts import Scene
from ..data.sample_set import SampleSet
from ._context import ViewContext
from ._view import BuiltInView

MOST_ROWS = 24
SAMPLES = 256
_VALUES = 4096  # of each weight, spread evenly: enough for a size, with no copy of the model
_RECTIFIERS = (nn.ReLU, nn.ReLU6)


class Layers(BuiltInView):
    """For each layer: the size of its gradient, of its update, and its share of dead units.

    The gradient is a root mean square. The update is a share of the weights' size. A unit is dead
    if the ``nn.ReLU`` after its layer gives zero for each of a few hundred samples of ``data``.

    Each row is about the layer's largest weight tensor.

    - gradient: its root mean square, after any clipping.
    - update / weight: the norm of one step's change over the norm of the weights, from about 4,000
      of them if there are more.
    - dead units: the share of units or channels that are zero for each of a few hundred samples.

    Dead units are found behind ``nn.ReLU`` and ``nn.ReLU6`` modules, and not behind a call of
    ``F.relu``. The update is measured on some steps only, so after a pause it may be older than the
    rest. The view then names its step.
    """

    needs_a_step = True
    prefers_training_data = True
    _before: dict[str, Tensor] | None = None
    _measured: tuple[object, int, dict[str, tuple[Tensor | None, Tensor]]] | None = None

    def __init__(self, data: Any = None, *, title: str = "layers") -> None:
        super().__init__(data, title)

    def before_step(self, context: ViewContext) -> None:
        """Note the weights before a step that is measured."""
        self._before = {name: _spread(weight) for name, _, weight in _layers(context.model)}
        self._taken = context.record.history, context.step

    def after_step(self, context: ViewContext) -> None:
        """Measure the update that the step made."""
        before, self._before = self._before, None
        history, step = context.record.history, context.step
        if before is None or self._taken[0] is not history or self._taken[1] != step - 1:
            return
        sizes = {}
        for name, _, weight in _layers(context.model):
            old = before[name]
            sizes[name] = _gradient_size(weight), (_spread(weight) - old).norm() / old.norm()
        self._measured = history, step, sizes

    def draw(self, context: ViewContext) -> Scene:
        """The table of layers as they are now."""
        history, step, sizes = self._measured or (None, 0, {})
        now = context.step
        if history is not context.record.history:
            sizes = {}
        layers = list(_layers(context.model))
        dead, rows = _dead_units(context, context.samples(), layers), []
        places = torch.linspace(0, len(layers) - 1, min(len(layers), MOST_ROWS)).round().long()
        for name, module, weight in (layers[place] for place in places.tolist()):
            gradient, update = sizes.get(name, (None, None))
            if not sizes or step != now:
                gradient = _gradient_size(weight)  # it stays until the next step begins
            rows.append(
                {
                    "name": name,
                    "kind": type(module).__name__,
                    "frozen": not context.subject.trains(weight),
                    "gradient": _finite(gradient),
                    "update": _finite(update),
                    "dead": dead.get(name),
                }
            )
        notes = [f"{len(rows)} of {len(layers)} layers"] if len(rows) < len(layers) else []
        if not sizes:
            notes.append("no update has been measured yet")
        elif step != now:
            notes.append(f"updates are those of step {step:,}")
        return Scene("layers", {"rows": rows}, " · ".join(notes) or "the bars are on a log scale")


def _layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    """Each module with weights of its own, and the largest of them."""
    for name, module in model.named_modules():
        own = [each for each in module.parameters(recurse=False) if each.numel()]
        if own:
            yield name or "model", module, max(own, key=torch.numel)


def _spread(weight: Tensor) -> Tensor:
    flat = weight.detach().reshape(-1)
    kept = flat[:: (len(flat) // _VALUES) | 1]  # odd, so that it does not stay in one column
    return kept.to(torch.promote_types(kept.dtype, torch.float32), copy=True)


def _gradient_size(weight: Tensor) -> Tensor | None:
    if weight.grad is None:
        return None
    values = weight.grad.coalesce().values() if weight.grad.is_sparse else weight.grad
    size: Tensor = torch.linalg.vector_norm(values.detach())
    return size / math.sqrt(weight.numel())


def _finite(value: Tensor | None) -> float | None:
    return float(value) if value is not None and value.isfinite() else None


def _dead_units(
    context: ViewContext, samples: SampleSet, layers: list[tuple[str, nn.Module, Tensor]]
) -> dict[str, float]:
    """A rectifier counts for the layer that ran last before it, so one may serve many."""
    alive: dict[str, Tensor] = {}
    latest: list[tuple[str, nn.Module]] = []

    def ran(name: str, module: nn.Module, *_: Any) -> None:
        latest[:] = [(name, module)]

    def rectified(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        if latest and output.ndim > 1:
            name, layer = latest.pop()
            units = -1 if isinstance(layer, nn.Linear | nn.LayerNorm | nn.Embedding) else 1
            fired = output.movedim(units, -1).flatten(0, -2).amax(0) > 0
            alive[name] = fired | alive[name] if name in alive else fired

    rectifiers = [each for each in context.model.modules() if isinstance(each, _RECTIFIERS)]
    if not rectifiers or isinstance(context.model, torch.jit.ScriptModule):
        return {}
    with ExitStack() as hooks:
        for name, module, _ in layers:
            hooks.enter_context(module.register_forward_hook(partial(ran, name)))
        for module in rectifiers:
            hooks.enter_context(module.register_forward_hook(rectified))
        # Spread over the data, which may be sorted by class.
        for batch in samples.batches[:: max(samples.count // SAMPLES, 1)]:
            context.outcome(batch)
    return {name: 1 - float(fired.float().mean()) for name, fired in alive.items()}
