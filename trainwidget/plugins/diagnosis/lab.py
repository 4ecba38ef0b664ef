"""Experiments on the live model, after which all is as it was."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...loop.steering import Steering
from ...torchutil import compat
from ...torchutil.isolation import ModuleSnapshot
from ...torchutil.modes import modes_of, set_modes
from ...torchutil.optimizers import parameters_of, peak_rates
from ...torchutil.randomness import Randomness
from ...torchutil.weights import Weights
from .comparisons import DIFFERENCES, LOSSES, Comparison, comparison_in, main_one
from .listener import Heard
from .takes import Given, Take


class CannotCheck(Exception):
    """Its text is the reason why a check is skipped."""


class CalledOff(BaseException):
    """Stop was asked for."""


@dataclass(frozen=True)
class Played:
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
    """``saved`` gives a copy of the present weights, and is called only if they are to change."""

    def __init__(
        self,
        weights: Weights,
        randomness: Randomness,
        saved: Callable[[], dict[str, Any]],
        is_stopping: Callable[[], bool],
        deadline: float,
    ) -> None:
        self._weights, self._model, self._randomness = weights, weights.model, randomness
        self._saved, self._is_stopping, self.deadline = saved, is_stopping, deadline
        self.modes = modes_of(self._model)  # those to experiment in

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
            afterwards.callback(set_modes, self._model, modes_of(self._model))
            afterwards.enter_context(torch.inference_mode(False))
            afterwards.enter_context(torch.enable_grad())
            self._model.eval() if evaluating else set_modes(self._model, self.modes)
            yield

    def play(
        self,
        take: Take,
        swapped: Mapping[Given, Tensor] | None = None,
        see: Callable[..., None] | None = None,
    ) -> Played:
        """Inside ``untouched``. ``see`` gets each torch function's name, keywords and result."""
        self.go_on()
        with _Spy(see) as spy:
            loss = take.play(swapped)
        known, found = main_one(take.comparisons), spy.found
        # A difference inside the model is no loss, and the loop's own comes after it.
        alike = [each for each in found if known and each.loss == known.loss]
        fits = alike and alike[-1].prediction.shape == alike[-1].target.shape
        return Played(loss, alike[-1] if alike and (fits or not alike[-1].of_values) else None)

    @contextmanager
    def training(self, start: dict[str, Any] | None = None) -> Iterator[None]:
        """The weights may change in the block, which begins with those of ``start``."""
        saved = self._saved()
        gradients = [(each, each.grad) for each in self._weights.parameters().values()]
        with self.untouched():
            try:
                if start is not None:
                    self._weights.load_state_dict(start)
                yield
            finally:
                self._weights.load_state_dict(saved)
                for parameter, gradient in gradients:
                    parameter.grad = gradient

    def trial(self, steps: Sequence[Heard], rate: float, start: dict[str, Any] | None) -> Trial:
        """Take these steps again, at that rate, with the loop's own optimizer and clipping."""
        errors, limit = list[float](), _clipping(steps)
        with self.training(start):
            optimizer = compat.without_hooks(steps[0].optimizer)
            groups, held = optimizer.param_groups, parameters_of(optimizer)
            present = [float(group["lr"]) for group in groups]
            rates = Steering().spread(rate, present if any(present) else peak_rates(optimizer))
            for group, each in zip(groups, rates, strict=True):
                group["lr"] = each
            for step in steps:
                errors.append(self._backward(step, held, has_moved=bool(errors), learns=rate > 0))
                if not math.isfinite(errors[-1]):
                    errors[-1:] = [math.inf] * (len(steps) - len(errors) + 1)
                    break
                if rate > 0:
                    if limit:
                        nn.utils.clip_grad_norm_(held, limit)
                    optimizer.step()
        return Trial(rate, errors)

    def _backward(self, step: Heard, held: list[Tensor], *, has_moved: bool, learns: bool) -> float:
        errors = []
        for parameter in held:
            parameter.grad = None
        try:
            for take in step.takes:
                errors.append((played := self.play(take)).error())
                if learns:
                    played.loss.backward(inputs=[each for each in held if each.requires_grad])  # type: ignore[no-untyped-call]
        except (RuntimeError, ValueError):  # some losses refuse the NaN of a diverged network
            if not has_moved:
                raise
            return math.inf
        return fmean(errors)


def _clipping(steps: Sequence[Heard]) -> float:
    """The norm that the loop cuts its gradients to, or 0 if it was not seen to."""
    norms = [tuple(map(float, each.norms)) for each in steps if each.norms]
    return max((used for whole, used in norms if used < 0.999 * whole), default=0.0)
