"""Validation inside the loop, answering pause and stop between its batches."""

from contextlib import ExitStack

from ..plugins.needs import AnyLoop
from ..torchutil.looking import Look
from .metrics.evaluation import evaluate
from .state import TrainState

# A validation this quick is finished first, so that a pause finds a whole epoch.
_QUICK_SECONDS = 0.05


class Validator:
    def __init__(self, loop: AnyLoop, state: TrainState) -> None:
        self._loop, self._state, self._was_quick = loop, state, False
        self._look: Look | None = None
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
        assert state.valid is not None

        def go_on() -> bool:
            if loop.agree(self._was_quick and clock.now() - began < _QUICK_SECONDS):
                return True
            if not record.activity:
                record.activity = "validating"
                loop.publish()
                record.announce()
            return loop.control.interlude()

        look = self._look = state.looking()
        try:
            return evaluate(
                state.config, state.objective, state.valid_meter, state.valid, look, go_on
            )
        finally:
            self._look = None
            self._was_quick = clock.now() - began < _QUICK_SECONDS
            if record.activity == "validating":
                record.activity = ""
