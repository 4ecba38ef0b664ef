"""The handle of a watched loop: a ``Run`` that the loop also reports to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from threading import get_ident
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core import checks
from ..core.commands import Command, CommandError
from ..core.control.handlers import Handler
from ..core.facts import Progress
from ..core.history import History
from ..core.run import Run
from ..core.samples.checks import named_values
from ..forward.calling import Caller, logits_of
from ..plugins.config import note_batches
from ..torchutil.arrays import as_tensors, is_one_batch
from ..torchutil.tensors import tensors_in, to_device
from . import refusals
from .logbook import checked_count, checked_step
from .loop import Stopped, WatchedLoop

T = TypeVar("T")


class WatchedAccess:
    def __init__(self, loop: WatchedLoop) -> None:
        self._loop, self.hold = loop, loop.hold

    @property
    def model(self) -> nn.Module:
        if self._loop.given_model is None:
            raise CommandError(refusals.NO_MODEL)
        return self._loop.given_model

    def evaluate(self, data: Any) -> dict[str, float]:
        raise CommandError(refusals.NO_LOSS)

    def predict(self, inputs: Any) -> Any:
        model = self.model
        given = next(tensors_in(inputs), None)
        with self.hold(), self._loop.subject.looking():
            weight: Tensor = next(model.parameters())
            whole = inputs if is_one_batch(inputs) else as_tensors("X", inputs, weight.dtype)
            batch = to_device(whole, weight.device)
            output = logits_of(Caller(model).output(model, batch))
            return to_device(output, torch.device("cpu") if given is None else given.device)


class FrameworkRun(Run):
    """Read on the loop's own thread, it is always up to date."""

    def __init__(self, loop: WatchedLoop) -> None:
        super().__init__(loop.record, loop.control, loop.host, WatchedAccess(loop))
        self._loop = loop

    @property
    def history(self) -> History:
        if self._on_loop():
            self._loop.tracker.show()
            self._loop.logbook.flush(whole=True)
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

    def log(
        self, values: Mapping[str, Any] | None = None, /, *, count: float = 1, **named: Any
    ) -> None:
        """Chart numbers or one-element tensors beside those that the framework reports."""
        if not self._on_loop():
            return super().log(values, count=count, **named)
        for name, value in named_values(values, named).items():
            self._loop.logbook.add(self._loop.tracker.step, name, value, checked_count(count))
        return None

    def _on_loop(self) -> bool:
        return get_ident() == self._loop.thread_id

    def _do(self, command: Command) -> Any:
        result = super()._do(command)
        if self._on_loop():
            # The next boundary may lie beyond the next step.
            self._loop.control.serve_callbacks()
            self._loop.notice_stop()
        return result


