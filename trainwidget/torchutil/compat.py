"""Every use of a private name of torch. Checked against torch 2.6, 2.11 and 2.13."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
Loss = nn.modules.loss._Loss
norms = torch._foreach_norm
copy_each = torch._foreach_copy_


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
    return sum(each._version for each in tensors if not each.is_inference())


def stored_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor


def inner_schedulers(scheduler: object) -> Iterable[object]:
    return getattr(scheduler, "_schedulers", ())


def has_closed_form(scheduler: object) -> bool:
    return hasattr(scheduler, "_get_closed_form_lr")


def rates_of(scheduler: Any) -> list[float]:
    """At its ``last_epoch``. It is changed, so give a copy."""
    scheduler._get_lr_called_within_step = True
    return list(map(float, getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()))


def apart(data: Any) -> Any:
    """A persistent loader has one iterator, which a second reader would reset under the first."""
    if not getattr(data, "persistent_workers", False):
        return data
    twin = copy.copy(data)
    vars(twin).update(persistent_workers=False, _iterator=None)
    return twin


def remove_hooks(ddp: Any) -> None:
    ddp._remove_autograd_hooks()
