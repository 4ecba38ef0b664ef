"""Validation inside the loop, answering pause and stop between its batches, and its verdict."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from ..core.commands import command
from ..loop.best import Goal
from ..loop.loop import Loop
from ..torchutil.isolation import IsolatedEval
from .metrics.evaluation import by_curve, evaluate
from .state import TrainState

# A validation this quick is finished first, so that a pause finds a whole epoch.
_QUICK_SECONDS = 0.05


class Validator:
    def __init__(self, loop: Loop, state: TrainState, call: Callable[[str], None]) -> None:
        self._call, self.was_abandoned = call, False  # by a stop
        self._loop, self._state, self._was_quick = loop, state, False
        self._isolation: IsolatedEval | None = None
        self.before: Callable[[], None] = lambda: None
        self._suspension = ExitStack()

    def suspend(self) -> None:
        """In the middle of a validation, give the model its training state until ``resume``."""
        if self._isolation:
            self._suspension.enter_context(self._isolation.interrupted())

    def resume(self) -> None:
        self._suspension.close()

    def _measure(self) -> dict[str, float] | None:
        """The means of every validation set, or None if a stop has come."""
        loop, state, clock = self._loop, self._state, self._loop.timing.clock
        record, began = loop.record, clock.now()

        def go_on() -> bool:
            if loop.agree(self._was_quick and clock.now() - began < _QUICK_SECONDS):
                return True
            if not record.activity:
                record.activity = "validating"
                loop.publish()
                record.announce()
            return loop.control.interlude()

        found, meter = {}, state.valid_meter
        try:
            for split, source in state.valid_sets.items():
                isolation = self._isolation = state.isolated_eval()
                means = evaluate(state.config, state.objective, meter, source, isolation, go_on)
                if means is None:
                    return None
                found[split] = means
            return by_curve(found)
        finally:
            self._isolation = None
            self._was_quick = clock.now() - began < _QUICK_SECONDS
            if record.activity == "validating":
                record.activity = ""

    def is_behind(self) -> bool:
        """Whether steps have been taken since the last validation."""
        self._state.step_metrics.flush()
        state, history = self._state, self._loop.record.history
        loss = f"{next(iter(state.valid_sets), 'valid')}/loss"
        steps = history[loss].steps[-1:] if loss in history else ()
        return bool(state.valid) and state.position.step not in (0, *steps)

    def validate(self, *, steers: bool = True) -> bool:
        """Validate, and judge the result. False if a stop cut it short.

        The extra one at the end does not ``steer``, so that a lengthened run is as a longer one.
        """
        self.before()
        state, means = self._state, self._measure()
        self.was_abandoned = means is None
        if means is None:
            return False
        state.position.validation_due = False
        state.step_metrics.add_validation(state.position.step, means)
        self.judge(state.step_metrics.latest, steers=steers)
        self._call("on_validation_end")
        self.judge_logged(steers=steers)
        return True

    def warn_if_never_logged(self) -> None:
        goal, curves = self._state.goal, self._loop.record.history
        if goal.logged_as and not goal.name_in(dict.fromkeys(curves, 0.0)):
            self._loop.record.warn(
                f"The monitor {goal.name!r} was never measured or logged, so there is no best "
                f"epoch. Use one of {list(curves)}, or log it with context.run.log."
            )

    def judge_logged(self, *, steers: bool = True) -> None:
        """Judge what the callbacks have logged, if the monitor or a plateau is among that."""
        state, until = self._state, self._state.current.phase.until
        fresh = state.log.take_fresh()
        if state.goal.logged_as or (until and state.goal_of(until).logged_as):
            self.judge(self._loop.agree(fresh), steers=steers, logged=True)

    def judge(
        self, values: Mapping[str, float], *, steers: bool = True, logged: bool = False
    ) -> None:
        """Keep the best weights. With ``steers``, also act on a plateau."""
        state, at, until = self._state, self._state.position, self._state.current.phase.until

        def is_due(goal: Goal) -> bool:
            return bool(goal.name_in(values)) if goal.logged_as else not logged

        if is_due(state.goal) and state.has_a_best:
            value = state.goal.value(values)
            with state.weights_to_use():
                state.scores.judge(value, epoch=at.epoch + at.epoch_open, step=at.step)
            self._loop.record.monitor = state.goal.name_in(values) or state.goal.name
            if steers:
                state.rates.after_validation(value, state.goal.mode)
        if not (until and steers and is_due(goal := state.goal_of(until))):
            return
        if state.scores.has_plateaued(goal, goal.value(values), until.min_delta, until.patience):
            self._loop.control.apply(command("next_phase", "until"))
