"""Putting a watched run together."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from .. import hosts
from ..core.commands import Command, CommandError
from ..features.capabilities import LoopCapabilities
from ..features.checkpoints.cadence import Cadence
from ..features.checkpoints.checkpointer import Checkpointer
from ..features.config import Origin
from ..features.knobs.bindings import bindings_of
from ..features.launch import launch
from ..features.options import RunOptions
from ..torchutil.optimizers import by_rate_name
from . import refusals
from .driver import Driver, LoopInfo
from .handle import FrameworkRun
from .loop import WatchedLoop
from .ranks import unwrapped
from .transformers.exit_watcher import ExitWatcher
from .untracked import Untracked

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
    """Build and launch a watched run. The loop ``blocks`` this thread, or has one of its own."""
    for option in ("views", "rescue", "restore_best") if model is None else ():
        if getattr(options, option):
            raise ValueError(f"{option} {refusals.NEEDS_MODEL}")
    model = model if model is None else unwrapped(model)
    ExitWatcher.check_all()
    loop = WatchedLoop(named_optimizers(optimizer), model, hosts.make_host(), options, info)
    loop.state.driver = driver(loop)
    return launch(loop, _capabilities_of(loop), options, lambda: kind(loop), will_wait=blocks), loop


def _capabilities_of(loop: WatchedLoop) -> LoopCapabilities:
    optimizer, data, options = loop.rates[0].optimizer, loop.info.data, loop.options
    knobs = bindings_of(options.knobs, loop.given_model, optimizer, loop.rates[1:], [data])
    state = None if loop.given_model is None else loop.state
    cadence = Cadence(loop, options.checkpoint_every, at_any_step=True)
    return LoopCapabilities(
        knobs=knobs,
        checkpointer=Checkpointer(loop, state, loop.job, cadence),
        check_replayed=partial(_check_replayed, loop),
        origin=Origin(optimizer, data, scheduled="initial_lr" in optimizer.param_groups[0]),
        rates=loop.rates,
        subject=loop.subject if state else None,
        state=state,
        left_out=loop.state.driver.left_out,
        plugins=[Untracked(loop, loop.state)] if state else [],
    )


def _check_replayed(loop: WatchedLoop, step: int, sent: Command) -> None:
    """Refuse a command of ``replay=`` that this loop will not support."""
    if sent.kind == "next_phase":
        is_known = not loop.info.is_framework
    elif loop.given_model is None:
        is_known = sent.kind in ("set_lr", "set_knob", "cool_down", "stop")
    else:
        is_known = sent.kind not in refusals.NEEDING_TRAINER
    if not is_known:
        raise CommandError(f"replay, at step {step}: {refusals.unsupported(sent.kind)}")
    if sent.kind == "set_lr":
        loop.check_lr(sent)


def named_optimizers(given: object) -> dict[str, Optimizer]:
    """The optimizers by the names of their rates: "lr" for the first, then "lr/<name>"."""
    named = {name: _unwrapped(each) for name, each in by_rate_name(given).items()}
    by_rate_name(named)  # two wrappers may hold the same one
    return named


def _unwrapped(optimizer: Any) -> Optimizer:
    """The optimizer inside accelerate's or Lightning's wrapper, which takes no hooks."""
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
