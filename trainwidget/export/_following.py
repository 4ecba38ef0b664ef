"""Follows a record by cursor, on a thread of its own. Each branch is a run in the tracker."""

import atexit
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..core import branches, live
from ..core.facts import Branch
from ..core.history import History, Series
from ..core.journal import Event
from ..core.present.legible import legible
from ..core.present.masking import masked
from ..core.present.table import flat
from ..core.present.text import event_text
from ..core.record import Record

BATCH_POINTS = 1000
BATCH_EVENTS = 50
TICK_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 15.0
EXIT_SECONDS = 30.0  # without any progress
# The trackers' clients hold the GIL, so their time is taken from the training.
SHARE_OF_TIME = 0.03


@dataclass(frozen=True)
class Batch:
    """Points and events for one request. After a failure the very same batch is sent again."""

    points: dict[int, dict[str, float]]  # by step, ascending
    events: list[tuple[int, int, str]]  # its place in the journal, its step and its words
    time: float


class Sink(Protocol):
    """A run in a tracker. It can be written to again after ``close``."""

    def write(self, batch: Batch) -> None: ...

    def close(self, state: str, branch: str) -> None: ...


@dataclass
class _Export:
    """How far a branch has been sent."""

    sink: Sink | None = None
    steps: dict[str, int] = field(default_factory=dict)
    events: int = 0
    unsent: Batch | None = None
    is_open: bool = False

    def next_batch(self, curves: dict[str, Series], journal: list[Event]) -> Batch | None:
        fresh = {}
        for name, series in curves.items():
            start = np.searchsorted(series.steps, np.int32(self.steps.get(name, -1)), "right")
            if start < len(series):
                stop = start + BATCH_POINTS
                fresh[name] = series.steps[start:stop], series.values[start:stop]
        points: dict[int, dict[str, float]] = {}
        if fresh:
            all_steps = np.sort(np.concatenate([steps for steps, _ in fresh.values()]))
            last = all_steps[:BATCH_POINTS][-1]
            for name, (steps, values) in fresh.items():
                due = steps <= last
                for step, value in zip(steps[due].tolist(), values[due].tolist(), strict=True):
                    points.setdefault(step, {})[legible(name)] = value
                    self.steps[name] = step
        listed = enumerate(journal[self.events : self.events + BATCH_EVENTS], self.events)
        events = [(place, each["step"], legible(event_text(each))) for place, each in listed]
        self.events += len(events)
        return Batch(dict(sorted(points.items())), events, time.time()) if fresh or events else None


class _RunState(NamedTuple):
    """What there is to send, as of one moment."""

    current: tuple[int, History, list[Event]] | None  # None during a rewind
    others: tuple[Branch, ...]
    outcome: str | None  # once the run has ended


