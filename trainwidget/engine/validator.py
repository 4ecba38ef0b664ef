"""Validation inside the loop, answering pause and stop between its batches."""

from typing import TYPE_CHECKING

from ..torchutil.modes import modes_of
from ..torchutil.randomness import RandomState
from .metrics.evaluation import evaluate

if TYPE_CHECKING:
    from .state import TrainState

# A validation this quick is finished first, so that a pause finds a whole epoch.
_QUICK_SECONDS = 0.05


class Validator:
    def __init__(self, loop: "TrainState") -> None:
        self._loop, self.meter = loop, loop.new_meter()
        self._was_quick = False
        # While it runs: the random state and the modes that training will get back.
        self.before: tuple[RandomState, list[bool]] | None = None

    def run(self) -> dict[str, float] | None:
        loop, clock = self._loop, self._loop.timing.clock
        record, began = loop.record, clock.now()
        assert loop.valid is not None

        def go_on() -> bool:
            if loop.agree(self._was_quick and clock.now() - began < _QUICK_SECONDS):
                return True
            if not record.activity:
                record.activity = "validating"
                loop.publish()
                record.announce()
            return loop.control.interlude()

        self.before = loop.randomness.capture(), modes_of(loop.config.model)
        try:
            return evaluate(loop.config, loop.objective, self.meter, loop.valid, go_on)
        finally:
            self.before = None
            self._was_quick = clock.now() - began < _QUICK_SECONDS
            if record.activity == "validating":
                record.activity = ""
