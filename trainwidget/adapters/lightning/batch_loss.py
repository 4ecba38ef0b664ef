"""A batch's loss from a LightningModule, outside its Trainer's loop."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor


def batch_loss(trainer: Trainer, module: LightningModule, batch: Any) -> Tensor:
    """What ``training_step`` returns. No callback hears of it, and it logs nothing."""
    if not module.automatic_optimization:
        raise ValueError("its training_step also steps the optimizer")
    own, loggers = vars(module), trainer.loggers
    shadowed = {name: own[name] for name in ("log", "log_dict") if name in own}
    own["log"] = own["log_dict"] = lambda *_, **__: None
    trainer.loggers = []
    try:
        arguments = trainer.strategy.batch_to_device(batch), 0
        with trainer.precision_plugin.train_step_context():
            wanted = len(signature(module.training_step).parameters)
            returned: Any = module.training_step(*arguments[:wanted])
    finally:
        trainer.loggers = loggers
        del own["log"], own["log_dict"]
        own.update(shadowed)
    loss: Tensor = returned["loss"] if isinstance(returned, Mapping) else returned
    return loss
