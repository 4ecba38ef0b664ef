"""Validation inside the loop, answering pause and stop between its batches."""

from typing import TYPE_CHECKING

from .evaluation import evaluate

if TYPE_CHECKING:
    from .machine import Machine

# A validation this quick is finished first, so that a pause finds a whole epoch.
_QUICK_SECONDS = 0.05


class Validator:
    def __init__(self, loop: "Machine") -> None:
        self._loop, self._meter = loop, loop.new_meter()
        self._was_quick = False

    def run(self) -> dict[str, float] | None:
        loop, clock = self._loop, self._loop.timing.clock
        record, began = loop.record, clock.now()
        assert loop.valid is not None

        def go_on() -> bool:
            if self._was_quick and clock.now() - began < _QUICK_SECONDS:
                return True
            if not record.activity:
                record.activity = "validating"
                loop.publish()
                record.announce()
            return loop.control.interlude()

        try:
            return evaluate(loop.setup, loop.objective, self._meter, loop.valid, go_on)
        finally:
            self._was_quick = clock.now() - began < _QUICK_SECONDS
            if record.activity == "validating":
                record.activity = ""
