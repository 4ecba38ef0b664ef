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
_PATIENCE = 10.0
_LISTENING = 3.0  # seconds of silence after which a writer without a lock is dead
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_EXISTING = ("error", "resume", "new")


class FolderLock:
    def __init__(self, path: Path) -> None:
        from filelock import FileLock

        self.path = path
        self.holds_run = False  # when it was claimed
        self.id = f"{uuid.uuid4().hex}-{status.MACHINE}"
        # A soft lock would outlive a job that is killed on another machine.
        self._lock = FileLock(path / files.LOCK, thread_local=False, fallback_to_soft=False)
        self._mark: str | None = None  # the signature that was found with the lock, and then ours

    def try_lock(self) -> bool:
        try:
            self._lock.acquire(timeout=0)
        except TimeoutError:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
        if self._mark != self.id:
            self._mark = self._signature()
        return True

    def take(self) -> None:
        """Wait for a writer that is ending or dead. Refuse one that is alive."""
        began, first = time.monotonic(), None
        while True:
            pulse, waited = self._pulse(), time.monotonic() - began
            first = first or pulse
            if (pulse and first and pulse.beat != first.beat) or waited > _PATIENCE:
                raise self._refusal()
            if (not pulse or max(waited, pulse.silence) > _LISTENING) and self.try_lock():
                return
            time.sleep(0.02)

    def _pulse(self) -> status.Status | None:
        """The last word of another writer, if that has not ended."""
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
        """Leave our mark. After a release, go on only if nobody else has left theirs."""
        if self._mark == self.id:
            self.verify()
            self.take()
            self.verify()
        elif self._signature() != self._mark:  # both heard silence, and the other came first
            raise self._refusal()
        else:
            with files.replacing(self.path / files.SIGNATURE) as stream:
                stream.write(self.id.encode())
            self._mark = self.id

    def _signature(self) -> str | None:
        file = self.path / files.SIGNATURE
        return file.read_text(errors="replace") if file.exists() else None

    def verify(self) -> None:
        """A lock does not notice that its folder was deleted and made again."""
        if (signature := self._signature()) is None:
            raise FolderError("it was deleted or moved")
        if signature != self.id:
            raise FolderError("another run has taken it")

    def release(self) -> None:
        self._lock.release(force=True)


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


def is_locked(path: Path) -> bool:
    """Whether a writer is known to live, however silent it is."""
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
    """What a run leaves when it is killed before its first status does not count."""
    if not path.is_dir():
        return not path.exists()
    names = {each.name for each in path.iterdir()} - {files.LOCK, files.SIGNATURE + files.PARTIAL}
    leftovers = {files.SIGNATURE, files.LOG, files.COMMANDS, files.STATUS + files.PARTIAL}
    return not names or (files.SIGNATURE in names and names <= leftovers)
