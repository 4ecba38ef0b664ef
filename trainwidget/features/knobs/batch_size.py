"""The knob on the size of the batches, where we make them."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from ...core import checks
from ...core.checks import Scalar
from ...core.facts import KnobStatus
from ...data.sources import Batching
from .bindings import KnobBinding


class BatchSize(KnobBinding):
    """It applies from the next batch. ``counts`` are the sizes of the training sets."""

    def __init__(
        self,
        batching: Batching,
        counts: Callable[[], list[int]],
        resizing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._batching, self._resizing = batching, resizing
        sizes = {batching.size, *(2**power for power in range(13) if 2**power <= max(counts()))}
        options = tuple(size for size in sorted(sizes) if not self._leaves_one_alone(size))
        self.view = KnobStatus("batch_size", "menu", batching.size, options=options)

    def _leaves_one_alone(self, size: int) -> bool:
        return size == 1 and self._batching.join_single

    def checked(self, value: Scalar) -> Scalar:
        if self._leaves_one_alone(size := checks.whole("batch_size", value)):
            raise ValueError(
                f"batch_size={size} leaves a batch of one sample, which BatchNorm cannot train "
                "on. Give another size."
            )
        return size

    def read(self) -> Scalar:
        return self._batching.size

    def write(self, value: Scalar) -> None:
        self._batching.size = int(value)

    def turn(self, value: Scalar) -> None:
        with self._resizing():
            self.write(value)

    def put_back(self) -> None:
        """The size is the run's own, and is in its state."""
