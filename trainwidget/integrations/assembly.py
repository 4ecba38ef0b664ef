"""Putting a watched run together."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from .. import hosts
from ..features.launch import launch
from ..features.options import RunOptions
from ..torchutil.optimizers import by_rate_name
from .driver import Driver, LoopInfo
from .handle import FrameworkRun
from .loop import WatchedLoop
from .transformers.exit_watcher import ExitWatcher

R = TypeVar("R", bound=FrameworkRun)


def assemble(
    kind: type[R],
    driver: Callable[[WatchedLoop], Driver],
    optimizer: object,
    model: nn.Module | None,
    options: RunOptions,
    info: LoopInfo,
    *,
    blocks: bool,
) -> tuple[R, WatchedLoop]:
    """The loop ``blocks`` this thread, or has one of its own."""
    ExitWatcher.check_all()
    loop = WatchedLoop(named_optimizers(optimizer), model, hosts.make_host(), options, info)
    loop.state.driver = driver(loop)
    return launch(loop, loop.capabilities(), options, lambda: kind(loop), will_wait=blocks), loop


def named_optimizers(given: object) -> dict[str, Optimizer]:
    """By the name of each one's rate: "lr" for the first, "lr/<name>" for the others."""
    named = {name: _unwrapped(each) for name, each in by_rate_name(given).items()}
    by_rate_name(named)  # two wrappers may hold the same one
    return named


def _unwrapped(optimizer: Any) -> Optimizer:
    """accelerate's and Lightning's wrappers take no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Give a torch optimizer, or a list or "
            "dict of them, as in tw.watch(optimizer, model=model)."
        )
    if any(group.get("lr") is None for group in optimizer.param_groups):
        raise ValueError(f"{type(optimizer).__name__} has no learning rate to steer. Give it lr=.")
    return optimizer
