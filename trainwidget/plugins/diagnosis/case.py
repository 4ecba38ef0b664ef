"""What a check is, and what it is given."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice
from statistics import fmean, median
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ...core.present.report import Cure
from ...core.record import Record
from ...torchutil.compat import plain_name
from .comparisons import Comparison, guessing, main_one
from .lab import CannotCheck, Lab, Played, Trial
from .listener import Heard
from .modes import Modes
from .takes import Take

TRIAL_STEPS = 42
_FEWEST_TRIAL_STEPS = 9
_TRIALS = 6  # that the time must be shared among
_YOUNG = 30  # steps, in which no run can be expected to have learned

Verdict = str | tuple[str, Cure] | None


@dataclass(frozen=True)
class Check:
    """``look`` returns a finding's text, or None, or raises ``CannotCheck``."""

    kind: str
    look: Callable[["Case"], Verdict]
    explains: tuple[str, ...] = ()  # the kinds that would only be its symptoms


@dataclass(kw_only=True)
class Case:
    """In the first steps there is no ``lab``, and a check has only what was overheard."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    record: Record
    modes: Modes
    heard: Sequence[Heard]
    why_deaf: str = ""  # why there may be no takes
    lab: Lab | None = None
    data: Mapping[str, Any] = field(default_factory=dict)  # by the names that the loop gives them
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

    def needs_steps(self) -> Sequence[Heard]:
        if not self.heard:
            raise CannotCheck(self.why_deaf or "No step was overheard.")
        return self.heard

    def needs_age(self, steps: int = _YOUNG) -> None:
        if self.step < steps:
            raise CannotCheck(f"It is too early to tell before step {steps}.")

    def takes(self) -> list[Take]:
        if not (takes := [take for step in self.needs_steps() for take in step.takes]):
            raise CannotCheck(self.why_deaf or "No call of loss.backward() was overheard.")
        return takes

    @cached_property
    def steps(self) -> list[Heard]:
        """Those that can be taken again."""
        self.takes()
        if len(self.optimizers) > 1 or self.heard[0].edits != self.heard[-1].edits:
            raise CannotCheck("Several optimizers take turns, so no one loss speaks for the run.")
        whole = [x for x in self.heard if x.takes and len(x.takes) == x.backwards]
        if not (steps := [x for x in whole if all(take.is_intact() for take in x.takes)]):
            raise CannotCheck("The loop overwrites its batches, so its steps cannot be repeated.")
        return steps

    @cached_property
    def batches(self) -> list[tuple[Take, Comparison]]:
        found = [(x, main_one(x.comparisons)) for step in self.steps for x in step.takes]
        if not (batches := [(take, each) for take, each in found if each]):
            raise CannotCheck("The loss does not hold one prediction against one target.")
        return batches

    @cached_property
    def labels(self) -> list[Tensor]:
        """Of each batch. There are none in a regression."""
        return [x for _, each in self.batches if (x := each.labels()) is not None]

    @cached_property
    def trial_steps(self) -> list[Heard]:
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
    def played(self) -> list[Played]:
        """Some batches, spread over those that were heard, with the present weights."""
        lab, takes = self.needs_lab(), [take for step in self.steps for take in step.takes]
        few = 12 if self.steps[0].seconds < 0.2 else 3
        with lab.untouched():
            found = (lab.play(each) for each in takes[:: math.ceil(len(takes) / few)])
            return [Played(each.loss.detach(), each.comparison) for each in found]

    @cached_property
    def error(self) -> float:
        error = fmean(each.error() for each in self.played)
        return error if math.isfinite(error) else math.inf

    @cached_property
    def chance(self) -> float:
        """The error of guessing, or where that is not known, the run's first loss."""
        if self.played[0].comparison:
            level = guessing([each for _, each in self.batches])
        else:
            level = float(next(iter(self.curve("train/loss")), 0)) / len(self.steps[0].takes)
        if not 0 < level < math.inf:
            raise CannotCheck("There is no level of guessing to hold this loss against.")
        return level

    @property
    def is_stuck(self) -> bool:
        return self.error > 0.9 * self.chance


def listed(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
