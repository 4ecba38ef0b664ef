"""A last batch of one sample, which BatchNorm refuses."""

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, trainer
from trainwidget.trainer.trainer_config import TrainerConfig


def sizes_trained_on(model, data):
    sizes = []
    model.register_forward_hook(lambda m, x, _: sizes.append(len(x[0])) if m.training else None)
    run = tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit(data, data, epochs=1)
    assert run.plan[0].steps == run.progress.step == len(sizes)
    return sizes


@pytest.mark.parametrize("data", [blobs(65), list(zip(*blobs(65), strict=True))])
@pytest.mark.parametrize(
    ("layers", "sizes"),
    [
        ([nn.BatchNorm1d(8)], [32, 33]),
        ([nn.Unflatten(1, (8, 1, 1)), nn.BatchNorm2d(8), nn.Flatten()], [32, 33]),
        ([nn.LayerNorm(8)], [32, 32, 1]),
    ],
)
def test_it_joins_the_batch_before_it_only_for_batch_norm(data, layers, sizes):
    assert sizes_trained_on(nn.Sequential(*layers, nn.Linear(8, 3)), data) == sizes


def test_the_joined_batches_train_as_in_a_plain_loop():
    X, y = blobs(65)
    joined = trainer().fit((X, y), epochs=2, shuffle=False).model
    by_hand = trainer().fit([(X[:32], y[:32]), (X[32:], y[32:])], epochs=2).model
    assert_same_weights(joined, by_hand)


def test_a_checkpoint_that_had_the_lone_batch_goes_on_with_it(tmp_path, monkeypatch):
    def start(**options):
        torch.manual_seed(0)
        layers = nn.Unflatten(1, (2, 4)), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(8, 3)
        model = nn.Sequential(*layers)
        made = tw.Trainer(model, adam(model), nn.CrossEntropyLoss())
        return made.start(blobs(65), epochs=3, seed=0, scheduler="one_cycle", **options)

    with monkeypatch.context() as earlier:
        earlier.setattr(TrainerConfig, "join_single", False)
        expected = start().wait().model
        run = start(folder=tmp_path, paused=True)
        run.advance(5), run.stop()
    resumed = start(folder=tmp_path, if_exists="resume").wait()
    assert resumed.progress.step == resumed.plan[0].steps == 9
    assert_same_weights(resumed.model, expected)
