"""A batch's loss from a LightningModule, outside its Trainer's loop."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from ..frameworks.fields import overridden


def batch_loss(trainer: Trainer, module: LightningModule, batch: Any) -> Tensor:
    """What ``training_step`` returns. No callback hears of it, and it logs nothing."""
    if not module.automatic_optimization:
        raise ValueError("its training_step also steps the optimizer")
    silent = dict.fromkeys(["log", "log_dict"], lambda *_, **__: None)
    arguments = trainer.strategy.batch_to_device(batch), 0
    wanted = len(signature(module.training_step).parameters)
    with (
        overridden(module, **silent),
        overridden(trainer, _loggers=[]),
        trainer.precision_plugin.train_step_context(),
    ):
        returned: Any = module.training_step(*arguments[:wanted])
    loss: Tensor = returned["loss"] if isinstance(returned, Mapping) else returned
    return loss
