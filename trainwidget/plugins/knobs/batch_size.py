"""The knobs in our own loop, where they are part of the state and the batch size is one."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ...core import checks
from ...core.checks import Scalar
from ...core.record import KnobStatus
from ...core.replay import ScheduledCommand
from ...data.sources import Samples
from ...engine.state import TrainState
from ..plugin import Plugin
from .plugin import KnobBinding, KnobSet, checked_turn
from .ready_made import bindings_of


def wire_knobs(loop: TrainState, script: Sequence[ScheduledCommand]) -> dict[str, KnobBinding]:
    """Check the job's knobs, and the turns that its replay will make."""
    config, entries = loop.config, loop.plan.entries
    ours = any(isinstance(entry.source, Samples) for entry in entries)
    bindings = bindings_of(
        loop.fit.knobs,
        config.model,
        config.optimizer,
        data=[loop.fit.train, *(entry.phase.data for entry in entries)],
        batch_size=(lambda: BatchSize(loop)) if ours else None,
    )
    for planned in script:
        if planned.command.kind == "set_knob":
            checked_turn(bindings, planned.command)
    return bindings


class Knobs(Plugin):
    key = "knobs"

    def __init__(self, loop: TrainState, bindings: Mapping[str, KnobBinding]) -> None:
        self._loop = loop
        self._set = loop.knobs = KnobSet(loop.control, bindings)

    def opened(self) -> None:
        with self._loop.randomness.untouched():
            self._set.take_up()

    def closing(self) -> None:
        self._set.put_back()

    def state_dict(self) -> dict[str, Any]:
        return self._set.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set.load_state_dict(state)


class BatchSize(KnobBinding):
    """It applies from the next batch. An epoch stays one pass over the data."""

    def __init__(self, loop: TrainState) -> None:
        self._loop = loop
        most = max(self._counts())
        sizes = {loop.batching.size, *(2**power for power in range(13) if 2**power <= most)}
        options = tuple(size for size in sorted(sizes) if not self._leaves_one_alone(size))
        self.view = KnobStatus("batch_size", "menu", loop.batching.size, options=options)

    def _counts(self) -> list[int]:
        sources = [entry.source for entry in self._loop.plan.entries]
        return [source.count for source in sources if isinstance(source, Samples)]

    def _leaves_one_alone(self, size: int) -> bool:
        """BatchNorm over flat features raises on a batch of one."""
        layers = list(self._loop.config.model.modules())
        flat = not any(isinstance(layer, nn.Conv1d) for layer in layers)
        if not flat or not any(isinstance(layer, nn.BatchNorm1d) for layer in layers):
            return False
        return size == 1 or any(count % size == 1 for count in self._counts())

    def checked(self, value: Scalar) -> Scalar:
        if self._leaves_one_alone(size := checks.whole("batch_size", value)):
            raise ValueError(
                f"batch_size={size} leaves a batch of one sample, which BatchNorm cannot train "
                "on. Give another size."
            )
        return size

    def read(self) -> Scalar:
        return self._loop.batching.size

    def write(self, value: Scalar) -> None:
        self._loop.batching.size = int(value)

    def turn(self, value: Scalar) -> None:
        loop, before = self._loop, self._loop.steps_left()
        self.write(value)
        if (left := loop.steps_left()) and left != before:
            loop.rates.refit(left)
            loop.project_rate()

    def put_back(self) -> None:
        """The size is the run's own, and is in its state."""
