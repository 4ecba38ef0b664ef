"""A run in a script or a terminal: a tqdm bar, with the run's log lines above it."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from ..core.history import epoch_count, epochs_since
from ..core.present import text
from ..core.record import Record
from ..core.run import Run, record_of
from .base import PlottingHost, planned_steps


class ScriptHost(PlottingHost):
    def __init__(self) -> None:
        # At a prompt, somebody can type resume().
        self.attended = hasattr(sys, "ps1") or bool(sys.flags.interactive)
        self._bar: Bar | None = None

    def adopt(self, run: Run, *, show: bool, owned: bool = True) -> None:
        if show:
            self._bar = Bar(record_of(run))
            record_of(run).subscribe(self._bar.refresh)

    @contextmanager
    def waiting(self) -> Iterator[Callable[[], float]]:
        try:
            yield lambda: 0.1
        finally:
            if self._bar is not None:  # so that the script's next line comes after the bar's last
                self._bar.refresh()


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # tqdm's monitor is a thread that would outlive the run.
    return type("tqdm", (tqdm,), {"monitor_interval": 0})


class Bar:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._lock = threading.Lock()
        self._tqdm: Any = None
        self._printed, self._epochs_seen = record.output.written, epoch_count(record.history)
        self._state = record.state

    def refresh(self) -> None:
        # A closed pipe or terminal is no reason to end the training.
        with self._lock, suppress(OSError, ValueError):
            if self._tqdm is None and not self._record.ended:
                self._tqdm = self._open()
            self._print_lines()
            if self._tqdm is not None:
                self._advance()

    def _open(self) -> Any:
        return _bar_class()(
            desc=self._record.progress.phase,
            total=planned_steps(self._record),
            initial=self._record.progress.step,
            unit="step",
            miniters=0,
            mininterval=0.1 if sys.stderr is not None and sys.stderr.isatty() else 10,
            dynamic_ncols=True,
            disable=sys.stderr is None,
        )

    def _print_lines(self) -> None:
        lines, self._printed = self._record.output.since(self._printed)
        history = self._record.history
        rows = epochs_since(history, self._epochs_seen)
        # After a rewind there are fewer epochs than were seen.
        self._epochs_seen = min(self._epochs_seen + len(rows), epoch_count(history))
        if not self._record.logs_itself:
            lines += "".join(text.epoch_line(row) + "\n" for row in rows)
        if lines and sys.stderr is not None:
            _bar_class().write(lines.removesuffix("\n"), file=sys.stderr)

    def _advance(self) -> None:
        record, bar = self._record, self._tqdm
        state = record.state
        bar.total = planned_steps(record)
        bar.set_description_str(record.progress.phase, refresh=False)
        bar.set_postfix_str(self._status(), refresh=False)
        bar.update(record.progress.step - bar.n)
        if state not in ("running", "paused"):
            bar.close()
            self._tqdm = None
        elif state != self._state:
            bar.refresh()
        self._state = state

    def _status(self) -> str:
        record = self._record
        parts = [] if record.state in ("running", "finished") else [str(record.state)]
        if "train/loss" in record.history and len(losses := record.history["train/loss"]):
            parts.append(f"loss {losses.values[-1]:.4g}")
        return ", ".join([*parts, f"lr {text.rate_text(record.lr)}"])
