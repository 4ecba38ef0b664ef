"""The handle of a watched loop: a ``Run`` that the loop also reports to."""

from collections.abc import Mapping
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from ..core import checks
from ..core.commands import SUPERSEDED, Command, CommandError
from ..core.facts import Progress
from ..core.history import History
from ..core.run import Run
from ..core.samples.checks import named_values
from ..forward.calling import Caller, logits_of
from ..storage import weights
from ..torchutil.arrays import as_tensors, is_one_batch
from ..torchutil.tensors import tensors_in, to_device
from ..torchutil.weights import weights_of
from . import refusals
from .boundaries import GOING_BACK
from .loop import WatchedLoop


class WatchedAccess:
    def __init__(self, loop: WatchedLoop) -> None:
        self._loop, self.hold = loop, loop.hold

    @property
    def model(self) -> nn.Module:
        if self._loop.given_model is None:
            raise CommandError(refusals.NO_MODEL)
        return self._loop.given_model

    def save_weights(self, file: Path, best: bool) -> None:
        loop, model = self._loop, self.model
        if loop.rank:  # every rank runs the same script, and one writes
            return
        with self.hold():
            if best and (kept := loop.scores.best_weights()):
                weights.write(file, kept)
            elif loop.superseded:
                raise CommandError(SUPERSEDED)
            else:
                with loop.subject.isolated_eval():  # a schedule-free optimizer has other weights
                    weights.write(file, loop.scores.last_weights() or weights_of(model))

    def evaluate(self, data: Any) -> dict[str, float]:
        raise CommandError(refusals.NO_LOSS)

    def predict(self, inputs: Any) -> Any:
        model = self.model
        given = next(tensors_in(inputs), None)
        with self.hold(), self._loop.subject.isolated_eval():
            weight: Tensor = next(model.parameters())
            whole = inputs if is_one_batch(inputs) else as_tensors("X", inputs, weight.dtype)
            batch = to_device(whole, weight.device)
            output = logits_of(Caller(model).output(model, batch))
            return to_device(output, torch.device("cpu") if given is None else given.device)


class FrameworkRun(Run):
    """The run of a watched loop. Read on the loop's own thread, it is always up to date."""

    def __init__(self, loop: WatchedLoop) -> None:
        super().__init__(loop.record, loop.control, loop.host, WatchedAccess(loop))
        self._loop = loop

    @property
    def history(self) -> History:
        if self._on_loop():
            self._loop.tracker.show()
            self._loop.log.flush(whole=True)
        return super().history

    @property
    def progress(self) -> Progress:
        """The completed ``step``, ``epoch`` and ``epoch_in_phase``, and the ``phase``'s name."""
        if self._on_loop():
            self._loop.tracker.show()
        return super().progress

    @property
    def lr(self) -> float:
        if self._on_loop():
            self._loop.publish()
        return super().lr

    @property
    def in_trial(self) -> bool:
        """True during ``try_out``, whose steps may be discarded. Save no files then."""
        return self._record.in_trial

    def log(
        self, values: Mapping[str, Any] | None = None, /, *, count: float = 1, **named: Any
    ) -> None:
        """Chart numbers or one-element tensors beside those that the framework reports."""
        if not self._on_loop():
            return super().log(values, count=count, **named)
        for name, value in named_values(values, named).items():
            self._loop.log_value(name, value, checked_count(count))
        return None

    def _on_loop(self) -> bool:
        return get_ident() == self._loop.thread_id

    def _do(self, command: Command) -> Any:
        loop = self._loop
        if not self._on_loop():
            return super()._do(command)
        if command.kind == "log_sample" and loop.control.is_resuming:
            return None
        loop.state.variables.are_kept |= command.kind in GOING_BACK
        result = super()._do(command)
        loop.control.serve_callbacks()  # the next boundary may lie beyond the next step
        loop.state.notice_stop()
        return result


def checked_count(count: Any) -> float:
    return count if type(count) is int and count > 0 else checks.amount("count", count, zero=False)