class WatchedRun(FrameworkRun):
    """The run of ``tw.watch``. Commands take effect in ``log`` and in the iterators.

    ``run.log`` takes numbers and one-element tensors, and keeps no graph. Tensors on an accelerator
    leave it together, about every 40 ms. A run holds at most 256 series.

    - ``run.log(loss=loss)``: a point of ``train/loss`` at the present step.
    - the same for each accumulated batch: one point a step: the mean of its batches.
    - the same before the step: each value lands one step early, and the first two share a point.
    - the same now and then: fewer points. Steps and rates are still recorded for every step.
    - ``run.log({"valid/loss": value})``: a point of ``valid/loss``. Values logged between two steps
      are averaged. The lowest point is ``run.best``.
    - ``run.log(val_loss=value)``, ``run.log({"val/loss": value})``: ``valid/loss`` too.
    - ``run.log({"x": value}, step=3)``: a point at step 3, unless its curve is past that.
    - ``run.log(loss=loss, count=len(inputs))``: the value has that weight in its point and its
      epoch's mean. The default is 1.

    A step is one call of ``optimizer.step()``. Commands are served at the first ``run.log`` or
    iterator call after a step (in a loop that rewinds, between two batches), and at the end of an
    epoch. So they never fall inside an accumulation window, and a replay meets them at the same
    place. A loop that logs every tenth step is steered every tenth step.

    - A long validation: Pause waits for its end. Stop is also served at any ``run.log`` once no
      step has come for 2 s.
    - ``GradScaler`` skips a step: it is not counted, unless the optimizer is fused and so is called
      anyway.
    - A command from the loop's own code: a rate or a knob changes at once; pause and stop wait for
      the next ``run.log`` or iterator call. A replay leaves these commands to the code.
    - A stop that the loop has not reached yet: a step taken meanwhile has a rate of zero. Buffers
      and the optimizer's state still move. ``run.batches`` avoids that step.
    - An error: the run fails, and the error goes on up as usual. In the background ``run.wait()``
      raises it.
    - An interrupt: the run stops, and ``KeyboardInterrupt`` goes on up. An interrupt in
      ``run.wait()`` only pauses a background loop.
    - A pause that nothing can end: ``RuntimeError``: the loop blocks the main thread, and there is
      no dashboard, folder or other thread of yours.

    The rate of a step is *typed × (schedule now / schedule when typed)*, so the next step uses
    exactly the typed rate. The schedule is whatever your code leaves in ``param_groups``, by a
    scheduler or by hand. Where it was at zero, as at the start of a warm-up, the typed rate is
    held.

    The steered rate is in the optimizer only during ``optimizer.step()``. Schedulers, checkpoints
    and the frameworks' own logs see the scheduled rate; ``run.lr`` and ``run.history["lr"]`` have
    the one in use. It ends with the block.

    Going back in a watched loop:

    An alarm never pauses such a loop. It listens to ``train/loss``, or else the first series with
    "loss" in its name. Your own variables are not restored. A rewind to another epoch ends the
    present one, so the code after the batches runs once more; what it does to the model, ``state``
    and the charts is taken back. Snapshots of a watched loop do not outlast its process. A view
    draws its own ``data=``, or else the batches that ``run.batches`` or the framework hands out.
    """

    _can_cut = False

    def __init__(self, loop: WatchedLoop) -> None:
        super().__init__(loop)
        loop.on_began = lambda what: self._allow_cut(what != "phase")

    def log(
        self, values: Mapping[str, Any] | None = None, /, *, count: float = 1, **named: Any
    ) -> None:
        """Chart numbers or one-element tensors, and let commands in. Call it after the step.

        A bare name is a ``train/`` series; for others write ``log({"valid/loss": value})``.
        ``count`` is the number of samples behind the values: their weight in a mean.

        As in other loggers, ``val_loss`` and ``val/loss`` are ``valid/loss`` too, and ``step``
        places the values at that step, unless their curve is past it.
        """
        loop = self._loop
        if get_ident() != loop.thread_id:
            raise CommandError(refusals.outside("log"))
        if values is not None:
            named = named_values(values, named)
        if (iterators := loop.iterators).target:  # on the way back to an earlier batch
            return
        step, weight = loop.tracker.step, checked_count(count)
        at = None if (given := named.pop("step", None)) is None else checked_step(given)
        for name, value in named.items():
            loop.logbook.add(step, name, value, weight, at)
        if not loop.boundary(soon_again=iterators.exact and iterators.in_batches):
            raise Stopped(self._loop)
        if iterators.target:
            iterators.leave()

    def _log(self, sent: Command) -> None:
        if not (self._on_loop() and self._loop.iterators.target):  # it belongs to no step
            super()._log(sent)

    def phases(self, phases: Sequence[str] | Mapping[str, int | None]) -> Iterator[str]:
        """Yield each phase's name. A dict also gives each one's epochs, for ``epochs()``."""
        loop, lengths = self._live_loop("phases"), _lengths(phases)
        loop.control.register({"next_phase": Handler(self._next_phase, self._cannot_cut)})
        yield from loop.iterators.phases(lengths)
        self._allow_cut(False)

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """Like ``range(count)``, with a row for each epoch, and an end at Next phase.

        Without ``count`` it has the length given in ``phases``, or else no end of its own.
        """
        length = None if count is None else checks.whole("count", count)
        yield from self._live_loop("epochs").iterators.epochs(length)

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        """Yield the training batches. Within ``epochs``, this lets the run rewind exactly.

        It ends at Next phase without finishing the epoch.
        """
        loop = self._live_loop("batches")
        self._allow_cut(True)
        note_batches(loop.record, data)
        yield from loop.iterators.batches(data)

    def _live_loop(self, what: str) -> WatchedLoop:
        if not self._on_loop():
            raise CommandError(refusals.outside(what))
        return self._loop

    def _allow_cut(self, allowed: bool) -> None:
        self._can_cut = allowed
        self._loop.control.refresh()

    def _cannot_cut(self) -> str | None:
        tracker = self._loop.tracker
        if tracker.phase.over:
            return "No phase is under way."
        if tracker.cut:
            return "The phase is ending already. The next begins when the loop goes on."
        if not self._can_cut:
            return "The phase has no run.epochs() or run.batches() that could end it early."
        return None

    def _next_phase(self, command: Command) -> None:
        self._loop.tracker.cut = True
        self._loop.control.note(command, phase=self._loop.tracker.phase.name)


def _lengths(phases: Any) -> dict[str, int | None]:
    names = list(phases) if isinstance(phases, Mapping | list | tuple) else []
    if not names or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            f'phases={phases!r} cannot be used. Give names, as in ["head", "all"], or names with '
            'their epochs, as in {"head": 3, "all": 10}.'
        )
    if len(set(names)) < len(names):
        raise ValueError(f"phases={names} repeats a name. Give each phase its own.")
    lengths = phases if isinstance(phases, Mapping) else dict.fromkeys(names)
    return {name: n if n is None else checks.whole(name, n) for name, n in lengths.items()}
