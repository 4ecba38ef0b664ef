"""A framework's checkpoints and logs on disk, which go back with the run.

A checkpoint is kept by hard links, so one that an abandoned stretch has rotated away can return.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..torchutil.tensors import InMemory

_MOST_SPARE = 4  # checkpoints that are kept after the framework, or a rewind, has removed them
_MOST_LOG_BYTES = 8 * 2**20


class _Kept:
    def __init__(self, path: Path) -> None:
        self.home = Path(tempfile.mkdtemp(prefix=".trainwidget-", dir=path.parent))
        self.drop = weakref.finalize(self, shutil.rmtree, self.home, ignore_errors=True)
        with suppress(OSError):  # not every file system has links
            _link(path, self.home / path.name)


def _link(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, copy_function=os.link)
    else:
        os.link(source, target)


def _version(path: Path) -> tuple[Path, int]:
    files = [each for each in (path, *path.rglob("*")) if each.is_file()]
    return path, max((each.stat().st_mtime_ns for each in files), default=0)


class SavedFiles:
    """``logs`` flushes the loggers, and gives their files."""

    def __init__(self, logs: Callable[[], Iterable[Path]]) -> None:
        self.checkpoints: set[Path] = set()  # that this run has written
        self._logs, self._is_closed = logs, False
        self._kept: dict[tuple[Path, int], _Kept] = {}

    def state_dict(self) -> Any:
        if self._is_closed:
            return None
        present = [_version(each) for each in self.checkpoints if each.exists()]
        self._kept |= {each: _Kept(each[0]) for each in present if each not in self._kept}
        for spare in [each for each in self._kept if each not in present][:-_MOST_SPARE]:
            self._kept.pop(spare).drop()
        small = {each: each.stat().st_size < _MOST_LOG_BYTES for each in self._logs()}
        return InMemory((present, {each: small[each] and each.read_bytes() for each in small}))

    def load_state_dict(self, state: Any) -> None:
        if state is None or self._is_closed:  # from another process; a finished run's files stay
            return
        (wanted, logs), present = state.value, self.state_dict().value[0]
        for path, _ in set(present) - set(wanted):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for version in (set(wanted) - set(present)) & self._kept.keys():
            with suppress(OSError):
                _link(self._kept[version].home / version[0].name, version[0])
        for path in {*self._logs(), *logs}:
            if path not in logs:
                path.unlink()
            elif logs[path] is not False:
                path.write_bytes(logs[path])

    def close(self) -> None:
        for each in self._kept.values():
            each.drop()
        self._kept, self._is_closed = {}, True
