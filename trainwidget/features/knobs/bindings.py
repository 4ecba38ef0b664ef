"""Bindings, which connect a knob's control to what it sets in one run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from ...core import checks
from ...core.checks import Scalar
from ...core.facts import KnobStatus
from ...data.sources import Batching
from ...loop.rates import SteeredRate
from ...torchutil import compat
from .knob import Knob, PhaseSchedule, checked_value

_NEXT_EPOCH = "The loader's workers see a turn from the next epoch"
_DECAYS = (0.0, 1e-5, 1e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)


class KnobBinding:
    """Reads and writes one value. Only ``checked`` is called off the training thread."""

    view: KnobStatus  # describes the control. Its value is ignored
    schedule: Mapping[str | None, PhaseSchedule] = {}  # by phase, or by None for the whole run

    def checked(self, value: Scalar) -> Scalar:
        return checked_value(self.view, value)

    def read(self) -> Scalar:
        raise NotImplementedError

    def write(self, value: Scalar) -> None:
        raise NotImplementedError

    def turn(self, value: Scalar) -> None:
        """Apply a ``set_knob`` command. Loading a state calls ``write`` instead."""
        self.write(value)

    def remember(self) -> None:
        """Save the present value, for ``put_back``."""
        self._original = self.read()

    def put_back(self) -> None:
        self.write(self._original)


def bindings_of(
    knobs: Iterable[object],
    model: nn.Module | None,
    optimizer: Optimizer,
    further_rates: Iterable[SteeredRate],
    train_sets: Iterable[object],
    batch_size: Callable[[], KnobBinding] | None = None,
) -> dict[str, KnobBinding]:
    """Check ``knobs=``, and bind each knob and each further optimizer's rate. Nothing is set."""
    built_in: Mapping[str, Callable[[], KnobBinding]] = {
        "weight_decay": lambda: WeightDecay(optimizer),
        "momentum": lambda: Momentum(optimizer),
        "dropout": lambda: Dropout(model),
        "batch_size": batch_size or _no_batch_size,
    }
    has_workers = any(isinstance(each, DataLoader) and each.num_workers for each in train_sets)
    bindings: list[KnobBinding] = [RateKnob(each) for each in further_rates]
    for knob in knobs:
        if isinstance(knob, Knob):
            bindings.append(UserKnob(knob, has_workers))
        elif isinstance(knob, str):
            checks.choice("knobs", knob, built_in)
            bindings.append(built_in[knob]())
        else:
            raise TypeError(f"knobs holds {knob!r}. Give a tw.Knob or one of {list(built_in)}.")
    named: dict[str, KnobBinding] = {}
    for binding in bindings:
        if named.setdefault(binding.view.name, binding) is not binding:
            raise ValueError(f"Two knobs are called {binding.view.name!r}. Give each its own name.")
    return named


def _no_batch_size() -> KnobBinding:
    raise ValueError(
        'knobs: "batch_size" needs data that the trainer batches itself. Give a Dataset or an '
        "(X, y) pair in place of the batches."
    )


class UserKnob(KnobBinding):
    def __init__(self, knob: Knob, has_workers: bool = False) -> None:
        self._knob, self.view, self.schedule = knob, knob._view, knob._schedule  # noqa: SLF001
        # Workers hold a copy of the dataset, which may read any knob but one on a loss.
        owner = knob._attribute[0] if knob._attribute else None  # noqa: SLF001
        if has_workers and not isinstance(owner, compat.Loss):
            self.view = replace(self.view, note=_NEXT_EPOCH)

    def read(self) -> Scalar:
        return checks.scalar(self._knob.value)

    def write(self, value: Scalar) -> None:
        self._knob._set(value)  # noqa: SLF001


