"""The commands that change the rate and the plan."""

from ..core.commands import Command
from ..core.control.handlers import Handler
from ..torchutil.steering import check_groups
from .schedule.plan import PhaseState, refuse_ready_scheduler
from .state import TrainState

SUPERSEDED = "A later run has trained this model since. Go on with that one, or start a new run."


class PlanCommands:
    def __init__(self, loop: TrainState) -> None:
        self._loop = loop
        register, grows = loop.control.register, self._cannot_grow
        register("set_lr", Handler(self._set_lr, check=self._check_lr))
        register("next_phase", Handler(self._next_phase, self._no_open_phase))
        register("add_epochs", Handler(self._add_epochs, self._cannot_lengthen, after_end=True))
        register("add_phase", Handler(self._add_phase, grows, self._entry_of, after_end=True))

    def _check_lr(self, command: Command) -> None:
        check_groups(command.args["lr"], len(self._loop.config.optimizer.param_groups))

    def _set_lr(self, command: Command) -> None:
        loop = self._loop
        previous = max(loop.rates.present)
        loop.rates.set(command.args["lr"])
        loop.project_rate()
        loop.control.note(command, previous=previous)

    def _no_open_phase(self) -> str | None:
        return None if self._loop.position.phase_open else "No phase is under way."

    def _next_phase(self, command: Command) -> None:
        self._loop.position.phase_cut = True
        self._loop.control.note(command, phase=self._loop.current.phase.name)

    def _cannot_grow(self) -> str | None:
        if self._loop.superseded:
            return SUPERSEDED
        if self._loop.closing:
            return "The run is ending. A callback can lengthen it until its last on_phase_end."
        if self._loop.control.ending == "failed":
            return "The run has failed. Rewind it, or start a new run."
        return None

    def _cannot_lengthen(self) -> str | None:
        loop, entry = self._loop, self._loop.current
        if loop.control.ending:
            return self._cannot_grow()
        if entry.epochs is None and entry.steps is None:
            return f'Phase "{entry.phase.name}" has no length: it goes on until it is ended.'
        if entry.epochs is None and loop.plan.steps_per_epoch(entry) is None:
            return f'Phase "{entry.phase.name}" is counted in steps, and its data has no length.'
        return None

    def _add_epochs(self, command: Command) -> None:
        loop, epochs = self._loop, command.args["epochs"]
        at, entry = loop.position, loop.current
        if loop.control.ending or (at.phase >= 0 and not at.phase_open):
            self._take_up_again()
            entry.epochs, entry.steps = at.epoch_in_phase + epochs, None
            at.phase_open, at.phase_cut = at.phase >= 0, False
            loop.scores.reset_patience()
        else:
            per_epoch = loop.plan.steps_per_epoch(entry)
            entry.epochs = entry.epochs and entry.epochs + epochs
            entry.steps = entry.steps and per_epoch and entry.steps + epochs * per_epoch
        if at.phase_open:
            left = loop.steps_left()
            loop.rates.lengthen(left and at.step_in_phase + left)
            loop.project_rate()
        loop.control.note(command)

    def _entry_of(self, command: Command) -> PhaseState:
        loop = self._loop
        earlier = self._begun() if loop.control.ending else loop.plan.entries
        if command.attachment is None:
            return loop.plan.entry_for(command.args["phase"], earlier)
        refuse_ready_scheduler(command.attachment)
        return loop.plan.fit(command.attachment, after=earlier)

    def _add_phase(self, command: Command) -> None:
        loop, entry = self._loop, self._entry_of(command)
        if loop.control.ending:
            self._take_up_again()
            loop.position.phase_cut = True
        loop.plan.append(entry)
        loop.control.note(command, phase=entry.described)

    def _begun(self) -> list[PhaseState]:
        return self._loop.plan.entries[: max(self._loop.position.phase, 0) + 1]

    def _take_up_again(self) -> None:
        """What an ended run had not begun is dropped from its plan."""
        control = self._loop.control
        if control.ending:
            self._loop.plan.entries = self._begun()
            control.ending = None
