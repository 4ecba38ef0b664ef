"""Putting a watched run together."""

from typing import TypeVar

from torch import nn

from .. import hosts
from ..plugins.launch import launch
from ..plugins.options import RunOptions
from .handle import FrameworkRun
from .loop import Extent, WatchedLoop
from .rates import named_optimizers
from .sentry import Sentry

R = TypeVar("R", bound=FrameworkRun)


def assemble(
    kind: type[R],
    optimizer: object,
    model: nn.Module | None,
    options: RunOptions,
    extent: Extent,
    *,
    blocks: bool,
) -> tuple[R, WatchedLoop]:
    """The loop ``blocks`` this thread, or will have one of its own."""
    Sentry.check_all()
    loop = WatchedLoop(named_optimizers(optimizer), model, hosts.make_host(), options, extent)
    return launch(loop, options, lambda: kind(loop), will_wait=blocks), loop
