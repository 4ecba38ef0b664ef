"""The training loop. It works on a ``TrainState``, and features attach to it as plugins."""

from time import perf_counter

from ..core.commands import Command
from ..core.every import due
from .lifecycle import Lifecycle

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
                        self._between_steps()
                    except Exception as error:
                        self.control.give_up(error)  # it raises, unless the run was retraining
                    going = self.control.boundary()
            except BaseException as error:
                self.fail(error)
            self.close()

    def _step(self) -> None:
        state, at = self.state, self.state.position
        if not at.epoch_open:
            self._begin_epoch()
            if self.control.paused or self.control.ending or at.phase_cut:
                return
        assert state.data is not None
        if at.dropping:
            at.dropping = False
            for _ in range(self.batches_a_step):
                if not state.data.exhausted():
                    state.data.next()
            return
        began, further = perf_counter(), [(x.name, x.read()) for x in state.further_rates]
        step = state.stepper.step(state.data, state.step_metrics.meter, self.hooks)
        self.timing.add_batches(step.batches, perf_counter() - began)
        self.pause_guard.has_trained = True
        if step.trouble:
            self.plugins.left_out_batch(step.trouble)
            return
        at.add_step()
        at.validation_due = bool(state.valid) and due(state.fit.validate_every, step=at.step)
        state.show_progress()
        state.step_metrics.add_step(at.step, max(state.rates.present), step)
        for name, rate in further:
            self.log.add_point(name, at.step, rate)
        if not step.overflowed:
            state.rates.after_step()
        if state.config.average:
            state.config.average.update(state.model)
        self.plugins.updated(0.0)
        self.plugins.stepped(step.loss, step.target)
        self.hooks.after_batch(step.last_readings)
        self.hooks.after_step(step.readings)

    def _between_steps(self) -> None:
        self.settle()
        self.plugins.between_steps()
        is_free = self.state.step_metrics.on_cpu or self.record.speed_limit
        if self.timing.clock.publish_is_due(1 if is_free else _PERIODS_ON_A_DEVICE):
            self.publish()
            self.record.announce()

    def settle(self) -> None:
        """Do all that is due before the next step, so that commands always meet the same state."""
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
        self.plugins.phase_began()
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
