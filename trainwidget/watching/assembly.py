"""Putting a watched run together."""

from typing import TypeVar

from torch import nn

from .. import hosts, storage
from ..core import live
from ..core.commands import CommandError
from ..core.display import display_of
from ..core.record import Progress
from ..plugins.knobs.plugin import KnobBinding, by_name, checked_turn
from ..plugins.knobs.ready_made import bindings_of
from ..torchutil import owners
from . import refusals
from .handle import Access, FrameworkRun, WatchedRun
from .loop import WatchedLoop
from .options import Options
from .rates import named_optimizers
from .sentry import Sentry

R = TypeVar("R", bound=FrameworkRun)


def assemble(
    kind: type[R],
    optimizer: object,
    model: nn.Module | None,
    options: Options,
    *,
    blocks: bool,
    begun: Progress = Progress(),  # noqa: B008  (it is frozen)
    epochs: int | None = None,
    steps: int | None = None,
    data: object = None,
) -> tuple[R, WatchedLoop]:
    """Check everything, take the model from any earlier run, and show the new one.

    The loop has ``epochs`` and ``steps`` to go from ``begun``. It ``blocks`` this thread, or not.
    """
    optimizers, host = named_optimizers(optimizer), hosts.make_host()
    groups = [group for each in optimizers.values() for group in each.param_groups]
    trained = nn.ParameterList(parameter for group in groups for parameter in group["params"])
    loop = WatchedLoop(optimizers, trained if model is None else model, host)
    knobs = bindings_of(options.knobs, model, optimizers["lr"], data=[data])
    bindings = by_name([*loop.rates[1:], *knobs.values()])
    _check_replay(loop, options, bindings, has_phases=kind is WatchedRun)
    reachable = options.folder is not None or host.has_controls(if_shown=bool(options.show))
    if options.paused and blocks and not reachable:
        raise RuntimeError(f"paused=True cannot be used here. {refusals.STUCK}")

    record, control = loop.record, loop.control
    if options.folder is not None:
        storage.check_folder(options.folder, options.if_exists)
    access = Access(loop, model)
    Sentry.check_all()
    owners.claim(access)
    if options.folder is not None:
        loop.archive.claim(options.folder, options.if_exists)
    # A folder can be ahead of the checkpoint that the loop goes on from. Curves never run back.
    record.progress = max(record.progress, begun, key=lambda progress: progress.step)
    loop.mount(bindings, options.scheduled)
    loop.tracker.phase.epochs, loop.tracker.phase.steps = epochs, steps
    record.name = str(options.name or live.next_name())
    record.display = display_of(options.show)
    record.speed_limit, control.paused = record.display.speed_limit, options.paused
    loop.publish()
    control.refresh()

    run = kind(loop, access)
    try:
        loop.archive.start()
        with loop.randomness.untouched():
            host.adopt(run, show=bool(options.show))
    except BaseException as error:
        loop.close(error)
        raise
    live.track(run)
    return run, loop


def _check_replay(
    loop: WatchedLoop, options: Options, bindings: dict[str, KnobBinding], *, has_phases: bool
) -> None:
    for planned in options.scheduled:
        kind = planned.command.kind
        if kind == "set_knob":
            checked_turn(bindings, planned.command)
        elif kind == "set_lr":
            loop.check_lr(planned.command)
        elif kind != "stop" and not (kind == "next_phase" and has_phases):
            raise CommandError(f"replay, at step {planned.step}: {refusals.unsupported(kind)}")
