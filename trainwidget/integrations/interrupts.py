"""Holding an interrupt back until the step is whole, so that a checkpoint can be written first."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

_STOPPING = "Stopping after this step, with a checkpoint. Interrupt again to stop at once."


class Interrupts:
    def __init__(self) -> None:
        self.is_pending = self._is_on = False
        self.raised_at: int | None = None  # the step

    def raise_at(self, step: int) -> NoReturn:
        self.is_pending, self.raised_at = False, step
        raise KeyboardInterrupt

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """In the block, the first SIGINT only sets ``is_pending``. Other threads get none."""
        usual, process = signal.getsignal(signal.SIGINT), os.getpid()
        if threading.current_thread() is not threading.main_thread() or not callable(usual):
            yield
            return

        def handle(number: int, frame: FrameType | None) -> None:
            if os.getpid() != process:  # a loader's worker, which the last step still needs
                return
            if self.is_pending or not self._is_on:
                self.is_pending = False
                usual(number, frame)
            else:
                self.is_pending = True
                with suppress(RuntimeError):  # it has come in the middle of a print
                    print(_STOPPING, file=sys.stderr)

        signal.signal(signal.SIGINT, handle)
        self._is_on = True
        try:
            yield
        finally:
            self._is_on = False
            with suppress(ValueError):  # another thread has closed the run
                if signal.getsignal(signal.SIGINT) is handle:
                    signal.signal(signal.SIGINT, usual)

    def guarded(self, tick: Callable[[], float]) -> Callable[[], float]:
        """Wrap a host's ``tick``, to hold back the interrupt of a kernel that shuts down."""

        def guarded_tick() -> float:
            try:
                return tick()
            except KeyboardInterrupt:
                if not self._is_on:
                    raise
                self.is_pending = True
                return 0.0

        return guarded_tick
