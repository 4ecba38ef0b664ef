"""The trainer: how to take a step, and the two ways to begin a run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from . import hosts
from .core import checks
from .core.commands import Link
from .core.display import Display
from .core.every import Every
from .core.host import Host
from .core.record import Record
from .core.run import ModelAccess, Run
from .distributed.ranks.loop import loop_for
from .engine.access import Access
from .engine.callback import Callback, checked_callback
from .engine.fit_config import BATCH_SIZE, FitConfig
from .engine.metrics.meter import named_metrics
from .engine.misplaced import check_pairing, names_misplaced
from .engine.schedule.phase import Mode, Phase, Plateau
from .engine.schedule.schedulers import SchedulerLike
from .engine.trainer_config import TrainerConfig, device_of
from .forward.objective import Forward, Loss
from .plugins.launch import launch
from .plugins.options import Folder, IfExists, Knobs, MemoryWatch, Replay, Snapshots


class Trainer:
    """Trains ``model`` in a background thread, with the same numbers as a plain loop.

    ``loss(output, target)`` may be left out if the model or ``forward(model, batch)`` returns its
    own. ``metrics`` holds names, functions of ``(output, target)`` and torchmetrics objects.
    ``accumulate`` batches make one step. ``device`` is where the model is, unless given or "auto".
    """

    @names_misplaced
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss: Loss | None = None,
        *,
        metrics: Any = (),
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: Literal["bf16", "fp16"] | None = None,
        device: str | torch.device | None = None,
        forward: Forward | None = None,
        valid_forward: Forward | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        self._config = TrainerConfig(
            model=model,
            optimizer=optimizer,
            loss=loss,
            metrics=named_metrics(() if metrics is None else metrics),
            accumulate=accumulate,
            clip_norm=clip_norm,
            precision=precision,
            device=device_of(device),
            forward=forward,
            valid_forward=valid_forward,
        )
        self._callbacks = [checked_callback(each) for each in checks.several(callbacks)]
        self._run: Run | None = None

    @property
    def model(self) -> nn.Module:
        return self._config.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self._config.optimizer

    @property
    def run(self) -> Run | None:
        """The latest run."""
        return self._run

    def add_callback(self, callback: Callback) -> None:
        """Add a callback, also to a run that is under way."""
        self._callbacks.append(checked_callback(callback))

    @names_misplaced
    def start(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        phases: Sequence[Phase] | None = None,
        scheduler: SchedulerLike | None = None,
        warmup: int | float | None = None,
        until: Plateau | None = None,
        batch_size: int = BATCH_SIZE,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        validate_every: Every = Every(epochs=1),
        log_every: Every | None = None,
        monitor: str = "valid/loss",
        monitor_mode: Mode | None = None,
        restore_best: bool = False,
        paused: bool = False,
        show: bool | Display = True,
        name: str | None = None,
        folder: Folder | None = None,
        if_exists: IfExists = "error",
        checkpoint_every: Every | None = None,
        replay: Replay | None = None,
        rescue: bool | int = False,
        views: Sequence[Any] = (),
        knobs: Knobs = (),
        config: Any = None,
        export: Iterable[Any] = (),
        processes: int | None = None,
        snapshots: Snapshots = Snapshots(),
        memory: MemoryWatch = MemoryWatch(),
    ) -> Run:
        """Show the dashboard, begin to train, and return the run at once.

        ``train`` and ``valid`` are each a DataLoader, a Dataset, an ``(X, y)`` pair or an
        iterable of batches. ``valid`` may be a mapping of these by name. One of ``epochs``,
        ``steps`` and ``phases`` is required. ``collate_fn`` makes a batch of a list of samples.
        """
        return self._launch("start", FitConfig.among(locals()))

    @names_misplaced
    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        phases: Sequence[Phase] | None = None,
        scheduler: SchedulerLike | None = None,
        warmup: int | float | None = None,
        until: Plateau | None = None,
        batch_size: int = BATCH_SIZE,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        validate_every: Every = Every(epochs=1),
        log_every: Every | None = None,
        monitor: str = "valid/loss",
        monitor_mode: Mode | None = None,
        restore_best: bool = False,
        paused: bool = False,
        show: bool | Display = True,
        name: str | None = None,
        folder: Folder | None = None,
        if_exists: IfExists = "error",
        checkpoint_every: Every | None = None,
        replay: Replay | None = None,
        rescue: bool | int = False,
        views: Sequence[Any] = (),
        knobs: Knobs = (),
        config: Any = None,
        export: Iterable[Any] = (),
        processes: int | None = None,
        snapshots: Snapshots = Snapshots(),
        memory: MemoryWatch = MemoryWatch(),
    ) -> Run:
        """``start(...).wait()``. The controls stay live while the cell waits."""
        return self._launch("fit", FitConfig.among(locals())).wait()

    def _launch(self, method: str, fit: FitConfig) -> Run:
        check_pairing(method, fit.train, fit.valid, has_forward=self._config.forward is not None)
        config, callbacks = self._config, self._callbacks
        fit = replace(fit, has_callbacks=bool(callbacks))
        host, waits = hosts.make_host(), method == "fit"
        if fit.processes:
            from .distributed.processes.launching import launch_processes  # it is slow to import

            return launch_processes(config, fit, callbacks, self._keep_run, host, will_wait=waits)
        loop = loop_for(config, fit, callbacks, host)
        parts = loop.record, loop.control, loop.host, Access(loop.state, loop.hold)
        run = launch(loop, fit, lambda: self._keep_run(*parts), will_wait=waits)
        loop.start()
        return run

    def _keep_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        # Before the thread starts, so that an interrupt at any later moment finds it.
        self._run = self._make_run(record, link, host, access)
        return self._run

    def _make_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        return Run(record, link, host, access)
