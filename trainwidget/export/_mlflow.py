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

    A folder gets the database ``mlflow.db``, unless ``MLFLOW_ALLOW_FILE_STORE`` asks for files.
    The config becomes params, and each intervention a tag. MLflow's active run is left alone.
    Signs that MLflow refuses in a name become underscores.
    """

    def __init__(
        self, tracking_uri: str | os.PathLike[str] | None = None, *, experiment: str = "trainwidget"
    ) -> None:
        require("mlflow", "mlflow")
        import mlflow

        # The jitter of a retry is drawn from Python's generator, which the training shares.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        self._uri = _store_at(os.fspath(tracking_uri or mlflow.get_tracking_uri()))
        self._experiment = experiment
        if self._uri.startswith("sqlite:"):
            require("alembic", "mlflow")

    def sink(self, name: str, config: dict[str, Any]) -> Sink:
        from mlflow import MlflowClient

        client = MlflowClient(self._uri)
        found = client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else client.create_experiment(self._experiment)
        return _TrackedRun(client, client.create_run(experiment, run_name=name).info.run_id, config)


class _TrackedRun:
    def __init__(self, client: Any, run_id: str, config: dict[str, Any]) -> None:
        self._client, self._id, self._closed = client, run_id, False
        self._metrics, keys = _Keys(), _Keys()
        self._params = {keys[name]: str(value) for name, value in config.items()}

    def write(self, batch: Batch) -> None:
        from mlflow.entities import Metric, Param, RunTag

        if self._closed:
            self._client.update_run(self._id, status="RUNNING")
            self._closed = False
        self._client.log_batch(
            self._id,
            metrics=[
                Metric(self._metrics[name], value, int(batch.time * 1000), step)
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


def _store_at(uri: str) -> str:
    from mlflow.utils.file_utils import local_file_uri_to_path, path_to_local_sqlite_uri

    if re.match(r"(?!file:)[\w+-]{2,}:|databricks(-uc)?$", uri):
        return uri
    folder = Path(local_file_uri_to_path(uri) if uri.startswith("file:") else uri)
    folder = folder.expanduser().absolute()
    wants_files = os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1")
    return folder.as_uri() if wants_files else str(path_to_local_sqlite_uri(folder / "mlflow.db"))


class _Keys(dict[str, str]):
    """Each name's own key. A store of files cannot hold both "lr" and "lr/2", so that is "lr.2"."""

    def __missing__(self, name: str) -> str:
        parts = name.encode()[:240].decode(errors="ignore").split("/")
        key = "/".join(re.sub(r"[^\w. -]|^\.", "_", part) or "_" for part in parts)
        while any(f"{key}/".startswith(f"{k}/") or k.startswith(f"{key}/") for k in self.values()):
            key = key.replace("/", ".") if "/" in key else f"{key}_"
        return self.setdefault(name, key)
