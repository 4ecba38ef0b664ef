"""Wiring ``knobs=`` to a model and an optimizer, in any loop. The ready-made knobs are here."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from ...core import checks
from ...core.checks import Scalar
from ...core.facts import KnobStatus
from ...torchutil import compat
from .bindings import KnobBinding, UserKnob, by_name
from .knob import Knob

NEXT_EPOCH = "The loader's workers see a turn from the next epoch"
_DECAYS = (0.0, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


def bindings_of(
    knobs: Iterable[object],
    model: nn.Module | None,
    optimizer: Optimizer,
    data: Iterable[object] = (),
    batch_size: Callable[[], KnobBinding] | None = None,
) -> dict[str, KnobBinding]:
    """Check ``knobs=`` and change nothing. ``data`` is the training data, of whatever kind."""
    ready: Mapping[str, Callable[[], KnobBinding]] = {
        "weight_decay": lambda: WeightDecay(optimizer),
        "momentum": lambda: Momentum(optimizer),
        "dropout": lambda: Dropout(model),
        "batch_size": batch_size or _no_batch_size,
    }
    loaders = [each for each in data if isinstance(each, DataLoader) and each.num_workers]
    bindings: list[KnobBinding] = []
    for knob in knobs:
        if isinstance(knob, Knob):
            bindings.append(UserKnob(knob, _when(knob, loaders)))
        elif isinstance(knob, str):
            checks.choice("knobs", knob, ready)
            bindings.append(ready[knob]())
        else:
            raise TypeError(f"knobs holds {knob!r}. Give a tw.Knob or one of {list(ready)}.")
    return by_name(bindings)


def _no_batch_size() -> KnobBinding:
    raise ValueError(
        'knobs: "batch_size" needs data that the trainer batches itself. Give a Dataset or an '
        "(X, y) pair in place of the batches."
    )


def _when(knob: Knob, loaders: list[DataLoader[Any]]) -> str:
    """Workers hold a copy of the dataset. What reads a plain knob is unknown: it may be them."""
    owner = knob._attribute[0] if knob._attribute else None  # noqa: SLF001
    return NEXT_EPOCH if loaders and not isinstance(owner, compat.Loss) else ""


class _Shared(KnobBinding):
    """One number for several places. It sets the largest, and the others keep their ratios."""

    def _get(self) -> list[float]:
        raise NotImplementedError

    def _put(self, values: list[float]) -> None:
        raise NotImplementedError

    def read(self) -> Scalar:
        return max(self._get())

    def remember(self) -> None:
        self._before = self._get()

    def write(self, value: Scalar) -> None:
        largest, added = max(self._before), self._get()[len(self._before) :]
        ratios = [each / largest if largest else 1.0 for each in self._before]
        self._put([float(value) * ratio for ratio in ratios + [1.0] * len(added)])

    def put_back(self) -> None:
        self._put(self._before)

    def _fraction(self, value: Scalar) -> float:
        if (number := checks.amount(self.view.name, value)) >= 1:
            raise ValueError(f"{self.view.name}={number} is too large. Give less than 1.")
        return number


class WeightDecay(_Shared):
    view = KnobStatus("weight_decay", "menu", 0.0, options=_DECAYS)

    def __init__(self, optimizer: Optimizer) -> None:
        if any("weight_decay" not in group for group in optimizer.param_groups):
            raise ValueError(f"knobs: {type(optimizer).__name__} has no weight decay. Use AdamW.")
        self._optimizer = optimizer

    def checked(self, value: Scalar) -> Scalar:
        return checks.amount("weight_decay", value)

    def _get(self) -> list[float]:
        return [float(group["weight_decay"]) for group in self._optimizer.param_groups]

    def _put(self, values: list[float]) -> None:
        for group, value in zip(self._optimizer.param_groups, values, strict=False):
            group["weight_decay"] = value


class Momentum(_Shared):
    """Adam's is its first beta. Once turned it is held, whatever a schedule writes."""

    view = KnobStatus("momentum", "slider", 0.0, 0.0, 0.99)

    def __init__(self, optimizer: Optimizer) -> None:
        if any({"momentum", "betas"}.isdisjoint(group) for group in optimizer.param_groups):
            raise ValueError(f"knobs: {type(optimizer).__name__} has no momentum. Use SGD or Adam.")
        self._optimizer = optimizer
        self._held: float | None = None
        self._hook: RemovableHandle | None = None

    def checked(self, value: Scalar) -> Scalar:
        return self._fraction(value)

    def read(self) -> Scalar:
        return super().read() if self._held is None else self._held

    def write(self, value: Scalar) -> None:
        self._held = float(value)
        self._hook = self._hook or self._optimizer.register_step_pre_hook(self._hold)
        self._hold()

    def _hold(self, *_: object) -> None:
        assert self._held is not None
        super().write(self._held)

    def put_back(self) -> None:
        if self._hook:
            self._hook.remove()
        self._held = self._hook = None
        super().put_back()

    def _get(self) -> list[float]:
        groups = self._optimizer.param_groups
        return [float(g["betas"][0] if "betas" in g else g["momentum"]) for g in groups]

    def _put(self, values: list[float]) -> None:
        for group, value in zip(self._optimizer.param_groups, values, strict=False):
            if "betas" in group:
                group["betas"] = (value, *group["betas"][1:])
            else:
                group["momentum"] = value
        if isinstance(self._optimizer, torch.optim.RMSprop) and any(values):
            # It makes this buffer at its first step or never.
            for parameter, state in self._optimizer.state.items():
                if state and "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)


class Dropout(_Shared):
    view = KnobStatus("dropout", "slider", 0.0, 0.0, 0.9)

    def __init__(self, model: nn.Module | None) -> None:
        self._places: list[tuple[nn.Module, str]] = []
        for module in model.modules() if model is not None else ():
            if isinstance(module, compat.Dropout):
                self._places.append((module, "p"))
            elif isinstance(module, nn.MultiheadAttention) or (
                isinstance(module, nn.RNNBase) and module.num_layers > 1
            ):
                self._places.append((module, "dropout"))
        if not self._places:
            raise ValueError(
                'knobs: "dropout" found no dropout layer in the model. Add nn.Dropout(0.0) where '
                "it should act."
            )

    def checked(self, value: Scalar) -> Scalar:
        return self._fraction(value)

    def _get(self) -> list[float]:
        return [float(getattr(*place)) for place in self._places]

    def _put(self, values: list[float]) -> None:
        for (module, name), value in zip(self._places, values, strict=True):
            setattr(module, name, value)
