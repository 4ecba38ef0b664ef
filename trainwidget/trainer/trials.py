"""Steps that leave no trace, for the rate finder."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from ..data.passes import Pass
from ..data.sources import Batches
from ..loop.steering import Steering
from ..plugins.protocols import RateSweep
from ..torchutil.compat import apart
from .metrics.evaluation import by_curve, evaluate
from .state import TrainState

_SOUND_STEPS = 50  # an error at rates this low is not the rate's doing


class TrialSteps:
    def __init__(self, state: TrainState) -> None:
        self._state = state

    def sweep(self, rates: RateSweep, origin: dict[str, Any], then: Callable[[], None]) -> None:
        state, passes, losses = self._state, self._passes(), [0.0]
        meter, present, source = state.new_meter(), state.rates.present, state.current.source

        def step_at(rate: float) -> float | None:
            state.rates.write(Steering().spread(rate, present))
            try:
                step = state.stepper.step(next(passes), meter)
            except RuntimeError:  # some losses refuse the NaN of a network that has diverged
                if len(losses) < _SOUND_STEPS:
                    raise
                return None
            if step.trouble or (step.sound is not None and not step.sound):
                return None
            losses.append(state.step_metrics.values_of(step.readings).get("train/loss", losses[-1]))
            return losses[-1] if math.isfinite(losses[-1]) else None

        with ExitStack() as afterwards, suppress(StopIteration):
            afterwards.callback(state.randomness.load_state_dict, origin["random"])
            afterwards.callback(state.rates.write, present)
            for key in ("stepper", "attributes", "weights"):
                afterwards.callback(state.pieces[key].load_state_dict, origin[key])
            afterwards.callback(state.lazy.unmake_all_but, origin["weights"]["model"])
            if isinstance(source, Batches):
                afterwards.callback(setattr, source, "iterable", source.iterable)
                source.iterable = apart(source.iterable)
            rate = next(rates)
            while True:
                rate = rates.send(step_at(rate))
        then()

    def higher_is_better(self) -> bool:
        return self._state.goal.mode == "max"

    def validate(self) -> dict[str, float]:
        state, meter = self._state, self._state.valid_meter
        found = {
            split: evaluate(state.config, state.objective, meter, source, state.looking()) or {}
            for split, source in state.valid_sets.items()
        }
        return by_curve(found)

    def _passes(self) -> Iterator[Pass]:
        epoch = self._state.position.epoch
        while True:
            data = self._state.pass_over(epoch := epoch + 1)
            while not data.exhausted():
                yield data
