"""Which mode the model was in while it trained, and while it was validated."""

from typing import Any

import torch
from torch import nn

from ...torchutil import compat
from .tracing import OutermostCalls

_TRIES = 3


def layers_with_modes(model: nn.Module) -> dict[str, nn.Module]:
    """Dropout and BatchNorm, except in the frozen parts, which may be meant to be in eval mode."""
    found = {}
    for path, parent in model.named_modules():
        for name, layer in parent.named_children():
            is_dropout = isinstance(layer, compat.Dropout) and layer.p > 0
            if is_dropout or (isinstance(layer, compat.BatchNorm) and layer.track_running_stats):
                weights = list(layer.parameters()) or list(parent.parameters())
                if all(each.requires_grad for each in weights):
                    found[compat.plain_name(f"{path}.{name}").lstrip(".")] = layer
    return found


class Modes:
    """A validation is foreseen from the one before it, so only that stretch is hooked."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self.layers = model, layers_with_modes(model)
        self.in_eval_since: int | None = None  # every step since that one was in eval mode
        self.root_trains = self.validated_training = False
        self._last, self._due, self._tries = 0, float("inf"), _TRIES
        self._calls: OutermostCalls | None = None
        self._seen: set[bool] = set()

    def look_again(self) -> None:
        self.layers = layers_with_modes(self._model)

    def updated(self, step: int) -> None:
        for layer in self.layers.values():
            if layer.training:
                self.in_eval_since = None
                break
        else:
            self.in_eval_since, self.root_trains = self.in_eval_since or step, self._model.training
        if self._calls:
            self._seen.clear()
            if step > self._due + 2:
                self.close()

    def between_steps(self, step: int) -> None:
        if step >= self._due and not self._calls:
            self._calls = OutermostCalls(self._model, self._called, lambda *_: None)
            self._tries -= 1

    def _called(self, module: nn.Module, *_: Any) -> None:
        if not torch.is_grad_enabled():
            own = set(module.modules())
            self._seen.update(each.training for each in self.layers.values() if each in own)

    def validated(self, step: int) -> None:
        if step <= self._last:
            return
        if self._seen:
            self.validated_training, self._tries = all(self._seen), 0
        self.close()
        if self._tries > 0 and self.layers:
            self._due = 2 * step - self._last - 2
        self._last = step

    def close(self) -> None:
        if self._calls:
            self._calls.remove()
            self._calls, self._due = None, float("inf")
            self._seen.clear()
