"""Sending a run to an outside tracker, for ``export=``."""

from ._mlflow import MLflow
from ._tensorboard import TensorBoard
from ._wandb import WandB

__all__ = ["MLflow", "TensorBoard", "WandB"]
