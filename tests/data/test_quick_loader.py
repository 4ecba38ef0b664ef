import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, WeightedRandomSampler, random_split

from tests.support import blobs
from trainwidget.data.quick_loader import with_batched_reads

DATA = TensorDataset(*blobs(50), torch.randn(50, 3, 2, 2).to(memory_format=torch.channels_last))
LOADERS = {
    "in order": lambda: DataLoader(DATA, 8),
    "shuffled": lambda: DataLoader(DATA, 8, shuffle=True, drop_last=True),
    "own generator": lambda: DataLoader(DATA, 8, True, generator=torch.Generator().manual_seed(1)),
    "weighted": lambda: DataLoader(DATA, 8, sampler=WeightedRandomSampler(range(1, 51), 20)),
    "split twice": lambda: DataLoader(Subset(random_split(DATA, [40, 10])[0], [3, -1, 7]), 2, True),
    "array of rows": lambda: DataLoader(Subset(DATA, np.arange(0, 50, 3)), 4, True),
    "tensor of rows": lambda: DataLoader(Subset(DATA, torch.randperm(50)[:9]), 4, True),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_the_batches_and_the_random_draws_are_the_loaders_own(make):
    def read(change):
        torch.manual_seed(0)
        loader = make()
        return [[batch, torch.rand(1)] for _ in range(2) for batch in change(loader)]

    assert with_batched_reads(loader := make()) is not loader
    torch.testing.assert_close(
        read(with_batched_reads), read(lambda loader: loader), rtol=0, atol=0, check_stride=True
    )


def test_a_loader_that_runs_the_users_code_is_left_alone():
    class Augmented(TensorDataset):
        pass

    for loader in (DataLoader(Augmented(*blobs()), 8), DataLoader(DATA, 8, collate_fn=list)):
        assert with_batched_reads(loader) is loader
