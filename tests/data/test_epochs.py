"""Data that is told its epoch, and a batch size that has no effect."""

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    blobs,
    loader,
    network,
    plain_loop,
    trainer,
)

X, Y = blobs(40)


class Shifting(torch_data.Dataset):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return X[row] + self.epoch, Y[row]


class Stream(Shifting, torch_data.IterableDataset):
    def __iter__(self):
        return map(self.__getitem__, range(len(Y)))


class Order(Shifting):
    def __iter__(self):
        return iter(torch.arange(len(Y)).roll(self.epoch).tolist())


def own_generator(dataset, **options):
    return DataLoader(dataset, generator=torch.Generator(), **options)


def sampled(order):
    batcher = torch_data.BatchSampler(order, 8, False)
    return own_generator(torch_data.TensorDataset(X, Y), batch_sampler=batcher)


def nested(dataset):
    return torch_data.ConcatDataset([torch_data.Subset(dataset, range(32))])


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        (Shifting, lambda dataset: dataset),
        (Shifting, nested),
        (Shifting, lambda dataset: own_generator(nested(dataset), batch_size=8)),
        (Stream, lambda dataset: dataset),
        (Order, sampled),
    ],
)
def test_set_epoch_is_called_and_going_back_stays_exact(kind, wrap):
    class ByHand:
        epoch = -1

        def __iter__(self):
            self.epoch += 1
            (told := kind()).set_epoch(self.epoch)
            data = wrap(told)
            return iter(data if isinstance(data, DataLoader) else own_generator(data, batch_size=8))

    expected, _ = plain_loop(ByHand(), 3)
    data = wrap(kind())
    options = {} if isinstance(data, DataLoader) else {"batch_size": 8, "shuffle": False}
    run = trainer().start(data, epochs=3, paused=True, **options)
    run.advance(6), run.find_lr(), run.advance(5), run.rewind(7), run.resume()
    assert_same_weights(run.wait().model, expected)


@pytest.mark.parametrize("data", [loader(), batches()])
def test_a_batch_size_beside_batches_warns(data):
    with pytest.warns(RuntimeWarning, match="batch_size=64 has no effect"):
        trainer().fit(data, epochs=1, batch_size=64)


def test_a_batch_size_that_some_data_uses_does_not():
    run = trainer().fit(loader(), blobs(), epochs=1, batch_size=64)
    phases = [tw.Phase("own", epochs=1, data=blobs(128))]
    assert trainer().fit(loader(), phases=phases, batch_size=64).progress.step == 2
    assert run.progress.step == 7


class SelfAdvancing(torch_data.Sampler):
    """It counts its own epochs as each pass ends, as accelerate's loaders and samplers do."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(Y)

    def __iter__(self):
        yield from torch.randperm(40, generator=torch.Generator().manual_seed(self.epoch)).tolist()
        self.epoch += 1


def counting_its_epochs():
    return DataLoader(torch_data.TensorDataset(X, Y), 10, sampler=SelfAdvancing())


def with_a_generator_deep_inside():
    """As when accelerate wraps a loader's batch sampler in one of its own."""
    data = torch_data.TensorDataset(X, Y)
    rows = torch_data.RandomSampler(data, generator=torch.Generator().manual_seed(0))
    shard = BatchSamplerShard(torch_data.BatchSampler(rows, 10, drop_last=False))
    return DataLoader(data, batch_sampler=shard)


@pytest.mark.parametrize("make", [counting_its_epochs, with_a_generator_deep_inside])
@pytest.mark.parametrize("stop_at", [3, 4, 5, 8])
def test_a_watched_loader_goes_on_with_its_order_from_any_step(make, stop_at, tmp_path):
    def train(**options):
        model, data = network(), make()
        optimizer = adam(model)
        with tw.watch(optimizer, model=model, **options) as run:
            for _ in run.epochs(3):
                for x, y in run.batches(data):
                    loss = torch.nn.functional.cross_entropy(model(x), y)
                    optimizer.zero_grad(), loss.backward(), optimizer.step()
        return model

    train(folder=tmp_path / "run", replay=[tw.at(stop_at).stop()])
    assert_same_weights(train(folder=tmp_path / "run", if_exists="resume"), train())
