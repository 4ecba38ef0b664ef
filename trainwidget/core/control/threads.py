"""The threads that train. One stays between runs, since torch binds CUDA graphs to a thread."""

import contextvars
import os
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from . import turns

_NAME, _IDLE = "trainwidget", "idle (trainwidget)"
_PATIENCE = 2.0


@dataclass(frozen=True)
class _Job:
    work: Callable[[], None]
    is_over: Callable[[], bool]


class _Resident:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._job: _Job | None = None

    def take(self, job: _Job) -> bool:
        """Give the job to the thread that stays. False if that is busy."""
        deadline = time.monotonic() + _PATIENCE
        with self._changed:
            # fit() returns a moment before its thread is free.
            while self._is_finishing() and time.monotonic() < deadline:
                self._changed.wait(0.01)
            if self._job is not None:
                return False
            self._job = job
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, daemon=True)
                self._thread.start()
            self._thread.name = _NAME
            self._changed.notify_all()
            return True

    def _is_finishing(self) -> bool:
        elsewhere = self._thread is not threading.current_thread()
        return elsewhere and self._job is not None and self._job.is_over()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._job)
            assert self._job is not None
            try:
                contextvars.Context().run(self._job.work)
            except BaseException:
                self._thread = None
                raise
            finally:
                with self._changed:
                    self._job, threading.current_thread().name = None, _IDLE
                    self._changed.notify_all()


_resident = _Resident()
if hasattr(os, "register_at_fork"):  # a fork has none of its parent's threads
    os.register_at_fork(after_in_child=lambda: globals().update(_resident=_Resident()))


def start(work: Callable[[], None], is_over: Callable[[], bool], *, trains: bool = True) -> None:
    """Call ``work`` on the thread that stays, or on a new one while that is busy.

    ``is_over`` says that ``work`` is about to return, so that its thread is worth waiting for.
    One that ``trains`` at once finds the random generators as the caller has left them.
    """
    turn = turns.Turn(is_run=True)

    def in_turn() -> None:
        turns.here.turn = turn
        try:
            if trains:
                turns.take()
            work()
        finally:
            turns.give()

    if trains:
        turns.line_up(turn)
    with turns.waiting() if trains else nullcontext():
        if trains:
            turns.here.turn.usage = turns.Usage()  # what a cell has drawn so far was for this run
        if not _resident.take(_Job(in_turn, is_over)):
            threading.Thread(target=in_turn, name=_NAME, daemon=True).start()


def wait_until_idle(deadline: float) -> None:
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        while thread.name == _NAME and thread.is_alive() and time.monotonic() < deadline:
            thread.join(0.01)
