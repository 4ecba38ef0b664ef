"""The right to write to a folder. It is an operating-system lock, so it ends with its process.

Some file systems' locks hold within one machine only. There the writer's heartbeat has to do.
"""

import itertools
import os
import platform
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..core import checks
from ..core.facts import ENDED
from . import files, status
from .files import Folder, FolderError

# A killed job's loader workers share its lock, and take up to five seconds to notice.
_PATIENCE = 10.0
# Seconds. Clocks differ between machines, so only a very old heartbeat is taken at its word.
_LISTENING, _LONG_AGO = 3.0, 120.0
_EXISTING = ("error", "resume", "new")


class FolderLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.holds_run = False  # when it was claimed
        self.id = f"{uuid.uuid4().hex}-{_machine()}-{os.getpid()}-{path.stat().st_ino}"
        self.lock = _lock_of(path)
        self._signed = False

    def take(self) -> None:
        """Wait for a writer that is ending or dead. Refuse one that is alive."""
        deadline, first = time.monotonic() + _PATIENCE, _pulse(self.path)
        while not _acquired(self.lock):
            pulse = _pulse(self.path)
            if (first and pulse and pulse != first) or time.monotonic() > deadline:
                raise self._refusal()
            first = first or pulse
            time.sleep(0.02)
        try:
            self._listen()
        except BaseException:
            self.release()
            raise

    def _listen(self) -> None:
        """For a writer that the lock cannot see."""
        first, deadline = _pulse(self.path), time.monotonic() + _LISTENING
        if not first or first.writer == self.id or time.time() - first.time > _LONG_AGO:
            return
        while time.monotonic() < deadline and _may_be_writing(first.writer, self.path):
            if not (pulse := _pulse(self.path)):
                return
            if pulse != first:
                raise self._refusal()
            time.sleep(0.05)

    def _refusal(self) -> FolderError:
        return FolderError(
            f"Another run is writing to {self.path}. Look at it or stop it through "
            'tw.open_run(folder), or pass if_exists="new".'
        )

    def sign(self) -> None:
        """Leave our mark. After a release, go on only if nobody else has left theirs."""
        if self._signed:
            self.verify()
            self.take()
            self.verify()
        else:
            with files.replacing(self.path / files.SIGNATURE) as stream:
                stream.write(self.id.encode())
            self._signed = True

    def verify(self) -> None:
        """A lock does not notice that its folder was deleted and made again."""
        try:
            ours = (self.path / files.SIGNATURE).read_bytes() == self.id.encode()
        except FileNotFoundError:
            raise FolderError("it was deleted or moved") from None
        if not ours:
            raise FolderError("another run has taken it")

    def release(self) -> None:
        self.lock.release(force=True)


def check_folder(folder: Folder, if_exists: str) -> Path:
    """Refuse a folder that ``if_exists`` does not allow. Nothing is changed."""
    checks.choice("if_exists", if_exists, _EXISTING)
    path = files.path_of(folder)
    if if_exists == "new" or is_vacant(path):
        return path
    if not files.holds_run(path):
        raise FileExistsError(
            f"{path} exists and is not a run's folder. Give a new or an empty folder."
        )
    if if_exists == "error":
        raise FileExistsError(
            f'{path} holds a run already. Start with if_exists="resume" to go on with it or '
            'if_exists="new" for a numbered folder beside it, or give another folder.'
        )
    return path


def claim(folder: Folder, if_exists: str = "error") -> FolderLock:
    path = check_folder(folder, if_exists)
    if if_exists == "new":
        return _first_vacant(path)
    path.mkdir(parents=True, exist_ok=True)
    claimed = FolderLock(path)
    claimed.take()
    try:
        check_folder(path, if_exists)  # another run may have come and gone meanwhile
    except FileExistsError:
        claimed.release()
        raise
    claimed.holds_run = files.holds_run(path)
    return claimed


def is_abandoned(path: Path) -> bool | None:
    """Whether nobody holds the lock. None if this process may not try it, or it may not tell."""
    lock = _lock_of(path)
    try:
        if path.is_dir() and not _acquired(lock):
            return False
        pulse = _pulse(path)
        return None if pulse and _may_be_writing(pulse.writer, path) else True
    except OSError:
        return None
    finally:
        lock.release(force=True)


def _first_vacant(path: Path) -> FolderLock:
    for number in itertools.count(1):
        sibling = path if number == 1 else path.with_name(f"{path.name}-{number}")
        if is_vacant(sibling):
            sibling.mkdir(parents=True, exist_ok=True)
            claimed = FolderLock(sibling)
            if _acquired(claimed.lock) and is_vacant(sibling):
                break
            claimed.release()
    return claimed


def is_vacant(path: Path) -> bool:
    """What a run leaves when it is killed before its first status does not count."""
    if not path.is_dir():
        return not path.exists()
    names = {each.name for each in path.iterdir()} - {files.LOCK, files.SIGNATURE + files.PARTIAL}
    leftovers = {files.SIGNATURE, files.LOG, files.COMMANDS, files.STATUS + files.PARTIAL}
    return not names or (files.SIGNATURE in names and names <= leftovers)


def _machine() -> str:
    return f"{zlib.crc32(f'{platform.node()} {psutil.boot_time():.0f}'.encode()):08x}"


def _may_be_writing(writer: str, path: Path) -> bool:
    """False if its id shows a process of this machine that is gone, or that has another folder."""
    match writer.split("-"):
        case [_, machine, pid, folder] if machine == _machine():
            try:
                lives = psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
            except (psutil.NoSuchProcess, ValueError):
                return False
            return lives and folder == str(path.stat().st_ino)
    return True


class _Pulse(NamedTuple):
    writer: str
    beat: int
    time: float


def _pulse(path: Path) -> _Pulse | None:
    with suppress(FolderError, OSError):
        seen = status.read(path)
        if seen.fields["state"] not in ENDED:
            return _Pulse(seen.writer, seen.beat, seen.time)
    return None


def _lock_of(path: Path) -> Any:
    from filelock import FileLock

    return FileLock(path / files.LOCK, thread_local=False)


def _acquired(lock: Any) -> bool:
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        return False
    return True
