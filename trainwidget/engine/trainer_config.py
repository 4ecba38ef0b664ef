"""How to take a step: the checked arguments of ``Trainer``."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..core import checks
from ..data.meaning import Meaning
from ..forward.objective import HALF_TYPES, Forward, Loss
from ..torchutil.devices import is_one_of_several, local_rank
from ..torchutil.optimizers import is_optimizer
from ..torchutil.tensors import dtype_of


@dataclass(frozen=True)
class TrainerConfig:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Loss | None
    metrics: dict[str, Any]
    accumulate: int
    clip_norm: float | None
    precision: str | None
    device: torch.device | None
    forward: Forward | None
    valid_forward: Forward | None
    meaning: Meaning = field(default_factory=Meaning, kw_only=True)
    join_single: bool = field(default=False, kw_only=True)  # see Batching

    def __post_init__(self) -> None:
        _check_model(self.model)
        _check_optimizer(self.optimizer, self.model)
        if isinstance(self.loss, type):
            raise TypeError(f"loss is a class. Make one: {self.loss.__name__}().")
        for name in ("loss", "forward", "valid_forward"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name}={value!r} cannot be called. Give a function or a module.")
        checks.whole("accumulate", self.accumulate)
        if self.clip_norm is not None:
            checks.amount("clip_norm", self.clip_norm, zero=False)
        checks.choice("precision", self.precision, [None, *HALF_TYPES])

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.model)

    @property
    def home(self) -> torch.device:
        """Where the training happens."""
        return self.device or next(self.model.parameters()).device

    def move(self) -> None:
        if self.device and any(each.device != self.device for each in self.model.parameters()):
            self.model.to(self.device)
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # its state follows
        if isinstance(self.loss, nn.Module):
            self.loss.to(self.home)


def device_of(device: str | torch.device | None) -> torch.device | None:
    if device is None:
        return None
    if device == "auto":
        found = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
        device = found or "cpu"
    if str(device) == "cuda" and is_one_of_several():
        device = torch.device("cuda", local_rank())
    try:
        return torch.empty(0, device=device).device  # with its index
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(
            f'device={device!r} cannot be used here ({cause}). Use "auto" or "cpu".'
        ) from None


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}. Give a torch.nn.Module.")


def _check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if isinstance(optimizer, type) or not is_optimizer(optimizer):
        raise TypeError(
            f"optimizer is {type(optimizer).__name__}. Give one that is built, such as "
            "torch.optim.Adam(model.parameters())."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError(
            "optimizer: LBFGS runs the model many times in one step, which the trainer does not. "
            "Use another optimizer, such as Adam."
        )
    own = {id(each) for each in model.parameters()}
    if not any(id(each) in own for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            "optimizer holds none of the model's parameters. If the model was made again, make "
            "the optimizer again too."
        )
    for group in optimizer.param_groups:
        checks.amount("optimizer: lr", group.get("lr"))
