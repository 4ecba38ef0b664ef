"""How to take a step: the checked arguments of ``Trainer``."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..core import checks
from ..data.schema import DataSchema
from ..forward.objective import HALF_TYPES, Forward, Loss
from ..torchutil.devices import is_one_of_several, local_rank
from ..torchutil.modes import has_batch_norm
from ..torchutil.optimizers import has_modes, is_optimizer, parameters_of
from ..torchutil.tensors import dtype_of
from .step.average import Average

_STEPS_OWN = {
    "accumulate": "Call optimizer.step() in only some of its calls.",
    "clip_norm": "Call torch.nn.utils.clip_grad_norm_ in it.",
    "precision": "Use torch.autocast in it.",
    "forward": "For validation, give valid_forward.",
}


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
    schema: DataSchema = field(default_factory=DataSchema, kw_only=True)
    step: Forward | None = field(default=None, kw_only=True)
    # The optimizers after the first, by the name of each one's rate.
    further: dict[str, torch.optim.Optimizer] = field(default_factory=dict, kw_only=True)
    average: Average | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_model(self.model)
        _check_optimizer("optimizer", self.optimizer, [self.model])
        for name, each in self.further.items():
            _check_optimizer(
                f"optimizer {name.removeprefix('lr/')!r}", each, [self.model, self.loss]
            )
        if isinstance(self.loss, type):
            raise TypeError(f"loss is a class. Make one: {self.loss.__name__}().")
        for name in ("loss", "forward", "valid_forward", "step"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name}={value!r} cannot be called. Give a function or a module.")
        checks.whole("accumulate", self.accumulate)
        if self.clip_norm is not None:
            checks.amount("clip_norm", self.clip_norm, zero=False)
        checks.choice("precision", self.precision, [None, *HALF_TYPES])
        if self.precision == "fp16" and self.home.type == "mps" and torch.__version__ < "2.8":
            raise ValueError(
                f'precision="fp16" needs loss scaling, which torch {torch.__version__} lacks on '
                'MPS. Upgrade to torch 2.8, or use precision="bf16".'
            )
        self._check_step()
        if self.average and has_modes(self.optimizer):
            raise ValueError(
                f"ema cannot be used with {type(self.optimizer).__name__}, which keeps weights of "
                "its own for evaluation. Leave ema out."
            )

    def _check_step(self) -> None:
        if self.step is None:
            if self.further or isinstance(self.optimizer, torch.optim.LBFGS):
                what = "several optimizers need" if self.further else "LBFGS needs"
                raise ValueError(
                    f"optimizer: {what} a step of your own. Give step=, a function of (model, "
                    "batch) that makes the update and returns the loss."
                )
            return
        for name, cure in _STEPS_OWN.items():
            if getattr(self, name) != (1 if name == "accumulate" else None):
                raise ValueError(
                    f"{name} cannot be used with step=, which makes the update. {cure}"
                )
        for each in filter(has_modes, self.further.values()):
            raise ValueError(
                f"optimizer: {type(each).__name__} has train() and eval(), which are switched only "
                "for the first optimizer. Put it first."
            )

    def check_job(self, *, validates: bool, processes: int | None) -> None:
        if self.step is None:
            return
        if processes or is_one_of_several():
            raise ValueError(
                f"step= cannot be used with {'processes=' if processes else 'several ranks'}. "
                "Train in this one process, or write the whole loop and give it to tw.watch."
            )
        if validates and self.loss is None and self.valid_forward is None:
            raise ValueError(
                "valid cannot be measured by step=, which trains. Give Trainer a loss, or a "
                "valid_forward=lambda model, batch: ... that returns one."
            )

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self.optimizer, *self.further.values()]

    def held(self) -> set[int]:
        """The ids of the parameters that some optimizer holds."""
        return {id(each) for optimizer in self.optimizers for each in parameters_of(optimizer)}

    @property
    def join_single(self) -> bool:
        """Whether a last batch of one sample joins the one before, since BatchNorm refuses it."""
        return has_batch_norm(self.model)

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
            for optimizer in self.optimizers:
                optimizer.load_state_dict(optimizer.state_dict())  # its state follows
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


def average_of(ema: float | None) -> Average | None:
    if ema is None:
        return None
    if (decay := checks.amount("ema", ema)) >= 1:
        raise ValueError(f"ema={ema} would never move. Give a decay below 1, such as 0.999.")
    return Average(decay)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}. Give a torch.nn.Module.")


def _check_optimizer(name: str, optimizer: Any, homes: list[object]) -> None:
    if isinstance(optimizer, type) or not is_optimizer(optimizer):
        raise TypeError(
            f"{name} is {type(optimizer).__name__}. Give one that is built, such as "
            "torch.optim.Adam(model.parameters())."
        )
    own = {id(p) for home in homes if isinstance(home, nn.Module) for p in home.parameters()}
    if not any(id(each) in own for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            f"{name} holds none of the model's parameters. If the model was made again, make "
            "the optimizer again too. Several networks go into one nn.ModuleDict."
        )
    for group in optimizer.param_groups:
        checks.amount(f"{name}: lr", group.get("lr"))
