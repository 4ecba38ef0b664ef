"""Trials with Trainer's own step, for ``find_lr``, ``try_out`` and ``diagnose``."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

from ..data.passes import Pass
from ..data.sources import Batches
from ..loop.protocols import Settings, TrialStep
from ..loop.steering import Steering
from ..torchutil.compat import apart
from .metrics.evaluation import by_curve, evaluate
from .state import TrainState

_SAFE_STEPS = 50  # an error at rates this low is not the rate's doing


class TrainerTrials:
    """Implements ``Trials``. No callback is called, and nothing is logged."""

    def __init__(self, state: TrainState) -> None:
        self._state = state

    def prepare(self) -> str:
        if self._state.repeatable:
            return ""
        return "The training data is a generator, and a sweep would use it up."

    def longest_trial(self, wanted: int) -> int:
        return wanted

    @contextmanager
    def trial(self, *, same_batches: bool = False) -> Iterator[TrialStep]:
        state, passes, losses = self._state, self._passes(same_batches), [0.0]
        meter, present, source = state.new_meter(), state.rates.present, state.current.source

        def take_step(settings: Settings) -> float:
            for group in state.config.optimizer.param_groups:
                group.update({key: x for key, x in settings.items() if key != "lr"})
            state.rates.write(Steering().spread(settings["lr"], present))
            try:
                step = state.stepper.step(next(passes), meter)
            except RuntimeError:  # some losses refuse the NaN of a network that has diverged
                if len(losses) < _SAFE_STEPS:
                    raise
                return math.nan
            if step.nonfinite_source or (step.is_finite is not None and not step.is_finite):
                return math.nan
            losses.append(state.step_metrics.values_of(step.readings).get("train/loss", losses[-1]))
            return losses[-1]

        with state.randomness.untouched(), ExitStack() as stack:
            stack.callback(state.rates.write, present)
            stack.enter_context(state.trial())
            if isinstance(source, Batches):
                stack.callback(setattr, source, "iterable", source.iterable)
                source.iterable = apart(source.iterable)
            yield take_step

    def validate(self) -> dict[str, float]:
        state, meter = self._state, self._state.valid_meter
        found = {
            split: evaluate(state.config, state.objective, meter, source, state.isolated_eval())
            or {}
            for split, source in state.valid_sets.items()
        }
        return by_curve(found)

    def _passes(self, same_batches: bool) -> Iterator[Pass]:
        """The pass to take each step from: the rest of this epoch, or else the next ones.

        A loader has to be read again up to its position, so that is done only for ``same_batches``.
        """
        state, at = self._state, self._state.position
        is_under_way = at.epoch_open or at.pass_goes_on
        begun = state.data.state_dict() if state.data and is_under_way else None
        first = begun["epoch"] + (not same_batches) if begun else at.epoch - at.split_epochs
        for epoch in count(first):
            data = state.pass_over(epoch)
            if begun and begun["epoch"] == epoch:
                data.load_state_dict(begun)
            while not data.exhausted():
                yield data
