"""While a run stands still, the random generators and the module modes are the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch import nn

from ..core.control import turns
from .modes import modes_of, set_modes
from .randomness import Randomness, RandomState


class PauseGuard:
    def __init__(self, model: nn.Module, randomness: Randomness) -> None:
        self._model, self._randomness = model, randomness
        self._parked: tuple[RandomState, list[bool]] | None = None
        self._users: RandomState | None = None  # as the run found the generators
        # A run that has trained leaves them as a plain loop would, unless others drew meanwhile.
        self.has_trained = self._has_shared = False

    def park(self, *, for_long: bool) -> None:
        self._parked = self._randomness.capture(), modes_of(self._model)
        self.let_go(for_long=for_long)

    def unpark(self) -> None:
        self.take()
        if self._parked is not None:
            (random, modes), self._parked = self._parked, None
            self._randomness.restore(random)
            set_modes(self._model, modes)

    @contextmanager
    def lent(self) -> Iterator[None]:
        own, has_trained = self._randomness.capture(), self.has_trained
        self._randomness.restore(self._users or own)
        before = turns.cells_turns
        turns.give()
        try:
            yield
        finally:
            self.take()
            self._has_shared |= turns.cells_turns != before
            self.has_trained = has_trained
            self._randomness.restore(own)

    def let_go(self, *, for_long: bool) -> None:
        if self._users is not None and (self._has_shared or not self.has_trained):
            self._randomness.restore(self._users)
        self._users = None
        if turns.here.turn.is_run:
            turns.give(for_long=for_long)

    def take(self) -> None:
        if turns.here.turn.is_run:
            turns.take()
        self._users = replace(self._randomness.capture(), loaders=[], workers=[], private=[])
        self.has_trained = False
