"""Data that is told its epoch, and a batch size that has no effect."""

import pytest
import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

import trainwidget as tw
from tests.support import assert_same_weights, batches, blobs, loader, plain_loop, trainer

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
