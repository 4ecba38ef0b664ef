"""What the Lightning and Hugging Face callbacks share."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from torch import nn

from ..core.display import Display
from ..core.run import Run
from ..plugins.options import Folder, IfExists, Knobs, Replay, RunOptions, Snapshots
from .assembly import assemble
from .handle import FrameworkRun
from .loop import LoopInfo, WatchedLoop
from .resuming import CallbackState

_SPLIT = "train|training|val|valid|validation|eval"
_SPLIT_IN_NAME = re.compile(rf"^(?:{_SPLIT})[_/](?=.)|(?<=.)[_/](?:{_SPLIT})$")


@lru_cache(maxsize=1024)
def series_of(split: str, name: str) -> str:
    """Both "val_loss" and "loss/val" become "valid/loss", on one chart with "train/loss"."""
    return f"{split}/{_SPLIT_IN_NAME.sub('', name, count=1)}"


class FrameworkWatch:
    def __init__(
        self,
        *,
        knobs: Knobs = (),
        paused: bool = False,
        show: bool | Display = True,
        name: str | None = None,
        folder: Folder | None = None,
        if_exists: IfExists = "error",
        replay: Replay | None = None,
        rescue: bool | int = False,
        snapshots: Snapshots = Snapshots(),
        views: Iterable[Any] = (),
        config: Any = None,
        export: Iterable[Any] = (),
    ) -> None:
        self._options = RunOptions.among(locals())
        self._run: Run | None = None
        self._loop: WatchedLoop | None = None  # while it trains
        self._last: WatchedLoop | None = None
        self._refused = False

    @property
    def run(self) -> Run | None:
        """The latest run. There is one as soon as training has begun."""
        return self._run

    def _assemble(
        self, optimizer: object, model: nn.Module, info: LoopInfo, processes: int
    ) -> WatchedLoop:
        if processes > 1:
            raise RuntimeError(
                f"Watch steers one process, and this trainer has {processes}: a command would "
                "reach only one of them. Train on one device, or use tw.Trainer with processes=."
            )
        options, info = self._options, replace(info, counts_steps=True)
        if bookmark := info.bookmark:  # we do not count the steps that a scaler skips
            info = replace(info, begun=replace(info.begun, step=bookmark["step"]))
        if info.begun.step and self._last and (folder := self._last.record.folder):
            options = replace(options, folder=folder, if_exists="resume")  # it is our own
        self._run, self._loop = assemble(FrameworkRun, optimizer, model, options, info, blocks=True)
        self._last = self._loop
        self._refused = False
        return self._loop

    def _bookmark(self) -> CallbackState:
        """Empty while there is nothing to go on with, so that the checkpoint has no trace of us."""
        loop = self._last
        return loop.bookmark() if loop and (loop.record.events or loop.record.folder) else {}

    def _log(self, values: Mapping[str, Any]) -> None:
        """What cannot be charted is no reason to end a training that would go on without us."""
        assert self._loop is not None
        for series, value in values.items():
            try:
                self._loop.logbook.add(self._loop.tracker.step, series, value)
            except TypeError:
                continue  # a text or a table
            except ValueError as refusal:
                if not self._refused:
                    self._refused = True
                    self._loop.record.warn(f"A metric is not charted. {refusal}")

    def _close(self, error: BaseException | None = None) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            loop.close(error)
