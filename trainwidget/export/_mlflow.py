"""MLflow's tracking store."""

import os
import re
from pathlib import Path
from typing import Any

from ._exporter import Exporter, require
from ._following import Batch, Sink

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class MLflow(Exporter):
    """Logs to ``experiment`` at ``tracking_uri``, by default the one that MLflow is set to.

    The config becomes params, and each intervention a tag. MLflow's active run is left alone.
    Signs that MLflow refuses in a name become underscores. When its client retries a server, it
    draws from Python's ``random``, unless ``MLFLOW_HTTP_REQUEST_BACKOFF_JITTER`` is 0.
    """

    def __init__(
        self, tracking_uri: str | os.PathLike[str] | None = None, *, experiment: str = "trainwidget"
    ) -> None:
        require("mlflow", "mlflow")
        import mlflow

        if isinstance(tracking_uri, os.PathLike):
            tracking_uri = Path(tracking_uri).absolute().as_uri()
        self._uri, self._experiment = tracking_uri or mlflow.get_tracking_uri(), experiment

    def sink(self, name: str, config: dict[str, Any]) -> Sink:
        from mlflow import MlflowClient

        client = MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        return _TrackedRun(client, client.create_run(experiment, run_name=name).info.run_id, config)


class _TrackedRun:
    def __init__(self, client: Any, run_id: str, config: dict[str, Any]) -> None:
        self._client, self._id, self._closed = client, run_id, False
        self._params = {_key(name): str(value) for name, value in config.items()}

    def write(self, batch: Batch) -> None:
        from mlflow.entities import Metric, Param, RunTag

        if self._closed:
            self._client.update_run(self._id, status="RUNNING")
            self._closed = False
        self._client.log_batch(
            self._id,
            metrics=[
                Metric(_key(name), value, int(batch.time * 1000), step)
                for step, values in batch.points.items()
                for name, value in values.items()
            ],
            params=[Param(name, value) for name, value in self._params.items()],
            tags=[RunTag(f"events.{n:04}", f"step {at}: {text}") for n, at, text in batch.events],
            synchronous=True,
        )
        self._params = {}

    def close(self, state: str, branch: str) -> None:
        self._client.set_tag(self._id, "branch", branch)
        self._client.set_terminated(self._id, _STATUS[state])
        self._closed = True


def _key(name: str) -> str:
    parts = (re.sub(r"[^\w. -]|^\.", "_", part) or "_" for part in name[:240].split("/"))
    return "/".join(parts)
