"""The shapes that batches come in, and data whose length is unknown or wrong."""

from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import trainwidget as tw
from tests.support import adam, assert_same_weights, batches, blobs, network, plain_loop, trainer

Pair = namedtuple("Pair", "x y")
Halves = namedtuple("Halves", "left right")


class TwoInputs(nn.Sequential):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], 1))


class OneNest(nn.Sequential):
    def forward(self, halves):
        return super().forward(torch.cat([halves.left, halves.right], 1))


SHAPES = {
    "list": (nn.Sequential, lambda x, y: [x, y]),
    "arrays": (nn.Sequential, lambda x, y: (x.numpy(), y.numpy())),
    "named tuple": (nn.Sequential, Pair),
    "mapping": (nn.Sequential, lambda x, y: {"x": x, "y": y}),
    "three": (TwoInputs, lambda x, y: (x[:, :4], x[:, 4:], y)),
    "nested": (TwoInputs, lambda x, y: ((x[:, :4], x[:, 4:]), y)),
    "keywords": (TwoInputs, lambda x, y: UserDict(right=x[:, 4:], left=x[:, :4], labels=y)),
    "nested named tuple": (OneNest, lambda x, y: (Halves(x[:, :4], x[:, 4:]), y)),
}


@pytest.mark.parametrize("columns", [False, True], ids=["batches", "columns"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_batch_trains_alike(shape, columns):
    kind, pack = SHAPES[shape]
    expected, _ = plain_loop(batches(), 1)
    model = kind(*network())
    data = pack(*blobs(96)) if columns else [pack(x, y) for x, y in batches()]
    steered = tw.Trainer(model, adam(model), nn.CrossEntropyLoss())
    steered.fit(data, data, epochs=1, batch_size=16, shuffle=False)
    assert_same_weights(model, expected)


def test_a_batch_without_a_target_asks_for_a_forward():
    with pytest.raises(TypeError, match=r"no target.*forward="):
        trainer().fit(DataLoader(blobs()[0], 16), epochs=1)


def claiming(length):
    methods = {"__iter__": lambda self: iter(batches())}
    return type("Data", (), methods | ({"__len__": lambda self: length} if length else {}))()


@pytest.mark.parametrize("length", [None, 2, 50])
def test_exhaustion_ends_an_epoch_whatever_len_says(length):
    expected, _ = plain_loop(batches(), 2)
    run = trainer().fit(claiming(length), claiming(length), epochs=2)
    assert_same_weights(run.model, expected)
    assert [row["steps"] for row in run.history.epochs] == [6, 6]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*blobs(96), strict=True)


def test_an_iterable_dataset_is_batched_in_its_own_order():
    expected, _ = plain_loop(batches(), 2)
    assert_same_weights(trainer().fit(Stream(), epochs=2, batch_size=16).model, expected)
    expected, _ = plain_loop(DataLoader(Stream(), 16), 2)
    assert_same_weights(trainer().fit(DataLoader(Stream(), 16), epochs=2).model, expected)


def test_a_generator_that_is_empty_in_the_second_epoch_is_a_clear_error():
    steered = trainer()
    with pytest.raises(ValueError, match="train gave no batches: a generator"):
        steered.fit(iter(batches()), epochs=2)
    assert len(steered.run.history.epochs) == 1
    with pytest.raises(ValueError, match="validation data gave no batches: a generator"):
        trainer().fit(batches(), iter(batches()), epochs=2)


def test_phases_in_steps_share_a_generator_without_losing_a_batch():
    expected, _ = plain_loop(batches(), 1)
    run = trainer().fit(iter(batches()), phases=[tw.Phase("a", steps=2), tw.Phase("b", steps=4)])
    assert_same_weights(run.model, expected)
    with pytest.raises(tw.CommandError, match="generator"):
        run.rewind(0)
