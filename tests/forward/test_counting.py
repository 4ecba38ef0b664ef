"""A mean is weighted by what the loss averaged over, or the user is told that this is not known."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import trainwidget as tw
from tests.support import blobs

X, Y = blobs(10)
SEQUENCES = torch.randn(10, 4, 8, generator=torch.Generator().manual_seed(0))
TOKENS = (torch.arange(40).view(10, 4) % 3).where(torch.arange(4) < torch.arange(1, 11)[:, None], 0)


@dataclass
class Rows:
    x: torch.Tensor
    y: torch.Tensor


def by_hand(output, target):
    return -output.log_softmax(-1).gather(-1, target[..., None]).mean()


def graphs(rows):
    """As PyTorch Geometric has them: the nodes of all graphs in one tensor."""
    nodes = [SEQUENCES[row, : 1 + row % 4] for row in rows]
    owner = torch.cat([torch.full((len(each),), i) for i, each in enumerate(nodes)])
    return SimpleNamespace(x=torch.cat(nodes), owner=owner, y=Y[rows])


def pooled(model, batch):
    return torch.zeros(len(batch.y), 3).index_add(0, batch.owner, model(batch.x))


def time_first(rows):
    return SEQUENCES[rows].transpose(0, 1), TOKENS[rows].T


def flat(model, batch, **options):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), **options)


def rows_of(rows):
    return Rows(X[rows], Y[rows])


KINDS = {
    "dataclass": (rows_of, lambda m, b: F.cross_entropy(m(b.x), b.y)),
    "dataclass, by hand": (rows_of, lambda m, b: by_hand(m(b.x), b.y)),
    "graphs": (graphs, lambda m, b: F.cross_entropy(pooled(m, b), b.y)),
    "nodes": (graphs, lambda m, b: F.mse_loss(m(b.x), b.x[:, :3])),
    "time first": (time_first, flat),
    "padding": (time_first, lambda m, b: 2 * flat(m, b, ignore_index=0, label_smoothing=0.1)),
    "class weights": (time_first, lambda m, b: flat(m, b, weight=torch.tensor([1.0, 5.0, 0.2]))),
    "texts": (
        lambda rows: [str(row) for row in rows],
        lambda m, b: by_hand(m(X[list(map(int, b))]), Y[list(map(int, b))]),
    ),
}


def trained(data, rate=0.5, **options):
    torch.manual_seed(0)
    model = nn.Linear(8, 3)
    steered = tw.Trainer(model, torch.optim.SGD(model.parameters(), rate), **options)
    return steered.fit(data, data, epochs=1)


def assert_as_one_batch(collate, split, **options):
    whole = trained([collate(list(range(10)))], **options)
    parts = trained(split, accumulate=2, **options)
    torch.testing.assert_close(parts.model.state_dict(), whole.model.state_dict())
    for name in ("train/loss", "valid/loss"):
        assert parts.history.epochs[0][name] == pytest.approx(whole.history.epochs[0][name], 1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("holder", [list, lambda loader: loader], ids=["list", "loader"])
def test_batches_of_eight_and_two_are_as_one_of_ten(kind, holder):
    collate, forward = KINDS[kind]
    assert_as_one_batch(
        collate, holder(DataLoader(range(10), 8, collate_fn=collate)), forward=forward
    )


def test_a_loader_knows_how_many_samples_a_time_first_batch_has():
    loader = DataLoader(range(10), 8, collate_fn=time_first)
    assert_as_one_batch(time_first, loader, forward=lambda m, b: by_hand(m(b[0]), b[1]))
    assert_as_one_batch(time_first, loader, loss=by_hand)


def test_a_loss_function_round_one_of_torchs_is_weighted_as_that_one():
    def loss(output, target):
        return F.cross_entropy(output.flatten(0, 1), target.flatten(), ignore_index=0)

    assert_as_one_batch(time_first, DataLoader(range(10), 8, collate_fn=time_first), loss=loss)


def test_samples_that_a_collate_function_drops_do_not_count():
    def collate(rows):
        return rows_of([row for row in rows if row % 4])

    loader = DataLoader(range(10), 8, collate_fn=collate)
    assert_as_one_batch(collate, loader, forward=KINDS["dataclass, by hand"][1])


@pytest.mark.parametrize(
    ("collate", "forward"),
    [
        (time_first, lambda m, b: by_hand(m(b[0]), b[1])),
        (graphs, lambda m, b: by_hand(pooled(m, b), b.y)),
        (time_first, lambda m, b: flat(m, b, ignore_index=0) + flat(m, b)),
    ],
)
def test_a_count_that_cannot_be_known_is_asked_for_once(collate, forward):
    data = list(DataLoader(range(10), 8, collate_fn=collate))
    with pytest.warns(RuntimeWarning, match='"count"') as caught:
        trained(data, forward=forward)
    assert len(caught) == 1
    trained(data, forward=lambda m, b: {"loss": forward(m, b), "count": 1})
