"""The commands that change the plan."""

from ..core.commands import SUPERSEDED, Command
from ..core.control.handlers import Handler
from ..core.control.state import Stage
from ..loop.loop import Loop
from .schedule.plan import PhaseState, refuse_ready_scheduler
from .state import TrainState


class PlanCommands:
    """Their handlers. Each ``_cannot_…`` returns why its command cannot apply, or None."""

    def __init__(self, loop: Loop, state: TrainState) -> None:
        self._loop, self._control, self._state = loop, loop.control, state

    def handlers(self) -> dict[str, Handler]:
        return {
            "next_phase": Handler(self._loop.cut_phase, self._no_open_phase),
            "add_epochs": Handler(self._add_epochs, self._cannot_lengthen, after_end=True),
            "add_steps": Handler(self._add_steps, self._cannot_add_steps, after_end=True),
            "add_phase": Handler(self._add_phase, self._cannot_grow, self._entry_of, True),
        }

    def _no_open_phase(self) -> str | None:
        return None if self._state.position.phase_open else "No phase is under way."

    def _cannot_grow(self) -> str | None:
        if self._loop.superseded:
            return SUPERSEDED
        if self._control.stage is Stage.CLOSING:
            return "The run is ending. A callback can lengthen it until its last on_phase_end."
        if self._control.ending == "failed":
            return "The run has failed. Rewind it, or start a new run."
        return None

    def _cannot_lengthen(self) -> str | None:
        state, entry = self._state, self._state.current
        if self._control.ending:
            return self._cannot_grow()
        if entry.epochs is None and entry.steps is None:
            return f'Phase "{entry.phase.name}" has no length: it goes on until it is ended.'
        if entry.epochs is None and state.plan.steps_per_epoch(entry) is None:
            return f'Phase "{entry.phase.name}" is counted in steps, and its data has no length.'
        return None

    def _add_epochs(self, command: Command) -> None:
        state, epochs = self._state, command.args["epochs"]
        at, entry = state.position, state.current
        if self._control.ending or (at.phase >= 0 and not at.phase_open):
            self._control.reopen()
            entry.epochs, entry.steps = at.epoch_in_phase + epochs, None
            at.phase_open, at.phase_cut = at.phase >= 0, False
            state.scores.reset_patience()
        else:
            per_epoch = state.plan.steps_per_epoch(entry)
            entry.epochs = entry.epochs and entry.epochs + epochs
            entry.steps = entry.steps and per_epoch and entry.steps + epochs * per_epoch
        self._lengthened(command)

    def _cannot_add_steps(self) -> str | None:
        if self._control.ending:
            return self._cannot_grow()
        if self._state.steps_left() is None:
            return f'Phase "{self._state.current.phase.name}" has no known number of steps.'
        return None

    def _add_steps(self, command: Command) -> None:
        state, left = self._state, self._state.steps_left() or 0
        at, entry = state.position, state.current
        if self._control.ending or (at.phase >= 0 and not at.phase_open):
            self._control.reopen()
            at.phase_open, at.phase_cut, left = at.phase >= 0, False, 0
            at.pass_goes_on = bool(state.data and not at.epoch_open and not state.data.exhausted())
            state.scores.reset_patience()
        entry.epochs, entry.steps = None, at.step_in_phase + left + command.args["steps"]
        self._lengthened(command)

    def _lengthened(self, command: Command) -> None:
        state, at = self._state, self._state.position
        if at.phase_open:
            left = state.steps_left()
            state.rates.lengthen(left and at.step_in_phase + left)
            state.project_rate()
        self._control.note(command)

    def _entry_of(self, command: Command) -> PhaseState:
        state = self._state
        earlier = self._begun() if self._control.ending else state.plan.entries
        if command.attachment is None:
            return state.plan.entry_for(command.args["phase"], earlier)
        refuse_ready_scheduler(command.attachment)
        return state.plan.fit(command.attachment, after=earlier)

    def _add_phase(self, command: Command) -> None:
        state, entry = self._state, self._entry_of(command)
        if self._control.ending:
            state.plan.entries = self._begun()  # the new phase takes the place of the rest
            self._control.reopen()
            state.position.phase_cut = True
        state.plan.append(entry)
        self._control.note(command, phase=entry.described)

    def _begun(self) -> list[PhaseState]:
        return self._state.plan.entries[: max(self._state.position.phase, 0) + 1]
