"""What the checks are given: the run, its recorded steps, and measurements that they share."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice, repeat
from statistics import fmean, median
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.present.report import Cure
from ...core.record import Record
from ...data.left_out import LeftOut
from ...torchutil.compat import plain_name
from .datasets import Column, LoopData, Splits, columns_of, find_splits, samples_of
from .fresh_steps import FreshSteps, fresh_steps
from .loss_calls import LossCall, baseline_error, main_loss_call
from .modes import ModeTracker
from .recording import RecordedLoss, RecordedStep
from .replayer import Replayer, ReplayResult, SkipCheck, TrialResult

TRIAL_STEPS, SECONDS_TO_GATHER, BYTES_TO_GATHER = 42, 4, 64 * 2**20
_MIN_TRIAL_STEPS = 9
_TRIALS = 6  # that the time must be shared among
_NO_STEPS = "No step has been recorded yet. Take a step or two first, as with run.advance(2)."
_TOO_LARGE = (
    "A step's inputs are too large to be kept. Give the model the batches of "
    "run.batches(loader) as they come, so that they can be read again."
)

# A finding's text, perhaps with its cure, or None if the check has found nothing.
CheckResult = str | tuple[str, Cure] | None


@dataclass
class CheckContext:
    """The early checks, in a run's first steps, get no ``replayer`` and no ``data``."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    record: Record
    modes: ModeTracker
    recorded: Sequence[RecordedStep]
    disabled_reason: str  # why the steps may have no losses
    replayer: Replayer | None = None
    data: LoopData = field(default_factory=LoopData)
    left_out: LeftOut = field(default_factory=LeftOut)
    earlier: tuple[int, dict[str, Any]] | None = None  # a step to go back to, and its weights
    steps_left: int | None = None
    keeps_best: bool = False
    _trials: dict[tuple[float, bool], TrialResult] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.record.progress.step

    def curve(self, name: str) -> np.ndarray[Any, Any]:
        history = self.record.history
        return np.array(history[name].values if name in history else [], float)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(n): p for n, p in self.model.named_parameters() if p.requires_grad}

    def require_replayer(self) -> Replayer:
        if self.replayer is None:
            raise SkipCheck("It needs experiments, which cannot be made on several ranks.")
        return self.replayer

    def require_steps(self) -> Sequence[RecordedStep]:
        if not self.recorded:
            raise SkipCheck(self.disabled_reason or _NO_STEPS)
        return self.recorded

    def skip_before_step(self, steps: int) -> None:
        if self.step < steps:
            raise SkipCheck(f"It is too early to tell before step {steps}.")

    def losses(self) -> list[RecordedLoss]:
        """All the recorded losses. The check is skipped if there are none."""
        if not (losses := [loss for step in self.require_steps() for loss in step.losses]):
            raise SkipCheck(self.disabled_reason or "No call of loss.backward() was recorded.")
        return losses

    def moved_by_others(self) -> set[int]:
        """The ids of the parameters that an optimizer steps which the run was not given."""
        counts = Counter(key for step in self.recorded for key in step.moved_by_others)
        return {key for key, count in counts.items() if count >= min(2, len(self.recorded))}

    def fresh(self) -> FreshSteps | None:
        """Steps on new batches, where the recorded inputs can be found in the loop's data."""
        self.losses()
        if len(self.optimizers) > 1 or self.moved_by_others():
            raise SkipCheck("Several optimizers take turns, so no one loss speaks for the run.")
        return fresh_steps(self.recorded, self.data.given.get("train"), self.left_out)

    def replayable(self) -> list[RecordedStep]:
        """The recorded steps that can be replayed. The check is skipped if there are none."""
        if steps := [each for each in self.recorded if each.can_replay()]:
            return steps
        if any(not each.has_values() for each in self.losses()):
            raise SkipCheck(_TOO_LARGE)
        raise SkipCheck("A loss could not be followed from the model to its backward().")

    @cached_property
    def steps(self) -> list[RecordedStep]:
        """The steps to experiment on: on fresh batches if possible, or else as recorded."""
        if fresh := self.fresh():
            with suppress(Exception):  # the recorded ones have to do
                return self._read(fresh)
        return self.replayable()

    def _read(self, fresh: FreshSteps) -> list[RecordedStep]:
        """Read as many steps as time and memory allow, and replay each to learn its targets."""
        replayer, steps, size = self.require_replayer(), list[RecordedStep](), 0
        end = perf_counter() + SECONDS_TO_GATHER
        with replayer.isolated():
            for step in islice(fresh, TRIAL_STEPS):
                for each in step.losses:
                    each.replaced = {
                        key: replace(x, tensor=x.tensor.cpu()) for key, x in each.replaced.items()
                    }
                    call = replayer.replay(each).loss_call
                    each.loss_calls = [call.without_prediction(call.target.cpu())] if call else []
                steps.append(step)
                size += step.size
                if len(steps) > 1 and (perf_counter() > end or size > BYTES_TO_GATHER):
                    break
        return steps

    @cached_property
    def batches(self) -> list[tuple[RecordedLoss, LossCall]]:
        """Each batch of ``steps``, with the loss call that has its prediction and its target."""
        found = [(x, main_loss_call(x.loss_calls)) for step in self.steps for x in step.losses]
        if not (batches := [(recorded, each) for recorded, each in found if each]):
            raise SkipCheck("The loss does not hold one prediction against one target.")
        return batches

    @cached_property
    def splits(self) -> Splits:
        groups = {name.partition("/")[0] for name in self.record.history if "/" in name}
        logs_validation = bool(groups - {"train", "lr"})
        return find_splits(self.data, self._recorded_columns, logs_validation=logs_validation)

    @cached_property
    def columns(self) -> list[Column]:
        """Those of the training set, or else of the recorded batches, and of the held-out sets."""
        found = columns_of(self.splits.train_name, True, samples_of(self.splits.train))
        found += [x for x in self._recorded_columns if all(x.part != each.part for each in found)]
        for name, data in self.splits.held_out.items():
            found += columns_of(name, False, samples_of(data))
        return found

    @cached_property
    def _recorded_columns(self) -> list[Column]:
        return columns_of("the recorded batches", True, self._recorded_samples())

    def _recorded_samples(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for recorded in (loss for step in self.recorded for loss in step.losses):
            for given in recorded.inputs()[:1]:
                call, inputs = main_loss_call(recorded.loss_calls), given.tensor
                is_paired = call and call.target.shape[:1] == inputs.shape[:1]
                targets = call.target if call and is_paired else repeat(None)
                yield from zip(inputs if not inputs.is_sparse else (), targets, strict=False)

    @cached_property
    def labels(self) -> list[Tensor]:
        """Each batch's class labels. Empty in a regression."""
        return [x for _, each in self.batches if (x := each.labels()) is not None]

    @cached_property
    def trial_steps(self) -> list[RecordedStep]:
        """The steps of every trial, as many as there is time for, in their own order."""
        left = self.require_replayer().deadline - perf_counter()
        count = min(TRIAL_STEPS, int(left / _TRIALS / median(x.seconds for x in self.steps)))
        if count < _MIN_TRIAL_STEPS:
            raise SkipCheck("The steps are too slow for trials. Use try_out or find_lr.")
        return list(islice(cycle(self.steps), count))

    def trial(self, rate: float, *, from_earlier: bool = False) -> TrialResult:
        """Train at that rate, from the present or the ``earlier`` weights. It is cached."""
        if (key := (rate, from_earlier)) not in self._trials:
            start = self.earlier[1] if from_earlier and self.earlier else None
            self._trials[key] = self.require_replayer().train(self.trial_steps, rate, start)
        return self._trials[key]

    @cached_property
    def replayed(self) -> list[ReplayResult]:
        """The results of a few of the batches, with the present weights."""
        replayer = self.require_replayer()
        losses = [loss for step in self.steps for loss in step.losses]
        few = 12 if self.steps[0].seconds < 0.2 else 3
        with replayer.isolated():
            found = (replayer.replay(each) for each in losses[:: math.ceil(len(losses) / few)])
            return [ReplayResult(each.loss.detach(), each.loss_call) for each in found]

    @cached_property
    def error(self) -> float:
        """The model's plain mean loss now, or inf if that is not finite."""
        error = fmean(each.error() for each in self.replayed)
        return error if math.isfinite(error) else math.inf

    @cached_property
    def baseline(self) -> float:
        """The error of guessing, or where that is not known, the run's first loss."""
        if self.replayed[0].loss_call:
            level = baseline_error([each for _, each in self.batches])
        else:
            level = float(next(iter(self.curve("train/loss")), 0)) / len(self.steps[0].losses)
        if not 0 < level < math.inf:
            raise SkipCheck("There is no level of guessing to hold this loss against.")
        return level

    @property
    def is_stuck(self) -> bool:
        """True if the model does hardly better than guessing."""
        return self.error > 0.9 * self.baseline


def abridged(names: Sequence[str]) -> str:
    """The first name and a count of the others, as in "fc.weight and 3 more"."""
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
