"""One optimizer step: forward, backward, accumulation, loss scaling and clipping."""

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...data.passes import Pass
from ...forward.losses import Number, number
from ...forward.objective import Loaded, Objective, Outcome
from ...torchutil import compat
from ...torchutil.weights import Weights
from ..metrics.meter import Meter
from ..metrics.readings import Reading
from ..trainer_config import TrainerConfig
from .finite import BufferBackup, added, finite_total, keep_if


@dataclass(slots=True)
class Step:
    """What came of one step."""

    readings: list[Reading]
    batches: int = 0
    last_readings: list[Reading] = field(default_factory=list)
    loss: Tensor | None = None  # the last batch's, with its graph
    target: Any = None  # the last batch's
    grad_norm: Number | None = None
    overflowed: bool = False  # the scaler left the weights alone, which is no alarm
    nonfinite_source: str = ""  # what was not finite, such as "loss"; then nothing has changed
    # On a device this is read later. If it is false, the step was taken with zeroed gradients.
    is_finite: Tensor | None = None


class BatchHooks:
    """Who hears of each batch. This base is nobody."""

    listening: Sized = ()  # while it is empty, ``call`` can be left out

    def __init__(self) -> None:
        self.on_batch: Callable[[Any], None] = lambda batch: None  # the plugins' hook

    def call(self, hook: str, readings: list[Reading] | None = None) -> None:
        """Call that hook of the user's callbacks."""


NO_HOOKS = BatchHooks()


