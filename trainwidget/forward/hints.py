"""The cure for errors whose own words do not give it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_LEFT_OVER = (
    "A batch holds one sample, and BatchNorm needs two. Give a DataLoader drop_last=True, or "
    "choose a batch_size that leaves no single sample over."
)
_NO_GRADIENTS = (
    "Validation, predict and evaluate run without gradients. Put the part of forward that needs "
    "them inside `with torch.enable_grad():`."
)


@contextmanager
def hinted() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        words = str(error) if type(error) in (ValueError, RuntimeError) else ""
        if "more than 1 value per channel when training" in words:
            error.args = (f"{words}. {_LEFT_OVER}",)
        elif "not require grad" in words and not torch.is_grad_enabled():
            error.args = (f"{words}. {_NO_GRADIENTS}",)
        raise
