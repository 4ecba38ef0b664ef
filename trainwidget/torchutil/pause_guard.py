"""While a run stands still, the random generators and the module modes are the user's."""

from torch import nn

from .modes import modes_of, set_modes
from .randomness import Randomness, RandomState


class PauseGuard:
    def __init__(self, model: nn.Module, randomness: Randomness) -> None:
        self._model, self._randomness = model, randomness
        self._parked: tuple[RandomState, list[bool]] | None = None
        # A command during a pause borrows the generators. The user may just have seeded them.
        self._users: RandomState | None = None

    def park(self) -> None:
        self._parked = self._randomness.capture(), modes_of(self._model)
        if self._users is not None:
            self._randomness.restore(self._users)

    def unpark(self) -> None:
        if self._parked is not None:
            self._users = self._randomness.capture()
            (random, modes), self._parked = self._parked, None
            self._randomness.restore(random)
            set_modes(self._model, modes)

    def moved_on(self) -> None:
        self._users = None
