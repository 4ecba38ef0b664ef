"""The dashboard for Hugging Face: ``Trainer(..., callbacks=[tw.transformers.Watch()])``."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from .core.record import Notice, Progress
from .watching.framework import FrameworkWatch, series_of
from .watching.loop import Extent
from .watching.sentry import Sentry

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

_NOT_METRICS = ("epoch", "step", "learning_rate", "num_input_tokens_seen", "total_flos")
_TIMINGS = ("runtime", "_per_second", "_time")
_LEFT = (
    "trainer.train() was left by an error or an interrupt. Its traceback is where it was called."
)
_SPARSE = "The Trainer reports its loss only every {:,} steps. For a curve, set logging_steps=1."


class Watch(FrameworkWatch, TrainerCallback):
    """Shows and steers each ``train``. The options are ``tw.watch``'s; ``run`` is the run."""

    _epoch_is_over = False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        begun = Progress(state.global_step, int(state.epoch or 0))
        by_epochs = args.max_steps <= 0 and state.num_train_epochs > begun.epoch
        extent = Extent(
            begun=begun,
            epochs=state.num_train_epochs - begun.epoch if by_epochs else None,
            steps=max(state.max_steps - begun.step, 0),
            data=getattr(parts["train_dataloader"], "base_dataloader", parts["train_dataloader"]),
        )
        loop = self._assemble(parts["optimizer"], parts["model"], extent, args.world_size)
        if args.logging_strategy == "steps" and state.logging_steps > max(state.max_steps / 5, 1):
            loop.record.notice = Notice("info", _SPARSE.format(state.logging_steps))
        self._epoch_is_over = False
        # No event says that train() has raised.
        self._sentry = Sentry(_training_frame(), lambda: self._close(RuntimeError(_LEFT)))
        self._guarded(loop.open)
        self._boundary(control)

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
        # A pause is to show this step's loss, which is logged next.
        if not control.should_log:
            self._boundary(control)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        logs: Mapping[str, Any] = parts.get("logs") or {}
        is_closing_summary = {"train_loss", "train_runtime"} <= logs.keys()
        if self._loop and not is_closing_summary:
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
        self._sentry.dismiss()
        self._close()

    def _boundary(self, control: TrainerControl) -> None:
        if loop := self._loop:
            ended, self._epoch_is_over = self._epoch_is_over, False
            if not self._guarded(loop.end_epoch if ended else loop.boundary):
                control.should_training_stop = True

    def _guarded(self, call: Callable[[], bool | None]) -> bool | None:
        try:
            return call()
        except BaseException as error:
            self._sentry.dismiss()
            self._close(error)
            raise


def _training_frame() -> FrameType:
    """The call that lasts as long as the training: the nearest one in the Trainer's own file."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next(frame for frame in frames if frame.f_globals["__name__"] == Trainer.__module__)


def _is_metric(name: str) -> bool:
    return name not in _NOT_METRICS and not name.endswith(_TIMINGS)


def _series(name: str) -> str:
    return series_of("valid" if name.startswith("eval_") else "train", name)
