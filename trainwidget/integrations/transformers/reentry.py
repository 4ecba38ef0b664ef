"""Taking Hugging Face's loop to another step, by entering it again as its own resume does.

The loop keeps its epoch and its step in local variables. So the call that was training waits in
``get_batch_samples`` while a second call trains on from the new place. A further move raises out
of that second call and makes another. At the end, the first call closes the training as usual.
"""

import dataclasses
import logging
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import Trainer
from transformers.trainer_utils import has_length

from ...torchutil.randomness import Randomness, RandomState
from ..frameworks.fields import overridden

# What the loop would do again on being entered, under its names in versions 4 and 5.
_ONLY_AT_THE_START = (
    "auto_find_batch_size",
    "eval_on_start",
    "gradient_checkpointing",
    "ignore_data_skip",
    "include_tokens_per_second",
    "restore_callback_states_from_checkpoint",
)


class _Moved(BaseException):
    """Leaves the second call for another."""


class _Ended(BaseException):
    """Leaves the second call before it would close the training."""


class Reentry:
    """Follows the loop from step to step. ``arguments`` are those of ``Trainer.train``."""

    randomness: Randomness  # the run's

    def __init__(self, trainer: Trainer, loader: Any, arguments: Mapping[str, Any]) -> None:
        self._trainer, self._arguments = trainer, arguments
        self._muted = ExitStack()  # what keeps callbacks from hearing of an entry or an exit
        self._is_inside = False  # the second call is running
        self.set_loader(loader)

    def set_loader(self, loader: Any) -> None:
        """The loop begins on that loader. With ``auto_find_batch_size`` it may do so again."""
        args, state = self._trainer.args, self._trainer.state
        self._loader, self._steps_per_epoch = loader, state.max_steps
        if has_length(loader):
            self._steps_per_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps) or 1
        self.epoch, self.update_step = divmod(state.global_step, self._steps_per_epoch)
        if args.ignore_data_skip:
            self.update_step = 0
        self.loss: Tensor | None = None  # summed since the last log
        self.carried_loss: Tensor | None = None  # the sum that the loop has yet to be given
        self.is_entering = self.is_leaving = self.epoch_has_ended = False
        self._first_step = state.global_step
        self._first_random: RandomState | None = None

    def begin_again(self) -> None:
        """The training had ended, and ``train`` has been called again."""
        self.loss, self.is_leaving, self.epoch_has_ended = None, False, False

    def move(self, epoch: int, update_step: int, loss: Tensor | None) -> None:
        """Set where ``go`` goes on from."""
        if self.loss is not None:
            self.loss.zero_()
        self.epoch, self.update_step, self.carried_loss = epoch, update_step, loss

    def fetched(self) -> None:
        """The loop takes the batches of its next step."""
        if self.is_entering:
            self.is_entering = False
            self._muted.close()
        self.update_step += 1

    def with_carried(self, loss: Tensor) -> Tensor:
        """The loop's sum begins at zero, so the first loss brings along what was summed before."""
        carried, self.carried_loss = self.carried_loss, None
        return loss if carried is None else carried.to(loss.device) + loss

    def go(self) -> None:
        """Train from ``epoch`` and ``update_step`` to the end, then have the first call leave."""
        if self._is_inside:
            raise _Moved
        self._is_inside = True
        try:
            with suppress(_Ended):
                while True:
                    with suppress(_Moved):
                        self._enter()
                        break
        finally:
            self._is_inside = self.is_entering = False
            self._muted.close()
        self.leave()

    def leave(self) -> None:
        """The loop is to end without ending its epoch, which has been done already."""
        self.is_leaving = self._trainer.control.should_training_stop = True
        self._muted.enter_context(self._without_events())

    def close(self) -> None:
        self._muted.close()

    def _enter(self) -> None:
        """Make the second call, as a resume from a checkpoint that holds only the step."""
        trainer, step = self._trainer, self.epoch * self._steps_per_epoch + self.update_step
        folder = self._muted.enter_context(tempfile.TemporaryDirectory(prefix="trainwidget-"))
        bare: Any = {"log_history": [], "stateful_callbacks": {}, "best_model_checkpoint": None}
        place = dataclasses.replace(trainer.state, global_step=step, **bare)
        place.save_to_json(str(Path(folder, "trainer_state.json")))
        self._muted.enter_context(self._without_setting_up())
        self.is_entering = True
        trainer._inner_training_loop(
            batch_size=trainer._train_batch_size,
            args=trainer.args,
            resume_from_checkpoint=folder,
            trial=self._arguments.get("trial"),
            ignore_keys_for_eval=self._arguments.get("ignore_keys_for_eval"),
        )

    @contextmanager
    def _without_setting_up(self) -> Iterator[None]:
        """The loop keeps its data, its schedule and its state, and no callback hears of it."""
        trainer = self._trainer
        kept = {name: x for name, x in vars(trainer).items() if type(x) in (int, float)}
        kept |= {"state": trainer.state, "get_train_dataloader": lambda: self._loader}
        skipped = dict.fromkeys(vars(trainer.args).keys() & _ONLY_AT_THE_START, False)
        with (
            self.randomness.untouched(),
            self._without_events(),
            overridden(trainer, **kept, _created_lr_scheduler=False),
            overridden(trainer.args, **skipped),
            overridden(trainer.accelerator, free_memory=lambda: None),
            overridden(trainer.model_wrapped, zero_grad=lambda: None),
        ):
            yield

    def _without_events(self) -> Any:
        handler = self._trainer.callback_handler
        return overridden(handler, call_event=lambda event, args, state, control, **_: control)

    # In the place of the Trainer's methods.

    def maybe_log(self, own: Callable[..., None], loss: Tensor, *rest: Any, **named: Any) -> None:
        """Wraps ``_maybe_log_save_evaluate``, which follows each step and each epoch."""
        if self.is_leaving:
            self._muted.close()
            if self.loss is not None:
                loss.copy_(self.loss)
            return
        if self.carried_loss is not None:
            loss += self.carried_loss.to(loss.device)
        self.loss, self.carried_loss = loss, None
        own(loss, *rest, **named)
        if self.epoch_has_ended:
            self.epoch_has_ended, self.epoch, self.update_step = False, self.epoch + 1, 0
            is_last = self.epoch >= self._trainer.state.num_train_epochs
            if self._is_inside and (is_last or self._trainer.control.should_training_stop):
                raise _Ended

    def load_rng_state(self, own: Callable[[Any], None], checkpoint: str) -> None:
        """Wraps ``_load_rng_state``, which a resume in mid-epoch calls after its first batches.

        Only the user's own resume may load the generators, and a rewind to its step repeats that.
        """
        if self.is_leaving or self.is_entering:
            return
        if self._trainer.state.global_step != self._first_step:
            return
        if self._first_random is None:
            own(self._arguments.get("resume_from_checkpoint") or None)
            self._first_random = self.randomness.capture()
        elif self._arguments.get("resume_from_checkpoint"):
            self.randomness.restore(self._first_random)


@contextmanager
def empty_epochs_allowed() -> Iterator[None]:
    """The loop complains of empty data if it is ended before an epoch's first step."""

    def is_kept(record: logging.LogRecord) -> bool:
        return "not to be a single sample" not in str(record.msg)

    (logger := logging.getLogger(Trainer.__module__)).addFilter(is_kept)
    try:
        yield
    finally:
        logger.removeFilter(is_kept)
