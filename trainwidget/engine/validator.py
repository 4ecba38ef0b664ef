"""Validation inside the loop, answering pause and stop between its batches."""

from ..plugins.needs import AnyLoop
from ..torchutil.modes import modes_of
from .metrics.evaluation import evaluate
from .state import TrainState

# A validation this quick is finished first, so that a pause finds a whole epoch.
_QUICK_SECONDS = 0.05


class Validator:
    def __init__(self, loop: AnyLoop, state: TrainState) -> None:
        self._loop, self._state, self._was_quick = loop, state, False

    def run(self) -> dict[str, float] | None:
        loop, state, clock = self._loop, self._state, self._loop.timing.clock
        record, began = loop.record, clock.now()
        assert state.valid is not None

        def go_on() -> bool:
            if loop.agree(self._was_quick and clock.now() - began < _QUICK_SECONDS):
                return True
            if not record.activity:
                record.activity = "validating"
                loop.publish()
                record.announce()
            return loop.control.interlude()

        state.before_validation = state.randomness.capture(), modes_of(state.model)
        try:
            return evaluate(state.config, state.objective, state.valid_meter, state.valid, go_on)
        finally:
            state.before_validation = None
            self._was_quick = clock.now() - began < _QUICK_SECONDS
            if record.activity == "validating":
                record.activity = ""
