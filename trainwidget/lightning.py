"""The dashboard for Lightning: ``Trainer(callbacks=[tw.lightning.Watch()])``."""

import math
from typing import Any

from torch import Tensor

from .adapters.framework import FrameworkWatch, series_of
from .adapters.loop import LoopInfo
from .core import checks
from .core.facts import Progress

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ModuleNotFoundError as error:
    error.msg += '. trainwidget.lightning needs the extra "lightning": pip install lightning'
    raise

__all__ = ["Watch"]


class Watch(FrameworkWatch, Callback):
    """Shows and steers each ``fit``. The options are those of ``tw.watch``; ``run`` is the run.

    - What the module passes to ``self.log`` is charted, as ``train/`` or ``valid/`` by the loop
      that logged it. ``train_loss`` and ``val_loss`` share the chart ``loss``. If no training loss
      is logged by step, the one that ``training_step`` returns is used.
    - In an epoch's row, a value logged by step is the plain mean over its batches.
    - Stop sets ``trainer.should_stop``, so Lightning validates, saves and ends as in early
      stopping. It overrides ``min_epochs`` and ``min_steps``.
    - Rates and knobs that you set are kept in the framework's checkpoints, and a resume goes on
      with them. With ``folder=`` and ``if_exists="resume"`` the curves go on at the checkpoint's
      step, and what had come after it becomes a branch.
    """

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """The rates and knobs that were set by hand, which Lightning keeps in its checkpoints."""
        return self._bookmark()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = state_dict

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._seen: dict[str, Tensor] = {}
        self._fresh(trainer, "valid")  # the sanity check's
        self._stepwise: set[str] = set()
        self._logs_loss = False
        self._minima = trainer.min_epochs, trainer.min_steps
        # Lightning counts a step for each optimizer.
        begun = Progress(trainer.global_step // len(trainer.optimizers), trainer.current_epoch)
        epochs, steps = trainer.max_epochs or -1, trainer.estimated_stepping_batches
        known = 0 < steps < math.inf
        info = LoopInfo(
            begun=begun,
            bookmark=self._loaded,
            epochs=epochs - begun.epoch if epochs > begun.epoch else None,
            steps=max(int(steps) - begun.step, 0) if known else None,
            data=trainer.train_dataloader,
            valid=trainer.val_dataloaders,
            state=checks.several(getattr(trainer.precision_plugin, "scaler", None)),
            batches_a_step=trainer.accumulate_grad_batches,
        )
        self._assemble(trainer.optimizers, module, info, trainer.world_size).open()
        self._boundary(trainer)

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log_epoch(trainer)  # the module's own end of an epoch comes after ours
            self._loop.tracker.begin_epoch()

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._loop:
            self._loop.saw(batch)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._loop:
            values = self._fresh(trainer, "train")
            self._logs_loss |= "train/loss" in values
            if not self._logs_loss and isinstance(outputs, dict) and "loss" in outputs:
                # Lightning has divided it among the accumulated batches.
                values["train/loss"] = outputs["loss"] * trainer.accumulate_grad_batches
            self._stepwise.update(values)
            self._log(values)
            self._boundary(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._boundary(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log(self._fresh(trainer, "valid"))

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log_epoch(trainer)
            self._loop.end_epoch()
            self._boundary(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._loop:
            self._log_epoch(trainer)
            self._end(trainer)

    def on_exception(
        self, trainer: Trainer, module: LightningModule, exception: BaseException
    ) -> None:
        if self._loop:
            self._end(trainer, exception)

    def _boundary(self, trainer: Trainer) -> None:
        if self._loop and not self._loop.boundary():
            # Lightning would train on until its minimum length.
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def _end(self, trainer: Trainer, error: BaseException | None = None) -> None:
        trainer.fit_loop.min_epochs, trainer.fit_loop.epoch_loop.min_steps = self._minima
        self._close(error)

    def _log_epoch(self, trainer: Trainer) -> None:
        values = self._fresh(trainer, "train")
        self._log({name: value for name, value in values.items() if name not in self._stepwise})

    def _fresh(self, trainer: Trainer, split: str) -> dict[str, Tensor]:
        """What was logged since the last look.

        Lightning keeps the latest value under every name, whichever loop logged it. A new value
        is told by its memory, which cannot be an old one's while we hold on to that.
        """
        metrics, fresh = trainer.callback_metrics, {}
        for name, value in metrics.items():
            old = self._seen.get(name)
            if old is value or not isinstance(value, Tensor):
                continue
            self._seen[name] = value
            if (old is None or old.data_ptr() != value.data_ptr()) and not _is_twin(name, metrics):
                fresh[series_of(split, name)] = value
        return fresh


def _is_twin(name: str, metrics: dict[str, Tensor]) -> bool:
    """A value that is logged by step and by epoch is also there without the ending."""
    base, _, ending = name.rpartition("_")
    return ending in ("step", "epoch") and base in metrics
