"""What the three calls share: their options, optimizer and schedule, and the call to Trainer."""

import difflib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from ..core import checks
from ..core.commands import Link
from ..core.control import turns
from ..core.display import display_of
from ..core.host import Host
from ..core.record import Record
from ..core.run import ModelAccess, Run
from ..data.schema import DataSchema
from ..forward.objective import Loss
from ..trainer.metrics.meter import named_metrics
from ..trainer.schedule.phase import Plateau
from ..trainer.trainer_config import device_of
from ..training import Trainer
from .scaling import Scale

R = TypeVar("R", bound=Run)
Pair = tuple[Tensor, Tensor]
EPOCHS = 25
_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")


class TaskRun(Run):
    """A run that converts between the user's data and the model's tensors, with ``coding``."""

    def __init__(self, coding: Any, valid: Any, *parts: Any) -> None:
        super().__init__(*parts)
        self._coding, self._valid = coding, valid

    def _output(self, inputs: Tensor) -> Tensor:
        output: Tensor = Run.predict(self, inputs)
        return output


@dataclass(frozen=True, kw_only=True)
class Task(Generic[R]):
    """The user's problem as a model, a loss and tensors."""

    model: nn.Module
    loss: Loss
    train: Pair
    valid: Pair | None
    schema: DataSchema
    coding: Any  # converts the user's data to tensors and back. It is stored for tw.load
    report: str = ""  # how the data was read
    make_run: Callable[[Record, Link, Host, ModelAccess], R]
    metrics: Mapping[str, Any] = field(default_factory=dict)
    stop_by: str = "loss"  # the metric that patience watches
    baselines: Mapping[str, float] = field(default_factory=dict)  # lines in the chart of mae


class _TaskTrainer(Trainer):
    def __init__(self, task: Task[Any], optimizer: torch.optim.Optimizer, **options: Any) -> None:
        super().__init__(task.model, optimizer, **options)
        self._config = replace(self._config, schema=task.schema)
        self._task = task

    def _make_run(self, record: Record, link: Link, host: Host, access: ModelAccess) -> Run:
        run: Run = self._task.make_run(record, link, host, access)
        return run


def _keywords(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}


@dataclass(frozen=True)
class Recipe:
    """The checked keywords of a call."""

    epochs: int | None
    lr: float
    weight_decay: float
    clip_norm: float | None
    patience: int | None
    device: str | torch.device | None
    seed: int | None
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        checks.amount("lr", self.lr)
        checks.amount("weight_decay", self.weight_decay)
        if self.seed is not None:
            checks.whole("seed", self.seed, least=0)
        known = {"loss", *_keywords(Trainer.__init__), *_keywords(Trainer.fit)}
        for name in sorted(self.options.keys() - known):
            near = difflib.get_close_matches(name, [*known, *vars(self), "valid"], 1)
            cure = f"Did you mean {near[0]}?" if near else "Give a keyword of Trainer or of fit."
            raise TypeError(f"{name} is not an option. {cure}")
        for name in ("phases", "until"):
            if self.patience is not None and self.options.get(name) is not None:
                raise ValueError(f"patience cannot go with {name}. Use until=tw.Plateau(...).")

    def dtype_for(self, *scales: Scale) -> torch.dtype:
        """The small model's type: float64 if the data needs it and the device has it."""
        device = device_of(self.device)
        can_double = not self.options.get("precision") and (device is None or device.type != "mps")
        needs_double = any(each.needs_double for each in scales)
        return torch.float64 if can_double and needs_double else torch.get_default_dtype()

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seed the initialisation of weights. Without a seed, the global generator is used."""
        with turns.holding(), torch.random.fork_rng(devices=[], enabled=self.seed is not None):
            if self.seed is not None:
                torch.default_generator.manual_seed(int(self.seed))
            yield

    def restores_best(self, task: Task[Any]) -> bool:
        return bool(self.options.get("restore_best", task.valid is not None))

    def fit(self, task: Task[R]) -> R:
        known = {"loss", *_keywords(Trainer.__init__)}
        for_trainer: dict[str, Any] = {"loss": task.loss, "clip_norm": self.clip_norm}
        for_fit = {**self._plan(task), "restore_best": self.restores_best(task)}
        for name, value in self.options.items():
            (for_trainer if name in known else for_fit)[name] = value
        for_trainer["metrics"] = {**task.metrics, **named_metrics(for_trainer.get("metrics") or ())}
        trainer = _TaskTrainer(task, self._optimizer(task.model), device=self.device, **for_trainer)
        show = self.options.get("show", True)
        if show and task.report:
            print(task.report)
        if show and task.baselines:
            given = display_of(show).reference
            levels = {"mae": {**task.baselines, **given.get("mae", {})}}
            levels |= {chart: dict(lines) for chart, lines in given.items() if chart != "mae"}
            for_fit["show"] = replace(display_of(show), reference=levels)
        return cast(R, trainer.fit(task.train, task.valid, seed=self.seed, **for_fit))

    def _optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        parameters, device = list(model.parameters()), device_of(self.device)
        fused = all(
            each.is_floating_point() and (device or each.device).type in _FUSED_DEVICES
            for each in parameters
        )
        lr, decay = float(self.lr), float(self.weight_decay)
        return torch.optim.AdamW(parameters, lr, weight_decay=decay, fused=fused or None)

    def _plan(self, task: Task[Any]) -> dict[str, Any]:
        if self.options.get("phases") is not None:
            return {"epochs": self.epochs}
        has_length = self.epochs is not None or self.options.get("steps") is not None
        plan = {"epochs": self.epochs if has_length else EPOCHS, "scheduler": "one_cycle"}
        if self.patience is None:
            return plan
        if task.valid is None:
            raise ValueError("patience needs validation data. Leave valid out, or give a pair.")
        metric = self.options.get("monitor", f"valid/{task.stop_by}")
        margin = 1e-3 if str(metric).endswith("accuracy") else 1e-4
        until = Plateau(metric, self.patience, margin, mode=self.options.get("monitor_mode"))
        return {**plan, "monitor": metric, "until": until}
