"""Recording a few of a loop's real steps. It changes nothing, and no error of its own escapes."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from ...torchutil import compat
from ...torchutil.hooks import ForwardHooks, users_forward_hooks
from ...torchutil.modes import modes_of
from ...torchutil.optimizers import parameters_of
from ...torchutil.tensors import tensors_in
from ...torchutil.transfers import HostCopies
from .loss_calls import DIFFERENCES, LOSSES, LossCall, loss_call_of
from .recording import Call, Input, LossTracer, RecordedStep, tensors_by_key

_MAX_LOSSES, _MAX_BATCH_TENSORS = 256, 16  # in one step, and in one batch
_HAVE_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MEASURED_STEPS = 4  # those whose gradients' norms are taken


@dataclass
class LoopTraits:
    """What the steps so far have shown about the loop."""

    is_compiled: bool = False
    starts_outside: bool = False  # its loss begins before the first call of the model
    active_hooks: set[int] = field(default_factory=set)  # the user's that change the result


class OutermostCalls:
    """Reports this thread's calls of the model or its parts, but not those made within them."""

    def __init__(
        self, model: nn.Module, before: Callable[..., None], after: Callable[..., None]
    ) -> None:
        self._before, self._after, self._thread = before, after, threading.get_ident()
        self.inside: object = None
        # A hook anywhere in such a layer takes it off its fast path, which rounds differently.
        layers = [each for each in model.modules() if isinstance(each, nn.TransformerEncoderLayer)]
        self._own = set(model.modules()) - {part for each in layers for part in each.modules()}
        self.modules = list(self._own)
        self.remove = ForwardHooks(self._own, self._enter, self._leave).remove

    def _enter(self, module: nn.Module, *call: Any) -> None:
        if self.inside is None and module in self._own and threading.get_ident() == self._thread:
            self.inside = module
            self._before(module, *call)

    def _leave(self, module: nn.Module, *call: Any) -> None:
        if self.inside is module and threading.get_ident() == self._thread:
            self._after(module, *call)
            self.inside = None


class _ActiveHooks:
    """Finds the user's forward hooks that change what a module computes, as pruning's do."""

    def __init__(self, modules: Iterable[nn.Module], found: set[int], hooks: ExitStack) -> None:
        self._found, self._seen = found, dict[nn.Module, list[tuple[int, int]]]()
        hooked = [each for each in modules if users_forward_hooks(each) - found]
        hooks.enter_context(ForwardHooks(hooked, self._note, self._compare))
        hooks.enter_context(ForwardHooks(hooked, self._compare, self._note, innermost=True))

    def _tensors(self, module: nn.Module, call: Any) -> list[tuple[int, int]]:
        own: list[Tensor] = [*module.parameters(recurse=False)]
        if len(call) == 2:  # before forward, a hook may set the weight that it is to use
            own += [each for each in vars(module).values() if isinstance(each, Tensor)]
        return [(id(each), compat.edit_count([each])) for each in tensors_in([call, own])]

    def _note(self, module: nn.Module, *call: Any) -> None:
        self._seen[module] = self._tensors(module, call)

    def _compare(self, module: nn.Module, *call: Any) -> None:
        now = self._tensors(module, call)
        if self._seen.pop(module, now) != now:
            self._found.update(compat.forward_hooks(module)[len(call) - 2])


