"""``run.system``: how fast the run goes, what it waits for, and what it takes of the machine."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch

from ..core.record import SystemRow
from ..data.passes import waited
from ..loop.loop import Loop
from ..loop.plugin import Plugin
from ..storage import status

_SECONDS = 1.0  # between two samples, unless they would take more than this share of the time:
_MOST_COST = 0.002
_MOST_ROWS, _RECENT_ROWS = 240, 60


class SystemMonitor(Plugin):
    """Samples when the loop publishes, so it adds nothing to a step and needs no thread."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._gap = loop, _SECONDS
        self._since: float | None = None  # the start of this sample, moved on by each pause
        self._paused_at: float | None = None
        self._readers: dict[str, Callable[[], float]] = {}

    def on_start(self) -> None:
        loop, process = self._loop, psutil.Process()
        self._readers = {"cpu": process.cpu_percent, "memory": lambda: process.memory_info().rss}
        if device := next((each.device for each in loop.model.parameters() if each.is_cuda), None):
            # The driver and the allocator answer these. Neither waits for a kernel.
            self._readers["gpu"] = partial(torch.cuda.utilization, device)
            self._readers["gpu_memory"] = partial(torch.cuda.memory_reserved, device)
        if loop.record.folder and not loop.record.system:
            loop.record.system = status.read_system(loop.record.folder)
        self._paused_at = None
        self._read("cpu")  # each reading covers the time since the one before
        self._begin()

    def _begin(self) -> None:
        self._since, self._waited = time.perf_counter(), waited.seconds
        self._step, self._history = self._loop.position.step, self._loop.record.history

    def publish(self) -> None:
        if self._since is None or self._paused_at is not None:
            return
        if self._history is not self._loop.record.history:  # the step has jumped
            self._begin()
        elif time.perf_counter() - self._since >= self._gap:
            self._sample()

    def on_pause(self) -> None:
        if self._loop.control.paused and not self._loop.record.system:
            self._sample(if_trained=True)
        self._paused_at = time.perf_counter()

    def on_resume(self) -> None:
        if self._since is not None and self._paused_at is not None:
            self._since += (pause := time.perf_counter() - self._paused_at)
            if pause > _SECONDS:
                self._read("cpu")
        self._paused_at = None

    def on_end(self) -> None:
        self._sample(if_trained=True)
        self._since = None

    def _sample(self, *, if_trained: bool = False) -> None:
        record, now = self._loop.record, time.perf_counter()
        if self._since is None or (if_trained and self._loop.position.step <= self._step):
            return
        seconds, steps = now - self._since, max(self._loop.position.step - self._step, 0)
        row = {"time": time.time(), "seconds": seconds, "steps_per_second": steps / seconds}
        if waited.seconds > self._waited:  # or else the batches do not pass through us
            row["data_wait"] = min((waited.seconds - self._waited) / seconds, 1.0)
        record.system = _thinned([*record.system, row | self._read(*self._readers)])
        self._begin()
        self._gap = max(_SECONDS, min((time.perf_counter() - now) / _MOST_COST, 2 * self._gap))

    def _read(self, *names: str) -> dict[str, Any]:
        figures = {}
        for name in filter(self._readers.__contains__, names):
            try:
                figures[name] = float(self._readers[name]())
            except Exception:  # such as the GPU's load without nvidia-ml-py
                del self._readers[name]
        return figures


def _thinned(rows: list[SystemRow]) -> tuple[SystemRow, ...]:
    """Past the limit, merge the two shortest neighbours of the older rows into their mean."""
    if len(rows) > _MOST_ROWS:
        lengths = [row["seconds"] for row in rows[:-_RECENT_ROWS]]
        at = min(range(len(lengths) - 1), key=lambda i: lengths[i] + lengths[i + 1])
        (first, second), seconds = rows[at : at + 2], lengths[at] + lengths[at + 1]
        share = lengths[at] / seconds
        mean = {name: x + share * (first.get(name, x) - x) for name, x in second.items()}
        rows[at : at + 2] = [mean | {"time": second["time"], "seconds": seconds}]
    return tuple(rows)
