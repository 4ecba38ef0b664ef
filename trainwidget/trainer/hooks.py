"""Calling the user's callbacks."""

from contextlib import nullcontext
from typing import Any

from ..loop.loop import Loop
from ..loop.objects import Objects
from ..loop.state import parts_of
from ..torchutil.modes import modes_kept
from ..torchutil.tensors import copied
from .callback import Callback, Context
from .metrics.readings import Reading
from .state import TrainState
from .step.stepper import BatchHooks


class Hooks(BatchHooks):
    """Pairs each ``on_…_begin`` with its ``on_…_end``, and keeps the callbacks' state."""

    def __init__(self, loop: Loop, state: TrainState, callbacks: list[Callback]) -> None:
        super().__init__()
        self._loop, self._state = loop, state
        self.callbacks = callbacks  # the trainer's own list, so that later additions count
        self._in_run = self._in_phase = False
        self.listening = callbacks
        self._objects = Objects([*parts_of(state.config.model), *state.config.optimizers])

    def context(self, readings: list[Reading] | None = None) -> Context:
        state, index = self._state, max(self._state.position.phase, 0)
        if readings is None:
            metrics = state.log.latest | state.step_metrics.latest
        else:
            metrics = state.step_metrics.values_of(readings)
        return Context(
            run=self._loop.handle,
            model=state.config.model,
            optimizer=state.config.optimizer,
            phase=state.plan.entries[index].phase,
            phase_index=index,
            progress=state.record.progress,
            metrics=metrics,
        )

    def call(self, hook: str, readings: list[Reading] | None = None) -> None:
        """Call that hook of each callback, and then apply the commands that they have sent.

        With ``readings``, the context has the metrics of those batches alone.
        """
        if not (listeners := self._listeners(hook)):
            return
        if hook != "on_run_end":  # by then the optimizer has its own rates back
            self._loop.publish()
        context = self.context(readings)
        for callback in listeners:
            kept = modes_kept(context.model, parts_may_change=hook.endswith("_begin"))
            with nullcontext() if hook == "on_run_end" else kept:
                getattr(callback, hook)(context)
        self._loop.control.serve_callbacks()

    def _listeners(self, hook: str) -> list[Callback]:
        unused = getattr(Callback, hook)
        return [c for c in self.callbacks if getattr(getattr(c, hook), "__func__", 0) is not unused]

    def begin_phase(self) -> None:
        self._in_phase = True
        self.call("on_phase_begin")

    def end_phase(self) -> None:
        if self._in_phase:
            self._in_phase = False
            self.call("on_phase_end")

    def end_run(self) -> None:
        if self._in_run:
            self._in_run = False
            self.call("on_run_end")

    def begin_run(self) -> None:
        """Call ``on_run_begin`` if that is due.

        After an end or a resume the hooks that begin are called again, and leave no trace.
        """
        at = self._state.position
        if self._in_run and (self._in_phase or not at.phase_open):
            return
        if at.phase < 0:
            self._in_run = True
            self.call("on_run_begin")
            return
        state = copied(self.state_dict())
        with self._loop.randomness.untouched():
            if not self._in_run:
                self._in_run = True
                self.call("on_run_begin")
            if at.phase_open:
                self.begin_phase()
        self.load_state_dict(state)

    def _by_key(self) -> dict[str, Callback]:
        return {f"{index} {type(each).__name__}": each for index, each in enumerate(self.callbacks)}

    def state_dict(self) -> dict[str, Any]:
        return {key: self._objects.state_of(each, key) for key, each in self._by_key().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, callback in self._by_key().items():
            self._objects.load_into(callback, state.get(key), key)