class Stepper:
    """Takes Trainer's steps. A batch that is not finite never reaches the weights."""

    def __init__(self, config: TrainerConfig, objective: Objective, weights: Weights) -> None:
        self._config, self._objective, self._weights = config, objective, weights
        self._optimizer = config.optimizer
        half = config.precision == "fp16"
        self._scaler = torch.amp.GradScaler(objective.device.type) if half else None
        zero_grad = getattr(type(self._optimizer), "zero_grad", None)
        self._own_zero_grad = zero_grad is not torch.optim.Optimizer.zero_grad
        self.refresh()

    def refresh(self) -> None:
        """Look again at the parameters and buffers, which the user's code may have changed."""
        groups = self._optimizer.param_groups
        held = {id(each) for group in groups for each in group["params"]}
        self._all = list(self._weights.parameters().values())
        self._optimized = [each for each in self._all if id(each) in held]
        self._groups = len(groups)
        self._alike = len({(each.device, each.dtype) for each in self._optimized}) == 1
        self._buffers = BufferBackup(self._config.model)

    def step(self, data: Pass, meter: Meter, hooks: BatchHooks = NO_HOOKS) -> Step:
        """Learn from the next batch, or from a window of them. One that fails changes nothing."""
        self.clear_gradients()
        if self._buffers.slots:
            self._buffers.save()
        step, window = Step([]), self._new_window(data)
        try:
            while True:
                if hooks.listening:
                    hooks.call("on_batch_begin")
                step.batches += 1
                may_be_last = step.batches == window.size or data.left is None
                batch = data.next()
                hooks.on_batch(batch)
                outcome = self._forward(batch, data.samples, may_be_last=may_be_last)
                step.readings += (readings := meter.read(outcome))
                self._backward(window.share(outcome), step, window)
                if step.batches == window.size or data.exhausted():
                    break
                hooks.call("on_batch_end", readings)  # the last batch's comes after the update
            step.loss, step.target, step.last_readings = outcome.loss, outcome.target, readings
            self._update(step, window)
        except BaseException:
            self._buffers.restore()
            raise
        if step.nonfinite_source:
            self._buffers.restore()
            self.clear_gradients()
        return step

    def _new_window(self, data: Pass) -> "Window":
        """The next step's batches: ``accumulate`` of them, or as many as the pass has left."""
        most = self._config.accumulate
        return Window(1 if most == 1 else min(most, data.left or most))

    def _forward(self, batch: Any, loaded: Loaded, *, may_be_last: bool) -> Outcome:
        return self._objective(self._config.model, batch, self._config.forward, loaded)

    def clear_gradients(self) -> None:
        if self._own_zero_grad:
            self._optimizer.zero_grad()
        for parameter in self._all:  # zero_grad adds 7% to a small step: benchmarks/shortcuts.py
            parameter.grad = None

    def _backward(self, loss: Tensor, step: Step, window: "Window") -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()  # type: ignore[no-untyped-call]

    def _update(self, step: Step, window: "Window") -> None:
        """Clip the gradients, and step the optimizer if all is finite."""
        if self._groups != len(self._optimizer.param_groups):
            buffers = self._buffers
            self.refresh()
            self._buffers = buffers
        gradients = [g for each in self._optimized if (g := each.grad) is not None]
        if isinstance(correction := window.correction(), Tensor):
            for gradient in gradients:
                gradient.mul_(correction.to(gradient.device))
        elif correction != 1:
            for gradient in gradients:
                gradient.mul_(correction)
        losses = _counted_losses(step.readings)
        variances = self._running_variances() if self._buffers.slots else 0.0
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        if self._config.clip_norm is None:
            norm = finite_total(gradients)  # cheaper than a true norm, and as finite
        else:
            norm = self._clip(step, gradients)
        is_fetched = type(losses) is type(variances) is type(norm) is float
        total = losses + variances + norm if is_fetched else added(losses, variances, norm)
        if isinstance(total, Tensor) and self._may_ask_later():
            step.is_finite = total.isfinite()
            keep_if(step.is_finite, gradients)
            self._buffers.restore_unless(step.is_finite)
            self._optimizer.step()
        elif math.isfinite(total):
            self._optimizer.step()  # a scaler's own step would ask the device a second time
        elif not math.isfinite(losses):
            step.nonfinite_source = "loss"
        else:
            step.nonfinite_source = "gradient" if math.isfinite(variances) else "running variance"
        if self._scaler:
            _update_scale(step, self._scaler)

    def _may_ask_later(self) -> bool:
        """Whether the device can discard a bad step by itself, which saves a wait in each."""
        on_device = self._objective.device.type != "cpu"
        return on_device and not self._scaler and self._buffers.is_in_place()

    def _running_variances(self) -> Number:
        """A number that is finite if BatchNorm's running variances are."""
        return finite_total(self._buffers.variances())

    def _clip(self, step: Step, gradients: list[Tensor]) -> Number:
        """Clip the gradients as ``clip_grad_norm_`` does, and return their norm."""
        limit = self._config.clip_norm or 0.0
        sparse = [each for each in gradients if each.is_sparse]
        if sparse:  # a row that was looked up twice is there twice
            gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        if gradients and self._alike:  # clip_grad_norm_ adds 13%: benchmarks/shortcuts.py
            norm = torch.linalg.vector_norm(torch.stack(compat.norms(gradients)))
        else:
            norm = nn.utils.get_total_norm(gradients)
        step.grad_norm = number(norm)
        if sparse:
            share = (limit / (norm + 1e-6)).clamp(max=1.0)
            for each in self._optimized:
                if each.grad is not None:
                    each.grad.mul_(share.to(each.grad.device))
        # Well under the limit, clipping multiplies by exactly one.
        elif isinstance(step.grad_norm, Tensor) or not step.grad_norm + 1e-5 < 0.99 * limit:
            nn.utils.clip_grads_with_norm_(self._optimized, limit, norm)
        return step.grad_norm

    def state_dict(self) -> dict[str, Any]:
        return {"scaler": self._scaler.state_dict() if self._scaler else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scaler and state["scaler"]:
            # A new one, since a step that failed can leave the old one half way.
            self._scaler = torch.amp.GradScaler(self._objective.device.type)
            self._scaler.load_state_dict(state["scaler"])
        self.refresh()


def _update_scale(step: Step, scaler: torch.amp.GradScaler) -> None:
    """Update the loss scale. Gradients that overflow are no alarm while it can be lowered."""
    if not step.nonfinite_source:
        scaler.update()
        return
    scale = scaler.get_scale()
    scaler.update(None if step.nonfinite_source == "gradient" else scale)
    if scaler.get_scale() < scale:
        step.overflowed, step.grad_norm = True, None
        step.nonfinite_source = "gradient" if scale < 1 else ""


def _counted_losses(readings: list[Reading]) -> Number:
    """The sum of the batches' losses, less those whose targets were all ignored."""
    total: Number = 0.0
    for name, value, weight, _ in readings:
        if name == "loss":
            if isinstance(weight, Tensor):
                total = total + torch.where(weight > 0, value, 0.0)
            elif weight:
                total = total + value
    return total


class Window:
    """Weighs the batches of one step so that their gradient is that of one large batch.

    A count is known only after its forward pass. So each batch is weighed against the first, and
    the sum is corrected at the end. Even batches come to ``loss / size``, as in a plain loop.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._first: Number = 0.0
        self._total: Number = 0.0

    def share(self, outcome: Outcome) -> Tensor:
        """The batch's loss, weighed for its backward pass."""
        if self.size == 1 or outcome.summed:
            return outcome.loss
        count = outcome.count
        self._total = added(self._total, count)
        if isinstance(self._total, Tensor):  # the same, without asking the device
            self._first = added(self._first, count * (self._first == 0))
            return outcome.loss / self.size * _ratio(count, self._first, 0.0)
        self._first = self._first or count
        if count and count == self._first:
            return outcome.loss / self.size
        return outcome.loss * (count / self._first / self.size if count else 0)

    def correction(self) -> Number:
        """The factor for the summed gradients. It is 1 if the batches were even."""
        if isinstance(self._total, Tensor):
            return _ratio(self._first * self.size, self._total, 1.0)
        return self._first * self.size / self._total if self._total else 1.0


def _ratio(one: Number, other: Number, otherwise: float) -> Tensor:
    """``one / other``, of which at least one is a tensor, or ``otherwise`` for 0 / 0."""
    return torch.as_tensor(one / other).nan_to_num(otherwise)
