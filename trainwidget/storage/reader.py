"""Following a run through its folder, from any process: a record, and a link for commands."""

import os
import threading
import time
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.commands import Command, CommandError
from ..core.control.pacing import is_harmless_after_end
from ..core.facts import Notice
from ..core.record import Record
from . import files, locks, log, pictures, requests, status
from .files import Folder, FolderError
from .status import Status

_POLL_SECONDS = 0.05
_AWAITING_SECONDS = 0.01  # between two polls, while a command awaits its answer
_ASK_FOR_VIEWS_SECONDS = 1.0
# A job counts as dead after so long with unreadable files, with no heartbeat and no lock, or with
# no heartbeat though it holds its lock.
_UNREADABLE_SECONDS, _SILENT_SECONDS, _STALLED_SECONDS = 1.5, 5.0, 60.0

_RESUME = 'Start it again with if_exists="resume".'
_STALLED = Notice("warning", "The job is not answering. It is stalled, or its disk is full.")


class Reader:
    """Mirrors a folder's run in ``record``, and is the ``Link`` that sends commands to it.

    Its thread ends when the run does, or when nobody holds the reader.
    """

    def __init__(self, folder: Folder, *, record: Record | None = None) -> None:
        self.path, self.record = files.path_of(folder), record or Record()
        self.writer = ""
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._status: Status | None = None
        self._beat_at = self._probed_at = self._watched_at = 0.0
        self._given_up = False
        self._may_steer = False
        self._outbox: deque[tuple[Command, Future[Any]]] = deque()
        self._pending: dict[str, tuple[Command, Future[Any]]] = {}
        self._last_sent = 0
        self.follow()

    def follow(self) -> None:
        """Read the folder as it is now, and go on reading for as long as a job writes to it."""
        with self._lock:
            self._check_job()
            if self._is_alive() and self._thread is None:
                self._thread = threading.Thread(
                    target=_follow,
                    args=(weakref.ref(self), self._wake),
                    name="trainwidget-reader",
                    daemon=True,
                )
                self._thread.start()

    def give_up(self, text: str) -> None:
        """Show the job as failed, unless it has ended in good order."""
        with self._lock:
            with suppress(FolderError, OSError):
                self._read()
            if self._is_alive():
                self._fail(text)

    # The link.

    def submit(self, command: Command) -> Future[Any]:
        future: Future[Any] = Future()
        self._outbox.append((command, future))
        self._wake.set()
        if self._thread is None:
            with self._lock:
                with suppress(FolderError, OSError):
                    self.follow()  # a new job may have taken the folder
                self._send()
        return future

    def can_block(self) -> bool:
        return threading.current_thread() is not self._thread

    def hold(self) -> AbstractContextManager[None]:
        raise CommandError("The model is in another process. Pause the run, and load its weights.")

    # Reading.

    def _is_alive(self) -> bool:
        return self._status is not None and self._status.open and not self._given_up

    def tick(self) -> float | None:
        """Read and send once. Return how long to sleep, or None once the job has ended."""
        with self._lock:
            try:
                self._check_job()
            except (FolderError, OSError) as error:
                # A new writer may be between two files. Only trouble that lasts is damage.
                if time.monotonic() - self._beat_at > _UNREADABLE_SECONDS and self._is_alive():
                    self._fail(f"The run cannot be followed. {error}")
            if not self._is_alive():
                self._thread = None
            self._send()
            if self._thread is None:
                return None
            self._ask_for_views()
            return _AWAITING_SECONDS if self._pending else _POLL_SECONDS

    def _ask_for_views(self) -> None:
        """Tell the job that a page is visible, since it draws its views only then."""
        now = time.monotonic()
        if self.record.watched and now - self._watched_at > _ASK_FOR_VIEWS_SECONDS:
            self._watched_at = now
            with suppress(OSError):  # it is there already, or this reader may not write
                (self.path / files.COMMANDS / files.WATCHING).touch(exist_ok=False)

    def _check_job(self) -> None:
        """Read the folder, and show a job that has no heartbeat as stalled or dead."""
        self._read()
        now = time.monotonic()
        silence = now - self._beat_at
        if not self._is_alive() or silence < _SILENT_SECONDS or now - self._probed_at < 0.5:
            return
        self._probed_at = now
        locked = self._may_steer and locks.is_locked(self.path)
        if self._read():
            return
        if not locked or silence > _STALLED_SECONDS:
            self._fail(f"The job has died: no sign of life for {silence:.0f} s. {_RESUME}")
        elif self.record.notice is not _STALLED:
            self.record.notice = _STALLED
            self.record.announce()

    def _read(self) -> bool:
        """Bring the record up to date. True if the status had a new heartbeat."""
        seen, now, record = self._status, status.read(self.path), self.record
        if seen and (seen.writer, seen.beat) == (now.writer, now.beat):
            return False
        same = seen if seen and seen.writer == now.writer else None  # the last one of this job
        # If we have shown the job as stalled or dead, all of its own status must come back.
        overwritten = self._given_up or record.notice is _STALLED
        changes = now.changes_since(self.path, None if overwritten else same)
        before = same.fields if same else {}
        pictures.read(self.path, record, now.fields.get("pictures"), before.get("pictures"))
        if not same or now.fields.get("system") != before.get("system"):
            record.system = status.read_system(self.path)
        answers: log.Answers = {}
        if same:
            answers = log.read(self.path, record, same.mark, now.mark)
        else:
            record.go_on_from(log.read_up_to(self.path, now.mark))
            self._may_steer = os.access(self.path / files.COMMANDS, os.W_OK | os.X_OK)
        self._beat_at = time.monotonic() - (0.0 if seen else now.silence)
        self._status, self.writer, self._given_up = now, now.writer, False
        text, written = now.output
        if (fresh := written - (same.output[1] if same else 0)) > 0:
            record.output.write(text[-fresh:])
        state = changes.pop("state", record.state)
        record.error = changes.pop("error", record.error)
        vars(record).update(changes | {"commands": self._commands(now)})
        record.set_state(state)
        if overwritten or not same or (same.mark, same.fields) != (now.mark, now.fields):
            record.announce()
        for name, answer in answers.items():
            if name in self._pending:
                requests.resolve(self._pending.pop(name)[1], answer)
        if not same or not now.open:
            self._drop_pending()
        return True

    def _commands(self, now: Status) -> dict[str, str | None]:
        offered = now.fields.get("commands", {}) if self._may_steer else {}
        over = None if self._is_alive() else self._why_ended(now.fields["state"])
        return {k: over or why for k, why in offered.items() if k not in requests.LOCAL_ONLY}

    def _why_ended(self, state: str) -> str:
        if self._given_up:
            return f"The job is gone. {_RESUME}"
        return f'The run has {state}. To go on with it, start it with if_exists="resume".'

    def _fail(self, text: str) -> None:
        assert self._status is not None
        record, self._given_up = self.record, True
        record.error, record.error_text = RuntimeError(text), text
        record.activity, record.notice, record.speed, record.lr_ahead = "", None, 0.0, ()
        record.commands = self._commands(self._status)
        record.set_state("failed")
        record.announce()
        self._drop_pending()

    # Sending.

    def _send(self) -> None:
        while self._outbox:
            sent, future = self._outbox.popleft()
            if not self._is_alive():
                self._answer_after_end(sent, future, self._why_ended(self.record.state))
                continue
            try:
                self._pending[self._write_command(sent)] = sent, future
            except CommandError as refusal:
                future.set_exception(refusal)

    def _write_command(self, sent: Command) -> str:
        requests.check_sendable(sent)
        if not self._may_steer:
            raise CommandError(
                f"This is only a view: steering needs write access to {self.path / files.COMMANDS}."
            )
        # The job takes the files in the order of their names.
        self._last_sent = max(time.time_ns(), self._last_sent + 1)
        name = f"{self._last_sent:020}-{sent.id}"
        source = sent.source if sent.source in requests.SOURCES else "code"
        try:
            requests.write(self._file_of(name), replace(sent, source=source), self.writer)
        except OSError as error:
            raise CommandError(f"The command could not be written: {error}") from None
        return name

    def _file_of(self, name: str) -> Path:
        return self.path / files.COMMANDS / (name + requests.SUFFIX)

    def _drop_pending(self) -> None:
        pending, self._pending = self._pending, {}
        for name, (sent, future) in pending.items():
            with suppress(OSError):
                self._file_of(name).unlink()
            if self._given_up:
                future.set_exception(CommandError(self.record.error_text))
            else:
                self._answer_after_end(sent, future, f"The job ended before it took {sent.kind}.")

    def _answer_after_end(self, sent: Command, future: Future[Any], reason: str) -> None:
        if self.record.ended and is_harmless_after_end(sent.kind, self.record):
            future.set_result(None)
        else:
            future.set_exception(CommandError(reason))


def _follow(reference: weakref.ref[Reader], wake: threading.Event) -> None:
    while (reader := reference()) and (delay := reader.tick()) is not None:
        # A command that was sent and forgotten is still seen through.
        if not reader._pending:  # noqa: SLF001
            del reader
        wake.wait(delay)
        wake.clear()
