"""The trainer: how to take a step, and the two ways to begin a run."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Literal, ParamSpec

import torch
from torch import nn

from . import hosts
from .core.commands import Link
from .core.host import Host
from .core.record import Record
from .core.run import ModelAccess, Run
from .engine.assembly import launch
from .engine.callback import Callback, checked_callback
from .engine.fit_config import FitConfig
from .engine.metrics.meter import named_metrics
from .engine.misplaced import check_keywords, check_pairing
from .engine.trainer_config import TrainerConfig, device_of
from .forward.objective import Forward, Loss

P = ParamSpec("P")


def _takes(
    make_job: Callable[P, FitConfig],
) -> Callable[[Callable[["Trainer", FitConfig], Run]], Callable[Concatenate["Trainer", P], Run]]:
    """Give a method the arguments of ``Job``, so that ``start`` and ``fit`` list them once."""

    def decorate(method: Callable[["Trainer", FitConfig], Run]) -> Any:
        own, _ = inspect.signature(method).parameters.values()
        options = inspect.signature(make_job).parameters.values()
        signature = inspect.Signature([own, *options], return_annotation=Run)

        @functools.wraps(method)
        def call(self: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> Run:
            name = method.__name__
            check_keywords(kwargs, (name, make_job), ("tw.Trainer(...)", Trainer))
            if len(args) > 2:
                raise TypeError(
                    f"{name} takes only train and valid by position. Pair the data and name the "
                    f"rest: {name}((X, y), (X_valid, y_valid), epochs=10)."
                )
            signature.bind(self, *args, **kwargs)  # so that an error does not speak of Job
            fit = make_job(*args, **kwargs)
            check_pairing(name, fit.train, fit.valid, has_forward=self._config.forward is not None)
            return method(self, fit)

        vars(call)["__signature__"] = signature
        return call

    return decorate


def _names_misplaced(init: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(init)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        check_keywords(kwargs, ("Trainer", init), ("fit or start", FitConfig))
        init(*args, **kwargs)

    return call


class Trainer:
    """Trains ``model`` in a background thread, with the same numbers as a plain loop.

    ``loss(output, target)`` may be left out if the model or ``forward(model, batch)`` returns its
    own. ``metrics`` holds names, functions of ``(output, target)`` and torchmetrics objects.
    ``accumulate`` batches make one step. ``device`` is where the model is, unless given or "auto".
    """

    @_names_misplaced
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
        given = callbacks if isinstance(callbacks, Iterable) else [callbacks]
        self._callbacks = [checked_callback(each) for each in given]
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

    @_takes(FitConfig)
    def start(self, fit: FitConfig) -> Run:
        """Show the dashboard, begin to train, and return the run at once.

        ``train`` and ``valid`` are each a DataLoader, a Dataset, an ``(X, y)`` pair or an
        iterable of batches. One of ``epochs`` and ``phases`` is required.
        """
        return self._launch(fit, will_wait=False)

    @_takes(FitConfig)
    def fit(self, fit: FitConfig) -> Run:
        """``start(...).wait()``. The controls stay live while the cell waits."""
        return self._launch(fit, will_wait=True).wait()

    def _launch(self, fit: FitConfig, *, will_wait: bool) -> Run:
        starter: Callable[..., Run] = launch
        if fit.processes:
            from .distributed.processes.launching import launch_processes as starter
        return starter(
            self._config,
            fit,
            self._callbacks,
            self._keep_run,
            hosts.make_host(),
            will_wait=will_wait,
        )

    def _keep_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        # Before the thread starts, so that an interrupt at any later moment finds it.
        self._run = self._make_run(record, link, host, access)
        return self._run

    def _make_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        return Run(record, link, host, access)
