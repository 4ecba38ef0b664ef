"""The steps that every run records by itself, and the certain faults that the first ones show."""

import math
import warnings
from contextlib import suppress
from typing import Any

from ...core.commands import Command
from ...core.facts import Notice
from ...loop.loop import Loop
from ...loop.plugin import Plugin
from ...loop.state import LoopState
from ...torchutil import compat
from ...torchutil.optimizers import layers_of
from .checks import EARLY_CHECKS, run_checks
from .context import CheckContext
from .datasets import LoopData, is_data
from .modes import ModeTracker, has_modes, layers_with_modes
from .recording import RecordedStep
from .tracing import LoopTraits, StepTracer, has_unhooked_attention

_MAX_BYTES = 28 * 2**20  # for copies. With the excerpts of what did not fit, it stays under 32 MB
_FIRST_STEPS = 3  # after which the early checks run
# A loop of the user's is never made to take steps for an experiment, so more of its own are kept.
_STEPS_TO_KEEP, _MAX_KEPT, _SPACING = 16, 40, 1.25
_SECONDS_APART = 0.5  # of the later ones, on average. Each costs about a millisecond
_COMPILED = "The steps of a compiled model cannot be recorded. Run it once without torch.compile."


class StepRecorder(Plugin):
    """Decides which steps are recorded, and keeps them. A loop that ``has_trials`` needs few."""

    def __init__(self, loop: Loop, state: LoopState, *, has_trials: bool) -> None:
        self._loop, self._state, self._has_trials = loop, state, has_trials
        self.steps, self.traits = list[RecordedStep](), LoopTraits()
        self.data = LoopData()
        self.modes = ModeTracker(loop.model)
        # The user's loop may switch modes after any step.
        self.sees_every_update = not has_trials and any(map(has_modes, loop.model.modules()))
        self._tracer: StepTracer | None = None
        self._failure, self._has_checked, self._is_stale = "", False, False
        self._due, self._budget, self._collected, self._compilations = math.inf, _MAX_BYTES, 0, 0
        self._first_step: int | None = None

    @property
    def disabled_reason(self) -> str:
        """Why the steps cannot be recorded for replay. Empty if they can."""
        if self._loop.ranks > 1:
            return "On several ranks only the gradients are recorded."
        return _COMPILED if self.traits.is_compiled else self._failure

    def optimizers(self) -> list[Any]:
        return [[*layers_of(each)][-1] for each in self._state.weights.optimizers]

    def context(self, steps: list[RecordedStep]) -> CheckContext:
        """A context for the checks, with the recorded steps or with some taken on demand."""
        loop, reason = self._loop, self.disabled_reason if steps is self.steps else ""
        return CheckContext(loop.model, self.optimizers(), loop.record, self.modes, steps, reason)

    def look_for_data(self) -> None:
        """Note the loop's data now, since its variables are out of sight once it has ended."""
        with suppress(Exception):
            self.data.given |= self._loop.datasets()
            found = {n: x for n, x in self._loop.lasting_variables().items() if is_data(x)}
            self.data.found = found or self.data.found

    def on_phase_start(self) -> None:
        self.modes.layers = layers_with_modes(self._loop.model)
        self._mark_stale()

    def before_change(self, command: Command) -> None:
        if command.kind == "set_knob" and command.source != "callback":
            self._mark_stale()

    def _mark_stale(self) -> None:
        """Record anew, since the loss may have changed. Until then the old steps serve."""
        if not self._has_trials and self._has_checked and not self._loop.record.in_trial:
            self.stop()
            self._is_stale, self._due = True, 0

    def due(self, step: int) -> float:
        if self._tracer:
            return step + 1
        return min(self._due if self._has_time() else math.inf, self.modes.expected_at)

    def on_batch(self, batch: Any) -> None:
        if self._tracer and not self._has_trials:
            self._tracer.record_batch(batch)

    def on_update(self, scheduled: float) -> None:
        self.modes.updated(self._loop.position.step)

    def on_validation(self) -> None:
        if not self.disabled_reason:
            self.modes.validated(self._loop.position.step)

    def on_boundary(self) -> None:
        step = self._loop.position.step
        self.modes.between_steps(step)
        if self._first_step is None:
            # Where torch.compile is in use, one step has to show whether this loop uses it.
            self._first_step, self._due = step, step + compat.uses_compile()
            self._compilations = compat.compilations()
        if self._tracer:
            self._collect(self._tracer)
            if not self._tracer.is_on:
                self.stop()
        self.on_resume()

    def on_resume(self) -> None:
        is_due = self._loop.position.step >= self._due and self._has_time()
        if is_due and not (self._tracer or self._loop.control.ending):
            self._start()

    def _newest(self) -> int:
        return self.steps[-1].number if self.steps and not self._is_stale else 0

    def _count(self) -> int:
        return 0 if self._is_stale else len(self.steps) // len(self._state.weights.optimizers)

    def _wanted(self) -> int:
        """How many steps to record in a row. Unless they are to be replayed, a few are enough."""
        return _FIRST_STEPS if self._has_trials or self.disabled_reason else _STEPS_TO_KEEP

    def _has_time(self) -> bool:
        """False while the run has trained too briefly to pay for recording another step."""
        later = self._count() - _STEPS_TO_KEEP + 1
        return later * _SECONDS_APART <= self._loop.timing.clock.now()

    def _start(self) -> None:
        loop = self._loop
        if not self.steps:
            has_compiled = compat.compilations() > self._compilations
            self.traits.is_compiled = has_compiled or compat.has_compiled_parts(loop.model)
            self._failure = self._failure or self._attention_obstacle()
        self._due, self._collected = math.inf, 0
        with suppress(Exception):  # an optimizer may take no hooks
            self._tracer = StepTracer(
                loop.model,
                self.optimizers(),
                self.traits,
                count=max(self._wanted() - self._count(), 1),
                budget=_MAX_BYTES if self._is_stale else self._budget,
                gradients_only=bool(self.disabled_reason),
            )
        loop.plugins.wake()

    def _attention_obstacle(self) -> str:
        """Why not to record, if that would take attention off its fast path. Empty otherwise."""
        model = self._loop.model
        for name, module in ({"model": model} | self._loop.named_modules()).items():
            if has_unhooked_attention(module, model):
                return (
                    f"Recording the steps would change how the attention in `{name}` rounds. Call "
                    "it through a module, such as an nn.Sequential, that is a part of model=."
                )
        return ""

    def _collect(self, tracer: StepTracer) -> None:
        new, self._collected = tracer.steps[self._collected :], len(tracer.steps)
        if new and self._loop.position.step <= self._newest():  # the run has gone back
            tracer.is_on, new = False, []
        if new and self._is_stale:
            self.steps, self._budget, self._is_stale = [], _MAX_BYTES, False
        if new and not self.steps:
            self.look_for_data()
        for each in new:
            each.number = self._loop.position.step
            self._budget -= each.size
        self.steps += new
        if not self._has_checked and self._count() >= _FIRST_STEPS:
            tracer.copies.finish()
            self._run_early_checks()

    def stop(self) -> None:
        """Remove our hooks, and decide at which step to record again."""
        self.modes.close()
        tracer, self._tracer = self._tracer, None
        if tracer is None:
            return
        tracer.close()
        self._collect(tracer)
        count, newest = self._count(), self._newest()
        if tracer.failure:
            self._failure = f"The loop's steps could not be recorded: {tracer.failure}"
        elif count < self._wanted():
            self._due = newest  # a step that is taken again is not new
        elif self._wanted() == _STEPS_TO_KEEP and count < _MAX_KEPT:
            fits = self._budget >= self.steps[-1].size and self.steps[-1].can_replay()
            age = newest - (self._first_step or 0)
            self._due = newest + age * (_SPACING - 1) if fits else math.inf

    def _run_early_checks(self) -> None:
        self._has_checked, record = True, self._loop.record
        if not (report := run_checks(self.context(self.steps), EARLY_CHECKS)) or self._loop.rank:
            return
        if not record.notice:
            record.notice = Notice("info", report[0].text)
        if not self._loop.host.has_controls():
            warnings.warn(report[0].text, RuntimeWarning, stacklevel=1)
        record.announce()

    def on_pause(self) -> None:
        self.stop()

    def on_end(self) -> None:
        self.stop()

    def on_superseded(self) -> None:
        self.steps, self.data = [], LoopData()
