"""Keeps the picture in the saved notebook current, at little cost to the training."""

import atexit
import importlib
import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack

from ..core.history import cursor
from ..core.present.text import headline
from ..core.record import Record
from ..jupyter import cells, outputs

SHARE_OF_TIME = 0.01
FIRST_AFTER_SECONDS = 10.0
# A drawing holds the interpreter, so it waits until the dashboard has shown the pause.
SETTLE_SECONDS = 0.3

Drawing = tuple[bytes, str, str]  # a PNG, the words that stand for it, and a table to go above it


class Picture:
    """Redraws some runs once they stand still, as a cell ends, and now and then while they train.

    It looks at their records on a thread of its own, from each ``wake`` until it is up to date.
    """

    def __init__(
        self, records: Collection[Record], draw: Callable[[], Drawing], *, headless: bool
    ) -> None:
        self.output = outputs.PictureOutput()
        self.cleanup = ExitStack()
        self._records, self._draw, self._headless = records, draw, headless
        self._last: Drawing | None = None
        self._drawn: object = None
        self._sent_between_cells = False
        self._due = time.monotonic() + FIRST_AFTER_SECONDS
        self._drawing = threading.Lock()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self.cleanup.callback(cells.after_each(self._as_cell_ends))
        atexit.register(self._finish)
        self.wake()

    def close(self) -> None:
        self.cleanup.close()
        atexit.unregister(self._finish)
        self._finish()

    def _finish(self) -> None:
        with self._starting:
            self._closed.set()
            thread = self._thread
        if thread is not None:
            thread.join()

    def _content(self) -> object:
        """A value that changes whenever the picture would."""
        return [
            (
                (record, record.state, record.progress, record.plan, record.best),
                (record.history, cursor(record.history), len(record.events)),
                (record.views, record.samples.kept),
            )
            for record in self._records
        ]

    def _is_moving(self) -> bool:
        return any(record.state == "running" for record in self._records)

    def follow(self, records: Collection[Record]) -> None:
        """Show these runs from now on."""
        self._records = records
        if self._content() != self._drawn:
            self.wake()

    def wake(self) -> None:
        with self._starting:
            if self._thread is None and not self._closed.is_set():
                self._thread = threading.Thread(
                    target=self._work, name="trainwidget-picture", daemon=True
                )
                self._thread.start()

    def _work(self) -> None:
        seen = self._content()
        while not self._closed.wait(SETTLE_SECONDS):
            if self._is_moving():
                if time.monotonic() >= self._due:
                    self.refresh(in_cell=False)
                continue
            before, seen = seen, self._content()
            if seen == before:
                self.refresh(in_cell=False)
                with self._starting:
                    if self._content() == self._drawn:
                        self._thread = None
                        return

    def _as_cell_ends(self) -> None:
        # Any cell may be a headless notebook's last, but a running run is drawn for it only once.
        if not self._is_moving() or (self._headless and not self._last):
            self.refresh(in_cell=True)
        # nbclient drops what arrives while no cell is running.
        if self._headless and self._sent_between_cells:
            with self._drawing:
                self._send(in_cell=True)

    def refresh(self, *, in_cell: bool) -> None:
        """Draw and send the picture, unless it is up to date."""
        with self._drawing:
            content = self._content()
            if content == self._drawn:
                return
            try:
                importlib.import_module("trainwidget.figures")  # which is no part of the cost
                began = time.thread_time()
                self._last = self._draw()
                cost = time.thread_time() - began
            except Exception:
                logging.getLogger("trainwidget").exception("The chart could not be drawn.")
                self._drawn, self._due = content, float("inf")
                return
            self._due = time.monotonic() + max(cost / SHARE_OF_TIME, FIRST_AFTER_SECONDS)
            self._send(in_cell=in_cell)
            self._drawn = content

    def _send(self, *, in_cell: bool) -> None:
        self._sent_between_cells = not in_cell
        if self._last:
            self.output.update(*self._last)


def picture_of_run(record: Record, *, headless: bool) -> Picture:
    def draw() -> Drawing:
        from .. import figures

        return figures.picture(record), f"Chart of a run {headline(record)}", ""

    picture = Picture([record], draw, headless=headless)
    picture.cleanup.callback(record.subscribe(picture.wake))
    return picture
