"""Overhearing a few of a loop's real steps. It changes nothing, and no error of its own escapes."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ...torchutil import compat
from ...torchutil.optimizers import parameters_of
from ...torchutil.tensors import size_of
from .comparisons import DIFFERENCES, LOSSES, Comparison, comparison_in
from .takes import Recorder, Take

_MOST_TAKES = 256  # in one step
_HAVE_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_CLOSE_LOOKS = 4  # the steps whose gradients are measured


@dataclass
class Heard:
    """One step of one optimizer."""

    optimizer: Optimizer
    takes: list[Take] = field(default_factory=list)
    is_whole: bool = False  # or else listening may have begun within its accumulation
    backwards: int = 0
    with_gradient: set[int] = field(default_factory=set)  # parameters, by id
    edits: dict[int, int] = field(default_factory=dict)  # of those that no optimizer holds
    was_cleared: bool = False
    norms: tuple[Tensor, Tensor] | None = None  # of the gradient: after backward, and as used
    waited: float = 0.0  # seconds before the model was first called
    seconds: float = 0.0

    def size(self) -> int:
        kept = [x.prediction for take in self.takes for x in take.comparisons]
        return size_of([kept, [x.tensor for take in self.takes for x in take.given()]])


class Calls:
    """Tells ``heard`` of this thread's outermost calls of the model, or of its parts.

    The hooks are torch's global ones, so a copy or a file of the model never holds them.
    """

    def __init__(self, model: nn.Module, heard: Callable[..., None]) -> None:
        self._own, self._heard = set(map(id, model.modules())), heard
        self._thread, self.began = threading.get_ident(), 0.0
        self.inside: object = None
        self.close = compat.hook_every_module(self._enter, self._leave)

    def _enter(self, module: nn.Module, args: Any) -> None:
        is_ours = id(module) in self._own and threading.get_ident() == self._thread
        if is_ours and self.inside is None:
            self.inside, self.began = module, perf_counter()

    def _leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if self.inside is module and threading.get_ident() == self._thread:
            if len(rest) == 2:  # or else it has raised
                self._heard(module, args, *rest)
            self.inside = None


class Listener(TorchFunctionMode):
    """It listens from now on, until it has ``steps`` steps or ``room`` bytes, or is closed."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        steps: int,
        room: int,
        *,
        gradients_only: bool = False,
    ) -> None:
        self.heard, self.failure, self.is_on = list[Heard](), "", True
        self._wanted, self._room = steps * len(optimizers), room
        self._held = {each: parameters_of(each) for each in optimizers}
        self._ids = {id(x) for held in self._held.values() for x in held}
        self._others = [each for each in model.parameters() if id(each) not in self._ids]
        self._ids.update(map(id, model.buffers()))
        self._steps = {each: Heard(each) for each in optimizers}
        self._recorder, self._comparisons = Recorder(self._ids), list[Comparison]()
        self._since, self._waited, self._is_busy = perf_counter(), 0.0, False
        self._norms: dict[Optimizer, Tensor] = {}
        self._ears, self._hooks = ExitStack(), ExitStack()
        self._aside: nn.Module | None = None
        # A loop whose step is one call of the model and one backward() is not heard beyond those.
        self._may_doze = self._is_spent = self._is_dozing = False
        self._thread = threading.current_thread()
        stepped: Any = self._stepped
        if gradients_only:
            stepped = torch.compiler.disable(stepped)  # type: ignore[no-untyped-call]
        for each in optimizers:
            self._hooks.enter_context(each.register_step_post_hook(stepped))
        if not gradients_only:
            self._calls = Calls(model, lambda *call: self._safely(self._called, *call))
            self._ears.callback(self._calls.close)
            self._ears.callback(compat.hook_every_module(self._stand_aside, self._come_back))
            for each in optimizers:
                self._hooks.enter_context(each.register_step_pre_hook(self._doze))
            self._ears.callback(self._leave, self._thread)
            compat.place_mode(self, on=True)

    def close(self) -> None:
        """Not inside the optimizer's step."""
        self.is_on, self._recorder = False, Recorder(self._ids)  # its weak references hinder .to()
        self._ears.close()
        self._hooks.close()

    def _leave(self, thread: threading.Thread) -> None:
        """A mode is its thread's. If that has left by an error, it goes at the next forward."""

        def leave(*_: object) -> None:
            if threading.current_thread() is thread:
                compat.place_mode(self, on=False)
                unhook()

        is_gone = self._is_dozing or compat.place_mode(self, on=False)
        if not is_gone and thread is threading.main_thread():
            unhook = compat.hook_every_module(leave, lambda *_: None)

    def _doze(self, *_: object) -> None:
        """Most of a step's operations are the optimizer's and the data's, and each one costs."""
        if self._may_doze and compat.place_mode(self, on=False):
            self._is_dozing = True

    def _wake(self) -> None:
        if self._is_dozing:
            compat.place_mode(self, on=True)
        self._is_spent = self._is_dozing = False

    def _stand_aside(self, module: nn.Module, args: Any) -> None:
        """Under a function mode these would leave their fast path, which rounds differently."""
        if (self._is_spent or self._is_dozing) and threading.current_thread() is self._thread:
            self._wake()
        is_fast = isinstance(module, _HAVE_FAST_PATHS) and not module.training
        if is_fast and compat.place_mode(self, on=False):
            self._aside = module

    def _come_back(self, module: nn.Module, *_: Any) -> None:
        if module is self._aside:
            self._aside = None
            compat.place_mode(self, on=True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_busy or not self.is_on or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        is_outside = self._calls.inside is None
        if func is Tensor.backward and is_outside:
            return self._backward(args, kwargs)
        if self._is_spent:
            return func(*args, **kwargs)
        if func in LOSSES or (is_outside and func in DIFFERENCES):
            self._safely(self._compare, func, args, kwargs)
        returned = func(*args, **kwargs)
        if is_outside and (self._recorder.follows(args) or self._recorder.follows(kwargs.values())):
            self._safely(self._recorder.add, func, args, kwargs, returned)
        return returned

    def _safely(self, work: Callable[..., None], *arguments: Any) -> None:
        if self.is_on:
            self._is_busy = True
            try:
                work(*arguments)
            except Exception as error:
                self.failure, self.is_on = repr(error), False
            finally:
                self._is_busy = False

    def _compare(self, *call: Any) -> None:
        if len(self._comparisons) < _MOST_TAKES and (found := comparison_in(*call)):
            self._comparisons.append(found)

    def _called(self, *call: Any) -> None:
        if torch.is_grad_enabled():
            self._waited = self._waited or self._calls.began - self._since
            self._recorder.add(*call)

    def _backward(self, args: Sequence[Any], kwargs: Any) -> None:
        self._safely(self._before_backward, args[0])
        self._calls.inside = self  # a checkpointed layer is called again
        try:
            Tensor.backward(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._calls.inside, self._is_spent = None, self._may_doze
        if len(self.heard) < _CLOSE_LOOKS:
            self._safely(self._measure)

    def _before_backward(self, loss: Tensor) -> None:
        if take := self._recorder.take(loss):
            take.comparisons = self._comparisons
        self._recorder, self._comparisons = Recorder(self._ids), []
        for optimizer, step in self._steps.items():
            step.backwards += 1
            step.takes += [take] if take and len(step.takes) < _MOST_TAKES else []
            if not step.was_cleared:
                left = _gradients(self._held[optimizer])
                step.was_cleared = not left or not compat.stored_values(left[-1]).any()

    def _measure(self) -> None:
        self._norms = {each: _norm(held) for each, held in self._held.items()}

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        self._safely(self._end_step, optimizer)
        if not self.is_on:
            self._ears.close()

    def _end_step(self, optimizer: Optimizer) -> None:
        step, self._steps[optimizer] = self._steps[optimizer], Heard(optimizer, is_whole=True)
        step.waited, step.seconds = self._waited, perf_counter() - self._since
        named = (*self._held[optimizer], *self._others)
        step.with_gradient = {id(each) for each in named if each.grad is not None}
        step.edits = {id(each): compat.edit_count([each]) for each in self._others}
        if (before := self._norms.pop(optimizer, None)) is not None:
            step.norms = before, _norm(self._held[optimizer])
        self.heard.append(step)
        begins = [x.calls[0].function for x in step.takes]
        self._may_doze = step.backwards == len(begins) == 1 and isinstance(begins[0], nn.Module)
        self._doze() if self._may_doze else self._wake()
        self._room -= step.size()
        self.is_on = len(self.heard) < self._wanted and (self._room > 0 or len(self.heard) < 3)
        self._recorder, self._comparisons = Recorder(self._ids), []
        self._since, self._waited = perf_counter(), 0.0


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]


def _norm(parameters: Iterable[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(map(compat.stored_values, _gradients(parameters)))
