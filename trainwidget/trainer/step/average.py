"""``ema=``: a moving average of the weights, which stands in for them whenever they are used."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import get_ema_multi_avg_fn

from ...torchutil.compat import plain_name
from ...torchutil.weights import Weights


class Average:
    """The values of torch's ``AveragedModel``: the first update copies, and buffers are not in it.

    Like the optimizer's state it belongs to the trainer, and carries on into the next run.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.values: dict[str, Tensor] = {}
        self.set_aside = False  # the model has been given its best weights

    def update(self, model: nn.Module) -> None:
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for name, parameter in _parameters_of(model):
            if (value := self._beside(name, parameter)) is None:
                self.values[name] = parameter.detach().clone()
                continue
            values, parameters = groups.setdefault((value.device, value.dtype), ([], []))
            values.append(value)
            parameters.append(parameter)
        move = get_ema_multi_avg_fn(self.decay)  # type: ignore[no-untyped-call]
        for values, parameters in groups.values():
            move(values, parameters, None)

    def pairs(self, model: nn.Module) -> list[tuple[Tensor, Tensor]]:
        """Each parameter that the average would change, with its value there."""
        named = () if self.set_aside else _parameters_of(model)
        return [
            (each, value)
            for name, each in named
            if (value := self._beside(name, each)) is not None
            and (each.requires_grad or not torch.equal(each, value))
        ]

    def _beside(self, name: str, parameter: Tensor) -> Tensor | None:
        if (value := self.values.get(name)) is None or value.shape != parameter.shape:
            return None
        value = self.values[name] = value.to(parameter)
        return value


def _parameters_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, each in model.named_parameters():
        if not is_lazy(each) and (each.is_floating_point() or each.is_complex()):
            yield plain_name(name), each


class AveragedWeights(Weights):
    """The average goes wherever the weights go: into snapshots, checkpoints and other processes."""

    average: Average

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """For the block, the model has the average."""
        pairs = self.average.pairs(self.model)
        trained = [(each, each.detach().clone()) for each, _ in pairs]
        try:
            self._write(pairs)
            yield
        finally:
            self._write(trained)

    def _write(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for parameter, value in pairs:
            self.frozen.before_writing(parameter)
            parameter.data.copy_(value)  # neither autograd nor a checkpoint takes it for an edit

    def state_dict(self) -> dict[str, Any]:
        own = {"values": dict(self.average.values), "set_aside": self.average.set_aside}
        return super().state_dict() | {"average": own}

    def load_state_dict(self, state: dict[str, Any], *, keep: Collection[str] = ()) -> None:
        super().load_state_dict(state, keep=keep)
        own = state.get("average", {"values": {}, "set_aside": False})
        self.average.values = {name: each.clone() for name, each in own["values"].items()}
        self.average.set_aside = own["set_aside"]
