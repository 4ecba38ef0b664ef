"""``run.phases``, ``run.epochs`` and ``run.batches``, which can hand out an earlier one again.

A rewind loads the state at once and sets a target. When the loop goes on, each iterator that is
not on the way to the target ends, and the one above it hands out the earlier item. What the user's
code does on that way is not heard, and is taken back on arrival.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

from ...data.passes import BatchPass
from ...data.sources import Batches
from ..tracker import Tracker

T = TypeVar("T")
_LOST = (
    "The run could not return to its earlier batch, since the loop did not call run.epochs and "
    "run.batches as it had the first time."
)


class Place(NamedTuple):
    """Each ``_call`` counts the calls of that iterator within the item above it."""

    phases_call: int = 0
    phase: int = 0
    epochs_call: int = 0
    epoch: int = 0
    batches_call: int = 0  # 0 is before the epoch


class Iterated(Protocol):
    tracker: Tracker
    batches_a_step: int

    def go_on(self, *, epoch_ended: bool = False) -> bool:
        """Serve commands. False if the phase is to end."""

    def began(self, what: str) -> None: ...

    def saw(self, batch: Any) -> None: ...

    def pass_over(self, source: Batches) -> BatchPass: ...

    def set_aside(self) -> Callable[[], None]:
        """Copy the state now. The function puts it back."""


class Iterators:
    def __init__(self, loop: Iterated) -> None:
        self._loop, self._at = loop, Place()
        self.exact = True  # every step so far was on a batch of ours
        self.target: Place | None = None
        self.dropping = False  # the next step's batches
        self._live: set[str] = set()
        self._lengths: dict[tuple[int, ...], float] = {}
        self._pass: BatchPass | None = None
        self._pass_at_target: dict[str, Any] | None = None
        self._put_back: Callable[[], None] | None = None

    @property
    def in_batches(self) -> bool:
        return "batches" in self._live

    def place(self) -> Place:
        return self.target or self._at

    def can_return_to(self, place: Place) -> bool:
        depth = 1 if "phases" in self._live else 3
        live = "epochs" in self._live and place.epochs_call > 0
        return self.exact and live and place[:depth] == self._at[:depth]

    def state_dict(self) -> dict[str, Any]:
        data = self._pass_at_target if self.target else self._pass and self._pass.state_dict()
        return {"place": list(self.place()), "data": data, "dropping": self.dropping}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.target, self._pass_at_target = Place(*state["place"]), state["data"]
        self.dropping = state["dropping"]

    def leave(self) -> None:
        """The user's code is about to run on the way to the target."""
        self._put_back = self._put_back or self._loop.set_aside()

    def _arrive(self) -> None:
        put_back, self._put_back = self._put_back, None
        if put_back:
            put_back()
        self.target = None

    @contextmanager
    def _living(self, name: str) -> Iterator[None]:
        self._live.add(name)
        try:
            yield
        finally:
            self._live.discard(name)

    def phases(self, lengths: Mapping[str, int | None]) -> Iterator[str]:
        loop, call, index = self._loop, self._at.phases_call + 1, 0
        planned = loop.tracker.plan(lengths)
        with self._living("phases"):
            while True:
                if not self.target:
                    loop.go_on()
                if self.target:
                    self.leave()
                    index = self.target.phase
                elif index == len(planned):
                    return loop.tracker.end_phase()
                else:
                    loop.tracker.begin_phase(planned[index])
                self._at, wanted = Place(call, index), self.target
                loop.began("phase")
                yield planned[index].name
                if wanted and self.target is wanted:
                    raise RuntimeError(_LOST)
                index += 1

    def epochs(self, count: int | None) -> Iterator[int]:
        loop, epoch = self._loop, 0
        call = (*self._at[:2], self._at.epochs_call + 1)
        self._at = Place(*call)
        if not self.target:
            left = loop.tracker.expect_epochs(count)
            self._lengths[call] = math.inf if left is None else left
        with self._living("epochs"):
            loop.began("epochs")
            while True:
                ends = not self.target and (epoch >= self._lengths[call] or not loop.go_on())
                if ends and not self.target:  # serving commands may have set one
                    return
                if target := self.target:
                    if target[:3] != call or target.batches_call:
                        self.leave()
                    if target[:3] != call:
                        return
                    epoch, self._at = target.epoch, Place(*call, target.epoch)
                    if not target.batches_call:
                        self._arrive()
                        continue
                else:
                    loop.tracker.begin_epoch()
                yield epoch
                if target and self.target is target:
                    raise RuntimeError(_LOST)
                self._at, self._pass = Place(*call, epoch := epoch + 1), None
                if not self.target:
                    loop.go_on(epoch_ended=True)

    def batches(self, data: Iterable[T]) -> Iterator[T]:
        loop, source, done = self._loop, Batches(data), 0
        here = self._at = self._at._replace(batches_call=self._at.batches_call + 1)
        self.exact = self.exact and source.repeatable and "epochs" in self._live
        own = self._pass = loop.pass_over(source) if self.exact and source.length != 0 else None
        with self._living("batches"):
            stream = None
            while self.target or loop.go_on() or self.target:
                if self.target and self.target != here:
                    self.leave()
                    if not done:  # the code after the loop may count on one
                        yield from islice(data, 1)
                    return
                if self.target:
                    own, saved = loop.pass_over(source), self._pass_at_target
                    self._arrive()
                    if saved:
                        own.load_state_dict(saved)
                    self._pass, stream = own, None
                stream = stream or (iter(data) if own is None else _batches_of(own))
                dropped, self.dropping = self.dropping * loop.batches_a_step, False
                if not (found := list(islice(stream, dropped, dropped + 1))):
                    return
                step, done = loop.tracker.step, done + 1
                loop.saw(found[0])
                yield found.pop()
                if loop.tracker.step != step:
                    loop.tracker.expect_batches(done, source.length)


def _batches_of(data: BatchPass) -> Iterator[Any]:
    while not data.exhausted():
        yield data.next()
