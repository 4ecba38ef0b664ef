"""The memory watch: autograd graphs that are kept alive by mistake."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from ..core.commands import Command
from ..core.control.handlers import Handler
from ..core.facts import Gauge, Memory, Notice
from ..loop.loop import Loop
from ..loop.plugin import Plugin
from ..torchutil.graphs import count_nodes, detach_held, holders
from .options import MemoryWatch

_LONGEST_GAP = 128  # steps between two samples
_GAP_WHILE_GROWING = 16
_GROWTH_SAMPLES = 6
_GROWTH_NODES = 500


class MemoryWatcher(Plugin):
    def __init__(
        self,
        loop: Loop,
        model: nn.Module,
        options: MemoryWatch,
        graphs: Callable[[], dict[str, list[Tensor]]],
        *,
        has_waiter: bool,
    ) -> None:
        self._graphs, self._has_waiter = graphs, has_waiter
        self._loop, self._model, self._options = loop, model, options
        self._limit = self._options.limit
        self._recent: deque[tuple[int, int]] = deque(maxlen=_GROWTH_SAMPLES)  # steps and nodes
        self._steps, self._next_sample = 0, 1  # these count steps taken, so a rewind adds to them
        self._last_step, self._gap, self._warned = 0, 1, False
        self._process = psutil.Process()

    def commands(self) -> dict[str, Handler]:
        return {"reset_memory_counters": Handler(self._reset, after_end=True)}

    def _reset(self, command: Command) -> None:
        self._loop.record.memory = Memory()

    def due(self, step: int) -> float:
        self._last_step = step  # a rewind may have moved it
        return step + self._next_sample - self._steps

    def on_step_end(self, loss: Tensor | None, target: Any) -> None:
        before, self._last_step = self._last_step, self._loop.position.step
        self._steps += max(self._last_step - before, 1)
        if self._steps < self._next_sample:
            return
        seen: set[object] = set()
        model, record = self._model, self._loop.record
        held = {path: count_nodes(tensors, seen) for path, _, _, tensors in holders(model)}
        held |= {name: count_nodes(tensors, seen) for name, tensors in self._graphs().items()}
        nodes = sum(held.values()) + count_nodes([] if loss is None else [loss], seen)
        nodes, held = self._loop.agree((nodes, held))
        memory = record.memory
        record.memory = Memory(
            _with_sample(memory.nodes, nodes), _with_sample(memory.bytes, self._bytes())
        )
        self._recent.append((self._steps, nodes))
        holder = max(held, key=held.__getitem__, default="the loss")
        self._check_growth(nodes, holder)
        self._next_sample = self._steps + self._next_gap(nodes)

    def _bytes(self) -> int:
        device = next(self._model.parameters()).device
        if device.type == "cuda":
            return torch.cuda.memory_allocated(device)
        return self._process.memory_info().rss

    def _has_grown(self, samples: int) -> bool:
        """Whether the graph was larger at each of the last ``samples``."""
        counts = [nodes for _, nodes in self._recent][-samples:]
        return len(counts) == samples and counts == sorted(set(counts))

    def _check_growth(self, nodes: int, holder: str) -> None:
        options, loop = self._options, self._loop
        text = f"The autograd graph has {nodes:,} nodes, held by {holder}."
        cure = (
            f"If that is a mistake, store {'tensors' if holder == 'the loss' else 'it'} detached."
        )
        gain = nodes - self._recent[0][1]
        steadily = (
            self._has_grown(_GROWTH_SAMPLES) and gain >= _GROWTH_NODES and holder != "the loss"
        )
        large = options.warn_at is not None and nodes >= options.warn_at
        if options.warn and not self._warned and (large or steadily):
            self._warned = True
            loop.record.warn(f"{text} {'It keeps growing. ' if self._has_grown(3) else ''}{cure}")
        if self._limit is None or nodes < self._limit or not self._has_grown(3):
            return
        if options.on_limit == "detach" and holder != "the loss":
            detach_held(self._model)
            self._recent.clear()
        elif not loop.control.retraining:
            self._limit = 2 * nodes
            reason = f"{text} It keeps growing."
            loop.record.note("alarm", "guard", reason=reason)
            # A pause that nobody sees makes wait() raise, but with a folder it would wait for ever.
            if loop.can_pause() or (self._has_waiter and not loop.record.attachable):
                loop.control.pause()
            more = 'or pass memory=tw.MemoryWatch(on_limit="detach").'
            loop.record.notice = Notice("alarm", f"{reason} {cure.removesuffix('.')}, {more}")

    def _next_gap(self, nodes: int) -> int:
        """Steps to the next sample: ever more, but few while the graph grows towards a limit."""
        self._gap = min(2 * self._gap, _LONGEST_GAP) if len(self._recent) > 2 else 1
        if not self._has_grown(2):
            return self._gap
        (then, before), (now, _) = self._recent[-2], self._recent[-1]
        limits = [each for each in (self._options.warn_at, self._limit) if each and each > nodes]
        steps_to = [math.ceil((each - nodes) * (now - then) / (nodes - before)) for each in limits]
        return min(self._gap, _GAP_WHILE_GROWING, *steps_to)


def _with_sample(gauge: Gauge, value: int) -> Gauge:
    return Gauge(gauge.samples + 1, gauge.total + value, max(gauge.peak, value), value)
