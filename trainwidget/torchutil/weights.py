"""The state of the user's model and optimizers, by parameter name."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from . import compat, optimizer_state
from .compat import plain_name
from .frozen import FrozenWeight, FrozenWeights
from .optimizers import parameters_of


def weights_of(model: nn.Module) -> dict[str, Any]:
    """The model's ``state_dict``, without lazy weights and without torch.compile's prefix."""
    return {plain_name(n): value for n, value in model.state_dict().items() if not is_lazy(value)}


def _equal(live: object, saved: object) -> bool:
    if not (type(live) is type(saved) is Tensor and live.layout == saved.layout == torch.strided):
        return False
    return live.dtype == saved.dtype and torch.equal(live.cpu(), saved.cpu())


class Weights:
    """The model and the optimizers as one part of a snapshot."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        loss: object = None,
        more: Sequence[Optimizer] = (),
    ) -> None:
        self.model, self.optimizers = model, [] if optimizer is None else [optimizer, *more]
        self._loss = loss if isinstance(loss, nn.Module) else nn.Module()
        self._outside: list[Tensor] = []  # optimized, but in neither the model nor the loss
        self.frozen = FrozenWeights(model)

    def parameters(self) -> dict[str, Tensor]:
        """Everything that could be trained, the model's first and in its order."""
        named: dict[str, Tensor] = {plain_name(n): p for n, p in self.model.named_parameters()}
        named |= {f"(loss).{name}": each for name, each in self._loss.named_parameters()}
        known = {id(each) for each in [*named.values(), *self._outside]}
        for group in (group for each in self.optimizers for group in each.param_groups):
            self._outside += [each for each in group["params"] if id(each) not in known]
        return named | {f"(outside).{i}": each for i, each in enumerate(self._outside)}

    def _slots(self) -> dict[str, tuple[dict[str, Any], str]]:
        """By each buffer's name, the dict and the key that hold it. Its value may be None."""
        modules = [*self.model.named_modules(), *self._loss.named_modules(prefix="(loss)")]
        return {
            plain_name(f"{path}.{name}").lstrip("."): (slots, name)
            for path, slots in [(path, compat.buffer_slots(module)) for path, module in modules]
            for name, _ in slots.items()
        }

    def tensors(self) -> list[Tensor]:
        return [*self.model.parameters(), *self.model.buffers()]

    def outside(self) -> dict[str, Tensor]:
        """The tensors that are learned outside the model, such as a loss's temperature."""
        held = {id(each) for optimizer in self.optimizers for each in parameters_of(optimizer)}
        held -= set(map(id, self.model.parameters()))
        others = {name: each for name, each in self.parameters().items() if id(each) in held}
        if any(id(each) in held for each in self._loss.parameters()):
            others |= {f"(loss).{name}": each for name, each in self._loss.named_buffers()}
        return others

    def shapeless(self) -> set[str]:
        """The names of the tensors whose shape may change: buffers and lazy weights."""
        return {*self._slots(), *(name for name, p in self.parameters().items() if is_lazy(p))}

    def of_model(self) -> dict[str, Any]:
        """The model's ``state_dict``, with large frozen weights by reference."""
        weights = weights_of(self.model)
        frozen = self.frozen.by_name()
        return weights | {name: frozen[name] for name in frozen.keys() & weights.keys()}

    def state_dict(self) -> dict[str, Any]:
        weights, parameters = self.of_model(), self.parameters()
        buffers = {name: slots[key] for name, (slots, key) in self._slots().items()}
        names = {id(each): name for name, each in parameters.items()}
        first, *more = (optimizer_state.save(each, names) for each in self.optimizers)
        others = {  # what decides the future but is not in the model's state_dict
            name: each.detach()
            for name, each in (parameters | buffers).items()
            if name not in weights and each is not None and not is_lazy(each)
        }
        empty = [name for name, each in buffers.items() if each is None]
        return {"model": weights, "others": others, "empty": empty, **first, "more": more}

    def load_model(self, weights: Mapping[str, Any]) -> None:
        """Load the result of ``of_model``, and skip the frozen weights that have not changed."""
        self._fit_buffers(weights)
        state = self.model.state_dict(keep_vars=True)  # it carries the modules' version numbers
        registered = set(map(id, self.tensors()))
        for name, live in list(state.items()):
            saved = weights.get(plain_name(name), live)
            # bitsandbytes saves the scales of 8-bit weights, and refuses to load them once used.
            is_same_extra = id(live) not in registered and _equal(live, saved)
            is_held = isinstance(live, Tensor) and self.frozen.holds(live, saved)
            if saved is live or is_same_extra or is_held:
                del state[name]
            else:
                self.frozen.before_writing(live)
                state[name] = saved.value if isinstance(saved, FrozenWeight) else saved
        self.model.load_state_dict(state, strict=False)

    def _fit_buffers(self, saved: Mapping[str, Any]) -> None:
        """Replace the buffers that are None, or have another shape, by their saved values."""
        device = next((each.device for each in self.parameters().values()), None)
        for name, (slots, key) in self._slots().items():
            value, live = saved.get(name), slots[key]
            if not isinstance(value, Tensor) or is_lazy(live):
                continue
            if live is None or live.shape != value.shape:
                slots[key] = value.to(device if live is None else live.device, copy=True)

    def load_state_dict(self, state: dict[str, Any], *, keep: Collection[str] = ()) -> None:
        """``keep`` names the options of the parameter groups that stay as they are."""
        self.load_model(state["model"])
        self._fit_buffers(state["others"])
        parameters, slots = self.parameters(), self._slots()
        for home, key in (slots[name] for name in state.get("empty", ()) if name in slots):
            home[key] = None
        live = parameters | {name: home[key] for name, (home, key) in slots.items()}
        for name, saved in state["others"].items():
            if (tensor := live.get(name)) is not None and saved.shape == tensor.shape:
                tensor.detach().copy_(saved)
        for parameter in parameters.values():
            parameter.grad = None
        for each, saved in zip(self.optimizers, [state, *state.get("more", ())], strict=True):
            optimizer_state.load(each, saved, parameters, keep=keep)
