"""Which mode the model was in while it trained, and while it was validated."""

from typing import Any

import torch
from torch import nn

from ...torchutil import compat
from .tracing import OutermostCalls

_TRIES = 3


def has_modes(layer: nn.Module) -> bool:
    """Whether it is a dropout or a BatchNorm layer."""
    return isinstance(layer, compat.Dropout | compat.BatchNorm)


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


class ModeTracker:
    """Notes the modes of the dropout and BatchNorm layers, for the check ``wrong_mode``.

    Seeing them in validation takes forward hooks. To keep those off most steps, they are added
    only shortly before the next validation is expected, judging by the last interval.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self.layers = model, layers_with_modes(model)
        self.in_eval_since: int | None = None  # every step since that one was in eval mode
        self.root_trains = self.validated_training = False
        self._last_validation, self.expected_at, self._tries = 0, float("inf"), _TRIES
        self._hooks: OutermostCalls | None = None
        self._modes_seen: set[bool] = set()

    def updated(self, step: int) -> None:
        for layer in self.layers.values():
            if layer.training:
                self.in_eval_since = None
                break
        else:
            self.in_eval_since, self.root_trains = self.in_eval_since or step, self._model.training
        if self._hooks:
            self._modes_seen.clear()
            if step > self.expected_at + 2:
                self.close()

    def between_steps(self, step: int) -> None:
        if step >= self.expected_at and not self._hooks:
            self._hooks = OutermostCalls(self._model, self._called, lambda *_: None)
            self._tries -= 1

    def _called(self, module: nn.Module, *_: Any) -> None:
        if not torch.is_grad_enabled():
            own = set(module.modules())
            self._modes_seen.update(each.training for each in self.layers.values() if each in own)

    def validated(self, step: int) -> None:
        if step <= self._last_validation:
            return
        if self._modes_seen:
            self.validated_training, self._tries = all(self._modes_seen), 0
        self.close()
        if self._tries > 0 and self.layers:
            self.expected_at = 2 * step - self._last_validation - 2
        self._last_validation = step

    def close(self) -> None:
        if self._hooks:
            self._hooks.remove()
            self._hooks, self.expected_at = None, float("inf")
            self._modes_seen.clear()
