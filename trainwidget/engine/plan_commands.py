"""The commands that change the rate and the plan."""

from ..core.commands import Command
from ..core.control.handlers import Handler
from ..torchutil.steering import check_groups
from .schedule.plan import Leg, refuse_ready_scheduler
from .state import Machine

SUPERSEDED = "A later run has trained this model since. Go on with that one, or start a new run."


class PlanCommands:
    def __init__(self, loop: Machine) -> None:
        self._loop = loop
        register, grows = loop.control.register, self._cannot_grow
        register("set_lr", Handler(self._set_lr, check=self._check_lr))
        register("next_phase", Handler(self._next_phase, self._no_open_phase))
        register("add_epochs", Handler(self._add_epochs, self._cannot_lengthen, after_end=True))
        register("add_phase", Handler(self._add_phase, grows, self._leg_of, after_end=True))

    def _check_lr(self, command: Command) -> None:
        check_groups(command.args["lr"], len(self._loop.setup.optimizer.param_groups))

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
        self._loop.control.note(command, phase=self._loop.leg.phase.name)

    def _cannot_grow(self) -> str | None:
        if self._loop.superseded:
            return SUPERSEDED
        if self._loop.closing:
            return "The run is ending. A callback can lengthen it until its last on_phase_end."
        if self._loop.control.ending == "failed":
            return "The run has failed. Rewind it, or start a new run."
        return None

    def _cannot_lengthen(self) -> str | None:
        loop, leg = self._loop, self._loop.leg
        if loop.control.ending:
            return self._cannot_grow()
        if leg.epochs is None and leg.steps is None:
            return f'Phase "{leg.phase.name}" has no length: it goes on until it is ended.'
        if leg.epochs is None and loop.plan.steps_per_epoch(leg) is None:
            return f'Phase "{leg.phase.name}" is counted in steps, and its data has no length.'
        return None

    def _add_epochs(self, command: Command) -> None:
        loop, epochs = self._loop, command.args["epochs"]
        at, leg = loop.position, loop.leg
        if loop.control.ending or (at.phase >= 0 and not at.phase_open):
            self._take_up_again()
            leg.epochs, leg.steps = at.epoch_in_phase + epochs, None
            at.phase_open, at.phase_cut = at.phase >= 0, False
            loop.scores.reset_patience()
        else:
            per_epoch = loop.plan.steps_per_epoch(leg)
            leg.epochs = leg.epochs and leg.epochs + epochs
            leg.steps = leg.steps and per_epoch and leg.steps + epochs * per_epoch
        if at.phase_open:
            left = loop.steps_left()
            loop.rates.lengthen(left and at.step_in_phase + left)
            loop.project_rate()
        loop.control.note(command)

    def _leg_of(self, command: Command) -> Leg:
        loop = self._loop
        earlier = self._begun() if loop.control.ending else loop.plan.legs
        if command.attachment is None:
            return loop.plan.leg_for(command.args["phase"], earlier)
        refuse_ready_scheduler(command.attachment)
        return loop.plan.fit(command.attachment, after=earlier)

    def _add_phase(self, command: Command) -> None:
        loop, leg = self._loop, self._leg_of(command)
        if loop.control.ending:
            self._take_up_again()
            loop.position.phase_cut = True
        loop.plan.append(leg)
        loop.control.note(command, phase=leg.described)

    def _begun(self) -> list[Leg]:
        return self._loop.plan.legs[: max(self._loop.position.phase, 0) + 1]

    def _take_up_again(self) -> None:
        """What an ended run had not begun is dropped from its plan."""
        control = self._loop.control
        if control.ending:
            self._loop.plan.legs = self._begun()
            control.ending = None
