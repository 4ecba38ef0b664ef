"""Notices that a call on another thread has ended, for a loop that does not say when it raises."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import ClassVar

POLL_SECONDS = 0.1


class ExitWatcher:
    """Calls ``on_gone`` once ``frame``, of the present thread, has ended, unless dismissed."""

    _all: ClassVar[weakref.WeakSet["ExitWatcher"]] = weakref.WeakSet()

    def __init__(self, frame: FrameType, on_gone: Callable[[], None]) -> None:
        self._frame: FrameType | None = frame
        self._thread, self._on_gone = threading.current_thread(), on_gone
        self._root = id(_stack(frame)[-1])
        self._lock, self._dismissed = threading.RLock(), threading.Event()
        self._all.add(self)
        threading.Thread(target=self._poll, name="trainwidget-sentry", daemon=True).start()

    @classmethod
    def check_all(cls) -> None:
        """Check each watcher now, since a new loop is about to want the model."""
        for watcher in list(cls._all):
            watcher.check()

    def watches(self, frame: FrameType) -> bool:
        return frame is self._frame

    def dismiss(self) -> None:
        with self._lock:
            self._frame = None
            self._dismissed.set()

    def _poll(self) -> None:
        while not self._dismissed.wait(POLL_SECONDS):
            self.check()

    def check(self) -> None:
        with self._lock:
            if self._frame is not None and self._is_gone():
                self.dismiss()
                self._on_gone()

    def _is_gone(self) -> bool:
        top = sys._current_frames().get(self._thread.ident or 0)
        if top is None or not self._thread.is_alive():
            return True
        # A walk that ends short of the root was cut off by a generator, and proves nothing.
        stack = _stack(top)
        return id(stack[-1]) == self._root and self._frame not in stack


def _stack(top: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top)]
