"""Steps that leave no trace, for the rate finder."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from ..data.passes import Pass
from ..data.sources import Batches
from ..loop.protocols import RateSweep
from ..loop.steering import Steering
from ..torchutil.compat import apart
from ..torchutil.tensors import copied
from .metrics.evaluation import by_curve, evaluate
from .state import TrainState

_SAFE_STEPS = 50  # an error at rates this low is not the rate's doing


class TrialSteps:
    def __init__(self, state: TrainState) -> None:
        self._state = state

    def prepare(self) -> str:
        if self._state.repeatable:
            return ""
        return "The training data is a generator, and a sweep would use it up."

    def longest_trial(self, wanted: int) -> int:
        return wanted

    def sweep(self, rates: RateSweep) -> None:
        state, passes, losses = self._state, self._passes(), [0.0]
        meter, present, source = state.new_meter(), state.rates.present, state.current.source

        def step_at(rate: float) -> float | None:
            state.rates.write(Steering().spread(rate, present))
            try:
                step = state.stepper.step(next(passes), meter)
            except RuntimeError:  # some losses refuse the NaN of a network that has diverged
                if len(losses) < _SAFE_STEPS:
                    raise
                return None
            if step.nonfinite_source or (step.is_finite is not None and not step.is_finite):
                return None
            losses.append(state.step_metrics.values_of(step.readings).get("train/loss", losses[-1]))
            return losses[-1] if math.isfinite(losses[-1]) else None

        changed = ("stepper", "attributes", "weights")
        origin = copied({key: state.pieces[key].state_dict() for key in changed})
        with ExitStack() as afterwards, suppress(StopIteration):
            afterwards.enter_context(state.randomness.untouched())
            afterwards.callback(state.rates.write, present)
            for key in changed:
                afterwards.callback(state.pieces[key].load_state_dict, origin[key])
            afterwards.callback(state.lazy.unmake_all_but, origin["weights"]["model"])
            if isinstance(source, Batches):
                afterwards.callback(setattr, source, "iterable", source.iterable)
                source.iterable = apart(source.iterable)
            rate = next(rates)
            while True:
                rate = rates.send(step_at(rate))

    def validate(self) -> dict[str, float]:
        state, meter = self._state, self._state.valid_meter
        found = {
            split: evaluate(state.config, state.objective, meter, source, state.isolated_eval())
            or {}
            for split, source in state.valid_sets.items()
        }
        return by_curve(found)

    def _passes(self) -> Iterator[Pass]:
        epoch = self._state.position.epoch
        while True:
            data = self._state.pass_over(epoch := epoch + 1)
            while not data.exhausted():
                yield data
