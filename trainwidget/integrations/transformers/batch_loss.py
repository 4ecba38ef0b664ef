"""A batch's loss from Hugging Face's Trainer, outside its loop."""

import copy
from typing import Any

from torch import Tensor
from transformers import Trainer

from ...torchutil.tensors import to_device


def batch_loss(trainer: Trainer, batch: Any) -> Tensor:
    """What ``compute_loss`` returns. No callback hears of it, and it logs nothing."""
    twin: Any = copy.copy(trainer)
    twin.log = lambda *_, **__: None
    with twin.compute_loss_context_manager():
        loss: Tensor = twin.compute_loss(twin.model.train(), to_device(batch, twin.args.device))
    return loss
