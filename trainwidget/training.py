"""The trainer: how to take a step, and the two ways to begin a run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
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
from .features.launch import launch
from .features.options import Folder, IfExists, Knobs, MemoryWatch, Replay, Snapshots
from .forward.objective import Forward, Loss
from .torchutil.optimizers import Optimizers, by_rate_name
from .trainer.access import Access
from .trainer.callback import Callback, checked_callback
from .trainer.fit_config import BATCH_SIZE, FitConfig
from .trainer.metrics.meter import named_metrics
from .trainer.misplaced import check_pairing, names_misplaced, with_options_of
from .trainer.schedule.phase import Mode, Phase, Plateau
from .trainer.schedule.schedulers import SchedulerLike
from .trainer.trainer_config import TrainerConfig, average_of, device_of


class Trainer:
    """Trains ``model`` in a background thread, with the same numbers as a plain loop.

    ``loss(output, target)`` may be left out if the model or ``forward(model, batch)`` returns its
    own. ``metrics`` holds names, functions of ``(output, target)`` and torchmetrics objects.
    ``accumulate`` batches make one step. ``device`` is where the model is, unless given or "auto".

    ``step(model, batch)`` makes the update itself, with one optimizer or a list or dict of them,
    and returns a loss or a mapping of numbers. "train/loss" is the entry "loss", or else their sum.
    The rate and the schedules are the first optimizer's; each other has a knob, "lr/<name>".

    ``ema`` is the decay of a moving average of the weights, as torch's ``AveragedModel`` takes it.
    Validation, ``predict``, views and the best weights use it. The model keeps the trained ones.

    From the same random state, a run ends with the same weights as a loop that only trains, bit for
    bit on the CPU. Validation, pauses, ``hold``, ``predict``, ``evaluate``, snapshots and rate
    sweeps leave no trace, even where a forward pass changes buffers, attributes or weights (of the
    weights, the smallest 32 MB are put back; a write to others warns if torch can see it). Cells
    and other runs take turns with it at the global random generators.

    However a run ends, it puts back ``requires_grad``, the module modes, and the rates and momentum
    that it changed. The weights and the optimizer's state carry on, so a second ``fit`` continues
    the training. Starting a run on a model stops that model's earlier run.

    The optimizer may hold only a part of the model. If it also holds parameters that are in neither
    the model nor the loss, as after a layer was replaced, ``start`` warns and names what will not
    train. An optimizer with ``train()`` and ``eval()``, such as a schedule-free one, is switched
    for you: validation, ``predict``, the best weights and the ended run have its evaluation
    weights.
    """

    @names_misplaced
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        loss: Loss | None = None,
        *,
        metrics: Any = (),
        accumulate: int = 1,
        clip_norm: float | None = None,
        precision: Literal["bf16", "fp16"] | None = None,
        device: str | torch.device | None = None,
        forward: Forward | None = None,
        valid_forward: Forward | None = None,
        step: Forward | None = None,
        ema: float | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        optimizers = by_rate_name(optimizer)
        self._config = TrainerConfig(
            model=model,
            optimizer=optimizers.pop("lr"),
            loss=loss,
            metrics=named_metrics(() if metrics is None else metrics),
            accumulate=accumulate,
            clip_norm=clip_norm,
            precision=precision,
            device=device_of(device),
            forward=forward,
            valid_forward=valid_forward,
            step=step,
            further=optimizers,
            average=average_of(ema),
        )
        self._callbacks = [checked_callback(each) for each in checks.several(callbacks)]
        self._run: Run | None = None

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        return self._config.model

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer that the rate control steers."""
        return self._config.optimizer

    @property
    def run(self) -> Run | None:
        """The latest run."""
        return self._run

    def add_callback(self, callback: Callback) -> None:
        """Add a callback, also to a run that is under way."""
        self._callbacks.append(checked_callback(callback))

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
        max_time: float | timedelta | None = None,
        notify: Callable[[str], object] | None = None,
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
        """Train, and return the run once it has ended. The controls stay live while the cell waits.

        Args:
            train: An ``(X, y)`` pair, a Dataset, a DataLoader or an iterable of batches.
            valid: Validation data in the same forms, or a mapping of several sets by name.
            epochs: How long to train. One of ``epochs``, ``steps`` and ``phases`` is required.
            steps: How long to train, in optimizer updates.
            phases: A list of ``tw.Phase``, each with its own length, rate and schedule.
            scheduler: "cosine", "one_cycle", a ``tw.Schedule`` or a torch scheduler. With
                ``phases``, give this and the next two to a phase.
            warmup: The steps, or the fraction of them, over which the rate rises.
            until: A ``tw.Plateau``, to stop early.
            batch_size: For data that is not batched yet. One that has no effect warns.
            shuffle: Whether such data is shuffled at each epoch.
            collate_fn: Makes a batch of a list of samples, as in a DataLoader. With it a list
                holds samples, and ``evaluate``, ``predict`` and views use it too.
            seed: Seeds torch, NumPy, ``random`` and the shuffle. Without it, the shuffle follows
                torch's global random state.
            validate_every: Such as ``tw.Every(steps=100)``. A run that finishes is validated at
                its last step too; ``stop()`` does not wait for that.
            log_every: A ``tw.Every`` for a line of metrics in the run's output.
            monitor: The metric that says what is best, across all phases. Without validation
                data the default is each epoch's "train/loss".
            monitor_mode: "min" or "max", for a metric whose name does not tell.
            restore_best: Load the best weights however the run ends, with whatever else the
                optimizer trains. It warns if the monitored value was never finite.
            paused: Start paused, at step 0.
            show: False is silent, and a ``tw.Display`` shapes the dashboard.
            name: The run's name in charts and comparisons.
            folder: Keep the curves, the journal and checkpoints there.
            if_exists: If the folder holds a run: "error", "resume", or "new" for a folder beside
                it.
            checkpoint_every: A ``tw.Every``. By default the gap grows to about five minutes.
            max_time: Seconds or a ``timedelta`` from this start, with the pauses. The run then
                stops between two steps, and with ``folder`` a resume goes on from there.
            notify: Called off the training thread with one line of text, when the run finishes,
                fails, stops at ``max_time`` or pauses itself. Its errors never reach the run.
            replay: Interventions to repeat: ``run.events``, or ``[tw.at(210).set_lr(3e-4)]``.
            rescue: Recover unattended from a loss that explodes or is not finite. A number says
                how often it may go back; True is 5.
            views: Live pictures of the model: from ``tw.views``, or functions of ``(axes,
                model)``.
            knobs: Values to turn by hand: ``tw.Knob`` objects, "weight_decay", "momentum",
                "dropout" and "batch_size".
            config: Your settings, kept for ``tw.compare``: a dict, a dataclass or a Namespace.
            export: Trackers to send the run to, from ``tw.export``.
            processes: 1 trains in a process of its own, and more train with DDP.
            snapshots: A ``tw.Snapshots``, for how often and in how much memory undo keeps its
                state.
            memory: A ``tw.MemoryWatch``, for the limits on a graph that leaks.
        """
        return self._launch("fit", FitConfig.among(locals())).wait()

    @names_misplaced
    @with_options_of(fit)
    def start(self, **options: Any) -> Run:
        """Show the dashboard, begin to train, and return the run at once. The options are
        ``fit``'s.
        """
        return self._launch("start", FitConfig.among(options))

    def _launch(self, method: str, fit: FitConfig) -> Run:
        config, callbacks = self._config, self._callbacks
        has_forward = config.forward is not None or config.step is not None
        check_pairing(method, fit.train, fit.valid, has_forward=has_forward)
        config.check_job(validates=fit.valid is not None, processes=fit.processes)
        fit = replace(fit, has_callbacks=bool(callbacks))
        host, waits = hosts.make_host(), method == "fit"
        if fit.processes:
            from .distributed.processes.launching import launch_processes  # it is slow to import

            return launch_processes(config, fit, callbacks, self._keep_run, host, will_wait=waits)
        loop = loop_for(config, fit, callbacks, host)
        parts = loop.record, loop.control, loop.host, Access(loop, loop.hold)
        run = launch(
            loop, loop.capabilities(), fit, lambda: self._keep_run(*parts), will_wait=waits
        )
        loop.start()
        return run

    def _keep_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        # Before the thread starts, so that an interrupt at any later moment finds it.
        self._run = self._make_run(record, link, host, access)
        return self._run

    def _make_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        return Run(record, link, host, access)
