"""Experiments on the live model, after which all is as it was."""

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

from ...loop.state import LoopState
from ...loop.steering import Steering
from ...torchutil import compat
from ...torchutil.hooks import hooks_muted
from ...torchutil.isolation import ModuleSnapshot
from ...torchutil.modes import modes_of, set_modes
from ...torchutil.optimizers import parameters_of, peak_rates, write_rate
from ...torchutil.randomness import Randomness
from .comparisons import DIFFERENCES, LOSSES, Comparison, comparison_in, main_one
from .replay import Input, RecordedLoss, RecordedStep, clipping_in


class CannotCheck(Exception):
    """Its text is the reason why a check is skipped."""


class CalledOff(BaseException):
    """Stop was asked for."""


@dataclass(frozen=True)
class ReplayResult:
    loss: Tensor
    comparison: Comparison | None

    def error(self) -> float:
        return self.comparison.error() if self.comparison else float(self.loss.detach())


@dataclass(frozen=True)
class Trial:
    """The error of each step, before its update. From one that is not finite on, all are inf."""

    rate: float
    errors: list[float]

    @property
    def end(self) -> float:
        return fmean(self.errors[-max(len(self.errors) // 3, 1) :])


class _Spy(TorchFunctionMode):
    def __init__(self, see: Callable[..., None] | None) -> None:
        self.found, self._see = list[Comparison](), see

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in LOSSES or func in DIFFERENCES:
            self.found += filter(None, [comparison_in(func, args, kwargs or {})])
        returned = func(*args, **(kwargs or {}))
        if self._see:
            self._see(getattr(func, "__name__", ""), kwargs or {}, returned)
        return returned


class Lab:
    """``active_hooks`` are the keys of those of the user's hooks that shape the result."""

    def __init__(
        self,
        state: LoopState,
        randomness: Randomness,
        recorded: Sequence[RecordedStep],
        active_hooks: Iterable[int],
        is_stopping: Callable[[], bool] = lambda: False,
        deadline: float = math.inf,
    ) -> None:
        self._state, self._weights, self._randomness = state, state.weights, randomness
        self._model = state.weights.model
        self._is_stopping, self.deadline = is_stopping, deadline
        self._recorded, self._active_hooks = recorded, set(active_hooks)
        self._modes = recorded[-1].modes if recorded else modes_of(self._model)

    def go_on(self) -> None:
        if self._is_stopping():
            raise CalledOff
        if perf_counter() > self.deadline:
            raise CannotCheck("There was no time left for it.")

    @contextmanager
    def untouched(self, *, evaluating: bool = False) -> Iterator[None]:
        """Each block begins with the same random state, so dropout draws the same in each."""
        with ExitStack() as afterwards:
            afterwards.enter_context(self._randomness.untouched())
            afterwards.callback(ModuleSnapshot(self._model.modules()).restore)
            parts = self._model.modules(), self._weights.parameters().values()
            afterwards.enter_context(hooks_muted(*parts, keep=self._active_hooks))
            afterwards.callback(set_modes, self._model, modes_of(self._model))
            afterwards.enter_context(torch.inference_mode(False))
            afterwards.enter_context(torch.enable_grad())
            self._model.eval() if evaluating else set_modes(self._model, self._modes)
            yield

    def replay(
        self,
        traced: RecordedLoss,
        swapped: Mapping[Input, Tensor] | None = None,
        see: Callable[..., None] | None = None,
    ) -> ReplayResult:
        """Inside ``untouched``. ``see`` gets each torch function's name, keywords and result."""
        self.go_on()
        with _Spy(see) as spy:
            loss = traced.replay(swapped)
        known, found = main_one(traced.comparisons), spy.found
        # A difference inside the model is no loss, and the loop's own comes after it.
        alike = [each for each in found if known and each.loss == known.loss]
        fits = alike and alike[-1].prediction.shape == alike[-1].target.shape
        return ReplayResult(
            loss, alike[-1] if alike and (fits or not alike[-1].of_values) else None
        )

    @contextmanager
    def training(self, start: dict[str, Any] | None = None) -> Iterator[None]:
        """The weights may change in the block, which begins with those of ``start``."""
        with self._state.trial(), self.untouched():
            if start is not None:
                self._weights.load_state_dict(start)
            yield

    @contextmanager
    def changing_input(
        self, layer: nn.Module, change: Callable[[Tensor], Tensor]
    ) -> Iterator[None]:
        """In the block, the layer's first argument is changed on its way in."""
        with layer.register_forward_pre_hook(lambda _, x: (change(x[0]), *x[1:])) as handle:
            self._active_hooks.add(handle.id)
            yield

    def trial(
        self, steps: Sequence[RecordedStep], rate: float, start: dict[str, Any] | None
    ) -> Trial:
        """Take these steps again at that rate, from those weights or else the present ones."""
        errors, of_step = list[float](), list[float]()

        def replay(traced: RecordedLoss) -> Tensor:
            result = self.replay(traced)
            of_step.append(result.error())
            return result.loss

        with self.training(start):
            stepper = ReplayStepper(self._recorded, replay)
            for step in steps:
                of_step.clear()
                if not (math.isfinite(stepper.step(step, rate)) and math.isfinite(fmean(of_step))):
                    break
                errors.append(fmean(of_step))
        return Trial(rate, errors + [math.inf] * (len(steps) - len(errors)))


class ReplayStepper:
    """Takes recorded steps with the loop's own optimizer and clipping, inside ``Lab.training``."""

    def __init__(
        self, like: Sequence[RecordedStep], replay: Callable[[RecordedLoss], Tensor]
    ) -> None:
        self._optimizer, self._replay = compat.without_hooks(like[0].optimizer), replay
        self._held, self._has_moved = parameters_of(self._optimizer), False
        self._limit = clipping_in(like)
        present = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._ratios = present if any(present) else peak_rates(self._optimizer)

    def step(self, step: RecordedStep, lr: float, **options: Any) -> float:
        """Its loss before the update, summed over its batches."""
        total, scale = 0.0, step.scale()
        for parameter in self._held:
            parameter.grad = None
        try:
            for each in step.losses:
                total += float((loss := self._replay(each)).detach().sum()) / scale
                if lr > 0:
                    backward_into(self._held, loss)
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
            gradients = [each.grad.div_(scale) for each in self._held if each.grad is not None]
            if not all(compat.stored_values(each).isfinite().all() for each in gradients):
                return  # as the scaler would
        if self._limit:
            nn.utils.clip_grad_norm_(self._held, self._limit)
        groups = self._optimizer.param_groups
        for group, each in zip(groups, Steering().spread(rate, self._ratios), strict=True):
            write_rate(group, each)
        self._optimizer.step()
        self._has_moved = True


def backward_into(parameters: Iterable[Tensor], loss: Tensor) -> None:
    """No other tensor's gradient changes. Reentrant checkpointing refuses ``inputs=``."""
    leaves = {node.variable for node in nodes_of(loss) if hasattr(node, "variable")}
    with ExitStack() as afterwards:
        for each in leaves.difference(parameters):
            afterwards.callback(setattr, each, "grad", each.grad)
            each.grad = None
        loss.sum().backward()  # type: ignore[no-untyped-call]


def gradients_of(loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    """Like ``torch.autograd.grad``, which reentrant checkpointing refuses too."""
    with ExitStack() as afterwards:
        for each in parameters:
            afterwards.callback(setattr, each, "grad", each.grad)
            each.grad = None
        backward_into(parameters, loss)
        return [each.grad for each in parameters]


def nodes_of(loss: Tensor) -> set[Any]:
    """Those of autograd's graph that lead to it."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return seen
