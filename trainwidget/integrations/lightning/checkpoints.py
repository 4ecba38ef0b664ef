"""Keeping a ModelCheckpoint's files and its paths in step with the run's branch.

During a trial, what Lightning would overwrite or remove is renamed instead, so that it can return.
"""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..frameworks.driver import FrameworkDriver


def on_disk(trainer: Trainer) -> list[ModelCheckpoint]:
    """The callbacks that save to a local folder."""
    own = (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
    return [each for each in own if "://" not in str(each.dirpath)]


def write(driver: FrameworkDriver, own: Callable[..., None], trainer: Trainer, *paths: str) -> None:
    """Wraps ``_save_checkpoint`` and ``_link_checkpoint``, which write their last argument."""
    if driver.loop.record.in_trial:
        driver.files.set_aside(paths[-1])
    own(trainer, *paths)
    driver.files.add(paths[-1])


def remove(driver: FrameworkDriver, own: Callable[..., None], trainer: Trainer, path: str) -> None:
    """Wraps ``_remove_checkpoint``."""
    if not (driver.loop.record.in_trial and driver.files.set_aside(path)):
        own(trainer, path)


def mend(trainer: Trainer, has_renamed: bool) -> list[str]:
    """After going back, forget the files that Lightning has removed, and save the latest again."""
    warnings = []
    for each in on_disk(trainer):
        if _is_gone(best := each.best_model_path) and each.monitor:
            warnings.append(
                f"Lightning has removed {best}, the best checkpoint up to this step, for one "
                "of the abandoned steps. best_model_path is now the best of those that are "
                "left or saved from here on. A larger save_top_k keeps more."
            )
        _forget_removed(each)
        if has_renamed:
            metrics = each._monitor_candidates(trainer)
            if _is_gone(best) and not each.monitor:
                each._save_topk_checkpoint(trainer, metrics)
            if _is_gone(each.last_model_path):
                each._save_last_checkpoint(trainer, metrics)
    return warnings


def _is_gone(path: str) -> bool:
    return bool(path) and not os.path.exists(path)


def _forget_removed(callback: Any) -> None:
    scores = {path: x for path, x in callback.best_k_models.items() if not _is_gone(path)}
    callback.best_k_models = scores
    if _is_gone(callback.best_model_path):
        pick = min if callback.mode == "min" else max
        callback.best_model_path = pick(scores, key=scores.__getitem__, default="")
        callback.best_model_score = scores.get(callback.best_model_path)
    for name in ("kth_best_model_path", "_last_checkpoint_saved"):
        if _is_gone(getattr(callback, name)):
            setattr(callback, name, callback.best_model_path)