class UserKnobs:
    """The values of the user's knobs, which a dataset may read as it makes a batch."""

    def __init__(self, knobs: Iterable[object]) -> None:
        self._knobs = {each.name: UserKnob(each) for each in knobs if isinstance(each, Knob)}

    def values(self) -> dict[str, Scalar]:
        return {name: knob.read() for name, knob in self._knobs.items()}

    @contextmanager
    def as_of(self, values: Mapping[str, Scalar]) -> Iterator[None]:
        """Give the knobs these earlier values for the block, to make earlier batches again."""
        with ExitStack() as stack:
            for name, now in self.values().items():
                if values.get(name, now) != now:
                    stack.callback(self._knobs[name].write, now)
                    self._knobs[name].write(values[name])
            yield


class RateKnob(KnobBinding):
    """The learning rate of an optimizer after the first."""

    def __init__(self, rate: SteeredRate) -> None:
        self._rate, self.view = rate, KnobStatus(rate.name, "rate", 0.0)

    def checked(self, value: Scalar) -> Scalar:
        return checks.amount(self._rate.name, value)

    def read(self) -> float:
        return self._rate.read()

    def turn(self, value: Scalar) -> None:
        self._rate.set(float(value))

    def write(self, value: Scalar) -> None:
        """Do nothing: ``SteeredRate`` has its own state, and leaves the groups unchanged."""


class BatchSize(KnobBinding):
    """The size of the batches that Trainer makes. ``counts`` are the training sets' lengths."""

    def __init__(
        self,
        batching: Batching,
        counts: list[int],
        resizing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._batching, self._resizing = batching, resizing
        sizes = {batching.size, *(2**power for power in range(13) if 2**power <= max(counts))}
        options = tuple(size for size in sorted(sizes) if not self._leaves_one_alone(size))
        self.view = KnobStatus("batch_size", "menu", batching.size, options=options)

    def _leaves_one_alone(self, size: int) -> bool:
        return size == 1 and self._batching.join_single

    def checked(self, value: Scalar) -> Scalar:
        if self._leaves_one_alone(size := checks.whole("batch_size", value)):
            raise ValueError(
                f"batch_size={size} leaves a batch of one sample, which BatchNorm cannot train "
                "on. Give another size."
            )
        return size

    def read(self) -> Scalar:
        return self._batching.size

    def write(self, value: Scalar) -> None:
        self._batching.size = int(value)

    def turn(self, value: Scalar) -> None:
        with self._resizing():
            self.write(value)

    def put_back(self) -> None:
        """Do nothing: the size belongs to the run, and is saved in the run's state."""


class _Proportional(KnobBinding):
    """One knob for several groups or layers. It sets the largest, and the others keep ratios."""

    def _get(self) -> list[float]:
        raise NotImplementedError

    def _put(self, values: list[float]) -> None:
        raise NotImplementedError

    def read(self) -> Scalar:
        return max(self._get())

    def remember(self) -> None:
        self._originals = self._get()

    def write(self, value: Scalar) -> None:
        largest, added = max(self._originals), self._get()[len(self._originals) :]
        ratios = [each / largest if largest else 1.0 for each in self._originals]
        self._put([float(value) * ratio for ratio in ratios + [1.0] * len(added)])

    def put_back(self) -> None:
        self._put(self._originals)

    def checked(self, value: Scalar) -> Scalar:
        if (number := checks.amount(self.view.name, value)) >= 1:
            raise ValueError(f"{self.view.name}={number} is too large. Give less than 1.")
        return number


class WeightDecay(_Proportional):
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


class Momentum(_Proportional):
    """SGD's momentum or Adam's first beta. A hook sets it before each step, over any schedule."""

    view = KnobStatus("momentum", "slider", 0.0, 0.0, 0.99)

    def __init__(self, optimizer: Optimizer) -> None:
        if any({"momentum", "betas"}.isdisjoint(group) for group in optimizer.param_groups):
            raise ValueError(f"knobs: {type(optimizer).__name__} has no momentum. Use SGD or Adam.")
        self._optimizer = optimizer
        self._held: float | None = None
        self._hook: RemovableHandle | None = None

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


class Dropout(_Proportional):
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

    def _get(self) -> list[float]:
        return [float(getattr(*place)) for place in self._places]

    def _put(self, values: list[float]) -> None:
        for (module, name), value in zip(self._places, values, strict=True):
            setattr(module, name, value)
