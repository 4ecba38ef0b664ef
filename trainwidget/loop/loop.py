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
from ..core.control.ending import each_regardless
from ..core.control.handlers import Handler, Steered
from ..core.control.state import Stage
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
_MOST_STEPS_UNASKED = 200  # the run may slow down


class Loop(Steered):
    """Building one changes nothing. ``launch`` gives it its plugins and its handle."""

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
        self.peers, self._too_early = peers, dict[object, range]()
        self.rank, self.ranks = (peers.rank, peers.size) if peers else (0, 1)
        if peers:
            attended = peers.agree(host.attended)
            host = FollowerHost(host, attended) if self.rank else host
            self.control: Control = SharedControl(record, self, peers, paused=paused)
        else:
            self.control = Control(record, self, paused=paused)
        self.model, self.host, self.record, self.timing = model, host, record, timing
        self.randomness, self.pause_guard = randomness, PauseGuard(model, randomness, self)
        self.plugins, self._parked_rates = Plugins(), list[float]()
        self.checkpoint: Action = lambda: None  # writes one now, if the run has a folder
        self.own_knobs: Callable[[], AbstractContextManager[None]] = nullcontext

    # The lifecycle.

    def open(self) -> None:
        """Begin on the thread that trains, or go on after an end."""
        is_called_again = self.control.is_resuming  # its plugins are awake already
        if not is_called_again:
            self.control.enter(Stage.STARTING)
        self.unpark()
        self.take_up()
        if not is_called_again:
            self.plugins.on_start()

    def count_step(self) -> None:
        self.position.add_step()
        self.pause_guard.has_trained = True

    def between_steps(self) -> None:
        """Finish what is due at this step, and then call the plugins."""
        self.settle()
        self.plugins.catch_up(self.position)

    def report(self) -> None:
        """Show the run as it is now, and let a cell that is waiting have its turn."""
        self.publish()
        self.record.announce()
        self.give_way()

    def publish(self) -> None:
        self.update_record()
        self.plugins.wake()
        self.plugins.publish()

    def shut_down(self, *first: Action) -> None:
        """Put everything back, and end the run. No failure keeps a later part from being done."""
        each = self.plugins.each
        self.control.enter(Stage.CLOSING)
        parts = [self.give_way, *first, *each("on_end"), self.end_phase, self.publish]
        parts += [*each("put_back"), *self.putting_back(), *each("teardown")]
        each_regardless([*parts, self._part_from_ranks], self.fail, self.randomness.untouched)
        each_regardless([self.timing.clock.stop, self.release_generators], self.fail)
        self.control.finish()

    def fail(self, error: BaseException, *, keep_frames: bool = False) -> None:
        if self.peers and self.control.ending != "failed":
            error = self.peers.explained(error)
        self.control.fail(error, keep_frames=keep_frames)

    def supersede(self) -> None:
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
        previous = self.record.lr
        self.set_rate(sent.args["lr"], peak=bool(sent.args.get("peak")))
        self.update_record()
        next_rate = {"now": self.record.lr} if sent.args.get("peak") else {}
        self.control.note(sent, previous=previous, **next_rate)

    def cut_phase(self, sent: Command) -> None:
        self.position.phase_cut = True
        self.control.note(sent, phase=self.record.progress.phase)

    def before_change(self, command: Command) -> None:
        self.plugins.before_change(command)

    @property
    def link(self) -> Link:
        return self.control

    @contextmanager
    def hold(self) -> Iterator[None]:
        with (
            (owners.owner_of(self.model) or self).link.hold(),
            nullcontext() if self.superseded else self.own_knobs(),
        ):
            yield

    # What a client supplies.

    def mount(self) -> None:
        """Take over the model, which earlier runs have let go of."""
        raise NotImplementedError

    def take_up(self) -> None:
        """Get ready to train, on the thread that will."""
        raise NotImplementedError

    def putting_back(self) -> list[Action]:
        """What undoes ``take_up``, and loads the best weights if that was asked."""
        raise NotImplementedError

    def release_generators(self) -> None:
        raise NotImplementedError

    def update_record(self) -> None:
        """Write the loop's progress, rate, plan and times to the record."""
        raise NotImplementedError

    def groups(self) -> list[dict[str, Any]]:
        """Those of the optimizer that ``set_lr`` steers."""
        raise NotImplementedError

    def set_rate(self, rate: Rate, *, peak: bool) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """The step just taken is the last. What follows a last step, such as validation, does."""
        raise NotImplementedError

    def refuse_to_hang(self) -> None:
        """No control can reach the run. Raise if it would then never end."""
        raise NotImplementedError

    def steps_left(self) -> int | None:
        """In this phase, if that is known."""
        raise NotImplementedError

    def datasets(self) -> dict[str, Any]:
        """The data that it was handed: "train", and its validation sets."""
        raise NotImplementedError

    # What it may supply.

    def lasting_variables(self) -> dict[str, Any]:
        """The variables that the user's loop uses, by name, without a step's temporaries."""
        return {}

    def end_phase(self) -> None:
        """The run ends, perhaps in the middle of one."""

    def epochs_passed(self) -> int:
        """With one whose steps are all taken, though its row may be yet to come."""
        return self.position.epoch

    def settings_ahead(self, offsets: Sequence[int]) -> list[dict[str, Any]] | None:
        """The largest "lr", and any scheduled momentum, that many steps from now.

        None if it knows of no schedule, or cannot project it.
        """
        return None

    def can_pause(self) -> bool:
        """True if someone would be shown a pause, and could end it."""
        return self.host.shows_pauses()

    def graphs(self) -> dict[str, list[Tensor]]:
        """What the loop's own variables hold of autograd's, by name."""
        return {}

    def named_modules(self) -> dict[str, nn.Module]:
        """The modules in the loop's own variables, by name."""
        return {}

    def batch_loss(self) -> Callable[[Any], Tensor] | None:
        """A function from a batch of the training data to its loss, if the loop has one."""
        return None

    # Several ranks. Each of these must be called by all of them, at the same point of the run.

    def agree(self, value: T) -> T:
        """Rank 0's value. What rests on a clock passes through here before it steers the loop."""
        return self.peers.agree(value) if self.peers and self.peers.connected else value

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""
        return self.peers.gather(value) if self.peers else [value]

    def has_passed(self, asker: object, seconds: float) -> bool:
        """Whether the run's clock has come that far, as all ranks see it."""
        left, step = seconds - self.timing.clock.now(), self.position.step
        if not self.peers:
            return left <= 0
        if step in self._too_early.get(asker, ()):
            return False
        # Asking costs a third of a small step, so rank 0 also says when to ask again.
        has_passed, steps = self.agree((left <= 0, int(left * self.record.speed / 2)))
        self._too_early[asker] = range(step, step + min(steps, _MOST_STEPS_UNASKED))
        return has_passed

    def _part_from_ranks(self) -> None:
        if self.peers:
            self.peers.disconnect(orderly=self.control.ending != "failed")

    # Letting others have the model and the random generators.

    def park(self) -> None:
        self.timing.clock.stop()
        self.plugins.on_pause()
        self._parked_rates = self._rates_in_groups()
        self.pause_guard.park(for_long=self.control.paused or bool(self.control.ending))

    def unpark(self) -> None:
        self.pause_guard.unpark()
        self.timing.clock.start()
        before, self._parked_rates = self._parked_rates, []
        self._take_written_rate(before)
        self.plugins.on_resume()

    def give_way(self) -> None:
        turn = turns.here.turn
        if turn.loop is not self or not (turn.is_disturbed or turns.is_over()):
            return
        if turns.has_turn():
            if turn.is_disturbed:  # the steps since it last gave way
                self._note_disturbance()
            with self.aside():
                pass
            if turn.is_disturbed:  # those to come
                self._note_disturbance()

    def _note_disturbance(self) -> None:
        turns.here.turn.is_disturbed = False
        self.record.note("disturbed", "system")

    @contextmanager
    def waiting_for_cell(self) -> Iterator[None]:
        """Say on the dashboard why the run stands still. That is no training time."""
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

    @contextmanager
    def aside(self) -> Iterator[None]:
        before = self._rates_in_groups()
        with self.pause_guard.lent():
            yield
        self._take_written_rate(before)

    def _rates_in_groups(self) -> list[float]:
        return [float(group["lr"]) for group in self.groups()]

    def _take_written_rate(self, before: list[float]) -> None:
        """What a cell wrote into the groups goes the way of a typed rate, into the journal."""
        written = self._rates_in_groups()
        if written != before and len(written) == len(before) and self.ranks == 1:
            for group, rate in zip(self.groups(), before, strict=True):
                write_rate(group, rate)
            rates = written if len(written) > 1 else written[0]
            self.control.put_first(command("set_lr", "code", lr=rates))
