"""Putting a watched run together."""

from typing import TypeVar

from torch import nn

from .. import hosts
from ..plugins.launch import launch
from ..plugins.options import RunOptions
from .handle import FrameworkRun
from .loop import LoopInfo, WatchedLoop
from .rates import named_optimizers
from .transformers.exit_watcher import ExitWatcher

R = TypeVar("R", bound=FrameworkRun)


def assemble(
    kind: type[R],
    optimizer: object,
    model: nn.Module | None,
    options: RunOptions,
    info: LoopInfo,
    *,
    blocks: bool,
) -> tuple[R, WatchedLoop]:
    """The loop ``blocks`` this thread, or will have one of its own."""
    ExitWatcher.check_all()
    loop = WatchedLoop(named_optimizers(optimizer), model, hosts.make_host(), options, info)
    return launch(loop, options, lambda: kind(loop), will_wait=blocks), loop
