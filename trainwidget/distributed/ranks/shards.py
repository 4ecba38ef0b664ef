"""Each rank's share of the data. Together the ranks take what one process would, in order.

Where the last round has too few batches, a rank runs a filler that counts for nothing. So the
ranks take the same number of steps, and no sample is counted twice.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

from torch import Tensor
from torch.utils import data as torch_data

from ...data.passes import fingerprint
from ...data.sources import Batches, Batching, Samples, Source
from ...loop.ranks.peers import Peers

_LOADER_OPTIONS = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


@dataclass(frozen=True)
class Filler:
    """A batch that only keeps this rank in step with the others."""

    batch: Any


def shard_of(source: Source, peers: Peers) -> Source:
    """This rank's share. It keeps the ``whole`` for the views, which rank 0 draws alone."""
    shard = _shard_of(source, peers)
    shard.epochs, shard.whole = source.epochs, source
    return shard


def _shard_of(source: Source, peers: Peers) -> "_SampleShard | _Shard":
    if isinstance(source, Samples):
        return _shard_of_samples(source, peers)
    loader = source.iterable
    if type(loader) is torch_data.DataLoader and loader.batch_sampler is not None:  # noqa: SIM102
        if not isinstance(loader.dataset, torch_data.IterableDataset):
            return _LoaderShard(loader, peers)
    return _StreamShard(loader, peers)


class _RoundBatching:
    """The user's batching, with one batch for each rank taken as one."""

    def __init__(self, batching: Batching, ranks: int) -> None:
        self._batching, self._ranks = batching, ranks

    @property
    def size(self) -> int:
        return self._batching.size * self._ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batching, name)

    def batches_in(self, count: int) -> int:
        return math.ceil(self._batching.batches_in(count) / self._ranks)


class _SampleShard(Samples):
    whole: Source


def _shard_of_samples(source: Samples, peers: Peers) -> _SampleShard:
    def fetch(rows: Tensor) -> Any:
        size, count = source.batching.size, source.batching.batches_in(len(rows))
        batches = rows.tensor_split(list(range(size, count * size, size)))
        if peers.rank < len(batches):
            return source.fetch(batches[peers.rank])
        return Filler(source.fetch(batches[0]))

    rounds = cast(Batching, _RoundBatching(source.batching, peers.size))
    shard = _SampleShard(source.count, fetch, rounds)
    shard.index_device = source.index_device
    return shard


class _Shard(Batches):
    whole: Source

    def __init__(self, iterable: Any, peers: Peers) -> None:
        super().__init__(iterable)
        self._peers = peers
        self.length = self.length and math.ceil(self.length / peers.size)


class _RankBatches:
    """A batch sampler. Rank 0 draws the epoch's batches, so that any sampler will do."""

    def __init__(self, batches: Any, peers: Peers) -> None:
        self._batches, self._peers = batches, peers
        self.real = 0  # how many of this rank's batches are not fillers

    def __iter__(self) -> Iterator[list[Any]]:
        rank, size = self._peers.rank, self._peers.size
        batches = self._peers.agree([] if rank else [list(each) for each in self._batches])
        own = batches[rank::size]
        self.real = len(own)
        yield from own
        if len(own) * size < len(batches):
            yield batches[len(own) * size]


class _LoaderShard(_Shard):
    def __init__(self, loader: Any, peers: Peers) -> None:
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        if isinstance(loader.sampler, torch_data.DistributedSampler):
            # It pads with duplicates, and repeats its order unless it is told the epoch.
            shape = {"shuffle": loader.sampler.shuffle, "drop_last": loader.drop_last}
            loader = torch_data.DataLoader(loader.dataset, loader.batch_size, **shape, **options)
        super().__init__(loader, peers)
        self._sampler = _RankBatches(loader.batch_sampler, peers)
        self.iterable = torch_data.DataLoader(
            loader.dataset, batch_sampler=self._sampler, **options
        )

    def __iter__(self) -> Iterator[Any]:
        numbered = enumerate(super().__iter__())
        return (batch if i < self._sampler.real else Filler(batch) for i, batch in numbered)


class _StreamShard(_Shard):
    """Every rank reads all the batches and keeps its own."""

    def __iter__(self) -> Iterator[Any]:
        peers, stream = self._peers, iter(self.iterable)
        batches = list(islice(stream, peers.size))
        if len(set(peers.gather(fingerprint(batches[:1])))) > 1:
            raise ValueError(
                "The data gives each rank other batches, so it cannot be shared out between them. "
                "Give a Dataset, a plain DataLoader over one, or a stream that is the same on "
                "every rank and not sharded yet."
            )
        while batches:
            yield batches[peers.rank] if peers.rank < len(batches) else Filler(batches[0])
            batches = list(islice(stream, peers.size))
