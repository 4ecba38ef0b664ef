"""The training loop. What it works with is in ``machine``, and features attach as parts."""

from collections.abc import Mapping
from time import perf_counter

from ..core.commands import Command, command
from ..core.every import due
from .state import TrainState


class Loop(TrainState):
    _left_validation = False  # a stop cut it short

    def run(self) -> None:
        with self.host.training():
            try:
                self.open()
                self._between_steps()
                going = self.control.attend()
                while going:
                    self._step()
                    self._between_steps()
                    going = self.control.boundary()
            except BaseException as error:
                self.fail(error)
            self.close()

    def _step(self) -> None:
        at = self.position
        if not at.epoch_open:
            self._begin_epoch()
            if self.control.paused or self.control.ending or at.phase_cut:
                return
        assert self.data is not None
        began = perf_counter()
        step = self.stepper.step(
            self.data, self.recorder.meter, self.hooks.before_batch, self.hooks.after_batch
        )
        self.timing.add_batches(step.batches, perf_counter() - began)
        self.parking.moved_on()
        if step.trouble:
            self.on_bad_batch(step.trouble)
            return
        at.step += 1
        at.step_in_phase += 1
        at.step_in_epoch += 1
        at.validation_due = bool(self.valid) and due(self.fit.validate_every, step=at.step)
        self.show_progress()
        self.recorder.add_step(at.step, max(self.rates.present), step)
        if not step.overflowed:
            self.rates.after_step()
        for part in self.parts:
            part.stepped(step)
        self.hooks.after_batch(step.last_readings)

    def _between_steps(self) -> None:
        self.settle()
        for part in self.parts:
            part.between_steps()
        if self.timing.clock.publish_is_due():
            self.publish()
            self.record.announce()

    def settle(self) -> None:
        """Do all that is due before the next step, so that commands always meet the same state."""
        while not self.control.ending:
            self.hooks.catch_up()
            at = self.position
            if at.validation_due:
                if not self._validate():
                    return
            elif not at.phase_open:
                self._begin_next_phase()
            elif at.epoch_open and (self._phase_is_over() or (self.data and self.data.exhausted())):
                if not self._end_epoch():
                    return
            elif not at.epoch_open and self._phase_is_over():
                self._end_phase()
            else:
                return

    def before_change(self, command: Command) -> None:
        if self._left_validation and self.control.ending == "stopped":
            # The run goes on from where a replay of that stop would stand.
            self.control.ending = None
            self.settle()
            self.control.ending = self.control.ending or "stopped"
        super().before_change(command)

    def _phase_is_over(self) -> bool:
        at, entry = self.position, self.current
        return (
            at.phase_cut
            or (entry.epochs is not None and at.epoch_in_phase >= entry.epochs)
            or (entry.steps is not None and at.step_in_phase >= entry.steps)
        )

    def _begin_next_phase(self) -> None:
        at = self.position
        if at.phase + 1 == len(self.plan.entries):
            self.control.ending = "finished"
            return
        at.phase, at.phase_open, at.phase_cut = at.phase + 1, True, False
        at.step_in_phase = at.epoch_in_phase = 0
        entry, self.data = self.current, None
        entry.start = at.step
        self.show_progress()
        self.freezer.train_only(entry.trainable)
        self.rates.prepare(entry.phase)
        if entry.phase.on_begin:
            entry.phase.on_begin(self.hooks.context())
        self.plan.settle(entry)
        self.rates.begin(entry.phase, *self.plan.length(entry))
        entry.lr = self.rates.base
        self.stepper.refresh()
        self.scores.reset_patience()
        self.project_rate()
        for part in self.parts:
            part.phase_began()
        self.hooks.begin_phase()
        self.control.serve_callbacks()

    def _end_phase(self) -> None:
        at, entry = self.position, self.current
        at.phase_open, entry.epochs, entry.steps = False, at.epoch_in_phase, at.step_in_phase
        self.hooks.end_phase()

    def _begin_epoch(self) -> None:
        self.position.epoch_open = True
        self.data = self.pass_over(self.position.epoch)
        self.timing.begin_epoch()
        self.hooks.call("on_epoch_begin")

    def _end_epoch(self) -> bool:
        """An epoch that is cut short counts too, unless it took no step."""
        at = self.position
        if at.phase_cut and not at.step_in_epoch:
            at.epoch_open, self.data = False, None
            return True
        if self.valid is None and at.step_in_epoch:
            self._judge(self.recorder.train_means())
        elif (
            self.valid and due(self.fit.validate_every, epoch=at.epoch + 1) and not self._validate()
        ):
            return False
        steps, at.step_in_epoch, at.epoch_open = at.step_in_epoch, 0, False
        at.epoch, at.epoch_in_phase = at.epoch + 1, at.epoch_in_phase + 1
        if self.data:
            self.data.close()
        self.show_progress()
        name, seconds = self.current.phase.name, self.timing.end_epoch()
        self.recorder.add_epoch(
            epoch=at.epoch, phase=name, step=at.step, steps=steps, seconds=seconds
        )
        self.rates.after_epoch()
        self.hooks.call("on_epoch_end")
        return True

    def _validate(self) -> bool:
        """False if a stop cut it short."""
        means = self.validator.run()
        self._left_validation = means is None
        if means is None:
            return False
        self.position.validation_due = False
        self.recorder.add_validation(self.position.step, means)
        self._judge(self.recorder.latest)
        self.hooks.call("on_validation_end")
        return True

    def _judge(self, values: Mapping[str, float]) -> None:
        at, until = self.position, self.current.phase.until
        value = self.scores.judge(values, epoch=at.epoch + 1, step=at.step)
        self.rates.after_validation(value, self.scores.goal.mode)
        if until and self.scores.has_plateaued(until, self.goal_of(until), values):
            self.control.apply(command("next_phase", "until"))
