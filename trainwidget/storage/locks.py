"""The right to write to a folder. It is an operating-system lock, so it ends with its process.

Some file systems have no locks, or ones that hold within one machine only. There the writer's
heartbeat has to do.
"""

import errno
import itertools
import time
import uuid
from contextlib import suppress
from pathlib import Path

from ..core import checks
from ..core.facts import ENDED
from . import files, status
from .files import Folder, FolderError

# A killed job's loader workers share its lock, and take up to five seconds to notice.
_WAIT_SECONDS = 10.0
_DEAD_AFTER_SECONDS = 3.0  # of silence, from a writer that holds no lock
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_IF_EXISTS = ("error", "resume", "new")


class FolderLock:
    def __init__(self, path: Path) -> None:
        from filelock import FileLock

        self.path = path
        self.holds_run = False  # when it was claimed
        self.id = f"{uuid.uuid4().hex}-{status.MACHINE}"
        # A soft lock would outlive a job that is killed on another machine.
        self._lock = FileLock(path / files.LOCK, thread_local=False, fallback_to_soft=False)
        self._last_signature: str | None = None  # as found on locking, and ours once we sign

    def try_lock(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except TimeoutError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        if self._last_signature != self.id:
            self._last_signature = self._read_signature()
        return True

    def take(self) -> None:
        """Wait for a writer that is ending or dead. Refuse one that is alive."""
        began, first = time.monotonic(), None
        while True:
            latest, waited = self._heartbeat(), time.monotonic() - began
            first = first or latest
            if (latest and first and latest.beat != first.beat) or waited > _WAIT_SECONDS:
                raise self._refusal()
            if (
                not latest or max(waited, latest.silence) > _DEAD_AFTER_SECONDS
            ) and self.try_lock():
                return
            time.sleep(0.02)

    def _heartbeat(self) -> status.Status | None:
        """The status of another writer, unless its run has ended."""
        with suppress(FolderError, OSError):
            seen = status.read(self.path)
            if seen.fields["state"] not in ENDED and seen.writer != self.id:
                return seen
        return None

    def _refusal(self) -> FolderError:
        return FolderError(
            f"Another run is writing to {self.path}. Look at it or stop it through "
            'tw.open_run(folder), or pass if_exists="new".'
        )

    def sign(self) -> None:
        """Write our id to the folder. After a release, lock it again if the id is still ours."""
        if self._last_signature == self.id:
            self.verify()
            self.take()
            self.verify()
        elif self._read_signature() != self._last_signature:
            raise self._refusal()  # two jobs found the folder free, and the other signed first
        else:
            files.write(self.path / files.SIGNATURE, self.id.encode())
            self._last_signature = self.id

    def _read_signature(self) -> str | None:
        file = self.path / files.SIGNATURE
        return file.read_text(errors="replace") if file.exists() else None

    def verify(self) -> None:
        """Raise unless our id is there. A lock does not notice that its folder was replaced."""
        if (signature := self._read_signature()) is None:
            raise FolderError("it was deleted or moved")
        if signature != self.id:
            raise FolderError("another run has taken it")

    def release(self) -> None:
        self._lock.release(force=True)


def check_folder(folder: Folder, if_exists: str) -> Path:
    """Refuse a folder that ``if_exists`` does not allow. Nothing is changed."""
    checks.choice("if_exists", if_exists, _IF_EXISTS)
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
    """Lock the folder, or with "new" the first vacant one of its numbered siblings."""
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


def is_locked(path: Path) -> bool:
    """Whether a writer holds the lock, and so is alive even without a heartbeat."""
    probe = FolderLock(path)
    try:
        return path.is_dir() and not probe.try_lock()
    except OSError:
        return False
    finally:
        probe.release()


def _first_vacant(path: Path) -> FolderLock:
    for number in itertools.count(1):
        sibling = path if number == 1 else path.with_name(f"{path.name}-{number}")
        if is_vacant(sibling):
            sibling.mkdir(parents=True, exist_ok=True)
            claimed = FolderLock(sibling)
            if claimed.try_lock() and is_vacant(sibling):
                break
            claimed.release()
    return claimed


def is_vacant(path: Path) -> bool:
    """Whether it is missing, empty, or left by a run killed before its first status."""
    if not path.is_dir():
        return not path.exists()
    names = {each.name for each in path.iterdir()} - {files.LOCK, files.SIGNATURE + files.PARTIAL}
    leftovers = {files.SIGNATURE, files.LOG, files.COMMANDS, files.STATUS + files.PARTIAL}
    return not names or (files.SIGNATURE in names and names <= leftovers)
