"""Sends frames to the views that have asked for them.

A visible view grants credit for some frames and renews it as they arrive. So a hidden or closed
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
from ..core.present.axes import Window
from ..core.present.legible import legible
from ..core.record import Record
from .frames import Frame, Framer
from .views import WATCH_SECONDS

# Frames are spaced so that the curves grow by about two pixels in each, within these limits.
FRAME_PIXELS = 2
SHORTEST_GAP = 0.08
SHORTEST_GAP_AT_LEISURE = 0.05  # for a run that has time to spare: paused, or under a speed limit
LONGEST_GAP = 0.25
LINGER_SECONDS = 0.5
HAND_SECONDS = 8.0  # a page that was closed under the user's hand does not hold a control for good
MAX_CREDIT = 40
MAX_VIEWS = 16

Message = Mapping[str, Any]


@dataclass
class _Page:
    framer: Framer
    credit: int = 0
    owed: bool = False  # its request has not been answered
    number: int = 0
    window: Window = None
    steps_a_pixel: float = 0.0
    pane: str | None = None
    hands: frozenset[str] = frozenset()
    asked: float = 0.0


class Publisher:
    """``refresh(hands, urgent)`` updates the ipywidgets. It is called by one thread at a time.

    ``halting()`` is the word for a wait, or for a pause or a stop that has yet to be obeyed.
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
        self._views: dict[str, _Page] = {}
        self._requests: deque[Message] = deque(maxlen=256)
        self._publishing = threading.Lock()
        self._thread_alive = threading.Lock()
        self._news, self._hurry = threading.Event(), threading.Event()
        self._state = record.state
        self._watched = self._polled = self._closed = False
        self._unsubscribe = record.subscribe(self._announced)

    def request(self, message: Message) -> None:
        """Take a view's "ask", "sleep" or "leave"."""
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
            self._views.clear()

    def _announced(self) -> None:
        if self._record.state != self._state:
            self.hurry()
        elif self._watched:
            self._wake()

    def _wake(self) -> None:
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
        record = self._record
        if record.state != "running":
            return SHORTEST_GAP_AT_LEISURE
        shortest = SHORTEST_GAP_AT_LEISURE if record.speed_limit else SHORTEST_GAP
        if record.views or not record.speed > 0:  # a view may move however still the curves are
            return shortest
        steps = min((view.steps_a_pixel for view in self._views.values() if view.credit), default=0)
        return min(max(FRAME_PIXELS * steps / record.speed, shortest), LONGEST_GAP)

    def _publish(self, *, urgent: bool) -> None:
        try:
            if not self._closed:
                self._update(urgent=urgent)
        except Exception as error:
            # A traceback from this thread would land in some cell, many times a second.
            self._views.clear()
            self._watched = False
            self._warn(f"The dashboard could not be updated; the run is not affected. {error!r}")

    def _update(self, *, urgent: bool) -> None:
        while self._requests:
            self._take(self._requests.popleft())
        self._state, now, views = self._record.state, time.monotonic(), self._views
        # Before the record is read, so that an announcement in between is not missed.
        self._watched = any(view.credit for view in views.values())
        recent = (view for view in views.values() if now - view.asked < HAND_SECONDS)
        self._refresh({hand for view in recent for hand in view.hands}, urgent)
        for name, view in views.items():
            if view.credit:
                self._send_frame(name, view)

    def _send_frame(self, name: str, view: _Page) -> None:
        frame, points = view.framer.news(view.window, view.pane, self._halting())
        if frame or view.owed:
            frame.update(view=name, number=view.number, answer=view.owed)
            view.number, view.credit, view.owed = view.number + 1, view.credit - 1, False
            self._send(legible(frame), [points] if points else [])

    def _take(self, message: Message) -> None:
        name = str(message.get("view"))
        view = self._views.pop(name, None)
        if message["type"] == "ask":
            if view is None or message.get("fresh"):
                view = _Page(Framer(self._record))
            match message.get("window"):
                case [int() | float() as low, int() | float() as high]:
                    view.window = (low, high)
                case _:
                    view.window = None
            view.credit = max(1, min(int(message.get("credit", 1)), MAX_CREDIT))
            view.steps_a_pixel = float(message.get("stepsAPixel") or 0)
            view.pane, view.hands = message.get("pane"), frozenset(message.get("hands", ()))
            view.framer.axes = [x for x in AXES if x == message.get("x")] or ["step"]
            view.framer.samples.pick(message.get("picks"))
            view.owed, view.asked = True, time.monotonic()
            self._record.watched_until = view.asked + WATCH_SECONDS
        elif view is not None:
            view.credit, view.hands = 0, frozenset()
        if view is not None and message["type"] != "leave":
            self._views[name] = view
        if len(self._views) > MAX_VIEWS:
            del self._views[next(iter(self._views))]
