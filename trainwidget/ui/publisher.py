"""Sends frames to the pages that have asked for them.

A visible page grants credit for some frames and renews it as they arrive. So a hidden or closed
page is sent next to nothing, an idle run sends nothing, and the kernel handles one request a
second instead of one a frame. The thread that sends lives only while there is something to send.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..core.display import AXES
from ..core.record import Record
from .curves import Frame, packed
from .frames import Framer

# Frames are spaced so that the curves grow by about two pixels in each, within these limits.
FRAME_PIXELS = 2
SHORTEST_GAP = 0.08
SHORTEST_GAP_AT_LEISURE = 0.05  # for a run that has time to spare: paused, or under a speed limit
LONGEST_GAP = 0.25
LINGER_SECONDS = 0.5
HAND_SECONDS = 8.0  # a page that was closed under the user's hand does not hold a control for good
WATCH_SECONDS = 4.0  # a page renews its request well within this, while it is visible
MAX_CREDIT = 40
MAX_PAGES = 16

Message = Mapping[str, Any]


@dataclass
class _Page:
    """One showing of the dashboard in a browser, with the terms of its last request."""

    framer: Framer
    credit: int = 0
    owed: bool = False  # its request has not been answered
    number: int = 0
    steps_a_pixel: float = 0.0
    hands: frozenset[str] = frozenset()  # the inputs that the user is at
    asked: float = 0.0


class Publisher:
    """Sends one dashboard's frames, on a thread of its own.

    Before each frame, one thread at a time calls ``refresh(hands, urgent)`` for the ipywidgets.
    ``halting()`` gives what the header says in place of "Running", if anything.
    """

    def __init__(
        self,
        record: Record,
        send: Callable[[Frame, list[bytes]], None],
        refresh: Callable[[Set[str], bool], None],
        warn: Callable[[str], None],
        halting: Callable[[], str],
    ) -> None:
        self._halting = halting
        self._record, self._send, self._refresh, self._warn = record, send, refresh, warn
        self._pages: dict[str, _Page] = {}
        self._requests: deque[Message] = deque(maxlen=256)
        self._publishing = threading.Lock()
        self._thread_alive = threading.Lock()
        self._news, self._hurry = threading.Event(), threading.Event()
        self._state = record.state
        self._watched = self._polled = self._closed = False
        self._unsubscribe = record.subscribe(self._announced)

    def request(self, message: Message) -> None:
        """Take a page's "ask", "sleep" or "leave"."""
        self._requests.append(message)
        # Colab delivers only what is sent in answer to the page, so there the handler publishes.
        # A page that is about to stop asking leaves credit, in case a frame can wake it.
        poll = message.get("poll") is True
        self._polled = poll and message.get("credit", 1) == 1
        if poll:
            self.publish()
        else:
            self.hurry()

    def publish(self) -> None:
        """Publish on this thread, unless another is at it."""
        if self._publishing.acquire(blocking=False):
            try:
                self._publish(urgent=True)
            finally:
                self._publishing.release()

    def hurry(self) -> None:
        """Publish now, without waiting for the next frame's turn."""
        self._hurry.set()
        self._wake()

    def close(self) -> None:
        self._closed = True
        self._unsubscribe()
        self._hurry.set()
        self._news.set()
        with self._publishing:
            self._pages.clear()

    def _announced(self) -> None:
        if self._record.state != self._state:
            self.hurry()
        elif self._watched:
            self._wake()

    def _wake(self) -> None:
        """Have the sending thread publish at its next turn, and start it if there is none."""
        self._news.set()
        if not self._polled and not self._closed and self._thread_alive.acquire(blocking=False):
            # No thread can start while the interpreter exits, which must not fail the run.
            with suppress(RuntimeError):
                threading.Thread(target=self._work, name="trainwidget-frames", daemon=True).start()

    def _work(self) -> None:
        try:
            while self._news.wait(LINGER_SECONDS) and not self._closed:
                started, urgent = time.monotonic(), self._hurry.is_set()
                self._news.clear()
                self._hurry.clear()
                with self._publishing:
                    self._publish(urgent=urgent)
                    gap = self._gap()
                self._hurry.wait(started + gap - time.monotonic())
        finally:
            self._thread_alive.release()
        if self._news.is_set():
            self._wake()

    def _gap(self) -> float:
        """The seconds from one frame to the next."""
        record = self._record
        if record.state != "running":
            return SHORTEST_GAP_AT_LEISURE
        shortest = SHORTEST_GAP_AT_LEISURE if record.speed_limit else SHORTEST_GAP
        if record.views or not record.speed > 0:  # a view may move however still the curves are
            return shortest
        steps = min((page.steps_a_pixel for page in self._pages.values() if page.credit), default=0)
        return min(max(FRAME_PIXELS * steps / record.speed, shortest), LONGEST_GAP)

    def _publish(self, *, urgent: bool) -> None:
        try:
            if not self._closed:
                self._update(urgent=urgent)
        except Exception as error:
            # A traceback from this thread would land in some cell, many times a second.
            self._pages.clear()
            self._watched = False
            self._warn(f"The dashboard could not be updated; the run is not affected. {error!r}")

    def _update(self, *, urgent: bool) -> None:
        while self._requests:
            self._take(self._requests.popleft())
        self._state, now, pages = self._record.state, time.monotonic(), self._pages
        # Before the record is read, so that an announcement in between is not missed.
        self._watched = any(page.credit for page in pages.values())
        recent = (page for page in pages.values() if now - page.asked < HAND_SECONDS)
        self._refresh({hand for page in recent for hand in page.hands}, urgent)
        for name, page in pages.items():
            if not page.credit:
                continue
            frame, pieces = page.framer.next_frame(self._halting())
            if frame or pieces or page.owed:
                frame.update(view=name, number=page.number, answer=page.owed)
                page.number, page.credit, page.owed = page.number + 1, page.credit - 1, False
                self._send(*packed(frame, pieces))

    def _take(self, message: Message) -> None:
        name = str(message.get("view"))
        page = self._pages.pop(name, None)
        if message["type"] == "ask":
            if page is None or message.get("fresh"):
                page = _Page(Framer(self._record))
            match message.get("window"):
                case [int() | float() as low, int() | float() as high]:
                    page.framer.window = (low, high)
                case _:
                    page.framer.window = None
            page.credit = max(1, min(int(message.get("credit", 1)), MAX_CREDIT))
            page.steps_a_pixel = float(message.get("stepsAPixel") or 0)
            page.hands = frozenset(message.get("hands", ()))
            page.framer.panes = [message.get("pane")]
            page.framer.axes = [x for x in AXES if x == message.get("x")] or ["step"]
            page.framer.samples.pick(message.get("picks"))
            page.owed, page.asked = True, time.monotonic()
            self._record.watched_until = page.asked + WATCH_SECONDS
        elif page is not None:
            page.credit, page.hands = 0, frozenset()
        if page is not None and message["type"] != "leave":
            self._pages[name] = page
        if len(self._pages) > MAX_PAGES:
            del self._pages[next(iter(self._pages))]
