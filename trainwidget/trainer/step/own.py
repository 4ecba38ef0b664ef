"""A step of the user's own, which zeroes the gradients, runs backward and updates by itself."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...data.passes import Pass
from ...forward.counting import samples_in
from ...forward.losses import number
from ...forward.objective import Objective, extras_of
from ...loop.state import Gradients
from ...torchutil import compat
from ...torchutil.optimizers import layers_of
from ...torchutil.weights import Weights
from ..metrics.meter import Meter
from ..trainer_config import TrainerConfig
from .stepper import NO_HOOKS, BatchHooks, Step, Stepper


class OwnStepper(Stepper):
    """Calls ``step=``. It cannot leave a batch out, since the update is made before it sees it."""

    def __init__(
        self, config: TrainerConfig, objective: Objective, weights: Weights, *, validates: bool
    ) -> None:
        super().__init__(config, objective, weights)
        self._validates = validates
        self._losses_alone = Meter({}, objective.facts, objective.device)
        for layer in layers_of(config.optimizer):
            compat.mark_as_stepped(layer)

    def step(self, data: Pass, meter: Meter, hooks: BatchHooks = NO_HOOKS) -> Step:
        step = Step([], batches=1)

        def call(model: Any, batch: Any) -> dict[str, Any]:
            assert self._config.step is not None
            count = samples_in(batch, data.samples())
            parts = _parts_of(self._config.step(model, batch))
            step.loss = parts["loss"]
            return {"count": count, **parts, "loss": step.loss.detach()}

        hooks.call("on_batch_begin")
        hooks.on_batch(batch := data.next())
        outcome = self._objective(self._config.model, batch, call, data.samples)
        if outcome.output is None:
            meter = self._losses_alone
            if self._config.metrics and not self._validates:
                raise ValueError(
                    "metrics need the model's output, but step gave none. Return "
                    '{"loss": ..., "output": ..., "target": ...}, or give valid to measure them on.'
                )
        step.readings = step.last_readings = meter.read(outcome)
        step.target = outcome.target
        return step

    def state_dict(self) -> dict[str, Any]:
        return Gradients(self._weights).state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.refresh()
        Gradients(self._weights).load_state_dict(state)


def _parts_of(returned: Any) -> dict[str, Any]:
    """What the step returned, as a dict. Its "loss" is a tensor: by default the sum of the rest."""
    parts = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if "loss" not in parts and (losses := extras_of(parts)):
        parts["loss"] = sum(losses.values())
    loss = parts.get("loss")
    if not extras_of({"it": loss}):
        shape = f" of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else ""
        what = "None" if returned is None else f"a {type(returned).__name__}"
        raise TypeError(
            f"step returned {what}{shape}. Return the loss as one number, or a mapping of them, "
            'such as {"judge": judge_loss, "maker": maker_loss}.'
        )
    if not isinstance(loss, Tensor):
        parts["loss"] = torch.tensor(number(loss), dtype=torch.float64, device="cpu")
    return parts
