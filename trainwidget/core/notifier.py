"""``notify=``: one line of text when a run has ended by itself, or waits for someone."""

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from . import live
from .failure import text_of
from .journal import is_out_of_time
from .present import text
from .present.masking import masked
from .record import Record

# How long a message may keep wait() from returning, and the process from exiting.
WAIT_SECONDS, EXIT_SECONDS = 2.0, 15.0
_MOST_CHARACTERS = 500

_notifiers: "weakref.WeakSet[Notifier]" = weakref.WeakSet()


class Notifier:
    """It reads only the record, so it serves every loop, and a run in another process too."""

    def __init__(self, record: Record, notify: Callable[[str], object]) -> None:
        self._record, self._notify = record, notify
        self._lock = threading.Lock()
        self._told: object = None
        self._sender: threading.Thread | None = None
        self._sent_at = 0.0
        _notifiers.add(self)
        record.await_notification = self.wait
        record.subscribe(self._look)
        self._look()

    def _look(self) -> None:
        record = self._record
        with self._lock:
            now = record.state, record.progress.step
            if now == self._told:
                return
            if now[0] == "running":
                self._told = None
            elif message := message_of(record):
                self._told, self._sent_at = now, time.monotonic()
                sender = threading.Thread(
                    target=self._send, args=[message, self._sender], name="trainwidget-notify"
                )
                sender.daemon = True
                with suppress(RuntimeError):  # no thread can start while the interpreter exits
                    sender.start()
                    self._sender = sender

    def _send(self, message: str, earlier: threading.Thread | None) -> None:
        if earlier:
            earlier.join(WAIT_SECONDS)  # in order, unless that one hangs
        try:
            self._notify(message)
        except BaseException as error:
            why = masked(f"{type(error).__name__}: {text_of(error)}")
            logging.getLogger("trainwidget").warning("notify failed, with %s", why)

    def wait(self, seconds: float = WAIT_SECONDS) -> None:
        """Until the last message is delivered, or is that old."""
        self._look()  # a state is set a moment before it is announced
        if (sender := self._sender) and sender is not threading.current_thread():
            sender.join(max(self._sent_at + seconds - time.monotonic(), 0))


def message_of(record: Record) -> str:
    """Empty for a pause or a stop that somebody asked for."""
    state, notice, best = record.state, record.notice, record.best
    alarm = notice.text if notice and notice.level == "alarm" else ""
    was_asked = [event["kind"] for event in record.events[-1:]] == ["pause"]
    if state == "failed":
        more = text.error_line(record.error_text or "The cause is unknown.")
    elif state == "stopped" and is_out_of_time(record.events):
        more = f"It has reached max_time. {alarm}"
    elif state == "finished" or (state == "paused" and alarm and not was_asked):
        more = alarm
    else:
        return ""
    if best and state != "failed":
        more += f" Best {record.monitor}: {text.value_text(record.monitor, best.value)}."
    line = " ".join(masked(f"{record.name} {text.headline(record)}. {more}").split())
    return line if len(line) <= _MOST_CHARACTERS else line[: _MOST_CHARACTERS - 1] + "…"


@atexit.register
def _deliver_all() -> None:
    if _notifiers:
        live.stop_all()  # one may be ending
    for each in list(_notifiers):
        each.wait(EXIT_SECONDS)
