"""Sending a run to an outside tracker, for ``export=``.

- No step appears twice. A tracker cannot take steps back, so each branch is a run of its own there,
  whole from step 1: ``wide``, then ``wide branch 1`` after an undo. A resumed run, and a run that
  is sent again, are new runs there too.
- Training does not wait. A tracker that is down or slow costs one warning, and catches up in the
  background. The run's end waits up to 5 s for one that works, and the process's exit for as long
  as it makes progress.
- A point's time in the tracker is when it was sent.
"""

from ._mlflow import MLflow
from ._tensorboard import TensorBoard
from ._wandb import WandB

__all__ = ["MLflow", "TensorBoard", "WandB"]
