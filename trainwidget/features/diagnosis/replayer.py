"""Replaying recorded steps on the live model, with other inputs, weights or rates."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...loop.loop import Loop
from ...loop.state import LoopState
from ...loop.steering import Steering
from ...torchutil import compat
from ...torchutil.graphs import graph_nodes
from ...torchutil.hooks import hooks_muted
from ...torchutil.isolation import isolated
from ...torchutil.modes import modes_of, set_modes
from ...torchutil.optimizers import parameters_of, peak_rates, write_rate
from ..activity import is_stopping
from .loss_calls import DIFFERENCES, LOSSES, LossCall, loss_call_of, main_loss_call
from .recording import Input, RecordedLoss, RecordedStep, clipping_in


class SkipCheck(Exception):
    """Raised by a check that cannot tell. Its text is the reason that the report gives."""


class Stopped(BaseException):
    """The user has sent a stop. As a BaseException it is not taken for a check's failure."""


@dataclass(frozen=True)
class ReplayResult:
    loss: Tensor
    loss_call: LossCall | None

    def error(self) -> float:
        return self.loss_call.error() if self.loss_call else float(self.loss.detach())


@dataclass(frozen=True)
class TrialResult:
    """The error of each step, before its update. From one that is not finite on, all are inf."""

    rate: float
    errors: list[float]

    @property
    def final(self) -> float:
        """The mean error of the last third of the steps."""
        return fmean(self.errors[-max(len(self.errors) // 3, 1) :])


class _CallObserver(TorchFunctionMode):
    """Collects the calls of loss functions, and reports every torch call to ``on_call``."""

    def __init__(self, on_call: Callable[..., None] | None) -> None:
        self.found, self._on_call = list[LossCall](), on_call

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in LOSSES or func in DIFFERENCES:
            self.found += filter(None, [loss_call_of(func, args, kwargs or {})])
        returned = func(*args, **(kwargs or {}))
        if self._on_call:
            self._on_call(getattr(func, "__name__", ""), kwargs or {}, returned)
        return returned


class Replayer:
    """Replays recorded losses and steps on the live model.

    The user's hooks are muted, except for ``active_hooks``: the keys of those that change a result.
    """

    def __init__(
        self,
        loop: Loop,
        state: LoopState,
        recorded: Sequence[RecordedStep] = (),
        active_hooks: Iterable[int] = (),
        deadline: float = math.inf,
    ) -> None:
        self._loop, self._state, self._model = loop, state, loop.model
        self._recorded, self._active_hooks, self.deadline = recorded, set(active_hooks), deadline
        self._modes = recorded[-1].modes if recorded else modes_of(self._model)

    def check_interrupt(self) -> None:
        """Raise if the user has sent a stop, or the deadline has passed."""
        if is_stopping(self._loop):
            raise Stopped
        if perf_counter() > self.deadline:
            raise SkipCheck("There was no time left for it.")

    @contextmanager
    def isolated(self, *, eval_mode: bool = False) -> Iterator[None]:
        """A block for forward and backward passes, by default in the modes of the recorded steps.

        Each block begins with the same random state, so dropout draws the same in each.
        """
        model, parameters = self._model, self._state.weights.parameters().values()
        with (
            self._loop.randomness.untouched(),
            isolated(model),
            hooks_muted(model.modules(), parameters, keep=self._active_hooks),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            if eval_mode:
                model.eval()
            else:
                set_modes(model, self._modes)
            yield

    def replay(
        self,
        recorded: RecordedLoss,
        swapped: Mapping[Input, Tensor] | None = None,
        on_call: Callable[..., None] | None = None,
    ) -> ReplayResult:
        """Compute the loss again, inside ``isolated``, with any inputs ``swapped``.

        ``on_call`` gets the name, the keywords and the result of each torch function.
        """
        self.check_interrupt()
        with _CallObserver(on_call) as observer:
            loss = recorded.replay(swapped)
        # A difference inside the model is no loss, and the loop's own comes after it.
        known = main_loss_call(recorded.loss_calls)
        call = next((x for x in reversed(observer.found) if known and x.name == known.name), None)
        if call and call.is_regression and call.prediction.shape != call.target.shape:
            call = None  # it broadcasts
        return ReplayResult(loss, call)

    @contextmanager
    def trial(self, start: dict[str, Any] | None = None) -> Iterator[None]:
        """An ``isolated`` block that may also train. It begins with the weights of ``start``."""
        with self._state.trial(), self.isolated():
            if start is not None:
                self._state.weights.load_state_dict(start)
            yield

    @contextmanager
    def changing_input(
        self, layer: nn.Module, change: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        """In the block, the layer's first argument is changed on its way in."""
        with layer.register_forward_pre_hook(lambda _, x: (change(x[0]), *x[1:])) as handle:
            self._active_hooks.add(handle.id)
            yield

    def train(
        self, steps: Sequence[RecordedStep], rate: float, start: dict[str, Any] | None
    ) -> TrialResult:
        """Train on these steps at that rate, from the weights ``start`` or the present ones."""
        errors, of_step = list[float](), list[float]()

        def replay(recorded: RecordedLoss) -> Tensor:
            result = self.replay(recorded)
            of_step.append(result.error())
            return result.loss

        with self.trial(start):
            stepper = ReplayStepper(self._recorded, replay)
            for step in steps:
                of_step.clear()
                if not (math.isfinite(stepper.step(step, rate)) and math.isfinite(fmean(of_step))):
                    break
                errors.append(fmean(of_step))
        return TrialResult(rate, errors + [math.inf] * (len(steps) - len(errors)))


class ReplayStepper:
    """Takes recorded steps with the loop's own optimizer and clipping, in ``Replayer.trial``."""

    def __init__(
        self, recorded: Sequence[RecordedStep], replay: Callable[[RecordedLoss], Tensor]
    ) -> None:
        self._optimizer, self._replay = compat.without_hooks(recorded[0].optimizer), replay
        self._parameters, self._has_moved = parameters_of(self._optimizer), False
        self._max_norm = clipping_in(recorded)
        present = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._ratios = present if any(present) else peak_rates(self._optimizer)

    def step(self, step: RecordedStep, lr: float, **options: Any) -> float:
        """Take the step. Returns its loss before the update, summed over its batches."""
        total, scale = 0.0, step.scale()
        for parameter in self._parameters:
            parameter.grad = None
        try:
            for each in step.losses:
                total += float((loss := self._replay(each)).detach().sum()) / scale
                if lr > 0:
                    backward_into(self._parameters, loss)
        except (RuntimeError, ValueError):  # some losses refuse the NaN of a diverged network
            if not self._has_moved:
                raise
            return math.inf
        if lr > 0 and math.isfinite(total):
            for group in self._optimizer.param_groups:
                group.update(options)
            self._update(lr, scale)
        return total

    def _update(self, rate: float, scale: float) -> None:
        if scale != 1:
            gradients = [
                each.grad.div_(scale) for each in self._parameters if each.grad is not None
            ]
            if not all(compat.stored_values(each).isfinite().all() for each in gradients):
                return  # as the scaler would
        if self._max_norm:
            nn.utils.clip_grad_norm_(self._parameters, self._max_norm)
        groups = self._optimizer.param_groups
        for group, each in zip(groups, Steering().spread(rate, self._ratios), strict=True):
            write_rate(group, each)
        self._optimizer.step()
        self._has_moved = True


def backward_into(parameters: Iterable[Tensor], loss: Tensor) -> None:
    """Like ``loss.backward(inputs=parameters)``, which reentrant checkpointing refuses."""
    leaves = {node.variable for node in graph_nodes([loss]) if hasattr(node, "variable")}
    with _gradients_set_aside(leaves.difference(parameters)):
        loss.sum().backward()  # type: ignore[no-untyped-call]


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Like ``torch.autograd.grad``, which reentrant checkpointing refuses."""
    with _gradients_set_aside(parameters):
        backward_into(parameters, loss)
        return [each.grad for each in parameters]


def _gradients_set_aside(tensors: Iterable[Tensor]) -> ExitStack:
    """Set each ``grad`` to None until the returned block ends."""
    stack = ExitStack()
    for each in tensors:
        stack.callback(setattr, each, "grad", each.grad)
        each.grad = None
    return stack
