"""While a run stands still, the random generators and the module modes are the user's."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn

from ..core.control import turns
from .modes import modes_of, set_modes
from .randomness import Randomness, RandomState, fingerprint

SEEDED_BESIDE_A_RUN = (
    "A background run went on beside this cell, and both used the same random generators, so "
    "this cell's seed may not give the numbers that it gives alone. Seed at the start of the "
    "cell, or pause the run first."
)
_SEEDS = re.compile(r"seed\w*\(")

turns.fingerprint = fingerprint
# A seed may leave the generators as they were, so the occasions for one are counted too.
_seedings = 0
_torch_seed = 0  # of the state that we last found or put in place


@contextmanager
def cells_turn(code: str) -> Iterator[None]:
    """The generators are the cell's. It is warned if it seeded them while a run had them too."""
    global _seedings
    turn = turns.here.turn
    # Seeding again with the run's own seed shows only in the text. Before start() it is harmless.
    turn.has_seeded = bool(_SEEDS.search(code.rpartition("start(")[2]))
    turn.has_overlapped = False
    _seedings += turn.has_seeded
    with turns.holding():
        yield
        _notice_seeding()
    if turn.has_overlapped and turn.has_seeded:
        warnings.warn_explicit(SEEDED_BESIDE_A_RUN, RuntimeWarning, "trainwidget", 0)


def _notice_seeding() -> None:
    if torch.initial_seed() != _torch_seed:
        for turn in turns.overtaken.copy():
            turn.has_seeded = True


class PauseGuard:
    """Swaps the run's random state for the user's whenever the run gives up its turn."""

    def __init__(self, model: nn.Module, randomness: Randomness, loop: turns.Loop) -> None:
        global _seedings
        self._model, self._randomness, self._loop = model, randomness, loop
        self._parked: tuple[RandomState, list[bool]] | None = None
        self._users: RandomState | None = None  # as the run found the generators
        self._left: object = None  # the fingerprint of what it left them
        self._claim: ExitStack | None = None  # on the thread that runs the loop
        self._seedings = _seedings = _seedings + 1
        # A run that has trained leaves them as a plain loop would, unless others drew meanwhile.
        self.has_trained = self._has_shared = False

    def take(self) -> None:
        """Wait for the generators. A loop on the user's thread takes turns like any other."""
        turn = turns.here.turn
        if self._users is not None:
            return
        if self._claim is None:
            self._claim = ExitStack()
            turn.is_disturbed &= turn.is_run  # what its cell met before is not the loop's
            self._claim.callback(setattr, turn, "loop", turn.loop)
            turn.loop = self._loop
            self._claim.enter_context(turns.holding())
        turns.take()
        if turn.is_run:
            has_moved = self._left is not None and self._left != fingerprint()
            self._has_shared |= has_moved or self._seedings != _seedings
        self._users = replace(self._randomness.capture(), loaders=[], workers=[], private=[])
        self._restore(None)

    def park(self, *, for_long: bool) -> None:
        """Save the run's random state and modes, and give way: for a pause, or only a hold."""
        with ExitStack() as afterwards:
            if for_long and turns.here.turn.is_run:  # it may go on later, on another thread
                afterwards.callback(self._leave_thread)
            self._parked = self._randomness.capture(), modes_of(self._model)
            self._hand_back(for_long=for_long)
            turns.give()

    def unpark(self) -> None:
        """Wait for the generators, and put back what ``park`` has saved."""
        self.take()
        if self._parked is not None:
            (random, modes), self._parked = self._parked, None
            self._restore(random)
            set_modes(self._model, modes)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Others have the generators during the block. The modes are left alone."""
        own = self._randomness.capture()
        self._hand_back(for_long=False)
        turns.give()
        try:
            yield
        finally:
            self.take()
            self._restore(own)

    def let_go(self) -> None:
        """The loop has ended. Hand the generators back for good."""
        try:
            self._hand_back(for_long=True)
        finally:
            self._leave_thread()

    def _leave_thread(self) -> None:
        claim, self._claim, self._users = self._claim, None, None
        if turns.here.turn.is_run:
            turns.give()
        if claim is not None:
            claim.close()

    def _hand_back(self, *, for_long: bool) -> None:
        """Put the user's random state back, or leave the run's as a plain loop would."""
        if self._users is not None:
            _notice_seeding()
            keeps_own = for_long and self.has_trained and not self._has_shared
            self._restore(None if keeps_own else self._users)
            self._users, self._left = None, fingerprint()
        if for_long:
            self.has_trained = turns.here.turn.is_disturbed = False

    def _restore(self, state: RandomState | None) -> None:
        global _torch_seed
        if state is not None:
            self._randomness.restore(state)
        _torch_seed = torch.initial_seed()
