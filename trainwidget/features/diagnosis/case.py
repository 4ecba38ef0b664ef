"""What a check is, and what it is given."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from .comparisons import Comparison, guessing, main_one
from .datasets import Rows, role_of, rows_of, samples_of, training_sets
from .fresh_steps import FreshSteps, fresh_steps
from .lab import CannotCheck, Lab, ReplayResult, Trial
from .modes import Modes
from .replay import RecordedLoss, RecordedStep

TRIAL_STEPS, SECONDS_TO_GATHER, BYTES_TO_GATHER = 42, 4, 64 * 2**20
_FEWEST_TRIAL_STEPS = 9
_TRIALS = 6  # that the time must be shared among
_YOUNG = 30  # steps, in which no run can be expected to have learned
_NO_STEPS = "No step has been recorded yet. Take a step or two first, as with run.advance(2)."
_TOO_LARGE = (
    "A step's inputs are too large to be kept. Give the model the batches of "
    "run.batches(loader) as they come, so that they can be read again."
)

Verdict = str | tuple[str, Cure] | None


@dataclass(frozen=True)
class Check:
    """``look`` returns a finding's text, or None, or raises ``CannotCheck``."""

    kind: str
    look: Callable[["Case"], Verdict]
    explains: tuple[str, ...] = ()  # the kinds that would only be its symptoms


