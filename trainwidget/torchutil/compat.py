"""Every use of a private name of torch. Checked against torch 2.6, 2.11 and 2.13."""

import copy
import importlib
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss
norms = torch._foreach_norm
copy_each = torch._foreach_copy_
add_each = torch._foreach_add_
differences = torch._foreach_sub
multiply_each = torch._foreach_mul_
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_
MODULES_OWN = frozenset(vars(nn.Module()))
_MEANS_OF_ALL = ("MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy")


def uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def plain_name(name: str) -> str:
    """Without the level that torch.compile adds."""
    return name.replace("_orig_mod.", "")


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own dict, empty slots included. A TorchScript module's cannot be iterated."""
    return module._buffers


def has_saved_buffers(module: nn.Module) -> bool:
    return bool(set(module._buffers.keys()) - module._non_persistent_buffers_set)


def edit_count(tensors: Iterable[Tensor]) -> int:
    """It grows with each change in place, except one made through ``.data``."""
    return sum(each._version for each in tensors if not (is_lazy(each) or each.is_inference()))


def accelerator_kinds() -> tuple[str, ...]:
    """Those that may have several devices. The last is any that a package has added to torch."""
    return "cuda", "xpu", torch._C._get_privateuse1_backend_name()


def stored_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor


def inner_schedulers(scheduler: object) -> Iterable[object]:
    return getattr(scheduler, "_schedulers", ())


def has_closed_form(scheduler: object) -> bool:
    return hasattr(scheduler, "_get_closed_form_lr")


def stages_of(scheduler: Any) -> list[tuple[int, Any]]:
    """The schedulers of a ``SequentialLR``, each with the tick at which it takes over."""
    milestones = getattr(scheduler, "_milestones", None)
    return list(zip([0, *milestones], scheduler._schedulers, strict=True)) if milestones else []


def rates_of(scheduler: Any) -> list[float]:
    """At its ``last_epoch``. It is changed, so give a copy."""
    scheduler._get_lr_called_within_step = True
    return list(map(float, getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()))


def mark_as_stepped(optimizer: Any) -> None:
    """A scheduler warns if it has not seen ``step``, which a wrapper such as SAM never calls."""
    optimizer._opt_called = True


def apart(data: Any) -> Any:
    """A persistent loader has one iterator, which a second reader would reset under the first."""
    if not getattr(data, "persistent_workers", False):
        return data
    twin = copy.copy(data)
    vars(twin).update(persistent_workers=False, _iterator=None)
    return twin


def has_workers(loader: Any) -> bool:
    return loader._iterator is not None


def remove_hooks(ddp: Any) -> None:
    ddp._remove_autograd_hooks()


def denominator_of(node: Any) -> Tensor | int | None:
    """What a node of the graph divides by, if it is one of torch's losses with its mean."""
    if getattr(node, "_saved_reduction", None) != 1:
        return None
    counted: Tensor | None = getattr(node, "_saved_total_weight", None)
    if counted is not None:
        return counted
    return node._saved_target.numel() if node.name().startswith(_MEANS_OF_ALL) else None


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """Its dicts: the hooks before ``forward``, those after it, and then their options."""
    names = "_forward_pre_hooks", "_forward_hooks", "_forward_pre_hooks_with_kwargs"
    more = "_forward_hooks_with_kwargs", "_forward_hooks_always_called"
    return [getattr(module, name) for name in (*names, *more)]


def callable_hooks(module: nn.Module) -> list[dict[int, Any]]:
    """Its dicts of the hooks that a forward or a backward pass calls."""
    return [*forward_hooks(module)[:2], module._backward_pre_hooks, module._backward_hooks]


def gradient_hooks(tensor: Tensor) -> list[Any]:
    """Its dicts of hooks, each of which may be None."""
    return [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]


def only_when_eager(hook: Callable[..., None]) -> Callable[..., None]:
    """A hook that does nothing under ``torch.compile``, and leaves no mark on its graphs.

    ``torch.compiler.disable`` would break the graph, which ``fullgraph=True`` forbids.
    """
    frames = importlib.import_module("torch._dynamo.eval_frame")
    set_callback = torch._C._dynamo.eval_frame.set_eval_frame

    def eager_hook(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            set_callback(callback := set_callback(None))
            if callback is None:
                hook(*arguments)

    frames.skip_code(eager_hook.__code__)
    return eager_hook


def place_mode(mode: object, *, on: bool) -> bool:
    """Put a function mode under this thread's others, or take it away. True if it was there.

    Blocks of theirs may then begin and end as they like. A default device must stay the lowest.
    """
    overrides: Any = torch.overrides
    found = [overrides._pop_mode() for _ in overrides._get_current_function_mode_stack()]
    stack = [each for each in reversed(found) if each is not mode]
    if on:
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        stack.insert(default in stack, mode)
    for each in stack:
        overrides._push_mode(each)
    return mode in found


def without_hooks(optimizer: Any) -> Any:
    """A twin with groups of its own and the same state, whose steps nothing hears of."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    vars(twin).pop("step", None)  # a scheduler's wrapper
    twin.param_groups = [
        each | {"lr": copy.deepcopy(each["lr"])} for each in optimizer.param_groups
    ]
    return twin


def compilations() -> int:
    """It grows whenever torch.compile traces something."""
    utils = sys.modules.get("torch._dynamo.utils")
    counters = utils.counters if utils else None
    return int(counters["frames"]["total"] + counters["stats"]["unique_graphs"]) if counters else 0


def uses_compile() -> bool:
    """Whether anything in this process has been given to torch.compile."""
    return any(getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", {}).values())


def has_compiled_parts(model: nn.Module) -> bool:
    def is_compiled(module: nn.Module) -> bool:
        marks = getattr(getattr(module, "forward", None), "__dict__", {})
        is_wrapped = "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks
        return (
            is_wrapped
            or "_orig_mod" in module._modules
            or bool(vars(module).get("_compiled_call_impl"))
        )

    return any(map(is_compiled, model.modules()))
