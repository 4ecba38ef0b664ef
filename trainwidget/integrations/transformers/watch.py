"""Hugging Face's Trainer as a watched loop. It goes back inside ``get_batch_samples``.

Every private name of transformers that we use is in this folder. Checked against 4.57 and 5.27.
"""

import copy
import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl

from ...core import checks
from ...core.facts import Progress
from ...core.run import Run
from ...loop.best import Mode
from ...torchutil.tensors import to_device
from .. import refusals
from ..driver import LoopInfo
from ..frameworks.driver import FrameworkDriver, bookmark_of
from ..frameworks.watch import FrameworkWatch, series_name, split_options
from .checkpoints import Checkpoints
from .exit_watcher import ExitWatcher
from .format3 import Format3
from .reentry import empty_epochs_allowed
from .state import TransformersState

_KEY = "trainwidget"
_NOT_METRICS = ("loss", "epoch", "step", "learning_rate", "num_input_tokens_seen", "total_flos")
_TIMINGS = ("runtime", "_per_second", "_time")
_LEFT = (
    "trainer.train() was left by an error or an interrupt. Its traceback is where it was called."
)


def start(trainer: Trainer, **options: Any) -> Run:
    """Call ``trainer.train`` in the background, and return the run once it has begun.

    The options are ``Watch``'s. Any others, such as ``resume_from_checkpoint``, go to ``train``.
    """
    ours, theirs = split_options(options, trainer.callback_handler.callbacks)
    watch = Watch(**ours)

    def train() -> None:
        trainer.add_callback(watch)
        try:
            trainer.train(**theirs)
        finally:
            trainer.remove_callback(watch)
            theirs.pop("resume_from_checkpoint", None)  # a further call goes on from a snapshot

    return watch._start(train, trainer.model if trainer.model_init is None else None)


def train(trainer: Trainer, **options: Any) -> Run:
    """``start(...).wait()``. The controls stay live while the cell waits."""
    return start(trainer, **options).wait()


