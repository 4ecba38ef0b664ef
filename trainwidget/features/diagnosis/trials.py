"""Trials of rates in a watched loop, made without running any of its code but the model."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import cycle

import torch

from ...data.left_out import LeftOut
from ...loop.loop import Loop
from ...loop.protocols import TrialStep
from ...loop.state import LoopState
from .datasets import generators_kept
from .lab import CannotCheck, Lab, ReplayStepper
from .recorder import StepRecorder
from .replay import RecordedLoss, RecordedStep

_FEWEST_TO_JUDGE = 9  # recorded steps, of which every third is held out
_MOST_PASSES = 3  # over the others: more would reward learning them by heart
_TRY = "Compare rates with try_out, which runs the loop itself."


class ReplayTrials:
    """Replays recorded steps: on fresh batches where it can, or else on the recorded ones.

    Steps at a rate of zero are there to measure, and get batches that the trial has not trained on.
    """

    def __init__(
        self, loop: Loop, state: LoopState, recorder: StepRecorder, left_out: LeftOut
    ) -> None:
        self._loop, self._state = loop, state
        self._recorder, self._left_out = recorder, left_out

    def prepare(self) -> str:
        recorder = self._recorder
        recorder.stop()
        recorder.look_for_data()
        self._steps_seen = recorder.steps_to_replay()
        case = recorder.case(self._steps_seen, data=recorder.data, left_out=self._left_out)
        try:
            self._fresh = case.fresh()
            self._recorded = [] if self._fresh else case.replayable()
        except CannotCheck as reason:
            return f"{reason} {_TRY}" if case.recorded else str(reason)
        if not all(each.is_complete for each in case.losses()):
            return f"A part of the loss does not come from what the model returns. {_TRY}"
        return ""

    def longest_trial(self, wanted: int) -> int:
        if self._fresh:
            return wanted
        has_enough = len(self._recorded) >= _FEWEST_TO_JUDGE
        return min(wanted, _MOST_PASSES * len(_split(self._recorded)[0])) if has_enough else 0

    @contextmanager
    def trial(self, *, same_batches: bool = False) -> Iterator[TrialStep]:
        recorder = self._recorder
        lab = Lab(
            self._state, self._loop.randomness, self._steps_seen, recorder.traits.active_hooks
        )
        with ExitStack() as block:
            block.enter_context(generators_kept(recorder.data))
            block.enter_context(lab.training())
            if recorder.traits.is_compiled:
                block.enter_context(torch.compiler.set_stance("force_eager"))
            to_train, to_measure = self._steps()
            stepper = ReplayStepper(self._steps_seen, RecordedLoss.replay)
            yield lambda settings: stepper.step(
                next(to_train if settings["lr"] else to_measure), **settings
            )

    def _steps(self) -> tuple[Iterator[RecordedStep], Iterator[RecordedStep]]:
        if self._fresh:
            return (steps := iter(self._fresh)), steps
        to_train, held_out = _split(self._recorded)
        return cycle(to_train), cycle(held_out or to_train)

    def validate(self) -> dict[str, float]:
        return {}  # only the loop's own code knows how


def _split(steps: Sequence[RecordedStep]) -> tuple[list[RecordedStep], list[RecordedStep]]:
    if len(steps) < _FEWEST_TO_JUDGE:
        return list(steps), []
    return [each for i, each in enumerate(steps) if i % 3 != 2], list(steps[2::3])
