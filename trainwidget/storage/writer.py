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
from ..core.control.ending import text_of
from ..core.facts import State
from ..core.record import Record
from . import files, pictures, requests, status, system
from .files import FolderError
from .locks import FolderLock
from .log import Answers, LogWriter, Mark

_POLL_SECONDS = 0.05
_MIRROR_SECONDS = 0.09  # while only the steps go by
_BEAT_SECONDS = 0.5

_writing: set["Writer"] = set()


class Writer:
    def __init__(self, claim: FolderLock, record: Record, link: Link) -> None:
        self.claim, self.path, self.link, self._record = claim, claim.path, link, record
        self._log = LogWriter(claim.path)
        self._pictures = pictures.PictureWriter(claim.path, record)
        self._lock = threading.RLock()  # held for every write
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._unsubscribe: Callable[[], None] = lambda: None
        self._taken: set[str] = set()
        self._pending: dict[str, Future[Any]] = {}
        self._ending: State | None = None
        self._has_lived = False
        self._state = record.state
        self._beat, self._version, self._written_at = 0, -1, 0.0
        self._failing: set[str] = set()
        self._sampled_at = 0.0  # the last row of the system's figures that is written

    def go_on_from(self, mark: Mark, logged: Record | None = None) -> None:
        """The log up to ``mark`` is ``logged``, or else the record. What lies beyond is dropped."""
        self._log.go_on_from(mark, logged or self._record)
        self._pictures.take_up()

    def start(self) -> None:
        """Also after an end. It raises FolderError if another run has had the folder since."""
        with self._lock:
            self._ending, self._has_lived = None, not self._record.ended
            if self._thread is not None:
                return
            try:
                self.claim.sign()
                (self.path / files.COMMANDS).mkdir(exist_ok=True)
                if self.claim.holds_run and not self._beat:
                    # The old status counts on more of the log than the next append will leave.
                    self._write_status(status.fields_of(self._record), is_open=True)
                self._mirror()
            except BaseException:
                self.claim.release()
                raise
            self._unsubscribe = self._record.subscribe(self._notice)
            self._thread = threading.Thread(
                target=self._run, name="trainwidget-folder", daemon=True
            )
            _writing.add(self)
            self._thread.start()

    def end(self, state: State | None = None, *, now: bool = False) -> None:
        """Write the last status and free the folder: now, unless a command awaits its answer."""
        with self._lock:
            self._ending = state or (self._record.state if self._record.ended else "stopped")
            if now or not self._pending:
                self._close()

    def discard(self) -> None:
        """Take back all that was written to a folder that was vacant."""
        with self._lock:
            self._thread = None
            self._unsubscribe()
            _writing.discard(self)
            self.claim.release()
            with suppress(OSError, FolderError):
                self.claim.verify()
                for each in self.path.iterdir():
                    shutil.rmtree(each) if each.is_dir() else each.unlink()

    def flush(self) -> None:
        """Write the record now, or raise."""
        with self._lock:
            self._mirror()
            self._pictures.write()

    def mark(self) -> Mark:
        """For a checkpoint, on the loop's thread: put the log on disk, up to this moment."""
        with self._lock:
            self.claim.verify()
            self._log.append(self._record, {})
            mark = self._log.mark
            self._write_pictures()
        self._log.make_durable()  # outside the lock: a slow disk must not stop the heartbeat
        return mark

    @contextmanager
    def forgiving(self, what: str) -> Iterator[None]:
        """A write that fails warns, once until one succeeds, and the training goes on."""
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

    def _notice(self) -> None:
        state = self._record.state
        self._has_lived = self._has_lived or not self._record.ended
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
        if self._ending or (self._has_lived and record.ended):
            if all(answered):
                self._close()
                return
        else:
            with suppress(OSError, FolderError):  # the mirror says what is wrong
                self._collect()
        gap = _BEAT_SECONDS if record.version == self._version else _MIRROR_SECONDS
        if woken or any(answered) or time.monotonic() - self._written_at >= gap:
            self._try_to_mirror(is_open=True)

    def _collect(self) -> None:
        inbox = self.path / files.COMMANDS
        for name in sorted(os.listdir(inbox)):
            if name == files.WATCHING:
                self._record.watched_until = time.monotonic() + pictures.WATCH_SECONDS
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

    def _try_to_mirror(self, *, is_open: bool) -> None:
        with self.forgiving("the history"):
            self._mirror(is_open)

    def _mirror(self, is_open: bool = True) -> None:
        """An answer is taken before the record is read, so it never runs ahead of its effect."""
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
            with self.forgiving("the views and samples"):
                self._pictures.write()

    def _write_status(self, fields: dict[str, Any], is_open: bool) -> None:
        if self._beat and (rows := self._record.system) and rows[-1]["time"] != self._sampled_at:
            with suppress(OSError):  # the status says what is wrong
                system.write(self.path, rows)
                self._sampled_at = rows[-1]["time"]
        fields["pictures"], fields["system"] = self._pictures.counts, self._sampled_at
        if self._ending and not is_open:
            fields["state"] = self._ending
        self._beat += 1
        status.write(self.path, fields, self.claim.id, self._beat, self._log.mark, is_open)

    def _close(self) -> None:
        if self._thread is not None:
            self._thread = None
            self._unsubscribe()
            self._try_to_mirror(is_open=False)
            self._pending.clear()
            self._wake.set()
        self.claim.release()
        _writing.discard(self)


def writer_in(path: os.PathLike[str]) -> Writer | None:
    """The one of this process that has the folder."""
    same = (w for w in list(_writing) if os.path.realpath(w.path) == os.path.realpath(path))
    return next(same, None)


@atexit.register
def _end_all() -> None:
    if _writing:
        live.stop_all()  # their last checkpoints come first
    for writer in list(_writing):
        writer.end(now=True)
