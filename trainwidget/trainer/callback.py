"""The user's hooks around the loop."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..core.facts import Progress
from ..core.run import Run
from .schedule.phase import Phase


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a hook or a phase's ``on_begin`` is given.

    ``metrics`` has names such as "train/loss". In ``on_batch_end`` it holds that batch's values,
    in ``on_step_end`` that step's, and elsewhere those of the last epoch and validation. Commands
    sent to ``run`` do not block. Of several optimizers, ``optimizer`` is the first.
    """

    run: Run
    model: nn.Module
    optimizer: Optimizer
    phase: Phase
    phase_index: int
    progress: Progress
    metrics: Mapping[str, float]


class Callback:
    """Override the hooks that you need. They run on the training thread.

    Module modes are put back after a hook, so it may call ``model.eval()``. To change a mode on
    purpose, set it on a part of the model in an ``on_…_begin`` hook, or on any module in a phase's
    ``on_begin``.

    A hook may send any command. It does not block, and a change, pause or stop takes effect as the
    hook returns. ``add_epochs`` and ``add_phase`` work up to the last phase's ``on_phase_end``, but
    not once the run is stopping or in ``on_run_end``. A callback with state gives it ``state_dict``
    and ``load_state_dict``, so that undo and resume restore it.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hooks = [name for name in vars(Callback) if name.startswith("on_")]
        for name, value in vars(cls).items():
            if name.startswith("on_") and callable(value) and name not in hooks:
                raise TypeError(
                    f"{cls.__name__}.{name} is not a hook and would never be called. "
                    f"The hooks are {', '.join(hooks)}."
                )

    def on_run_begin(self, context: Context) -> None:
        """Before the first phase."""

    def on_run_end(self, context: Context) -> None:
        """However the run ends, and after the best weights were restored."""

    def on_phase_begin(self, context: Context) -> None:
        """As a phase is entered."""

    def on_phase_end(self, context: Context) -> None:
        """As a phase is left."""

    def on_epoch_begin(self, context: Context) -> None:
        """Before the epoch's first batch."""

    def on_epoch_end(self, context: Context) -> None:
        """After the epoch's validation."""

    def on_batch_begin(self, context: Context) -> None:
        """Before each training batch."""

    def on_batch_end(self, context: Context) -> None:
        """After each training batch, and after the optimizer's step if the batch led to one."""

    def on_step_end(self, context: Context) -> None:
        """After each step and its last ``on_batch_end``, and before any validation that is due."""

    def on_validation_end(self, context: Context) -> None:
        """After each validation, whose figures are in ``context.metrics``."""

    def state_dict(self) -> dict[str, Any]:
        """What undo and resume should restore: numbers, text, tensors, lists and dicts."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` gave."""


def checked_callback(callback: object) -> Callback:
    if not isinstance(callback, Callback):
        raise TypeError(
            f"callbacks holds {callback!r}. Give an instance of a tw.Callback subclass."
        )
    return callback
