"""The training loop. It works on a ``TrainState``, and features attach to it as plugins."""

from time import perf_counter

from ..core.commands import Command
from ..core.every import due, next_multiple
from .lifecycle import Lifecycle
from .step.stepper import Step

_PERIODS_ON_A_DEVICE = 5  # publishing fetches the readings, which waits for it


class Loop(Lifecycle):
    def run(self) -> None:
        with self.host.training():
            try:
                self.open()
                self._between_steps()
                going = self.control.attend()
                while going:
                    try:
                        self._step()
                    except Exception as error:
                        self.control.give_up(error)  # it raises, unless the run was retraining
                    going = self.control.boundary()
            except BaseException as error:
                self.fail(error)
            self.close()

    def _step(self) -> None:
        state, at, plugins = self.state, self.position, self.plugins
        if (at.dropping or not at.epoch_open) and not self._prepare_step():
            self._between_steps()
            return
        data, further = state.data, state.further_rates.read() if state.further_rates else ()
        assert data is not None
        began = perf_counter()
        step = state.stepper.step(data, state.step_metrics.meter, self.hooks)
        self.timing.add_batches(step.batches, (now := perf_counter()) - began)
        self.pause_guard.has_trained = True
        if step.trouble:
            plugins.on_skipped_batch(step.trouble)
            self._between_steps()
            return
        at.add_step()
        state.show_progress()
        state.step_metrics.add_step(at.step, state.rates.largest(), step)
        for name, rate in further:
            self.log.add_point(name, at.step, rate)
        if not step.overflowed:
            state.rates.after_step()
        if state.config.average:
            state.config.average.update(state.model)
        # Most steps end here, with nothing due.
        is_due = at.step >= plugins.next_step or now >= self.timing.clock.publish_at
        if is_due or self.hooks.listening or data.exhausted():
            self._after_step(step)

    def _prepare_step(self) -> bool:
        """False if none is to be taken."""
        at = self.position
        if not at.epoch_open:
            self._begin_epoch()
            if self.control.paused or self.control.ending or at.phase_cut:
                return False
        if not at.dropping:
            return True
        at.dropping, data = False, self.state.data
        for _ in range(self.batches_a_step):
            if data and not data.exhausted():
                data.next()
        return False

    def _after_step(self, step: Step) -> None:
        state, at = self.state, self.position
        at.validation_due = bool(state.valid) and due(state.fit.validate_every, step=at.step)
        self.plugins.on_update(0.0)
        self.plugins.on_step_end(step.loss, step.target)
        self.hooks.after_batch(step.last_readings)
        self.hooks.after_step(step.readings)
        self._between_steps()

    def _between_steps(self) -> None:
        self.settle()
        self.plugins.catch_up(self.position)
        self.plugins.next_step = min(self.plugins.next_step, self._next_turning_point())
        is_free = self.state.step_metrics.on_cpu or self.record.speed_limit
        if self.timing.clock.publish_is_due(1 if is_free else _PERIODS_ON_A_DEVICE):
            self.publish()
            self.record.announce()
            self.give_way()

    def _next_turning_point(self) -> float:
        """The step after which a validation or the phase's end is due."""
        if self.ranks > 1:  # a hook may speak to the others, so it cannot wait for a clock
            return 0
        state, at = self.state, self.position
        validation = next_multiple(at.step, state.fit.validate_every.steps if state.valid else None)
        steps = state.current.steps
        return validation if steps is None else min(validation, at.step + steps - at.step_in_phase)

    def settle(self) -> None:
        """Do all that is due before the next step, so that commands always meet the same state."""
        self.plugins.wake()
        while not self.control.ending:
            self.hooks.catch_up()
            at, data = self.state.position, self.state.data
            if at.validation_due:
                if not self.validator.validate():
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

    def before_change(self, command: Command) -> None:
        if self.validator.was_left and self.control.ending == "stopped":
            # The run goes on from where a replay of that stop would stand.
            self.control.reopen()
            self.settle()
            self.control.end(self.control.ending or "stopped")
        super().before_change(command)

    def _phase_is_over(self, *, with_this_epoch: bool = False) -> bool:
        at, entry = self.state.position, self.state.current
        return (
            at.phase_cut
            or (entry.epochs is not None and at.epoch_in_phase + with_this_epoch >= entry.epochs)
            or (entry.steps is not None and at.step_in_phase >= entry.steps)
        )

    def _begin_next_phase(self) -> None:
        state, at = self.state, self.state.position
        if at.phase + 1 == len(state.plan.entries):
            if self.validator.is_behind() and not self.validator.validate(steers=False):
                return
            if at.phase + 1 == len(state.plan.entries) and not at.phase_open:  # a hook may add more
                self.validator.warn_if_never_logged()
                self.control.end(self.control.ending or "finished")
            return
        at.begin_phase(at.phase + 1)
        entry, state.data = state.current, None
        entry.start = at.step
        state.show_progress()
        state.freezer.train_only(entry.trainable)
        state.rates.prepare(entry.phase)
        if entry.phase.on_begin:
            entry.phase.on_begin(self.hooks.context())
        state.plan.settle(entry)
        state.rates.begin(entry.phase, *state.plan.length(entry))
        entry.lr = state.rates.base
        state.stepper.refresh()
        state.scores.reset_patience()
        state.project_rate()
        self.plugins.on_phase_start()
        self.hooks.begin_phase()
        self.control.serve_callbacks()

    def _end_phase(self) -> None:
        at, entry = self.state.position, self.state.current
        at.phase_open, entry.epochs, entry.steps = False, at.epoch_in_phase, at.step_in_phase
        self.hooks.end_phase()

    def _begin_epoch(self) -> None:
        state, at = self.state, self.state.position
        if at.pass_goes_on and state.data:
            at.split_epochs += 1
        else:
            state.data = state.pass_over(at.epoch - at.split_epochs)
        at.epoch_open, at.pass_goes_on = True, False
        self.timing.begin_epoch()
        self.hooks.call("on_epoch_begin")

    def _end_epoch(self) -> bool:
        """An epoch that is cut short counts too, unless it took no step."""
        state, at = self.state, self.state.position
        if at.phase_cut and not at.step_in_epoch:
            at.epoch_open, state.data = False, None
            return True
        validates = state.valid and due(state.fit.validate_every, epoch=at.epoch + 1)
        is_last = at.phase + 1 == len(state.plan.entries) and self._phase_is_over(
            with_this_epoch=True
        )
        if state.valid is None and at.step_in_epoch:
            self.validator.judge(state.step_metrics.train_means())
        elif (
            validates or (is_last and self.validator.is_behind())
        ) and not self.validator.validate(steers=bool(validates)):
            return False
        row = at.end_epoch(state.current.phase.name)
        if state.data:
            state.data.close()
        state.show_progress()
        state.step_metrics.add_epoch(row | {"seconds": self.timing.end_epoch()})
        state.rates.after_epoch()
        self.hooks.call("on_epoch_end")
        self.validator.judge_logged()
        self.log.begin_epoch()  # too late for this row, and not meant for the next
        return True
