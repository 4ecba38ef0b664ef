"""``ema=``, against torch's AveragedModel in a plain loop."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, loader, network, trainer

X, Y = VALID = blobs(30, seed=1)


def plain(epochs, before_epoch=lambda epoch, model: None):
    model = network()
    optimizer, average = adam(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for epoch in range(epochs):
        before_epoch(epoch, model)
        for x, y in loader():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            average.update_parameters(model)
    return model, average.module.eval()


def test_the_model_keeps_its_trained_weights_and_all_that_looks_gets_the_average(tmp_path):
    model, average = plain(2)
    ours, seen = trainer(ema=0.9), []
    view = tw.views.Plot(lambda axes, model: seen.append(model[0].weight.clone()))
    run = ours.fit(loader(), VALID, epochs=2, folder=tmp_path, views=[view])
    assert torch.equal(run.predict(X), average(X))
    loss = F.cross_entropy(average(X), Y).item()
    assert run.history["valid/loss"].values[-1] == pytest.approx(loss)
    assert torch.equal(seen[-1], average[0].weight)
    assert_same_weights(torch.load(tmp_path / "best.pt")["model"], average)
    assert_same_weights(ours.model, model)


def test_the_average_survives_a_sweep_an_undo_and_a_resume(tmp_path):
    model, average = plain(2)
    run = trainer(ema=0.9).start(loader(), epochs=2, paused=True, folder=tmp_path)
    run.advance(2)
    run.rewind(0)
    run.advance(4)
    run.find_lr()
    run.set_lr(0.1)
    run.advance(5)
    run.undo()
    run.advance(5)
    run.stop()
    again = trainer(ema=0.9)
    run = again.fit(loader(), epochs=2, folder=tmp_path, if_exists="resume")
    assert torch.equal(run.predict(X), average(X))
    assert_same_weights(again.model, model)


def test_the_average_carries_on_into_a_second_fit():
    _, average = plain(2)
    ours = trainer(ema=0.9)
    ours.fit(loader(), epochs=1)
    assert torch.equal(ours.fit(loader(), epochs=1).predict(X), average(X))


def test_restore_best_leaves_the_best_average_and_the_run_can_go_on():
    (_, first), (_, last) = plain(1), plain(3)
    ours = trainer(ema=0.9)
    run = ours.fit(loader(), VALID, epochs=2, restore_best=True, monitor_mode="max")
    assert_same_weights(ours.model, first)
    assert torch.equal(run.predict(X), first(X))
    run.add_epochs(1)
    loss = run.wait().history["valid/loss"].values[-1]
    assert loss == pytest.approx(F.cross_entropy(last(X), Y).item())


def test_large_frozen_weights_that_trained_earlier_are_averaged_and_kept_apart(monkeypatch):
    monkeypatch.setattr("trainwidget.torchutil.frozen.LEAST_BYTES", 1)
    model, average = plain(2, lambda epoch, model: model[0].requires_grad_(not epoch))
    ours = trainer(ema=0.9)
    phases = [tw.Phase("all", epochs=1), tw.Phase("top", epochs=1, trainable=["1", "4"])]
    run = ours.start(loader(), VALID, phases=phases, paused=True, restore_best=True)
    run.advance(12)
    run.rewind(9)
    run.resume()
    assert run.wait().best.epoch == 2
    assert_same_weights(ours.model, average)
    assert not torch.equal(model[0].weight, average[0].weight)


@pytest.mark.slow
def test_the_average_comes_back_from_another_process():
    _, average = plain(1)
    run = trainer(ema=0.9).fit(loader(), epochs=1, processes=1)
    assert torch.equal(run.predict(X), average(X))


@pytest.mark.parametrize("ema", [1, -0.1, True, "0.9"])
def test_a_decay_that_is_no_fraction_is_refused(ema):
    with pytest.raises((TypeError, ValueError), match="ema"):
        tw.Trainer(model := nn.Linear(1, 1), adam(model), ema=ema)
