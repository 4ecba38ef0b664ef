"""The one list of plugins, and the one way in which a run begins."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from ..core import live
from ..core.control import turns
from ..core.display import display_of
from ..core.notifier import Notifier
from ..core.replay import ScheduledCommand, read_replay
from ..core.run import Run
from ..loop.loop import Loop
from ..loop.plugin import Plugin, Plugins
from ..storage.collection import RunCollection
from ..torchutil import owners
from .advice.cool_down import CoolDown
from .advice.lr_finder import LRFinder
from .advice.tryout import TryOut
from .alarms.plugin import Alarms
from .alarms.rescue import Rescuer
from .capabilities import LoopCapabilities
from .checkpoints.folder import RunFolder
from .config import Configuration
from .diagnosis.experiments import Experiments
from .diagnosis.plugin import Diagnosis
from .diagnosis.recorder import StepRecorder
from .export import Export
from .knobs.plugin import KnobSchedules, KnobSet
from .logged import Logged
from .memory import MemoryWatcher
from .options import RunOptions
from .suspects.plugin import Suspects
from .suspects.weight_history import WeightHistory
from .system import SystemMonitor
from .time_limit import TimeLimit
from .undo.repeats import RepeatCheck
from .undo.rollback import RollBack
from .undo.snapshots import SnapshotKeeper
from .undo.timeline import Timeline
from .viewer import Viewer

R = TypeVar("R", bound=Run)


def _features(
    loop: Loop, has: LoopCapabilities, options: RunOptions, replay: list[ScheduledCommand]
) -> Iterator[Plugin]:
    """The run's plugins, in the order in which their hooks are called."""
    yield Logged(loop)
    yield Configuration(loop.record, loop.model, has.origin, options)
    yield (knobs := KnobSet(loop.control, has.knobs, replay, loop.randomness))
    loop.own_knobs = knobs.final_values
    if any(each.schedule for each in has.knobs.values()):
        yield KnobSchedules(loop, knobs, has.knobs)
    if has.subject and options.views:
        yield Viewer(loop, has.subject, options.views)
    yield MemoryWatcher(loop, loop.model, options.memory, loop.graphs, has_waiter=has.has_waiter)
    timeline, cool_down = None, CoolDown(loop, has.rates)
    if has.state:
        keeper = SnapshotKeeper(loop, has.state, has.checkpointer, options.snapshots)
        roll_back = RollBack(loop, has.state, keeper) if has.state.can_roll_back else None
        timeline = Timeline(loop, has.state, keeper, replay, roll_back)
        if has.subject:  # before the snapshots, each of which has the history up to its step
            history = WeightHistory(loop.model, keeper, keeps=options.snapshots.megabytes != 0)
            yield Suspects(
                loop,
                has.subject,
                has.left_out,
                history,
                can_lengthen="add_steps" in loop.commands(),
            )
        yield RepeatCheck(loop, has.state, keeper)
        yield from filter(None, [keeper, roll_back, timeline])
        yield (recorder := StepRecorder(loop, has.state, has_trials=has.trials is not None))
        experiments = Experiments(loop, has.state, recorder, has)
        trials = has.trials or experiments
        yield LRFinder(loop, trials, cool_down)
        yield TryOut(loop, timeline, keeper, trials, has.state, cool_down)
        yield Diagnosis(loop, experiments, keeper, options, in_users_loop=has.trials is None)
    # After the snapshots, so that one from before a change has not heard of it.
    rescuer = Rescuer(loop, timeline)
    yield Alarms(loop, has.subject, rescuer, options, guards_updates=has.guards_updates)
    yield cool_down
    yield has.checkpointer
    yield SystemMonitor(loop)  # after a resume has moved the step
    if seconds := options.max_seconds():
        yield TimeLimit(loop, seconds)
    if options.export:
        yield Export(loop, options.export)
    yield from has.plugins


def prepare(
    loop: Loop, has: LoopCapabilities, options: RunOptions, *, will_wait: bool
) -> RunFolder:
    """Check everything, and only then take the model from any earlier run."""
    replay = read_replay(options.replay or ())
    for planned in replay:
        has.check_replayed(planned.step, planned.command)
    display = display_of(options.show)
    (others := RunCollection(display.compare)).warn()
    features = list(_features(loop, has, options, replay))
    # The folder comes last, since it tells other processes that the run has ended.
    folder = RunFolder(loop, has.checkpointer, options)
    loop.plugins = Plugins([*features, folder])

    owners.stop_runs_on(loop.model)
    loop.setup()
    record, control = loop.record, loop.control
    for handlers in (loop.commands(), *(each.commands() for each in loop.plugins.members)):
        control.register(handlers)
    control.scheduled.extend(replay)
    record.name = str(options.name or live.next_name())
    record.display, record.compared = replace(display, compare=()), others.runs
    record.speed_limit = record.display.speed_limit
    loop.publish()
    control.refresh()
    reachable = options.folder is not None or loop.host.has_controls(if_shown=bool(options.show))
    if will_wait and not reachable:
        loop.refuse_to_hang()
    return folder


@turns.holding()  # another run may be training
def launch(
    loop: Loop,
    has: LoopCapabilities,
    options: RunOptions,
    make_run: Callable[[], R],
    *,
    will_wait: bool,
) -> R:
    """Prepare the run and show it. The caller then sets the loop going."""
    folder = prepare(loop, has, options, will_wait=will_wait)
    try:
        loop.plugins.setup()
        run = loop.handle = make_run()
        owners.claim(loop)
        with loop.randomness.untouched():
            loop.host.adopt(run, show=bool(options.show))
    except BaseException as error:
        folder.close("stopped")
        loop.control.abandon(error)
        raise
    live.track(run)
    if options.notify is not None and not loop.rank:
        Notifier(loop.record, options.notify)
    return run
