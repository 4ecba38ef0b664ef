"""Keeping a ModelCheckpoint's files and its paths in step with the run's branch."""

import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ..frameworks.saved_files import SavedFiles


def on_disk(trainer: Trainer) -> list[ModelCheckpoint]:
    """The callbacks that save to a local folder."""
    own = (each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
    return [each for each in own if "://" not in str(each.dirpath)]


class Checkpoints:
    """During a trial, what Lightning would overwrite or remove is renamed, so it can return."""

    def __init__(self, files: SavedFiles, is_in_trial: Callable[[], bool]) -> None:
        self._files, self._is_in_trial = files, is_in_trial

    def write(self, own: Callable[..., None], trainer: Trainer, *paths: str) -> None:
        """For ``_save_checkpoint`` and ``_link_checkpoint``, whose last argument is written."""
        if self._is_in_trial():
            self._files.set_aside(paths[-1])
        own(trainer, *paths)
        self._files.add(paths[-1])

    def remove(self, own: Callable[..., None], trainer: Trainer, path: str) -> None:
        if not (self._is_in_trial() and self._files.set_aside(path)):
            own(trainer, path)

    def mend(self, trainer: Trainer) -> list[str]:
        """After going back, some paths may name files that Lightning has removed since."""
        lost = []
        for each in on_disk(trainer):
            if _is_gone(best := each.best_model_path) and each.monitor:
                lost.append(
                    f"Lightning has removed {best}, the best checkpoint up to this step, for one "
                    "of the abandoned steps. best_model_path is now the best of those that are "
                    "left or saved from here on. A larger save_top_k keeps more."
                )
            _forget_removed(each)
            if not self._files.has_renamed:
                continue
            metrics = each._monitor_candidates(trainer)
            if _is_gone(best) and not each.monitor:
                each._save_topk_checkpoint(trainer, metrics)
            if _is_gone(each.last_model_path):
                each._save_last_checkpoint(trainer, metrics)
        return lost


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
