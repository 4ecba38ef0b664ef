"""Seeing that the user's code is about to draw a random number, so that it waits for its turn.

No library has a hook for that. So while a background run trains, the thread that runs the cell or
the script has a profile function, which hears of each call into torch and ``random``.
"""

import dis
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import FrameType
from typing import Any

import numpy as np
from numpy.random import mtrand

from . import turns

_OF_TRAINING_MODE = """
    alpha_dropout dropout feature_alpha_dropout feature_dropout gru lstm rnn_relu rnn_tanh rrelu
    scaled_dot_product_attention
"""
_ALWAYS = """
    _sample_dirichlet _standard_gamma bernoulli binomial cauchy exponential geometric log_normal
    multinomial native_dropout normal poisson rand rand_like randint randint_like randn randn_like
    random randperm rrelu_with_noise uniform
    manual_seed seed get_state set_state getrandbits getstate setstate
"""
_IN_TRAINING = frozenset(_OF_TRAINING_MODE.split())
DRAWS = frozenset(name + end for name in (*_IN_TRAINING, *_ALWAYS.split()) for end in ("", "_"))
_STORES = dis.opmap["STORE_SUBSCR"]
_PYTHONS: Any = getattr(random.random, "__self__", None)


def watch() -> None:
    """Until no background run trains. A profiler of the user's is left in its place."""
    turn = turns.here.turn
    if turns.running and not (turn.is_run or turn.is_waiting) and sys.getprofile() is None:
        sys.setprofile(_hear)


def unwatch() -> None:
    if sys.getprofile() is _hear:
        sys.setprofile(None)
    if not turns.here.turn.is_run:
        turns.give()


@contextmanager
def waiting() -> Iterator[None]:
    """This thread waits for a run, which may need the generators to answer."""
    turn = turns.here.turn
    if turn.is_run and turn in turns.queue.copy():
        with (turn.aside or turns.aside)():
            yield
        return
    unwatch()
    was_waiting, turn.is_waiting = turn.is_waiting, True
    try:
        yield
    finally:
        turn.is_waiting = was_waiting
        watch()


def _hear(frame: FrameType, event: str, called: Any) -> None:
    if not turns.running:
        unwatch()
    elif event == "call":
        if "param_groups" in frame.f_code.co_names and _STORES in frame.f_code.co_code[::2]:
            turns.take()  # a rate that is written in its turn is journalled
            turns.here.turn.in_use = False
    elif event != "return" and called.__name__ in DRAWS:
        if event != "c_call":
            turns.here.turn.in_use = False
        elif _would_draw(called, frame):
            turns.take()


def _would_draw(called: Any, caller: FrameType) -> bool:
    if isinstance(called.__self__, random.Random):
        return called.__self__ is _PYTHONS
    if called.__name__.rstrip("_") not in _IN_TRAINING:
        return True
    own = caller.f_locals
    return own.get("training", getattr(own.get("self"), "training", True)) is not False


def lock_numpy() -> None:
    """Before a run's thread begins, which would draw in between."""
    if type(mtrand.get_bit_generator()) is np.random.MT19937:
        state = np.random.get_state()
        mtrand.set_bit_generator(MT19937(0))
        np.random.set_state(state)


class _Lock:
    def __init__(self) -> None:
        self._real, self._depth = threading.RLock(), 0
        self._owner: turns.Turn | None = None

    def __enter__(self) -> None:
        turn = turns.here.turn
        # Seeding takes it twice. To wait while holding it would keep the run from giving way.
        if sys.getprofile() is _hear and self._owner is not turn:
            sys.setprofile(None)  # or it would hear the waiting too
            try:
                turns.take()
            finally:
                sys.setprofile(_hear)
        self._real.acquire()
        self._owner, self._depth = turn, self._depth + 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner, turns.here.turn.in_use = None, turns.here.turn.is_run
        self._real.release()


class MT19937(np.random.MT19937):
    """A profile function does not hear NumPy's draws, but each takes this lock.

    The name is part of a saved state.
    """

    @cached_property
    def lock(self) -> Any:  # type: ignore[override]
        return _Lock()

    # NumPy does these outside its lock, or did until lately.

    @property
    def state(self) -> Any:
        with self.lock:
            return super().state

    @state.setter
    def state(self, state: Any) -> None:
        with self.lock:
            vars(np.random.MT19937)["state"].__set__(self, state)

    def _legacy_seeding(self, seed: Any) -> None:
        with self.lock:
            super()._legacy_seeding(seed)

    def __reduce__(self) -> Any:
        """An estimator that holds the global generator can be loaded without this package."""
        plain = np.random.MT19937()
        plain.state = self.state
        return plain.__reduce__()