@dataclass(kw_only=True)
class Case:
    """In the first steps there is no ``lab``, and a check has only what was recorded."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    record: Record
    modes: Modes
    recorded: Sequence[RecordedStep]
    disabled_reason: str = ""  # why the steps may have no losses
    lab: Lab | None = None
    data: Mapping[str, Any] = field(default_factory=dict)  # by the names that the loop gives them
    left_out: LeftOut = field(default_factory=LeftOut)
    earlier: tuple[int, dict[str, Any]] | None = None  # a step, and its weights
    steps_left: int | None = None
    keeps_best: bool = False
    _trials: dict[tuple[float, bool], Trial] = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.record.progress.step

    def curve(self, name: str) -> np.ndarray[Any, Any]:
        history = self.record.history
        return np.array(history[name].values if name in history else [], float)

    def parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(n): p for n, p in self.model.named_parameters() if p.requires_grad}

    def needs_lab(self) -> Lab:
        if self.lab is None:
            raise CannotCheck("It needs experiments, which cannot be made on several ranks.")
        return self.lab

    def needs_steps(self) -> Sequence[RecordedStep]:
        if not self.recorded:
            raise CannotCheck(self.disabled_reason or _NO_STEPS)
        return self.recorded

    def needs_age(self, steps: int = _YOUNG) -> None:
        if self.step < steps:
            raise CannotCheck(f"It is too early to tell before step {steps}.")

    def losses(self) -> list[RecordedLoss]:
        if not (losses := [traced for step in self.needs_steps() for traced in step.losses]):
            raise CannotCheck(self.disabled_reason or "No call of loss.backward() was recorded.")
        return losses

    def moved_by_others(self) -> set[int]:
        """The ids of the parameters that an optimizer moves which we were not given."""
        counts = Counter(key for step in self.recorded for key in step.moved_by_others)
        return {key for key, count in counts.items() if count >= min(2, len(self.recorded))}

    def fresh(self) -> FreshSteps | None:
        """Steps on new batches, where the recorded inputs can be found in the loop's data."""
        self.losses()
        if len(self.optimizers) > 1 or self.moved_by_others():
            raise CannotCheck("Several optimizers take turns, so no one loss speaks for the run.")
        return fresh_steps(self.recorded, self.data.get("train"), self.left_out)

    def replayable(self) -> list[RecordedStep]:
        if steps := [each for each in self.recorded if each.can_replay()]:
            return steps
        if any(not each.has_values() for each in self.losses()):
            raise CannotCheck(_TOO_LARGE)
        raise CannotCheck("A loss could not be followed from the model to its backward().")

    @cached_property
    def steps(self) -> list[RecordedStep]:
        """Those to experiment on."""
        if fresh := self.fresh():
            with suppress(Exception):  # the recorded ones have to do
                return self._read(fresh)
        return self.replayable()

    def _read(self, fresh: FreshSteps) -> list[RecordedStep]:
        """As many as there is time and room for, each with what its loss compares."""
        lab, steps, size = self.needs_lab(), list[RecordedStep](), 0
        end = perf_counter() + SECONDS_TO_GATHER
        with lab.untouched():
            for step in islice(fresh, TRIAL_STEPS):
                for each in step.losses:
                    each.replaced = {
                        key: replace(x, tensor=x.tensor.cpu()) for key, x in each.replaced.items()
                    }
                    found = lab.replay(each).comparison
                    each.comparisons = (
                        [found.without_prediction(found.target.cpu())] if found else []
                    )
                steps.append(step)
                size += step.size()
                if len(steps) > 1 and (perf_counter() > end or size > BYTES_TO_GATHER):
                    break
        return steps

    @cached_property
    def batches(self) -> list[tuple[RecordedLoss, Comparison]]:
        found = [(x, main_one(x.comparisons)) for step in self.steps for x in step.losses]
        if not (batches := [(traced, each) for traced, each in found if each]):
            raise CannotCheck("The loss does not hold one prediction against one target.")
        return batches

    @cached_property
    def rows(self) -> list[Rows]:
        """Of the training data, or else of the recorded batches, and then of the held-out data."""
        names, training = {id(x): name for name, x in self.data.items()}, training_sets(self.data)
        found = [x for each in training for x in rows_of(names[id(each)], True, samples_of(each))]
        with suppress(CannotCheck):
            recorded = rows_of("the recorded batches", True, self._recorded_samples())
            found += [x for x in recorded if all(x.part != each.part for each in found)]
        held_out = {id(x): (name, x) for name, x in self.data.items() if role_of(name) == "valid"}
        return found + [
            x for n, each in held_out.values() for x in rows_of(n, False, samples_of(each))
        ]

    def _recorded_samples(self) -> Iterator[tuple[Tensor, Tensor | None]]:
        for traced in self.losses():
            for given in traced.inputs()[:1]:
                compared, inputs = main_one(traced.comparisons), given.tensor
                is_paired = compared and compared.target.shape[:1] == inputs.shape[:1]
                targets = compared.target if compared and is_paired else repeat(None)
                yield from zip(inputs if not inputs.is_sparse else (), targets, strict=False)

    @cached_property
    def labels(self) -> list[Tensor]:
        """Of each batch. There are none in a regression."""
        return [x for _, each in self.batches if (x := each.labels()) is not None]

    @cached_property
    def trial_steps(self) -> list[RecordedStep]:
        """As many as there is time for. Sorted data stays sorted."""
        left = self.needs_lab().deadline - perf_counter()
        count = min(TRIAL_STEPS, int(left / _TRIALS / median(x.seconds for x in self.steps)))
        if count < _FEWEST_TRIAL_STEPS:
            raise CannotCheck("The steps are too slow for trials. Use try_out or find_lr.")
        return list(islice(cycle(self.steps), count))

    def trial(self, rate: float, *, from_earlier: bool = False) -> Trial:
        if (key := (rate, from_earlier)) not in self._trials:
            start = self.earlier[1] if from_earlier and self.earlier else None
            self._trials[key] = self.needs_lab().trial(self.trial_steps, rate, start)
        return self._trials[key]

    @cached_property
    def replayed(self) -> list[ReplayResult]:
        """Some batches, spread over those that were recorded, with the present weights."""
        lab, losses = self.needs_lab(), [traced for step in self.steps for traced in step.losses]
        few = 12 if self.steps[0].seconds < 0.2 else 3
        with lab.untouched():
            found = (lab.replay(each) for each in losses[:: math.ceil(len(losses) / few)])
            return [ReplayResult(each.loss.detach(), each.comparison) for each in found]

    @cached_property
    def error(self) -> float:
        error = fmean(each.error() for each in self.replayed)
        return error if math.isfinite(error) else math.inf

    @cached_property
    def chance(self) -> float:
        """The error of guessing, or where that is not known, the run's first loss."""
        if self.replayed[0].comparison:
            level = guessing([each for _, each in self.batches])
        else:
            level = float(next(iter(self.curve("train/loss")), 0)) / len(self.steps[0].losses)
        if not 0 < level < math.inf:
            raise CannotCheck("There is no level of guessing to hold this loss against.")
        return level

    @property
    def is_stuck(self) -> bool:
        return self.error > 0.9 * self.chance


def listed(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