class Watch(FrameworkWatch, TrainerCallback):
    """Shows and steers each ``train``. The options are ``tw.watch``'s; ``run`` is the run."""

    _exit_watcher: ExitWatcher | None = None
    _epoch_is_new = False
    _trainer: Trainer
    _state: TransformersState

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        frame, loader = _training_frame(), parts["train_dataloader"]
        arguments = dict(frame.f_locals)
        trainer = arguments["self"]
        for name in ("FSDP", "DeepSpeed"):
            if getattr(trainer, f"is_{name.lower()}_enabled", False):
                raise NotImplementedError(refusals.sharded(name))
        begun = Progress(state.global_step, int(state.epoch or 0))
        kept = state.stateful_callbacks.get(_KEY, {})
        by_epochs = args.max_steps <= 0 and state.num_train_epochs > begun.epoch
        info = LoopInfo(
            begun=begun,
            bookmark=kept["bookmark"] if kept.get("global_step") == state.global_step else None,
            epochs=state.num_train_epochs - begun.epoch if by_epochs else None,
            steps=max(state.max_steps - begun.step, 0),
            data=getattr(loader, "base_dataloader", loader),
            batch_loss=partial(_batch_loss, trainer),
            valid=getattr(trainer, "eval_dataset", None),
            state=checks.several(getattr(parts["optimizer"], "scaler", None)),
            batches_a_step=args.gradient_accumulation_steps,
        )
        self._losses: list[Tensor] = []  # of this step's batches, each as its share
        is_same_call = self._exit_watcher is None or self._exit_watcher.watches(frame)
        if self._loop and is_same_call:  # it tries again, as with auto_find_batch_size
            self._loop.try_again(info)
            self._state.reentry.set_loader(loader)
            return
        ExitWatcher.check_all()
        self._trainer = trainer
        if self._is_restart():
            self._state.begin_again()
        else:
            driver = self._driver = FrameworkDriver(self._options)
            driver.framework = self._state = TransformersState(trainer, loader, arguments)
            driver.from_format3 = Format3(self._state)
            self._checkpoints = Checkpoints(trainer, arguments.get("trial"), driver)
            driver.mend_checkpoints = self._checkpoints.mend
        self._cursor, reentry = self._driver.cursor(0), self._state.reentry
        info = replace(info, roots=self._state.roots(), state=[*info.state, *self._state.listed()])
        loop = self._open(parts["optimizer"], parts["model"], info, self._monitor(args))
        loop.subject.tokenizer, reentry.randomness = parts.get("processing_class"), loop.randomness
        self._patches.callback(reentry.close)
        self._wrap(trainer, "_save_checkpoint", self._checkpoints.save)
        self._wrap(trainer, "_load_rng_state", reentry.load_rng_state)
        self._wrap(trainer, "_maybe_log_save_evaluate", reentry.maybe_log)
        self._wrap(trainer, "get_batch_samples", self._batches)
        self._wrap(trainer, "training_step", self._step)
        if not self._startup:  # no event says that train() has raised
            self._exit_watcher = ExitWatcher(frame, lambda: self._close(RuntimeError(_LEFT)))
            self._patches.callback(self._exit_watcher.dismiss)
        self._guarded(loop.open)
        control.should_training_stop |= loop.control.ending is not None

    def _monitor(self, args: Any) -> tuple[str, Mode] | None:
        if not (name := args.metric_for_best_model):
            return None
        series = self._series(name if name.startswith("eval_") else f"eval_{name}")
        return series, "max" if args.greater_is_better else "min"

    def _batches(self, fetch: Callable[..., Any], own: Any, *rest: Any, **named: Any) -> Any:
        """Wraps ``get_batch_samples``. Our cursor takes the place of its iterator, ``own``."""
        reentry, driver = self._state.reentry, self._driver
        if not reentry.is_entering:
            is_first, self._epoch_is_new = self._epoch_is_new, False
            if is_first:
                frame = getattr(own, "gi_frame", None)  # of the loader's ``__iter__``
                self._cursor.begin(frame.f_locals.get("self", own) if frame else own)
            goes_on = self._guarded(self._before_step, is_first)
            if driver.has_moved and goes_on:
                driver.has_moved = False
                reentry.go()
            elif driver.end_state:
                reentry.leave()
            if reentry.is_leaving or not goes_on:
                self._trainer.control.should_training_stop = True
                self._patches.enter_context(empty_epochs_allowed())
                return [], None
        reentry.fetched()
        return fetch(self._cursor, *rest, **named)

    def _step(self, step: Callable[..., Tensor], model: Any, inputs: Any, *rest: Any) -> Tensor:
        """Wraps ``training_step``, as the Trainer logs few losses and hides any that is NaN."""
        assert self._loop is not None
        self._loop.plugins.on_batch(dict(inputs) if isinstance(inputs, Mapping) else inputs)
        self._losses.append(loss := step(model, inputs, *rest))
        return self._state.reentry.with_carried(loss)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._loop:
            self._epoch_is_new = True
            self._loop.tracker.begin_epoch()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._loop:
            self._state.reentry.epoch_has_ended = True
        if self._is_out_of_time():  # the epoch is not over: judge nothing, and keep the steps
            control.should_evaluate = control.should_log = False
            control.should_save = args.save_strategy in ("steps", "epoch")

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **parts: Any) -> None:
        losses, self._losses = self._losses, []
        if losses and self._loop:
            is_one_number = len(losses) == 1 and not losses[0].ndim  # a sum would cost 30 µs
            loss = losses[0] if is_one_number else torch.stack(losses).float().sum()
            self._log({"train/loss": loss})
            if bookmark := bookmark_of(self._loop):  # the Trainer saves this dict in a checkpoint
                kept = {"global_step": state.global_step, "bookmark": bookmark}
                state.stateful_callbacks[_KEY] = kept

    def on_log(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        logs: Mapping[str, Any] = parts.get("logs") or {}
        is_closing_summary = {"train_loss", "train_runtime"} <= logs.keys()
        if self._loop and not is_closing_summary:
            self._log({self._series(name): x for name, x in logs.items() if _is_metric(name)})

    def on_prediction_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._loop and not self._guarded(self._loop.boundaries.reach, "log"):
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._loop:
            self._driver.load_end_state()  # again, to be without a second closing summary
        self._training_ended()

    def _series(self, name: str) -> str:
        sets = self._trainer.eval_dataset
        for own in sorted(sets, key=len, reverse=True) if isinstance(sets, dict) else ():
            if name.startswith(prefix := f"eval_{own}_"):
                return series_name(f"valid_{own}", name.removeprefix(prefix))
        return series_name("train", name)

    def _guarded(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Call it, and end the run if it raises: the Trainer tells a callback of no error."""
        try:
            return call(*arguments)
        except BaseException as error:
            self._training_ended(error)
            raise


def _batch_loss(trainer: Trainer, batch: Any) -> Tensor:
    """What ``compute_loss`` returns, outside the loop. It logs nothing and calls no callback."""
    twin: Any = copy.copy(trainer)
    twin.log = lambda *_, **__: None
    with twin.compute_loss_context_manager():
        loss: Tensor = twin.compute_loss(twin.model.train(), to_device(batch, twin.args.device))
    return loss


def _training_frame() -> FrameType:
    """The call that lasts as long as the training, with its retries."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = [frame for frame in frames if frame.f_globals.get("__name__") == Trainer.__module__]
    return next((frame for frame in own if frame.f_code.co_name == "train"), own[0])


def _is_metric(name: str) -> bool:
    return name not in _NOT_METRICS and not name.endswith(_TIMINGS)
