"""Keeping a record in a folder, and passing the folder's commands to its loop, from a thread."""

import atexit
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from ..core import live
from ..core.commands import Link
from ..core.facts import State
from ..core.failure import text_of
from ..core.record import Record
from . import files, pictures, requests, status
from .files import FolderError
from .locks import FolderLock
from .log import Answers, LogWriter, Mark

_POLL_SECONDS = 0.05
_SYNC_SECONDS = 0.09  # while only the steps go by
_BEAT_SECONDS = 0.5
_WATCHED_SECONDS = 4.0  # for which views are drawn after a reader has asked for them

_open_writers: set["Writer"] = set()


class Writer:
    def __init__(self, claim: FolderLock, record: Record, link: Link) -> None:
        self.claim, self.path, self.link, self._record = claim, claim.path, link, record
        self._log = LogWriter(claim.path)
        self._pictures = pictures.PictureWriter(claim.path, record)
        self._lock = threading.RLock()  # held for every write
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._unsubscribe: Callable[[], None] = lambda: None
        self._taken: set[str] = set()  # the command files that have been read
        self._pending: dict[str, Future[Any]] = {}  # the commands whose answers are not written
        self._ending: State | None = None
        self._has_started = False
        self._state = record.state
        self._beat = 0  # how many statuses it has written
        self._version, self._written_at = -1, 0.0  # the record's, and the time, at the last sync
        self._failing: set[str] = set()  # what could not be written, and has been warned of
        self._system_time = 0.0  # of the last row in system.json

    def resume(self, mark: Mark, logged: Record | None = None) -> None:
        """Go on from the log up to ``mark``, which holds ``logged``, or else the record."""
        self._log.resume(mark, logged or self._record)
        self._pictures.resume()

    def start(self) -> None:
        """Begin to write, or go on after an end unless another run has had the folder since."""
        with self._lock:
            self._ending, self._has_started = None, not self._record.ended
            if self._thread is not None:
                return
            try:
                self.claim.sign()
                (self.path / files.COMMANDS).mkdir(exist_ok=True)
                if self.claim.holds_run and not self._beat:
                    # The old status counts on more of the log than the next append will leave.
                    self._write_status(status.fields_of(self._record), is_open=True)
                self._sync()
            except BaseException:
                self.claim.release()
                raise
            self._unsubscribe = self._record.subscribe(self._on_announcement)
            self._thread = threading.Thread(
                target=self._run, name="trainwidget-folder", daemon=True
            )
            _open_writers.add(self)
            self._thread.start()

    def end(self, state: State | None = None, *, now: bool = False) -> None:
        """Write the last status and free the folder: now, unless a command awaits its answer."""
        with self._lock:
            self._ending = state or (self._record.state if self._record.ended else "stopped")
            if now or not self._pending:
                self._close()

    def discard(self) -> None:
        """Stop, and delete all that was written to a folder that was vacant."""
        with self._lock:
            self._thread = None
            self._unsubscribe()
            _open_writers.discard(self)
            self.claim.release()
            with suppress(OSError, FolderError):
                self.claim.verify()
                for each in self.path.iterdir():
                    if each.is_dir():
                        shutil.rmtree(each)
                    else:
                        each.unlink()

    def flush(self) -> None:
        """Write the record now, or raise."""
        with self._lock:
            self._sync()
            self._pictures.write()

    def mark(self) -> Mark:
        """Put the log on disk up to this moment, and return its end for a checkpoint."""
        with self._lock:
            self.claim.verify()
            self._log.append(self._record, {})
            mark = self._log.mark
            self._write_pictures()
        self._log.make_durable()  # outside the lock: a slow disk must not stop the heartbeat
        return mark

    @contextmanager
    def warn_on_failure(self, what: str) -> Iterator[None]:
        """Turn an error in the block into a warning, once until ``what`` is written again."""
        try:
            yield
        except Exception as error:
            if what not in self._failing:
                self._failing.add(what)
                with suppress(Warning):
                    self._record.warn(
                        f"Could not write {what} to {self.path}: {text_of(error)}. The run is not "
                        "harmed. Make room there, or call run.save(another_folder)."
                    )
        else:
            self._failing.discard(what)

    def _on_announcement(self) -> None:
        state = self._record.state
        self._has_started = self._has_started or not self._record.ended
        if state != self._state:
            self._state = state
            self._wake.set()

    def _run(self) -> None:
        while True:
            woken = self._wake.wait(_POLL_SECONDS)
            self._wake.clear()
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                self._tick(woken)

    def _tick(self, woken: bool) -> None:
        record = self._record
        answered = [each.done() for each in self._pending.values()]
        if self._ending or (self._has_started and record.ended):
            if all(answered):
                self._close()
                return
        else:
            with suppress(OSError, FolderError):  # the next sync warns of it
                self._take_commands()
        gap = _BEAT_SECONDS if record.version == self._version else _SYNC_SECONDS
        if woken or any(answered) or time.monotonic() - self._written_at >= gap:
            self._try_to_sync(is_open=True)

    def _take_commands(self) -> None:
        inbox = self.path / files.COMMANDS
        for name in sorted(os.listdir(inbox)):
            if name == files.WATCHING:
                self._record.watched_until = time.monotonic() + _WATCHED_SECONDS
                with suppress(OSError):
                    (inbox / name).unlink()
            if not name.endswith(requests.SUFFIX):
                continue
            self.claim.verify()
            if name not in self._taken:
                self._taken.add(name)
                try:
                    future = self.link.submit(requests.read(inbox / name, self.claim.id))
                except Exception as refusal:
                    future = Future()
                    future.set_exception(refusal)
                self._pending[name.removesuffix(requests.SUFFIX)] = future
                future.add_done_callback(lambda _: self._wake.set())
            with suppress(OSError):
                (inbox / name).unlink()

    def _try_to_sync(self, *, is_open: bool) -> None:
        with self.warn_on_failure("the history"):
            self._sync(is_open)

    def _sync(self, is_open: bool = True) -> None:
        """Write the log and the status. Answers are read first, so none precedes its effect."""
        self._version, self._written_at = self._record.version, time.monotonic()
        done = {name: each for name, each in self._pending.items() if each.done()}
        answers: Answers = {name: requests.answer_of(each) for name, each in done.items()}
        fields = status.fields_of(self._record)
        self.claim.verify()
        self._log.append(self._record, answers)
        for name in done:
            del self._pending[name]
        self._write_pictures()
        self._write_status(fields, is_open)

    def _write_pictures(self) -> None:
        if self._beat:  # a folder with no status yet must stay one that a new run can take
            with self.warn_on_failure("the views and samples"):
                self._pictures.write()

    def _write_status(self, fields: dict[str, Any], is_open: bool) -> None:
        if self._beat and (rows := self._record.system) and rows[-1]["time"] != self._system_time:
            with suppress(OSError):  # the status fails too, and warns
                status.write_system(self.path, rows)
                self._system_time = rows[-1]["time"]
        fields["pictures"], fields["system"] = self._pictures.counts, self._system_time
        if self._ending and not is_open:
            fields["state"] = self._ending
        self._beat += 1
        status.write(self.path, fields, self.claim.id, self._beat, self._log.mark, is_open)

    def _close(self) -> None:
        if self._thread is not None:
            self._thread = None
            self._unsubscribe()
            self._try_to_sync(is_open=False)
            self._pending.clear()
            self._wake.set()
        self.claim.release()
        _open_writers.discard(self)


def writer_in(path: os.PathLike[str]) -> Writer | None:
    """The writer of this process that has the folder, if any."""
    same = (w for w in list(_open_writers) if os.path.realpath(w.path) == os.path.realpath(path))
    return next(same, None)


@atexit.register
def _end_all() -> None:
    if _open_writers:
        live.stop_all()  # their last checkpoints come first
    for writer in list(_open_writers):
        writer.end(now=True)
