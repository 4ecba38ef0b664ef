"""The dashboard for Hugging Face: ``Trainer(..., callbacks=[tw.transformers.Watch()])``."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .adapters.framework import FrameworkWatch, series_of
from .adapters.loop import LoopInfo, WatchedLoop
from .adapters.transformers.exit_watcher import ExitWatcher
from .core import checks
from .core.facts import Notice, Progress

try:
    from transformers import (
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
except ModuleNotFoundError as error:
    error.msg += (
        '. trainwidget.transformers needs the extra "transformers": '
        "pip install transformers accelerate"
    )
    raise

__all__ = ["Watch"]

_COUNT = "num_items_in_batch"
_KEY = "trainwidget"
_NOT_METRICS = ("epoch", "step", "learning_rate", "num_input_tokens_seen", "total_flos")
_TIMINGS = ("runtime", "_per_second", "_time")
_LEFT = (
    "trainer.train() was left by an error or an interrupt. Its traceback is where it was called."
)
_SPARSE = (
    "The Trainer computes the loss outside the model, and reports it only every {:,} steps. "
    "For a curve and a prompt alarm, set logging_steps=1."
)


class Watch(FrameworkWatch, TrainerCallback):
    """Shows and steers each ``train``. The options are ``tw.watch``'s; ``run`` is the run."""

    _epoch_is_over = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        begun = Progress(state.global_step, int(state.epoch or 0))
        kept = _saved_with(state).get(_KEY, {})
        by_epochs = args.max_steps <= 0 and state.num_train_epochs > begun.epoch
        info = LoopInfo(
            begun=begun,
            bookmark=kept["bookmark"] if kept.get("global_step") == state.global_step else None,
            epochs=state.num_train_epochs - begun.epoch if by_epochs else None,
            steps=max(state.max_steps - begun.step, 0),
            data=getattr(parts["train_dataloader"], "base_dataloader", parts["train_dataloader"]),
            state=checks.several(getattr(parts["optimizer"], "scaler", None)),
            batches_a_step=args.gradient_accumulation_steps,
        )
        self._state, self._epoch_is_over, frame = state, False, _training_frame()
        self._losses: list[Tensor] = []  # of this step's batches, each with its share
        if self._loop and self._exit_watcher.watches(frame):  # auto_find_batch_size tries again
            self._loop.batches_a_step = info.batches_a_step
            self._loop.tracker.try_again(info.epochs, info.steps)
            return
        loop = self._assemble(parts["optimizer"], parts["model"], info, args.world_size)
        seldom = args.logging_strategy == "steps" and state.logging_steps > 1
        self._sparse = Notice("info", _SPARSE.format(state.logging_steps)) if seldom else None
        self._hears_loss = False
        hear = torch.compiler.disable(partial(self._hear, loop))  # type: ignore[no-untyped-call]
        loop.until_the_end(parts["model"].register_forward_hook(hear, with_kwargs=True))
        # No event says that train() has raised.
        self._exit_watcher: ExitWatcher = ExitWatcher(
            frame, lambda: self._close(RuntimeError(_LEFT))
        )
        self._guarded(loop.open)
        self._boundary(control)

    def _hear(
        self, loop: WatchedLoop, model: nn.Module, _: Any, inputs: dict[str, Any], output: Any
    ) -> None:
        """The Trainer reports its loss only now and then, and hides one that is not finite."""
        if not (model.training and torch.is_grad_enabled()):
            return
        loop.saw({name: each for name, each in inputs.items() if name != _COUNT})
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if isinstance(loss, Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach().float().reshape(()))
            self._is_share = _COUNT in inputs  # the model has divided it over the whole step

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if self._loop and not self._loop.control.ending:
            self._epoch_is_over = False
            self._loop.tracker.begin_epoch()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if loop := self._loop:
            # It serves only if another callback has called off the log that we waited for.
            self._boundary(control)
            loop.notice_stop()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        losses, self._losses = self._losses, []
        if losses and self._loop:
            self._hears_loss, loss = True, torch.stack(losses).sum()
            self._log({"train/loss": loss if self._is_share else loss / len(losses)})
        elif self._loop and self._sparse:
            self._loop.record.notice, self._sparse = self._sparse, None
        # A pause is to show this step's other figures, which are logged next.
        if not control.should_log:
            self._boundary(control)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        logs: Mapping[str, Any] = parts.get("logs") or {}
        is_closing_summary = {"train_loss", "train_runtime"} <= logs.keys()
        if self._loop and not is_closing_summary:
            logs = {n: v for n, v in logs.items() if not (n == "loss" and self._hears_loss)}
            self._log({_series(name): value for name, value in logs.items() if _is_metric(name)})
            if not (self._epoch_is_over and control.should_evaluate):
                self._boundary(control)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if not self._epoch_is_over:
            self._boundary(control)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._boundary(control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # The epoch's row waits for its log and its evaluation.
        self._epoch_is_over = True
        if not (control.should_log or control.should_evaluate):
            self._boundary(control)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self._exit_watcher.dismiss()
        self._close()

    def _boundary(self, control: TrainerControl) -> None:
        if loop := self._loop:
            ended, self._epoch_is_over = self._epoch_is_over, False
            if not self._guarded(loop.end_epoch if ended else loop.boundary):
                control.should_training_stop = True
            if bookmark := self._bookmark():
                kept = {"global_step": self._state.global_step, "bookmark": bookmark}
                _saved_with(self._state)[_KEY] = kept

    def _guarded(self, call: Callable[[], bool | None]) -> bool | None:
        try:
            return call()
        except BaseException as error:
            self._exit_watcher.dismiss()
            self._close(error)
            raise


def _saved_with(state: Any) -> Any:
    """A dict that the Trainer writes into each checkpoint, and reads back at a resume."""
    return state.stateful_callbacks


def _training_frame() -> FrameType:
    """The call that lasts as long as the training, with its retries."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = [frame for frame in frames if frame.f_globals.get("__name__") == Trainer.__module__]
    return next((frame for frame in own if frame.f_code.co_name == "train"), own[0])


def _is_metric(name: str) -> bool:
    return name not in _NOT_METRICS and not name.endswith(_TIMINGS)


def _series(name: str) -> str:
    return series_of("valid" if name.startswith("eval_") else "train", name)
