"""Keeping the Trainer's checkpoints, and its best one, in step with the run's branch."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from transformers import Trainer
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from ..frameworks.driver import FrameworkDriver
from ..frameworks.fields import overridden


class Checkpoints:
    """``trial`` is the argument of ``Trainer.train``, from a search for hyperparameters."""

    def __init__(self, trainer: Trainer, trial: Any, driver: FrameworkDriver) -> None:
        self._trainer, self._trial, self._driver = trainer, trial, driver
        self._folder = trainer._get_output_dir(trial)

    def save(self, own: Callable[..., None], *given: Any, **named: Any) -> None:
        """Wraps ``_save_checkpoint``. During ``try_out`` it removes and uploads nothing."""
        trainer = self._trainer
        path = os.path.join(self._folder, f"{PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}")
        with ExitStack() as stack:
            if self._driver.loop.record.in_trial:
                stack.enter_context(overridden(trainer, _push_from_checkpoint=lambda folder: None))
                stack.enter_context(overridden(trainer.args, save_total_limit=None))
            own(*given, **named)
        self._driver.files.add(path)

    def mend(self, has_renamed: bool) -> list[str]:
        """After going back, forget a best checkpoint that is gone, and save one if none is left."""
        trainer, state = self._trainer, self._trainer.state
        if (best := state.best_model_checkpoint) and not os.path.isdir(best):
            state.best_model_checkpoint = None
        if has_renamed and state.global_step and self._driver.loop.agree(self._has_lost_all()):
            trainer._save_checkpoint(trainer.model_wrapped, self._trial)
        if not best or state.best_model_checkpoint:
            return []
        return [
            f"The Trainer has removed {best}, the best checkpoint up to this step, for one of the "
            "abandoned steps. Unless a later one is better, load_best_model_at_end has none to "
            "load. A larger save_total_limit keeps more."
        ]

    def _has_lost_all(self) -> bool:
        is_limited = bool(self._trainer.args.save_total_limit)
        return is_limited and get_last_checkpoint(self._folder) is None  # type: ignore[no-untyped-call]
