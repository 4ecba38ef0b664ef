"""Which weights train, and which modules are in training mode."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from . import compat
from .compat import plain_name


def has_batch_norm(model: nn.Module) -> bool:
    return any(
        isinstance(each, compat.BatchNorm) or "BatchNorm" in getattr(each, "original_name", "")
        for each in model.modules()
    )


def modes_of(model: nn.Module) -> list[bool]:
    return [module.training for module in model.modules()]


def set_modes(model: nn.Module, modes: list[bool]) -> None:
    if modes_of(model) == modes:
        return
    model.train(modes[0])  # some modules do more in train() than set the flag
    for module, mode in zip(model.modules(), modes, strict=False):
        if module.training != mode:
            module.train(mode)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode for the block."""
    modes = modes_of(model)
    model.eval()
    try:
        yield
    finally:
        set_modes(model, modes)


@contextmanager
def modes_kept(model: nn.Module, *, parts_may_change: bool) -> Iterator[None]:
    """Restore the modes after a block of the user's code, which may have called ``model.eval()``.

    With ``parts_may_change``, a change that leaves the root's mode alone is taken as deliberate.
    """
    modes = modes_of(model)
    yield
    if not parts_may_change or model.training != modes[0]:
        set_modes(model, modes)


class Freezer:
    """Sets ``requires_grad`` and the modes for each phase, and puts back what it found."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._found = self.state_dict()
        self.at_start = frozenset(self._found["trainable"])
        modes = self._found["modes"]
        # A whole model in eval mode is left over from an evaluation. A part in it is deliberate.
        self._training_modes = modes if modes[0] else None

    def open(self) -> None:
        self._found = self.state_dict()

    def put_back(self) -> None:
        self.load_state_dict(self._found)

    def train_only(self, names: Collection[str] | None) -> None:
        """Train the named parameters, or with None those that were trainable at the start."""
        self._set_trainable(self.at_start if names is None else names)
        if self._training_modes is None:
            self._model.train()
        else:
            set_modes(self._model, self._training_modes)
        if names is not None:
            self._freeze_statistics(self._model, frozen=False)

    def _freeze_statistics(self, module: nn.Module, *, frozen: bool) -> None:
        """Put frozen layers with running statistics in eval mode.

        One that has no weights counts as frozen unless all of the block around it trains.
        """
        trains = [each.requires_grad for each in module.parameters()]
        children = list(module.children())
        learns_buffers = compat.has_saved_buffers(module)
        keeps_statistics = getattr(module, "track_running_stats", not children and learns_buffers)
        if keeps_statistics and (not any(trains) if trains else frozen):
            module.eval()
        for child in children:
            self._freeze_statistics(child, frozen=not all(trains) if trains else frozen)

    def _set_trainable(self, names: Collection[str]) -> None:
        wanted = set(names)
        for name, parameter in self._model.named_parameters():
            trains = plain_name(name) in wanted
            if parameter.requires_grad != trains:
                parameter.requires_grad = trains
                parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        named = self._model.named_parameters()
        trainable = [plain_name(name) for name, each in named if each.requires_grad]
        return {"trainable": trainable, "modes": modes_of(self._model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set_trainable(state["trainable"])
        set_modes(self._model, state["modes"])
