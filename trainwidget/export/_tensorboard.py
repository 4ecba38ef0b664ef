"""TensorBoard's event files."""

import io
import itertools
import os
import re
import time
from pathlib import Path
from typing import Any

from ._exporter import Exporter, require
from ._following import Batch, Sink


class TensorBoard(Exporter):
    """Writes event files to a new folder under ``logdir`` for each run and each branch.

    The config and the interventions are on the Text tab.
    """

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        if not isinstance(logdir, str | os.PathLike) or "://" in str(logdir):
            raise TypeError(f'logdir={logdir!r} is not a local folder. Give one, such as "logs".')
        require("tensorboard.summary.writer.record_writer", "tensorboard")
        self._logdir = Path(os.path.abspath(os.path.expanduser(logdir)))

    def sink(self, name: str, config: dict[str, Any]) -> Sink:
        self._logdir.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w .,=+()-]", "_", name)[:60].strip(". ") or "run"
        for number in itertools.count(1):
            folder = self._logdir / (name if number == 1 else f"{name} ({number})")
            try:
                folder.mkdir()
                break
            except FileExistsError:
                continue
        return _EventFile(folder, config)


class _EventFile:
    """Written directly: TensorBoard's writer has a thread, whose errors could not be retried."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._file = folder / f"events.out.tfevents.{time.time():.0f}.trainwidget"
        self._config, self._length = config, 0

    def write(self, batch: Batch) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        events = []
        if not self._length:
            events.append(Event(wall_time=batch.time, file_version="brain.Event:2"))
            lines = [f"{name}: {value}" for name, value in self._config.items()]
            events.append(_text("config", "\n".join(lines), 0, batch.time))
        for step, values in batch.points.items():
            events.append(event := Event(wall_time=batch.time, step=step))
            for name, value in values.items():
                event.summary.value.add(tag=name, simple_value=value)
        # TensorBoard keeps one text a step for each tag, and only ten steps of it.
        events += [
            _text(f"events/{n:04}", text, step, batch.time) for n, step, text in batch.events
        ]
        self._append(events)

    def close(self, state: str, branch: str) -> None:
        pass

    def _append(self, events: list[Any]) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = RecordWriter(data := io.BytesIO())
        for event in events:
            records.write(event.SerializeToString())
        with self._file.open("r+b" if self._length else "wb") as stream:
            stream.seek(self._length)  # over what a failed write has left
            stream.write(data.getvalue())
        self._length += data.tell()


def _text(tag: str, text: str, step: int, wall_time: float) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.text.summary_v2 import text_pb

    # Indented, it is a block of code to Markdown, and so stays text.
    block = "\n".join(f"    {line}" for line in text.splitlines())
    return Event(wall_time=wall_time, step=step, summary=text_pb(tag, block))
