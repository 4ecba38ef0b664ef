"""Keeps the picture in the saved notebook current, at little cost to the training."""

import atexit
import importlib
import logging
import threading
import time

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
    """Redraws once the run stands still, as a cell ends, and now and then while it runs."""

    def __init__(self, *, headless: bool) -> None:
        self.output = outputs.PictureOutput()
        self._headless = headless
        self._last: Drawing | None = None
        self._drawn: object = None
        self._sent_between_cells = False
        self._due = time.monotonic() + FIRST_AFTER_SECONDS
        self._drawing = threading.Lock()
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = threading.Event()
        self._cancels = [cells.after_each(self._as_cell_ends)]
        atexit.register(self._finish)
        self.wake()

    def close(self) -> None:
        for cancel in self._cancels:
            cancel()
        atexit.unregister(self._finish)
        self._finish()

    def _finish(self) -> None:
        with self._starting:
            self._closed.set()
            thread = self._thread
        if thread is not None:
            thread.join()

    def _content(self) -> object:
        """Changes whenever the picture would."""
        raise NotImplementedError

    def _is_moving(self) -> bool:
        raise NotImplementedError

    def _draw(self) -> Drawing:
        raise NotImplementedError

    def wake(self) -> None:
        with self._starting:
            if self._thread is None and not self._closed.is_set():
                self._thread = threading.Thread(
                    target=self._follow, name="trainwidget-picture", daemon=True
                )
                self._thread.start()

    def _follow(self) -> None:
        seen = self._content()
        while not self._closed.wait(SETTLE_SECONDS):
            if self._is_moving():
                if time.monotonic() >= self._due:
                    self._refresh(in_cell=False)
                continue
            before, seen = seen, self._content()
            if seen == before:
                self._refresh(in_cell=False)
                with self._starting:
                    if self._content() == self._drawn:
                        self._thread = None
                        return

    def _as_cell_ends(self) -> None:
        # Any cell may be a headless notebook's last, but a running run is drawn for it only once.
        if not self._is_moving() or (self._headless and not self._last):
            self._refresh(in_cell=True)
        # nbclient drops what arrives while no cell is running.
        if self._headless and self._sent_between_cells:
            with self._drawing:
                self._send(in_cell=True)

    def _refresh(self, *, in_cell: bool) -> None:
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


class RunPicture(Picture):
    def __init__(self, record: Record, *, headless: bool) -> None:
        self._record = record
        super().__init__(headless=headless)
        self._cancels.append(record.subscribe(self.wake))

    def _content(self) -> object:
        record = self._record
        history = record.history
        pictures = record.views, record.samples.kept
        return record.state, history, cursor(history), len(record.events), record.plan, pictures

    def _is_moving(self) -> bool:
        return self._record.state == "running"

    def _draw(self) -> Drawing:
        from .. import figures

        return figures.picture(self._record), f"Chart of a run {headline(self._record)}", ""
