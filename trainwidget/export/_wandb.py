"""Weights & Biases."""

import inspect
import uuid
from typing import Any

from ._exporter import Exporter, require
from ._following import Batch, Sink

AXIS = "step"


class WandB(Exporter):
    """Logs to Weights & Biases. ``options`` go to ``wandb.init``, such as ``mode="offline"``.

    Log in first, with ``wandb login``. Charts have ``step`` as their axis, and an intervention is
    logged as ``event``. ``wandb.run`` is left alone.
    """

    def __init__(self, project: str | None = None, **options: Any) -> None:
        require("wandb", "wandb")
        import wandb

        if ours := options.keys() & {"id", "name", "config", "reinit", "resume"}:
            raise TypeError(f"WandB sets {min(ours)} itself, from the run. Leave it out.")
        inspect.signature(wandb.init).bind(**options)
        self._options = {"project": project, **options}

    def sink(self, name: str, config: dict[str, Any]) -> Sink:
        # WANDB_RUN_ID and WANDB_RESUME are meant for the user's own run.
        own = {"name": name, "config": config, "id": uuid.uuid4().hex[:12], "resume": "allow"}
        return _TrackedRun(own | self._options)


class _TrackedRun:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._run: Any = None
        self._batch: Batch | None = None
        self._logged = 0  # rows of that batch

    def write(self, batch: Batch) -> None:
        run = self._run or self._open()
        rows: list[dict[str, Any]] = [{**values, AXIS: at} for at, values in batch.points.items()]
        rows += [{"event": text, AXIS: step} for _, step, text in batch.events]
        if batch is not self._batch:
            self._batch, self._logged = batch, 0
        for row in rows[self._logged :]:
            run.log(row)
            self._logged += 1

    def close(self, state: str, branch: str) -> None:
        self._run.summary["branch"] = branch
        self._run.finish(exit_code=int(state == "failed"))
        self._run = None

    def _open(self) -> Any:
        import wandb

        # The process's output is not this run's to take over.
        quiet: dict[str, Any] = {"settings": {"console": "off", "silent": True}}
        self._run = wandb.init(**(quiet | self._options), reinit="create_new")
        # Its own step cannot go back, and a validation may come after later steps were sent.
        self._run.define_metric("*", step_metric=AXIS)
        return self._run