class StepTracer(TorchFunctionMode):
    """Records from now on, until it has ``count`` steps of each optimizer or is closed.

    It copies at most ``budget`` bytes. As a function mode it is in place only from a step's first
    call of the model to its update, since most operations are the data's and the optimizer's.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        traits: LoopTraits,
        *,
        count: int,
        budget: float = math.inf,
        gradients_only: bool = False,
    ) -> None:
        self.steps, self.failure, self.is_on = list[RecordedStep](), "", True
        self.size = 0  # of the steps, in bytes
        self.copies = HostCopies()  # they can be read once it is finished, or this is closed
        self._model, self._traits, self._wanted = model, traits, count * len(optimizers)
        self._optimized = {each: parameters_of(each) for each in optimizers}
        self._weights = {id(x) for held in self._optimized.values() for x in held}
        self._others = [each for each in model.parameters() if id(each) not in self._weights]
        self._weights.update(map(id, model.buffers()))
        self._edits = self._edits_of_others()
        self._open = {each: RecordedStep(each) for each in optimizers}
        self._budget, self._batch, self._norms = (
            budget,
            dict[Any, Input](),
            dict[Optimizer, Tensor](),
        )
        self._begin_loss(budget)
        self._since, self._waited, self._compilations = perf_counter(), 0.0, compat.compilations()
        self._call: Call | None = None
        self._is_busy = self._is_entered = self._is_suspended = False
        self._thread, self._hooks = threading.current_thread(), ExitStack()
        self._traces = not (gradients_only or traits.is_compiled)
        for each in optimizers:
            stepped: Any = torch.compiler.disable(self._stepped)  # type: ignore[no-untyped-call]
            self._hooks.enter_context(each.register_step_post_hook(stepped))
        if self._traces:
            for each in optimizers:
                self._hooks.enter_context(
                    each.register_step_pre_hook(compat.only_when_eager(self._before_update))
                )
            self._calls = OutermostCalls(model, self._before_call, self._after_call)
            self._hooks.callback(self._calls.remove)
            _ActiveHooks(self._calls.modules, traits.active_hooks, self._hooks)
            self._attention = [
                each for each in model.modules() if isinstance(each, _HAVE_FAST_PATHS)
            ]
            self._set_entered(on=traits.starts_outside)

    def close(self) -> None:
        """Remove the hooks and the mode. It must not be called inside the optimizer's step."""
        self.is_on = False
        self._begin_loss(0)  # the old one's weak references hinder .to()
        self._hooks.close()
        self.copies.finish()
        if threading.current_thread() is self._thread:
            self._set_entered(on=False)
        elif self._is_entered and self._thread is threading.main_thread():
            # The loop has left by an error, and only its own thread can take the mode away.
            self._hooks.enter_context(ForwardHooks(self._calls.modules, lambda *_: self.close()))

    def _set_entered(self, *, on: bool) -> None:
        if on != self._is_entered:
            self._is_entered = on
            compat.place_mode(self, on=on)

    def _guarded(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Call it untraced. An error ends the recording, and never reaches the loop."""
        if not self.is_on:
            return None
        self._is_busy = True
        try:
            return work(*arguments)
        except Exception as error:
            self.failure, self.is_on = repr(error), False
        finally:
            self._is_busy = False

    # From the batch to the loss.

    def record_batch(self, batch: Any) -> None:
        if self._traces:
            self._guarded(self._note_batch, batch)

    def _note_batch(self, batch: Any) -> None:
        found = list(tensors_by_key(batch).items())[:_MAX_BATCH_TENSORS]
        self._batch = {key: Input.without_values(each, self.copies) for key, each in found}

    def _begin_loss(self, budget: float) -> None:
        self._tracer, self._loss_calls = (
            LossTracer(self._weights, budget, self.copies),
            list[LossCall](),
        )

    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        learns = self.is_on and self._traces and torch.is_grad_enabled()
        if learns:
            self._waited = self._waited or perf_counter() - self._since
            self._call = self._guarded(self._tracer.begin_call, module, args, kwargs)
        # Under a function mode, attention in eval mode would leave its fast path.
        suspends = not learns or not all(each.training for each in self._attention)
        self._is_suspended = suspends and (learns or self._is_entered)
        self._set_entered(on=not suspends)

    def _after_call(self, module: nn.Module, args: Any, kwargs: Any, returned: Any) -> None:
        call, self._call = self._call, None
        if call:
            self._guarded(self._tracer.end_call, call, args, returned)
        if self._is_suspended:
            self._set_entered(on=True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self._is_busy or not self.is_on:
            return func(*args, **kwargs)
        if func is compat.unscale_gradients:
            self._unscaled()
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        is_outside, tracer, call = self._calls.inside is None, self._tracer, None
        if func is Tensor.backward and is_outside:
            return self._backward(args, kwargs)
        if func in LOSSES or (is_outside and func in DIFFERENCES):
            self._guarded(self._compare, func, args, kwargs)
        if is_outside and (tracer.follows(args) or tracer.follows(kwargs.values())):
            call = self._guarded(tracer.begin_call, func, args, kwargs)
        returned = func(*args, **kwargs)
        if call:
            self._guarded(tracer.end_call, call, args, returned)
        return returned

    def _compare(self, *call: Any) -> None:
        if len(self._loss_calls) < _MAX_LOSSES and (found := loss_call_of(*call)):
            self._loss_calls.append(found.without_prediction(self._tracer.copy_of(found.target)))

    # From the loss to the update.

    def _backward(self, args: Sequence[Any], kwargs: Any) -> None:
        self._guarded(self._end_loss, args[0])
        self._calls.inside = self  # a checkpointed layer is called again
        try:
            Tensor.backward(*args, **kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._calls.inside = None
        if len(self.steps) < _MEASURED_STEPS:
            self._guarded(self._measure)

    def _end_loss(self, value: Tensor) -> None:
        if loss := self._tracer.recorded(value):
            loss.loss_calls, loss.batch = self._loss_calls, self._batch
        self._begin_loss(self._tracer.budget)
        for optimizer, step in self._open.items():
            if step.is_scaled:  # and yet it is still open: the scaler has skipped it
                step = self._open[optimizer] = RecordedStep(optimizer, is_whole=True)
            step.backwards += 1
            if loss and len(step.losses) < _MAX_LOSSES:
                step.losses.append(loss)
            if not step.was_cleared:
                left = _gradients(self._optimized[optimizer])
                step.was_cleared = not left or not compat.stored_values(left[-1]).any()

    def _unscaled(self) -> None:
        for step in self._open.values():
            step.is_scaled = step.backwards > 0

    def _measure(self) -> None:
        self._norms = {each: _norm(held) for each, held in self._optimized.items()}

    def _before_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._open[optimizer].backwards:  # or else the step has a closure, yet to be called
            self._set_entered(on=False)

    def _stepped(self, optimizer: Optimizer, *_: object) -> None:
        self._guarded(self._end_step, optimizer)
        self._set_entered(on=self.is_on and self._traces and self._traits.starts_outside)

    def _edits_of_others(self) -> dict[int, int]:
        return {id(each): compat.edit_count([each]) for each in self._others}

    def _end_step(self, optimizer: Optimizer) -> None:
        step, self._open[optimizer] = self._open[optimizer], RecordedStep(optimizer, is_whole=True)
        step.waited, step.seconds = self._waited, perf_counter() - self._since
        named, step.modes = (*self._optimized[optimizer], *self._others), modes_of(self._model)
        step.with_gradient = {id(each) for each in named if each.grad is not None}
        before, self._edits = self._edits, self._edits_of_others()
        step.moved_by_others = {key for key in before if before[key] != self._edits[key]}
        if (norm := self._norms.pop(optimizer, None)) is not None:
            step.norms = norm, _norm(self._optimized[optimizer])
        is_traced = step.losses and all(each.is_complete for each in step.losses)
        if self._traces and step.with_gradient and not is_traced and self._adapt_to_miss():
            step = replace(step, losses=[], backwards=0)
        self.steps.append(step)
        self.size += step.size
        self.is_on = len(self.steps) < self._wanted
        self._begin_loss(self._budget - self.size)
        self._since, self._waited, self._batch = perf_counter(), 0.0, {}

    def _adapt_to_miss(self) -> bool:
        """Update the traits after a partly missed step. True if the next is recorded otherwise."""
        traits, was_called = self._traits, self._waited > 0
        is_hidden = compat.uses_compile() and not (was_called or traits.starts_outside)
        if is_hidden or compat.compilations() > self._compilations:
            traits.is_compiled, self._traces = True, False
            return True
        was_late, traits.starts_outside = not traits.starts_outside, True
        return was_late


def has_unhooked_attention(module: nn.Module, model: nn.Module) -> bool:
    """Whether the module has attention in eval mode that the model's hooks do not enclose."""
    fast = {x for x in module.modules() if isinstance(x, _HAVE_FAST_PATHS) and not x.training}
    return bool(fast and fast - _under_hooks(model))


def _under_hooks(module: nn.Module) -> set[nn.Module]:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):  # these are never called
        return {each for child in module.children() for each in _under_hooks(child)}
    return set() if isinstance(module, nn.TransformerEncoderLayer) else set(module.modules())


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each.grad for each in parameters if each.grad is not None]


def _norm(parameters: Iterable[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(map(compat.stored_values, _gradients(parameters)))
