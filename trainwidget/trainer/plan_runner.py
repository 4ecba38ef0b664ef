"""What lies between Trainer's steps: validations, and the starts and ends of epochs and phases."""

from ..core.every import due, next_multiple
from ..loop.loop import Loop
from .hooks import Hooks
from .state import TrainState
from .validator import Validator


class PlanRunner:
    """Moves the position through the plan, and calls the callbacks on the way."""

    def __init__(self, loop: Loop, state: TrainState, hooks: Hooks, validator: Validator) -> None:
        self._loop, self._state, self._hooks, self._validator = loop, state, hooks, validator

    def next_due_step(self) -> float:
        """The next step after which a validation or the phase's end is due."""
        state, at = self._state, self._state.position
        validation = next_multiple(at.step, state.fit.validate_every.steps if state.valid else None)
        steps = state.current.steps
        return validation if steps is None else min(validation, at.step + steps - at.step_in_phase)

    def settle(self) -> None:
        """Do all that is due before the next step, so that commands always meet the same state."""
        while not self._loop.control.ending:
            self._hooks.begin_run()
            at, data = self._state.position, self._state.data
            if at.validation_due:
                if not self._validator.validate():
                    return
            elif not at.phase_open:
                self._begin_next_phase()
            elif at.epoch_open and (self._phase_is_over() or (data and data.exhausted())):
                if not self._end_epoch():
                    return
            elif not at.epoch_open and self._phase_is_over():
                self._end_phase()
            else:
                return

    def _phase_is_over(self, *, with_this_epoch: bool = False) -> bool:
        at, entry = self._state.position, self._state.current
        return (
            at.phase_cut
            or (entry.epochs is not None and at.epoch_in_phase + with_this_epoch >= entry.epochs)
            or (entry.steps is not None and at.step_in_phase >= entry.steps)
        )

    def _begin_next_phase(self) -> None:
        """After the last phase, validate the last step and finish."""
        state, at = self._state, self._state.position
        if at.phase + 1 == len(state.plan.entries):
            if self._validator.is_behind() and not self._validator.validate(steers=False):
                return
            if at.phase + 1 == len(state.plan.entries) and not at.phase_open:  # a hook may add more
                self._validator.warn_if_never_logged()
                self._loop.control.end(self._loop.control.ending or "finished")
            return
        at.begin_phase(at.phase + 1)
        entry, state.data = state.current, None
        entry.start = at.step
        state.show_progress()
        state.freezer.train_only(entry.trainable)
        state.rates.prepare(entry.phase)
        if entry.phase.on_begin:
            entry.phase.on_begin(self._hooks.context())
        state.plan.settle(entry)
        state.rates.begin(entry.phase, *state.plan.length(entry))
        entry.lr = state.rates.base
        state.stepper.refresh()
        state.scores.reset_patience()
        state.project_rate()
        self._loop.plugins.on_phase_start()
        self._hooks.begin_phase()
        self._loop.control.serve_callbacks()

    def _end_phase(self) -> None:
        at, entry = self._state.position, self._state.current
        at.phase_open, entry.epochs, entry.steps = False, at.epoch_in_phase, at.step_in_phase
        self._hooks.end_phase()

    def begin_epoch(self) -> None:
        state, at = self._state, self._state.position
        if at.pass_goes_on and state.data:
            at.split_epochs += 1
        else:
            state.data = state.pass_over(at.epoch - at.split_epochs)
        at.epoch_open, at.pass_goes_on = True, False
        self._loop.timing.begin_epoch()
        self._hooks.call("on_epoch_begin")

    def _end_epoch(self) -> bool:
        """Validate if that is due, and add the epoch's row. False if a stop cut that short.

        An epoch that ends early gets a row too, unless it took no step.
        """
        state, at = self._state, self._state.position
        if at.phase_cut and not at.step_in_epoch:
            at.epoch_open, state.data = False, None
            return True
        validates = state.valid and due(state.fit.validate_every, epoch=at.epoch + 1)
        is_last_phase = at.phase + 1 == len(state.plan.entries)
        is_last = is_last_phase and self._phase_is_over(with_this_epoch=True)
        if state.valid is None and at.step_in_epoch:
            self._validator.judge(state.step_metrics.train_means())
        elif validates or (is_last and self._validator.is_behind()):  # noqa: SIM102
            if not self._validator.validate(steers=bool(validates)):
                return False
        row = at.end_epoch(state.current.phase.name)
        if state.data:
            state.data.close()
        state.show_progress()
        state.step_metrics.add_epoch(row | {"seconds": self._loop.timing.end_epoch()})
        state.rates.after_epoch()
        self._hooks.call("on_epoch_end")
        self._validator.judge_logged()
        self._loop.log.begin_epoch()  # too late for this row, and not meant for the next
        return True