class Follower:
    """Sends one run to one tracker. It holds on to ``keep``, so that a reader goes on reading."""

    def __init__(
        self,
        record: Record,
        tracker: str,
        make_sink: Callable[[str, dict[str, Any]], Sink],
        *,
        keep: object = None,
        past_branches: bool = True,
    ) -> None:
        self._record, self._tracker, self._make_sink, self._keep = record, tracker, make_sink, keep
        self._skipped = set() if past_branches else {each.number for each in record.branches}
        self._exports: dict[int, _Export] = {}
        self._changed = threading.Condition()
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None
        self._batches, self._failing, self._warned, self._refused = 0, False, False, False
        self._is_closing = False  # only the closing of the ended run is left
        self._read_record()

    def follow(self) -> None:
        self._record.subscribe(self._on_announcement)
        self._on_announcement()

    def end(self, state: str) -> None:
        """Send the rest, and close the run with the ``state`` in which it is about to end."""
        self._read_record(state)
        self._start()

    def catch_up(self) -> None:
        for _ in self._send_all():
            pass

    def wait(self, deadline: float) -> None:
        """Give a tracker that works a moment to take the run's end."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._thread is None or self._failing, deadline - time.monotonic()
            )
            behind = self._thread is not None and not self._is_closing
        if behind:
            self._warn(f"{self._tracker} is behind the run. It catches up in the background.")

    def _on_announcement(self) -> None:
        if threading.current_thread() is not self._thread:
            self._read_record()
            self._start()

    def _read_record(self, outcome: str | None = None) -> None:
        """Call it on the loop's thread, since a fork changes the record in several steps."""
        record = self._record
        if outcome is None and record.ended:
            outcome = record.state
        settled = record.retraining is None or outcome is not None
        current = (record.branch_number, record.history, record.events) if settled else None
        self._seen = _RunState(current, record.branches, outcome)

    def _start(self) -> None:
        with self._changed:
            if self._seen.outcome:
                self._hurry.set()
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="trainwidget-export", daemon=True)
                with suppress(RuntimeError):  # none can start while the interpreter exits
                    thread.start()
                    self._thread = thread

    def _work(self) -> None:
        _sending.add(self)
        delay = TICK_SECONDS
        while True:
            seen, began = self._seen, time.thread_time()
            try:
                for _ in () if self._refused else self._send_all():
                    if self._record.state == "running" and not self._seen.outcome:
                        self._hurry.wait((time.thread_time() - began) / SHARE_OF_TIME)
                    began = time.thread_time()
            except Exception as error:
                if _is_refusal(error):
                    self._refused, self._warned = True, False
                    self._warn(f"{self._tracker} refused the run, and gets no more: {error!r}")
                    continue
                delay = min(2 * delay, LONGEST_RETRY_SECONDS) if self._failing else TICK_SECONDS
                self._warn(
                    f"{self._tracker} could not be written to: {error!r}. Training goes on, and "
                    "all that it missed is sent once it answers."
                )
                with self._changed:
                    self._failing = True
                    self._changed.notify_all()
            else:
                delay = TICK_SECONDS
                with self._changed:
                    self._failing = False
                    if seen is self._seen and seen.outcome:
                        _sending.discard(self)
                        self._thread = None
                        self._hurry.clear()
                        self._changed.notify_all()
                        return
            self._hurry.wait(delay)
            self._hurry.clear()

    def _send_all(self) -> Iterator[None]:
        """Send what is new on every branch, and yield after each batch."""
        current, others, outcome = self._seen
        self._is_closing = False
        for each in others:
            wanted = each.number in self._exports or each.number not in self._skipped
            if wanted and each.whole is not None and each.journal is not None:
                yield from self._send_branch(each.number, each.whole, each.journal)
                self._close(each.number, "stopped", each.name)
        if current and not any(each.whole is current[1] for each in others):
            yield from self._send_branch(*current)
            if outcome:
                self._is_closing = True
                self._close(current[0], outcome, branches.name_of(current[2], ()))

    def _send_branch(self, number: int, history: History, journal: list[Event]) -> Iterator[None]:
        export, record = self._exports.setdefault(number, _Export()), self._record
        # Copies, or a live run would be chased one step at a time.
        curves, events = dict(history), journal[:]
        while curves and (batch := export.unsent or export.next_batch(curves, events)):
            export.unsent = batch
            if export.sink is None:
                name = f"{record.name} branch {number}" if number else record.name
                export.sink = self._make_sink(legible(name), legible(flat(record.config)))
            export.is_open = True
            export.sink.write(batch)
            export.unsent, self._failing = None, False
            self._batches += 1
            if self._batches == 1:  # a client's own exit handler must come after ours
                atexit.unregister(_finish_all)
                atexit.register(_finish_all)
            yield

    def _close(self, number: int, state: str, branch: str) -> None:
        export = self._exports[number]
        if export.sink and export.is_open:
            export.sink.close(state, legible(branch))
            export.is_open = False

    def _warn(self, text: str) -> None:
        # Not a notice on the dashboard, where it could take the place of an alarm.
        if not self._warned:
            self._warned, text = True, masked(text)  # an error may quote the tracker's URL
            self._record.output.write(text + "\n")
            with suppress(Warning):
                warnings.warn(text, RuntimeWarning, stacklevel=2)

    def finish(self) -> None:
        """Try once more as the process exits, for as long as that makes progress."""
        with self._changed:
            self._failing, before = False, -1
            self.end(self._record.state if self._record.ended else "stopped")
            while self._thread and not self._failing and self._batches != before:
                before = self._batches
                self._changed.wait_for(lambda: not self._thread or self._failing, EXIT_SECONDS)
            if self._thread:
                self._warned = False
                self._warn(
                    f"{self._tracker} did not get all of {self._record.name!r}. A run that has a "
                    "folder can be sent again: tw.open_run(folder, export=...)."
                )


def _is_refusal(error: Exception) -> bool:
    """Whether the same request would fail again. MLflow has a code for that, and W&B a class."""
    kind = getattr(error, "error_code", type(error).__name__)
    return kind in ("INVALID_PARAMETER_VALUE", "PERMISSION_DENIED", "UsageError", "TypeError")


_sending: set[Follower] = set()


@atexit.register
def _finish_all() -> None:
    if _sending:
        live.stop_all()
    for follower in list(_sending):
        follower.finish()
