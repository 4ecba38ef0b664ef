"""Noticing that a network has died: its output no longer depends on its input.

Then no gradient gets back to its first layer, though the loss still pulls at its last.
"""

from torch import Tensor, nn

from ...torchutil import compat

_FIRST_GAP, _LONGEST_GAP = 4, 256  # steps between two looks, since a device must be asked
_LOOKS, _DEAD_LOOKS = 6, 3  # a few samples may still get through


class Vitals:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.was_alive, self.is_dead = False, False
        self.look_closely(0)

    def look_closely(self, step: int) -> None:
        self.due, self._gap, self._looks = step + 1, _FIRST_GAP, list[bool]()

    def has_died(self, step: int) -> bool:
        """Call it after each step, while the gradients are there."""
        if step < self.due:
            return False
        silent, was_dead = self._is_silent(), self.is_dead
        self.was_alive |= silent is False
        if self._looks or (silent and self.was_alive):
            self._looks.append(bool(silent))
            if len(self._looks) < _LOOKS and sum(self._looks) < _DEAD_LOOKS:
                return False
        self.is_dead, self._looks = sum(self._looks) >= _DEAD_LOOKS, []
        self.due, self._gap = step + self._gap, min(2 * self._gap, _LONGEST_GAP)
        return self.is_dead and not was_dead

    def _is_silent(self) -> bool | None:
        """None if the gradients do not tell, as at a perfect fit."""
        gradients = [each.grad for each in self._model.parameters() if each.grad is not None]
        matrices = [each for each in gradients if each.ndim > 1]
        if len(matrices) < 2 or _flows(matrices[0]):
            return None if len(matrices) < 2 else False
        is_most = 2 * sum(not _flows(each) for each in matrices) >= len(matrices)
        return (is_most and any(map(_flows, reversed(gradients)))) or None


def _flows(gradient: Tensor) -> bool:
    return bool(compat.stored_values(gradient).any())
