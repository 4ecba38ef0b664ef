"""Steps that leave no trace, for the rate finder."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..data.passes import Pass
from ..data.sources import Batches
from ..torchutil.compat import apart
from ..torchutil.steering import Steering
from ..torchutil.tensors import copied
from ..torchutil.weights import weights_of
from .metrics.evaluation import by_curve, evaluate
from .state import TrainState


class TrialSteps:
    def __init__(self, state: TrainState) -> None:
        self._state = state

    @contextmanager
    def steps(self) -> Iterator[Callable[[float], float | None]]:
        state, passes, last = self._state, self._passes(), 0.0
        meter, present, source = state.new_meter(), state.rates.present, state.current.source

        def step_at(rate: float) -> float | None:
            nonlocal last
            state.rates.write(Steering().spread(rate, present))
            step = state.stepper.step(next(passes), meter)
            if step.trouble or (step.sound is not None and not step.sound):
                return None
            last = state.recorder.values_of(step.readings).get("train/loss", last)
            return last if math.isfinite(last) else None

        pieces: tuple[Any, ...] = (state.randomness, state.stepper, state.weights)
        with ExitStack() as afterwards:
            afterwards.callback(state.rates.write, present)
            afterwards.callback(state.lazy.unmake_all_but, set(weights_of(state.model)))
            for piece in pieces:
                afterwards.callback(piece.load_state_dict, copied(piece.state_dict()))
            if isinstance(source, Batches):
                afterwards.callback(setattr, source, "iterable", source.iterable)
                source.iterable = apart(source.iterable)
            yield step_at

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
