"""One pass over the training data, as an iterator whose position can be saved and restored."""

import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from time import perf_counter
from typing import Any, Protocol

import torch

from ..torchutil.randomness import Randomness, RandomState
from ..torchutil.tensors import copied, tensors_in
from .left_out import NONE
from .sources import Batches, Samples, Source
from .workers import PersistentWorkers

INEXACT = (
    "The batches from here on differ from the original ones, so this is not exact. The data "
    "keeps a state that is not saved, such as a counter inside the dataset, or has changed since "
    "the pass began. Draw from a generator that is global or an attribute of the dataset, and "
    "change a sampler only between passes."
)


class _Waited(threading.local):
    seconds = 0.0


waited = _Waited()  # how long each thread has waited for its training batches


class KnobValues(Protocol):
    """The user's knobs, which a dataset may read. ``UserKnobs`` implements this."""

    def values(self) -> dict[str, Any]: ...

    def as_of(self, values: dict[str, Any]) -> AbstractContextManager[None]: ...


class SamplePass:
    """A pass over samples that we batch. Its position is an offset in the epoch's order."""

    def __init__(self, source: Samples, epoch: int) -> None:
        self._source, self._epoch = source, epoch
        self._token = object()
        source.epochs.set_epoch(epoch, self._token)
        self._order = source.order(epoch)
        self._offset = 0  # in samples, so that the batch size may change on the way
        self._dropped = NONE

    @property
    def left(self) -> int | None:
        return self._source.batching.batches_in(self._source.count - self._offset)

    def samples(self) -> None:
        """None: our batches have their samples on the first axis, where they can be counted."""

    def exhausted(self) -> bool:
        return self._offset >= self._source.count

    def next(self) -> Any:
        source, start, began = self._source, self._offset, perf_counter()
        if source.epochs.listeners:
            source.epochs.set_epoch(self._epoch, self._token)
        end = start + source.batching.size
        if end + 1 >= source.count and self.left == 1:  # the last batch may take one sample more
            end = source.count
        self._offset, rows = end, self._order[start:end]
        if source.left_out.by_length and source.left_out.rows:
            rows = self._without_dropped(rows)
        batch = source.fetch(rows)
        waited.seconds += perf_counter() - began
        return batch

    def _without_dropped(self, rows: torch.Tensor) -> torch.Tensor:
        """Remove the dropped samples. A batch that gets too small is filled up with others."""
        left_out = self._source.left_out
        if self._dropped is not left_out.rows:
            self._dropped, self._mask = left_out.rows, left_out.mask(rows.device)
            self._spare = self._order[self._mask[self._order]]
        kept = rows[self._mask[rows]]
        if (lacking := min(left_out.least, len(rows)) - len(kept)) <= 0:
            return kept
        places = torch.arange(self._offset, self._offset + lacking, device=rows.device)
        return torch.cat([kept, self._spare[places % len(self._spare)]])

    def close(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "offset": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offset = state["offset"]


class BatchPass:
    """A pass over the user's own batches.

    An iterator cannot be saved. So its position is restored by making a new one from the random
    state with which the pass began, and skipping the batches that were used.
    """

    may_be_empty = False

    def __init__(
        self,
        source: Batches,
        epoch: int,
        randomness: Randomness,
        warn: Callable[[str], None],
        knobs: KnobValues,
    ) -> None:
        self._knobs = knobs
        self._knobs_at_start: dict[str, Any] = {}  # workers copy them as the pass begins
        self._source, self._epoch, self._randomness, self._warn = source, epoch, randomness, warn
        self._iterator: Iterator[Any] | None = None
        self._start: RandomState | None = None  # when the iterator was made
        self._first: RandomState | None = None  # at the first batch, after begin_early
        self._fingerprint = 0  # of the first batch
        self._fetched = 0
        self._promised = (source.length or 0) if source.length_is_exact else 0  # batches
        self._ahead: list[Any] = []  # fetched to learn that the pass goes on, and not yet used
        self._lost_ahead = False  # such a batch has to be fetched again
        # The random state and the knobs at the last fetch ahead. The model draws between batches.
        self._peek: tuple[RandomState, dict[str, Any]] | None = None
        self._done = self._began_early = False
        self._token = object()
        self._dropped = source.left_out.rows  # the samples that the iterator leaves out
        self._dropped_at_start = 0  # how many were left out when the fingerprint was taken
        source.epochs.set_epoch(epoch, self._token)

    def samples(self) -> int | None:
        """The size of the batch that was handed out last, if the loader tells."""
        return self._source.samples_in(self._fetched - 1)

    @property
    def left(self) -> int | None:
        source = self._source
        if not source.length_is_exact or source.length is None:
            return None
        return max(source.length - self._fetched, 0) + len(self._ahead)

    def exhausted(self) -> bool:
        # Fetching ahead would move the dataset's random draws, so an exact length is believed.
        if self._fetched < self._promised:
            return self._done
        if self._dropped or self._source.left_out.by_length:
            self._follow_drops()
        if not (self._done or self._ahead or self._lost_ahead):
            # Capturing is slow, and needless if the fetch can only find the end.
            if not self._promised or self._source.length_has_changed():
                self._peek = self._randomness.capture(), self._knobs.values()
            self._fetch()
        return self._done

    def _follow_drops(self) -> None:
        """Make the iterator again if other samples are dropped now, as workers have read ahead."""
        if self._dropped is not self._source.left_out.rows:
            self._dropped = self._source.left_out.rows
            self.close()

    def next(self) -> Any:
        if self._dropped or self._source.left_out.by_length:
            self._follow_drops()
        if not self._ahead:
            self._fetch()
        if not self._ahead:
            raise ValueError(
                f"The training data ended after {self._fetched} of its {self._source.length} "
                "batches. Do not shorten it during a run; give a phase its own data instead."
            )
        return self._ahead.pop()

    def _fetch(self) -> None:
        """Put the next batch in ``_ahead``, or else set ``_done``."""
        began = perf_counter()
        if self._source.epochs.listeners:
            self._source.epochs.set_epoch(self._epoch, self._token)
        if self._iterator is None:
            self._iterator = self._seek() if self._start else self._begin()
            if self._ahead:
                return
        if self._began_early and not self._fetched:
            self._first = self._randomness.capture()
        try:
            self._ahead.append(next(self._iterator))
        except StopIteration:
            self._done, self._iterator = True, None
            if not (self._fetched or self.may_be_empty):
                raise ValueError(empty_pass("train", self._source)) from None
            return
        waited.seconds += perf_counter() - began
        if not self._fetched:
            self._fingerprint = fingerprint(self._ahead[0])
            self._dropped_at_start = len(self._dropped)
        self._fetched += 1

    def begin_early(self) -> None:
        """Make the iterator now, for a framework that does so long before its first batch."""
        self._iterator, self._began_early = self._begin(), True

    def _begin(self) -> Iterator[Any]:
        self._start = self._randomness.capture()
        self._knobs_at_start = self._knobs.values()
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        if workers := workers_of(self._source):
            return workers[0].batches(self._knobs.values(), self._source.left_out)
        return iter(self._source)

    def _seek(self, count: int | None = None) -> Iterator[Any]:
        """A new iterator that has yielded ``count`` batches, by default all that were used."""
        assert self._start is not None
        with self._randomness.untouched(), self._knobs.as_of(self._knobs_at_start):
            self._randomness.restore(self._start)
            iterator, used = self._iterate(), count or self._fetched - self._lost_ahead
            for index in range(used):
                if index == 0 and self._first:
                    self._randomness.restore(self._first)
                elif index and index == self._fetched - 1 and self._peek:
                    self._randomness.restore(self._peek[0])  # a loader may read a batch ahead
                batch = next(iterator, None)
                compares = index == 0 and self._dropped_at_start == len(self._dropped)
                if compares and fingerprint(batch) != self._fingerprint:
                    self._warn(INEXACT)
            if self._lost_ahead:
                if used and self._peek:
                    random, knobs = self._peek
                else:
                    random, knobs = self._first or self._randomness.capture(), {}
                self._randomness.restore(random)
                with self._knobs.as_of(knobs):
                    self._ahead, self._lost_ahead = list(islice(iterator, 1)), False
        return iterator

    def close(self) -> None:
        """Let the loader's workers go."""
        if self._source.repeatable:
            self._lost_ahead = self._lost_ahead or bool(self._ahead)
            self._iterator, self._ahead = None, []

    def state_dict(self) -> dict[str, Any]:
        return {
            "peek": [self._peek[0].state_dict(), self._peek[1]] if self._peek else None,
            "epoch": self._epoch,
            "start": self._start.state_dict() if self._start else None,
            "first": self._first.state_dict() if self._first else None,
            "fingerprint": self._fingerprint,
            "without": self._dropped_at_start,
            "fetched": self._fetched,
            "ahead": self._lost_ahead or bool(self._ahead),
            "done": self._done,
            "knobs": self._knobs_at_start,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start = RandomState.from_state_dict(state["start"]) if state["start"] else None
        self._fingerprint, self._fetched = state["fingerprint"], state["fetched"]
        self._lost_ahead, self._done = state["ahead"], state["done"]
        self._knobs_at_start = state.get("knobs", {})
        self._dropped_at_start = state.get("without", 0)
        if peek := state.get("peek"):
            self._peek = RandomState.from_state_dict(peek[0]), peek[1]
        if first := state.get("first"):
            self._first = RandomState.from_state_dict(first)
        self._began_early = bool(first or (self._start and not self._fetched))
        if self._fetched and self._done:
            self._seek(1)  # only to learn whether the data repeats
        elif self._start:
            self._iterator = self._seek()


Pass = SamplePass | BatchPass


def pass_over(
    source: Source,
    epoch: int,
    randomness: Randomness,
    warn: Callable[[str], None],
    knobs: KnobValues,
) -> Pass:
    if isinstance(source, Samples):
        return SamplePass(source, epoch)
    return BatchPass(source, epoch, randomness, warn, knobs)


def workers_of(source: Source) -> list[PersistentWorkers]:
    found = PersistentWorkers.of(source.iterable) if type(source) is Batches else None
    return [found] if found else []


def empty_pass(name: str, source: Source) -> str:
    """The error's text for a pass that gave no batch."""
    if source.repeatable:
        return f"{name} gave no batches: it is empty. Give it at least one."
    return (
        f"{name} gave no batches: a generator is empty after one pass. Give a list, a DataLoader "
        "or an object whose __iter__ starts afresh."
    )


def fingerprint(batch: Any) -> int:
    """A checksum of up to 4,096 values from each tensor. Checkpoints store it."""
    flats = [x.detach().flatten() for x in tensors_in(batch) if x.layout == torch.strided]
    samples = [
        x[:: x.numel() // 4096 + 1].clone(memory_format=torch.contiguous_format)
        for x in flats
        if x.numel()
    ]
    if not all(x.is_cpu for x in samples):
        samples = copied(samples)  # in one transfer
    return zlib.crc32(b"".join([x.view(torch.uint8).numpy().tobytes() for x in samples]))
