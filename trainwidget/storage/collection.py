"""Runs opened from folders: one for ``open_run``, and all that a comparison names."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.host import Host
from ..core.record import Record
from ..core.run import Run, record_of
from . import files, weights
from .reader import Reader


class OpenedRun(Run):
    """A folder's run. Once that has ended, each use looks whether another job has taken it up."""

    def __init__(self, folder: files.Folder, host: Host) -> None:
        self._reader = Reader(folder)
        self._reader.record.attachable = True
        self._link, self._host, self._access = self._reader, host, None

    @property
    def _record(self) -> Record:  # type: ignore[override]
        if self._reader.record.ended:
            with suppress(files.FolderError, OSError):  # it may be between two runs
                self._reader.follow()
        return self._reader.record

    def _save_weights(self, file: Path, best: bool) -> None:
        kept = weights.in_folder(self._reader.path, self._record, self._link, best=best)
        weights.write(file, kept)


class RunCollection:
    """The runs of a comparison, by name. ``runs`` is replaced whole, so any thread may read it."""

    def __init__(self, sources: Iterable[Any], make_host: Callable[[], Host] = Host) -> None:
        self._sources, self._make_host = list(_checked(sources)), make_host
        # These three go by the folders' real paths.
        self._included: set[str] = set()
        self._opened: dict[str, Run] = {}
        self._failed_at: dict[str, int] = {}  # the time of the status that did not open
        self.runs: dict[str, Run] = {}
        self.skipped: dict[str, str] = {}  # by folder, why
        self.refresh()

    def warn(self) -> None:
        for reason in self.skipped.values():
            warnings.warn(f"Left out of the comparison: {reason}", RuntimeWarning, stacklevel=3)

    def refresh(self) -> None:
        """Take in the runs that have appeared since, and drop those whose folders have gone."""
        for key in [key for key in self._opened if not files.holds_run(key)]:
            self._included.remove(key)
            gone = self._opened.pop(key)
            self.runs = {name: run for name, run in self.runs.items() if run is not gone}
        for source in self._sources:
            if isinstance(source, Run):
                self._add(source)
        for source in self._sources:
            if isinstance(source, Path):
                for folder in _folders(source):
                    self._open(folder)

    def _add(self, run: Run, folder: Path | None = None) -> None:
        record = record_of(run)
        if run in self.runs.values():
            return
        if record.folder:
            self._included.add(os.path.realpath(record.folder))
        names = [record.name]
        if folder := folder or record.folder:
            # "run 3" says less than the folder that it was saved to.
            names = [] if re.fullmatch(r"run \d+", record.name) else names
            names += [folder.name, f"{folder.parent.name}/{folder.name}"]
        names += [f"{names[0]} ({number})" for number in range(2, len(self.runs) + 2)]
        self.runs = self.runs | {next(name for name in names if name not in self.runs): run}

    def _open(self, folder: Path) -> None:
        """A folder that was skipped is tried again once its status changes: it may be starting."""
        key, written_at = os.path.realpath(folder), _status_time(folder)
        if key in self._included or self._failed_at.get(key) == written_at:
            return
        try:
            run = OpenedRun(folder, self._make_host())
        except (files.FolderError, OSError) as error:
            self._failed_at[key] = written_at
            self.skipped = self.skipped | {str(folder): str(error)}
            return
        self._included.add(key)
        self._opened[key] = run
        self._failed_at.pop(key, None)
        self.skipped = {name: why for name, why in self.skipped.items() if name != str(folder)}
        self._add(run, folder)


def _checked(sources: Iterable[Any]) -> Iterator[Run | Path]:
    for source in sources:
        if isinstance(source, Run):
            yield source
        elif isinstance(source, str | os.PathLike):
            yield files.path_of(source)
        elif isinstance(source, Iterable) and not isinstance(source, bytes | dict):
            yield from _checked(source)
        else:
            raise TypeError(f"{source!r} cannot be compared. Give runs, or their folders.")


def _folders(path: Path) -> list[Path]:
    """The run's folder at ``path``, or else the folders inside it."""
    try:
        inside = sorted((x for x in path.iterdir() if not x.name.startswith(".")), key=_by_number)
        is_run = any(each.name in (files.STATUS, files.LOG, files.LATEST) for each in inside)
        folders = [each for each in inside if each.is_dir()]
        return folders if folders and not is_run else [path]
    except OSError:
        return [path]


def _by_number(path: Path) -> tuple[str, str]:
    """A key by which "trial-2" comes before "trial-10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name), path.name


def _status_time(folder: Path) -> int:
    try:
        return (folder / files.STATUS).stat().st_mtime_ns
    except OSError:
        return -1
