"""A run in marimo, which draws no ipywidgets and so no dashboard: one of its progress bars."""

import html
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.commands import command
from ..core.history import epochs_since
from ..core.present import text
from ..core.record import Record
from ..core.run import Run, record_of, send
from .base import PlottingHost, planned_steps

REFRESH_SECONDS = 0.2


def in_marimo() -> bool:
    return "marimo" in sys.modules and bool(sys.modules["marimo"].running_in_notebook())


class MarimoHost(PlottingHost):
    """Updates the bar from a ``marimo.Thread``.

    No other thread can write to a cell that has ended, or learn that it is being run again.
    """

    _record: Record
    _follower: Any

    def __init__(self) -> None:
        self._hurry = threading.Event()

    def adopt(self, run: Run, *, show: bool, owned: bool = True) -> None:
        marimo, self._record = sys.modules["marimo"], record_of(run)
        bar = marimo.status.progress_bar(
            total=100, show_rate=False, show_eta=False, disabled=not show
        ).progress
        self._follower = marimo.Thread(
            target=self._follow, args=(run, bar if show else None, owned), daemon=True
        )
        self._follower.start()
        self._record.subscribe(self._settle)

    @contextmanager
    def waiting(self) -> Iterator[Callable[[], float]]:
        try:
            yield lambda: 0.1
        finally:
            self._settle()

    def _settle(self) -> None:
        """Wait for an ended run's last update, which would otherwise replace the cell's value."""
        if self._record.ended:
            self._hurry.set()
            self._follower.join()

    def _follow(self, run: Run, bar: Any, owned: bool) -> None:
        shown = None
        while not self._follower.should_exit:
            ended = self._record.ended
            if bar is not None and (now := _described(self._record)) != shown:
                percent, title, subtitle = shown = now
                bar.update(percent - bar.current, title=title, subtitle=subtitle)
            if ended or (self._hurry.wait(REFRESH_SECONDS) and not self._record.ended):
                return
        if owned and not self._record.ended:  # its cell is being run again, or was deleted
            send(run, command("stop", "system"))


def _described(record: Record) -> tuple[int, str, str]:
    """The percentage, the title and the subtitle of the progress bar."""
    total = planned_steps(record)
    percent = min(100 * record.progress.step // total, 100) if total else 0
    lines = [text.epoch_line(row) for row in epochs_since(record.history, -1)]
    lines += [record.notice.text] if record.notice else []
    lines += record.error_text.strip().splitlines()[-1:]
    title = text.headline(record).capitalize()
    return percent, title, "<br>".join(map(html.escape, lines))
