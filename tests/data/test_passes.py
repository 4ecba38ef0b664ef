"""A pass over the user's batches is restored exactly."""

import pytest
import torch
from torch.utils.data import DataLoader

from trainwidget.data.passes import BatchPass
from trainwidget.data.sources import Batches
from trainwidget.features.knobs.bindings import UserKnobs
from trainwidget.torchutil.randomness import Randomness


class Noisy(list):
    def __getitem__(self, index):
        return torch.rand(())


def test_a_batch_beyond_the_length_of_a_dataset_that_has_grown_is_restored():
    source = Batches(DataLoader(dataset := Noisy(range(4)), 2))
    dataset += [4, 5]
    randomness = Randomness(torch.device("cpu"))
    first, second = (BatchPass(source, 0, randomness, pytest.fail, UserKnobs([])) for _ in "ab")
    for _ in range(2):
        first.next()
        torch.rand(())  # as dropout would
    assert not first.exhausted()
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.next(), first.next())
    assert first.exhausted() and second.exhausted()
