"""Experiments on a run's recorded steps, which ``diagnose``, ``find_lr`` and ``try_out`` share."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import cycle, islice
from time import perf_counter

import torch

from ...loop.loop import Loop
from ...loop.protocols import Settings, TrialStep
from ...loop.state import LoopState
from ...torchutil import compat
from ...torchutil.hooks import users_forward_hooks
from ..activity import is_stopping
from ..capabilities import LoopCapabilities
from .context import BYTES_TO_GATHER, SECONDS_TO_GATHER, TRIAL_STEPS, CheckContext
from .fresh_steps import copy_of_loader, is_rereadable
from .recorder import StepRecorder
from .recording import RecordedLoss, RecordedStep
from .replayer import Replayer, ReplayStepper, SkipCheck, backward_into
from .tracing import LoopTraits, StepTracer

_DRY_STEPS = 2  # enough to tell a constant from a part of the batch
_MIN_TO_JUDGE = 9  # recorded steps, of which every third is held out
_MAX_PASSES = 3  # over the others: more would reward learning them by heart
_TRY = "Compare rates with try_out, which runs the loop itself."


class Experiments:
    """Gathers the steps to experiment on. For a loop without ``Trials`` it implements those.

    A trial then replays the steps, on fresh batches where it can. Its steps at a rate of zero are
    there to measure the loss, and get batches that it has not trained on.
    """

    def __init__(
        self, loop: Loop, state: LoopState, recorder: StepRecorder, has: LoopCapabilities
    ) -> None:
        self._loop, self._state, self._recorder, self._has = loop, state, recorder, has

    @contextmanager
    def context(self, deadline: float = math.inf) -> Iterator[CheckContext]:
        """The steps, the data and a replayer. The random generators are restored afterwards."""
        loop, recorder = self._loop, self._recorder
        recorder.stop()
        recorder.look_for_data()
        with loop.randomness.untouched(), recorder.data.generators_kept():
            steps = recorder.steps
            with suppress(Exception):  # what was recorded earlier has to do
                steps = self._record_trial() or self._record_dry_run() or steps
            ctx = recorder.context(steps)
            ctx.replayer = Replayer(
                loop, self._state, steps, recorder.traits.active_hooks, deadline
            )
            ctx.data, ctx.left_out = recorder.data, self._has.left_out
            yield ctx

    def _record_trial(self) -> list[RecordedStep]:
        """Steps at a rate of zero, from a loop that has its own ``Trials``."""
        loop, recorder, trials = self._loop, self._recorder, self._has.trials
        if trials is None or trials.prepare() or loop.ranks > 1:
            return []
        traits = LoopTraits(starts_outside=True, active_hooks=recorder.traits.active_hooks)
        with trials.trial() as take_step:
            end, optimizers = perf_counter() + SECONDS_TO_GATHER, recorder.optimizers()
            tracer = StepTracer(loop.model, optimizers, traits, count=TRIAL_STEPS)
            with closing(tracer):
                for index in range(TRIAL_STEPS):
                    take_step({"lr": 0.0})
                    is_full = tracer.size > BYTES_TO_GATHER
                    is_enough = (index >= 1 and perf_counter() > end) or (index >= 2 and is_full)
                    if is_enough or not tracer.is_on or is_stopping(loop):
                        break
        return tracer.steps

    def _record_dry_run(self) -> list[RecordedStep]:
        """Steps with a framework's function for a batch's loss, if no real one was recorded."""
        loop, recorder, data = self._loop, self._recorder, self._recorder.data.given.get("train")
        loss_of, (optimizer, *more) = loop.batch_loss(), recorder.optimizers()
        if not loss_of or more or any(each.losses for each in recorder.steps):
            return []
        # Only a real step shows whether a hook changes the result.
        if not is_rereadable(data) or any(map(users_forward_hooks, loop.model.modules())):
            return []
        parameters, count = list(self._state.weights.parameters().values()), loop.batches_a_step
        with (
            recorder.data.generators_kept(),
            Replayer(loop, self._state).trial(),
            torch.compiler.set_stance("force_eager"),
        ):
            twin, traits = compat.without_hooks(optimizer), LoopTraits(starts_outside=True)
            batches = cycle(list(islice(copy_of_loader(data), _DRY_STEPS * count)))
            with closing(StepTracer(loop.model, [twin], traits, count=_DRY_STEPS)) as tracer:
                for _ in range(_DRY_STEPS):
                    for each in parameters:
                        each.grad = None
                    for batch in islice(batches, count):
                        tracer.record_batch(batch)
                        backward_into(parameters, loss_of(batch) / count)
                    twin.step()
        return [replace(each, optimizer=optimizer) for each in tracer.steps]

    # The ``Trials`` protocol.

    def prepare(self) -> str:
        with self.context() as ctx:
            self._ctx = ctx
        try:
            self._fresh = ctx.fresh()
            steps = [] if self._fresh else ctx.replayable()
        except SkipCheck as reason:
            return f"{reason} {_TRY}" if ctx.recorded else str(reason)
        if not all(each.is_complete for each in ctx.losses()):
            return f"A part of the loss does not come from what the model returns. {_TRY}"
        self._held_out = steps[2::3] if len(steps) >= _MIN_TO_JUDGE else []
        self._to_train = [each for each in steps if each not in self._held_out]
        return ""

    def longest_trial(self, wanted: int) -> int:
        if self._fresh:
            return wanted
        return min(wanted, _MAX_PASSES * len(self._to_train)) if self._held_out else 0

    @contextmanager
    def trial(self, *, same_batches: bool = False) -> Iterator[TrialStep]:
        if self._fresh:
            to_train = to_measure = iter(self._fresh)
        else:
            to_train, to_measure = cycle(self._to_train), cycle(self._held_out or self._to_train)

        def take_step(settings: Settings) -> float:
            return stepper.step(next(to_train if settings["lr"] else to_measure), **settings)

        with (
            self._ctx.data.generators_kept(),
            self._ctx.require_replayer().trial(),
            ExitStack() as stack,
        ):
            if self._recorder.traits.is_compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stepper = ReplayStepper(self._ctx.recorded, RecordedLoss.replay)
            yield take_step

    def validate(self) -> dict[str, float]:
        return {}  # only the loop's own code knows how
