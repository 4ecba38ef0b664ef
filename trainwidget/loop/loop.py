"""The one lifecycle. Trainer's loop and the watched ones are its clients.

A client calls ``open``. It then calls ``count_step`` after each update of the weights, and
``between_steps`` and ``control.boundary`` before the next. At its end it calls ``shut_down``.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn

from ..core.checks import Rate
from ..core.commands import Command, Link, command
from ..core.control import turns
from ..core.control.control import Control
from ..core.control.handlers import Handler, Steered
from ..core.control.state import Stage
from ..core.failure import run_each
from ..core.host import Host
from ..core.record import WAITING_FOR_CELL, Record
from ..core.run import Run
from ..core.timing import Timing
from ..torchutil import owners
from ..torchutil.optimizers import write_rate
from ..torchutil.pause_guard import PauseGuard
from ..torchutil.randomness import Randomness
from .best import Scores
from .metrics import MetricLog
from .plugin import Plugins
from .position import Position
from .ranks.control import SharedControl
from .ranks.follower import FollowerHost
from .ranks.peers import Peers
from .steering import check_groups

T = TypeVar("T")
Action = Callable[[], object]
_MOST_STEPS_UNASKED = 200  # between two looks at rank 0's clock, since the run may slow down


class Loop(Steered):
    """What all loops share. Building one changes nothing of the user's.

    ``features/launch.py`` then gives it its plugins and its ``handle``.
    """

    batches_a_step = 1
    superseded = False  # a later run has trained the model
    position: Position
    log: MetricLog
    scores: Scores
    handle: Run

    def __init__(
        self,
        model: nn.Module,
        host: Host,
        record: Record,
        timing: Timing,
        randomness: Randomness,
        *,
        paused: bool,
        peers: Peers | None = None,
    ) -> None:
        self.peers = peers
        self.rank, self.ranks = (peers.rank, peers.size) if peers else (0, 1)
        if peers:
            attended = peers.agree(host.attended)
            host = FollowerHost(host, attended) if self.rank else host
            self.control: Control = SharedControl(record, self, peers, paused=paused)
        else:
            self.control = Control(record, self, paused=paused)
        self.model, self.host, self.record, self.timing = model, host, record, timing
        self.randomness, self.pause_guard = randomness, PauseGuard(model, randomness, self)
        self.plugins = Plugins()
        self.checkpoint: Action = lambda: None  # writes one now, if the run has a folder
        self.own_knobs: Callable[[], AbstractContextManager[None]] = nullcontext
        self._rates_when_lent: list[float] = []
        self._too_early: dict[object, range] = {}  # the steps at which ``has_passed`` need not ask

    # The lifecycle.

    def open(self) -> None:
        """Begin on the thread that trains, or go on after an end."""
        is_restarted = self.control.is_resuming  # then its plugins have been started already
        if not is_restarted:
            self.control.enter(Stage.STARTING)
        self.reclaim_model()
        self.prepare_to_train()
        if not is_restarted:
            self.plugins.on_start()

    def count_step(self) -> None:
        self.position.add_step()
        self.pause_guard.has_trained = True

    def between_steps(self) -> None:
        """Finish what is due at this step, such as a validation, and then call the plugins."""
        self.settle()
        self.plugins.reach_boundary(self.position.step)

    def report(self) -> None:
        """Publish, tell the screens, and let a cell that waits for the generators have them."""
        self.publish()
        self.record.announce()
        self.yield_generators()

    def publish(self) -> None:
        self.update_record()
        self.plugins.wake()
        self.plugins.publish()

    def shut_down(self, *first: Action) -> None:
        """Put everything back, and end the run. No failure keeps a later part from being done."""
        self.control.enter(Stage.CLOSING)
        actions = [
            self.yield_generators,
            *first,
            *self.plugins.each("on_end"),
            self.end_phase,
            self.publish,
            *self.plugins.each("put_back"),
            *self.cleanups(),
            *self.plugins.each("teardown"),
            self._disconnect,
        ]
        run_each(actions, self.fail, within=self.randomness.untouched)
        run_each([self.timing.clock.stop, self.release_generators], self.fail)
        self.control.finish()

    def fail(self, error: BaseException, *, keep_frames: bool = False) -> None:
        if self.peers and self.control.ending != "failed":
            error = self.peers.explained(error)
        self.control.fail(error, keep_frames=keep_frames)

    def supersede(self) -> None:
        """A later run has taken the model, so this one can no longer go on or go back."""
        self.superseded = True
        self.plugins.on_superseded()
        self.control.refresh()
        self.record.announce()

    # Commands.

    def commands(self) -> dict[str, Handler]:
        return {"set_lr": Handler(self._set_lr, check=self.check_lr)}

    def check_lr(self, sent: Command) -> None:
        check_groups(sent.args["lr"], len(self.groups()))

    def _set_lr(self, sent: Command) -> None:
        previous, is_peak = self.record.lr, bool(sent.args.get("peak"))
        self.set_rate(sent.args["lr"], peak=is_peak)
        self.update_record()
        next_rate = {"now": self.record.lr} if is_peak else {}
        self.control.note(sent, previous=previous, **next_rate)

    def cut_phase(self, sent: Command) -> None:
        """The handler of ``next_phase``, for a loop that has phases."""
        self.position.phase_cut = True
        self.control.note(sent, phase=self.record.progress.phase)

    def before_change(self, command: Command) -> None:
        self.plugins.before_change(command)

    @property
    def link(self) -> Link:
        return self.control

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keep whichever run has the model still, with the knobs as this run has left them."""
        with (
            (owners.owner_of(self.model) or self).link.hold(),
            nullcontext() if self.superseded else self.own_knobs(),
        ):
            yield

    # What a client must supply.

    def setup(self) -> None:
        """Take over the model, which earlier runs have let go of, and register the state."""
        raise NotImplementedError

    def prepare_to_train(self) -> None:
        """Get ready on the thread that will train. It is called again if an ended run goes on."""
        raise NotImplementedError

    def cleanups(self) -> list[Action]:
        """The actions that undo ``prepare_to_train``, and load the best weights if asked to."""
        raise NotImplementedError

    def release_generators(self) -> None:
        """Give the random generators back to the user, at the end."""
        raise NotImplementedError

    def update_record(self) -> None:
        """Write the loop's progress, rate, plan and times to the record."""
        raise NotImplementedError

    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of the optimizer that ``set_lr`` steers."""
        raise NotImplementedError

    def set_rate(self, rate: Rate, *, peak: bool) -> None:
        """Use this rate from the next step on, or with ``peak`` as the schedule's highest."""
        raise NotImplementedError

    def finish(self) -> None:
        """Make the step just taken the last. A final validation still follows it."""
        raise NotImplementedError

    def refuse_to_hang(self) -> None:
        """Raise if the run would never end, given that no control can reach it."""
        raise NotImplementedError

    def steps_left(self) -> int | None:
        """How many steps this phase has yet to take, if that is known."""
        raise NotImplementedError

    def datasets(self) -> dict[str, Any]:
        """The data that the loop was handed, by name: "train", and its validation sets."""
        raise NotImplementedError

    # What a client may supply.

    def lasting_variables(self) -> dict[str, Any]:
        """The variables that the user's loop uses, by name, without a step's temporaries."""
        return {}

    def end_phase(self) -> None:
        """Close the phase that is under way, as the run ends."""

    def epochs_passed(self) -> int:
        """The epochs whose steps are all taken, even if the last has no row yet."""
        return self.position.epoch

    def settings_ahead(self, offsets: Sequence[int]) -> list[dict[str, Any]] | None:
        """The largest "lr", and any scheduled momentum, at each of those steps from now.

        None if the loop knows of no schedule, or cannot project it.
        """
        return None

    def can_pause(self) -> bool:
        """True if someone would be shown a pause, and could end it."""
        return self.host.shows_pauses()

    def graphs(self) -> dict[str, list[Tensor]]:
        """The tensors with an autograd graph in the loop's own variables, by name."""
        return {}

    def named_modules(self) -> dict[str, nn.Module]:
        """The modules in the loop's own variables, by name."""
        return {}

    def batch_loss(self) -> Callable[[Any], Tensor] | None:
        """A function from a batch of the training data to its loss, if the loop has one."""
        return None

    # Several ranks. Each of these must be called by all of them, at the same point of the run.

    def agree(self, value: T) -> T:
        """Rank 0's value. What depends on a clock passes through here before it steers the loop."""
        return self.peers.agree(value) if self.peers and self.peers.connected else value

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return self.peers.gather(value) if self.peers else [value]

    def has_passed(self, asker: object, seconds: float) -> bool:
        """Whether the run's clock has reached ``seconds``, with the same answer on all ranks."""
        left, step = seconds - self.timing.clock.now(), self.position.step
        if not self.peers:
            return left <= 0
        if step in self._too_early.get(asker, ()):
            return False
        # Asking costs a third of a small step, so rank 0 also says when to ask again.
        has_passed, steps = self.agree((left <= 0, int(left * self.record.speed / 2)))
        self._too_early[asker] = range(step, step + min(steps, _MOST_STEPS_UNASKED))
        return has_passed

    def _disconnect(self) -> None:
        if self.peers:
            self.peers.disconnect(orderly=self.control.ending != "failed")

    # Letting others have the model and the random generators.

    def lend_model(self) -> None:
        self.timing.clock.stop()
        self.plugins.on_pause()
        self._rates_when_lent = self._rates_in_groups()
        self.pause_guard.park(for_long=self.control.paused or bool(self.control.ending))

    def reclaim_model(self) -> None:
        self.pause_guard.unpark()
        self.timing.clock.start()
        before, self._rates_when_lent = self._rates_when_lent, []
        self._journal_written_rate(before)
        self.plugins.on_resume()

    def yield_generators(self) -> None:
        turn = turns.here.turn
        if turn.loop is not self or not (turn.is_disturbed or turns.is_over()):
            return
        if turns.has_turn():
            self._journal_disturbance()  # of the steps since the last time
            with self.generators_lent():
                pass
            self._journal_disturbance()  # of the steps to come

    def _journal_disturbance(self) -> None:
        """Note it if another thread has had the generators at the same time as the run."""
        if (turn := turns.here.turn).is_disturbed:
            turn.is_disturbed = False
            self.record.note("disturbed", "system")

    @contextmanager
    def generators_lent(self) -> Iterator[None]:
        """Let other threads have the random generators for the block."""
        before = self._rates_in_groups()
        with self.pause_guard.lent():
            yield
        self._journal_written_rate(before)

    @contextmanager
    def waiting_for_cell(self) -> Iterator[None]:
        """For the block, the dashboard says why the run stands still, and its clock is stopped."""
        record, clock = self.record, self.timing.clock
        shown, was_counting = (record.activity, record.speed), clock.is_counting
        record.activity, record.speed = WAITING_FOR_CELL, 0.0
        clock.stop()
        record.announce()
        try:
            yield
        finally:
            record.activity, record.speed = shown
            if was_counting:
                clock.start()
            record.announce()

    def _rates_in_groups(self) -> list[float]:
        return [float(group["lr"]) for group in self.groups()]

    def _journal_written_rate(self, before: list[float]) -> None:
        """Turn a rate that a cell has written into the groups into a ``set_lr`` command."""
        written = self._rates_in_groups()
        if written != before and len(written) == len(before) and self.ranks == 1:
            for group, rate in zip(self.groups(), before, strict=True):
                write_rate(group, rate)
            rates = written if len(written) > 1 else written[0]
            self.control.put_first(command("set_lr", "code", lr=rates))
