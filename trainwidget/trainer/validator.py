"""Validation inside the loop, answering pause and stop between its batches."""

from contextlib import ExitStack

from ..plugins.protocols import AnyLoop
from ..torchutil.isolation import IsolatedEval
from .metrics.evaluation import by_curve, evaluate
from .state import TrainState

# A validation this quick is finished first, so that a pause finds a whole epoch.
_QUICK_SECONDS = 0.05


class Validator:
    def __init__(self, loop: AnyLoop, state: TrainState) -> None:
        self._loop, self._state, self._was_quick = loop, state, False
        self._look: IsolatedEval | None = None
        self._aside = ExitStack()

    def stand_aside(self) -> None:
        """The user and a checkpoint get the model as training has it, even within a validation."""
        if self._look:
            self._aside.enter_context(self._look.interrupted())

    def come_back(self) -> None:
        self._aside.close()

    def run(self) -> dict[str, float] | None:
        loop, state, clock = self._loop, self._state, self._loop.timing.clock
        record, began = loop.record, clock.now()

        def go_on() -> bool:
            if loop.agree(self._was_quick and clock.now() - began < _QUICK_SECONDS):
                return True
            if not record.activity:
                record.activity = "validating"
                loop.publish()
                record.announce()
            return loop.control.interlude()

        found, meter = {}, state.valid_meter
        try:
            for split, source in state.valid_sets.items():
                look = self._look = state.looking()
                means = evaluate(state.config, state.objective, meter, source, look, go_on)
                if means is None:
                    return None
                found[split] = means
            return by_curve(found)
        finally:
            self._look = None
            self._was_quick = clock.now() - began < _QUICK_SECONDS
            if record.activity == "validating":
                record.activity = ""
