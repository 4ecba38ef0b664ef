"""Putting a run together: the loop, its parts and its handle."""

from collections.abc import Callable

from ..core import live
from ..core.commands import Link
from ..core.control import waiting
from ..core.display import display_of
from ..core.host import Host
from ..core.record import Record
from ..core.replay import ScheduledCommand, read_replay
from ..core.run import ModelAccess, Run
from ..distributed.ranks.checkpointer import SharedCheckpointer
from ..distributed.ranks.loop import SharedLoop
from ..distributed.ranks.peers import is_one_of_several
from ..plugins.alarms import Alarms
from ..plugins.knobs.batch_size import Knobs, wire_knobs
from ..plugins.memory import MemoryWatcher
from ..plugins.sweep import Sweeper
from ..plugins.undo.snapshots import SnapshotKeeper
from ..plugins.undo.timeline import Timeline
from ..plugins.viewer import Viewer
from ..torchutil import owners
from .access import Access
from .callback import Callback
from .checkpoint.checkpointer import Checkpointer
from .fit_config import FitConfig
from .loop import Loop
from .plan_commands import PlanCommands
from .schedule.phase import described_phase
from .schedule.rates import check_plateau_mode
from .schedule.schedulers import ready_scheduler
from .trainer_config import TrainerConfig

MakeRun = Callable[[Record, Link, Host, ModelAccess], Run]


def launch(
    config: TrainerConfig,
    fit: FitConfig,
    callbacks: list[Callback],
    make_run: MakeRun,
    host: Host,
    *,
    will_wait: bool,
    prepare: Callable[[Loop], None] = lambda loop: None,
) -> Run:
    """Check everything, take the model from any earlier run, and start the thread."""
    loop = (SharedLoop if is_one_of_several() else Loop)(config, fit, callbacks, host)
    host, script = loop.host, checked_script(loop)
    bindings, viewer = wire_knobs(loop, script), Viewer(loop)
    keeper = (
        SharedCheckpointer(loop, script)
        if isinstance(loop, SharedLoop)
        else Checkpointer(loop, script)
    )

    owners.stop_runs_on(config.model)
    loop.mount()
    loop.parts += [Knobs(loop, bindings), *([viewer] if loop.record.views else [])]
    snapshots = SnapshotKeeper(loop)
    timeline = Timeline(loop, snapshots, script)
    PlanCommands(loop)
    Sweeper(loop)
    loop.parts += [Alarms(loop), MemoryWatcher(loop), snapshots, timeline, keeper]

    record = loop.record
    record.name = name_of(fit)
    record.display = display_of(fit.show)
    record.speed_limit = record.display.speed_limit
    loop.publish()
    loop.control.refresh()
    if will_wait:
        refuse_to_hang(loop)

    access = Access(loop, snapshots)
    keeper.attach(timeline)
    try:
        run = loop.handle = make_run(record, loop.control, host, access)
        owners.claim(access)
        with loop.randomness.untouched():
            host.adopt(run, show=bool(fit.show))
    except BaseException:
        keeper.abandon()
        raise
    loop.take_seed()
    prepare(loop)
    live.track(run)
    loop.control.mailbox.start_reader()
    if fit.paused or fit.folder is not None:
        with loop.control.hold():  # granted once the run stands where it begins
            pass
    return run


def checked_script(loop: Loop) -> list[ScheduledCommand]:
    """The cues of ``replay=``. It also makes the checks that span the job's options."""
    script = read_replay(loop.fit.replay or ())
    for planned in script:
        if planned.command.kind == "add_phase" and planned.command.attachment is None:
            described_phase(planned.command.args["phase"])
    check_plateau_mode(ready_scheduler(loop.current.phase._schedule), loop.goal.mode)
    return script


def name_of(fit: FitConfig) -> str:
    return str(fit.name or live.next_name())


def refuse_to_hang(loop: Loop) -> None:
    fit, record = loop.fit, loop.record
    if record.attachable or loop.host.has_controls(if_shown=bool(fit.show)):
        return
    if fit.paused:
        raise RuntimeError(
            "fit(paused=True) would never return, since no control can reach the run here. "
            "Use start(paused=True), and then resume() or advance()."
        )
    if record.endless:
        raise RuntimeError(waiting.ENDLESS)
