"""Checkpoints of several ranks: rank 0 writes, with what is each rank's own."""

from collections.abc import Sequence
from typing import Any

from ...core.control.handlers import Handler
from ...core.replay import ScheduledCommand
from ...engine.checkpoint.checkpointer import Checkpointer
from ...plugins.undo.timeline import Timeline
from .loop import SharedLoop

_OWN_STATE = ("random", "data", "recorder", "callbacks")
_FROM_THE_START = "A run on several ranks is saved from its start: give folder=."


class SharedCheckpointer(Checkpointer):
    _loop: SharedLoop

    def __init__(self, loop: SharedLoop, script: Sequence[ScheduledCommand]) -> None:
        super().__init__(loop, script, writes=loop.rank == 0)

    def attach(self, timeline: Timeline) -> None:
        loop = self._loop
        super().attach(timeline)
        loop.control.register("save", Handler(lambda command: None, lambda: _FROM_THE_START))
        if len(set(steps := loop.peers.gather(loop.record.progress.step))) > 1:
            self.abandon()
            raise ValueError(
                f"The ranks would resume from different steps, {steps}. Give a folder that all "
                "the machines share."
            )

    def _plain_state(self) -> tuple[dict[str, Any], list[str]]:
        state, left_out = super()._plain_state()
        ranks = self._loop.peers.gather({key: state[key] for key in _OWN_STATE})
        return {**state, "ranks": ranks}, left_out
