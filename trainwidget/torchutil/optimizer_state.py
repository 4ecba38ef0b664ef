"""Saving and restoring any optimizer, with the wrappers round it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .optimizers import layers_of
from .tensors import copied, map_leaves, tensors_in

_STANDARD = ("state", "param_groups", "defaults")


def save(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """The state of each layer, read directly: a wrapper's ``state_dict`` seldom loads again."""
    layers = list(layers_of(optimizer))
    *wrappers, inner = layers
    own = [_own_state(each, inner) or {} for each in wrappers]
    return {
        "optimizer": inner.state_dict(),
        "groups": [[names[id(p)] for p in group["params"]] for group in inner.param_groups],
        "wrappers": [{names.get(id(key), key): item for key, item in s.items()} for s in own],
        "attributes": [_attributes(each) for each in layers],
    }


def _own_state(wrapper: Any, inner: Optimizer) -> dict[Any, Any] | None:
    state: dict[Any, Any] | None = getattr(wrapper, "state", None)
    return None if state is inner.state else state


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Counters and tensors, such as slow weights, that are kept beside the state."""

    def is_state(value: Any) -> bool:
        tensors = [*tensors_in(value)] if isinstance(value, Tensor | list | dict) else []
        own = bool(tensors) and not any(isinstance(each, nn.Parameter) for each in tensors)
        return own or type(value) in (int, float)

    kept = {k: v for k, v in vars(optimizer).items() if k not in _STANDARD and is_state(v)}
    return {k: v if isinstance(v, int | float) else [*tensors_in(v)] for k, v in kept.items()}


def load(
    optimizer: Optimizer,
    saved: Mapping[str, Any],
    parameters: Mapping[str, Tensor],
    *,
    keep: Collection[str] = (),
) -> None:
    """Load in place, since wrappers share the groups.

    The options in ``keep`` stay as they are, and so do groups that were added since.
    """
    layers = list(layers_of(optimizer))
    *wrappers, inner = layers
    own, groups = saved["optimizer"], inner.param_groups
    held = [[parameters[name] for name in names] for names in saved["groups"]]
    kept = [copied({key: group[key] for key in keep if key in group}) for group in groups]
    if not keep:
        del groups[len(held) :]
    groups += [{} for _ in held[len(groups) :]]
    for group, options, members in zip(groups, own["param_groups"], held, strict=False):
        for added in group.keys() - options.keys():
            del group[added]
        group.update(
            {key: _copy_into(group.get(key), options[key]) for key in options}, params=members
        )
    is_standard = type(inner).load_state_dict is Optimizer.load_state_dict
    if is_standard and own.keys() == {"state", "param_groups"}:
        _load_state(inner, own, held)
    else:
        inner.load_state_dict(copied(own))
        for group, loaded in zip(groups, inner.param_groups, strict=True):
            group.update(loaded)
        inner.param_groups = groups
    for group, options in zip(groups, kept, strict=False):
        group.update({key: _copy_into(group.get(key), value) for key, value in options.items()})
    for wrapper, state in zip(wrappers, saved.get("wrappers", ()), strict=False):
        if (live := _own_state(wrapper, inner)) is not None:
            _refill(live, {parameters.get(key, key): item for key, item in state.items()})
    for layer, attributes in zip(layers, saved.get("attributes", ()), strict=False):
        for name, value in attributes.items():
            if isinstance(value, int | float):
                setattr(layer, name, value)
            else:
                for now, old in zip(tensors_in(getattr(layer, name, ())), value, strict=False):
                    now.detach().copy_(old)


def _load_state(optimizer: Optimizer, own: Mapping[str, Any], held: list[list[Tensor]]) -> None:
    """Load into the live tensors. torch would allocate anew, and round to the weights' dtype."""
    numbers = [number for group in own["param_groups"] for number in group["params"]]
    by_number = dict(zip(numbers, [each for members in held for each in members], strict=True))
    on_device = any(g.get("capturable") or g.get("fused") for g in optimizer.param_groups)
    state = {by_number.get(key, key): item for key, item in own["state"].items()}
    _refill(optimizer.state, state, on_cpu=() if on_device else ("step",))


def _refill(live: dict[Any, Any], saved: dict[Any, Any], on_cpu: Collection[str] = ()) -> None:
    for key in [key for key in live if key not in saved]:
        del live[key]
    for key, item in saved.items():
        if isinstance(key, Tensor) and isinstance(item, dict):
            old = live.get(key, {})
            live[key] = {
                name: _copy_into(old.get(name), value, None if name in on_cpu else key.device)
                for name, value in item.items()
            }
        else:
            live[key] = _copy_into(live.get(key), item)


def _copy_into(live: Any, saved: Any, device: torch.device | None = None) -> Any:
    """A copy of the saved value, in the live tensor if it fits there.

    That may be on another device than its parameter: Lightning moves it to the CPU after a fit.
    """
    is_there = isinstance(live, Tensor) and device in (None, live.device)
    if is_there and isinstance(saved, Tensor) and _alike(live, saved):
        live.detach().copy_(saved)
        return live
    own = copied(saved)
    if device is None:
        return own
    return map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, own)


def _alike(live: Tensor, saved: Tensor) -> bool:
    dense = live.layout == saved.layout == torch.strided and not isinstance(live, nn.Parameter)
    return dense and (live.shape, live.dtype) == (saved.shape, saved.dtype)
