"""Optimizers with modes, wrappers, and rates held in tensors."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import trainwidget as tw
from tests.support import adam, assert_same_weights, batches, network, plain_loop, rates, trainer
from tests.zoo.cases import Lookahead, schedule_free


def used_weights(epochs, make=schedule_free):
    made = []

    def optimizer(model):
        made.append(make(model))
        made[0].train()
        return made[0]

    model, _ = plain_loop(batches(), epochs, optimizer=optimizer)
    made[0].eval()
    return model.eval()


def test_a_schedule_free_run_is_judged_and_saved_on_its_averaged_weights(tmp_path):
    run = trainer(schedule_free).start(batches(), batches(), epochs=3, folder=tmp_path, paused=True)
    run.advance(epochs=2)
    expected, x = used_weights(2), batches()[0][0]
    assert torch.equal(run.predict(x), expected(x))
    assert run.best.epoch == 2
    for file in ("best.pt", "latest.pt"):
        assert_same_weights(torch.load(tmp_path / file)["model"], expected)
    run.resume(), run.wait()
    assert_same_weights(run.model, used_weights(3))


@pytest.mark.parametrize("make", [schedule_free])
@pytest.mark.parametrize("restore_best", [False, True])
def test_a_schedule_free_run_goes_on_and_goes_back_exactly(make, restore_best):
    run = trainer(make).fit(batches(), batches(), epochs=1, restore_best=restore_best)
    run.predict(batches()[0][0]), run.add_epochs(2), run.wait()
    assert run.best.epoch == 3
    run.rewind(8), run.find_lr(), run.resume(), run.wait()
    assert_same_weights(run.model, used_weights(3, make))


def test_modes_are_found_inside_a_wrapper():
    run = trainer(lambda model: Lookahead(schedule_free(model))).fit(batches(), epochs=1)
    assert run.state == "finished"


@pytest.mark.parametrize("make", [lambda model: Lookahead(adam(model))])
def test_a_wrapped_optimizer_follows_a_schedule(make):
    run = trainer(make).fit(batches(), epochs=2, scheduler="cosine")
    assert rates(run) == rates(trainer().fit(batches(), epochs=2, scheduler="cosine"))


def test_a_rate_in_a_tensor_is_filled_in_place():
    def before_step(step, optimizer):
        if step == 4:
            optimizer.param_groups[0]["lr"].fill_(0.003)

    def optimizer(model):
        return adam(model, torch.tensor(0.01))

    expected, _ = plain_loop(batches(), 2, optimizer=optimizer, before_step=before_step)
    steered = trainer(optimizer)
    rate = steered.optimizer.param_groups[0]["lr"]
    run = steered.start(batches(), epochs=2, paused=True)
    run.advance(4), run.set_lr(0.5), run.advance(1), run.undo(), run.find_lr()
    assert steered.optimizer.param_groups[0]["lr"] is rate
    run.set_lr(0.003)
    assert rate.item() == pytest.approx(0.003)
    run.resume()
    assert_same_weights(run.wait().model, expected)
    assert steered.optimizer.param_groups[0]["lr"] is rate and rate.item() == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("scheduler", "make"),
    [
        ("cosine", lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12)),
        (tw.Schedule(lambda o, _: lr_scheduler.StepLR(o, 3)), lambda o: lr_scheduler.StepLR(o, 3)),
    ],
)
def test_a_rate_in_a_tensor_follows_a_schedule_as_in_a_plain_loop(scheduler, make):
    made = []

    def optimizer(model):
        return adam(model, torch.tensor(0.01))

    def before_step(step, optimizer):
        made[0].step() if step else made.append(make(optimizer))

    expected, _ = plain_loop(batches(), 2, optimizer=optimizer, before_step=before_step)
    run = trainer(optimizer).fit(batches(), epochs=2, scheduler=scheduler)
    assert_same_weights(run.model, expected)


def test_groups_that_share_a_tensor_can_have_their_own_rates():
    model = network()
    groups = [{"params": model[0].parameters()}, {"params": model[1:].parameters()}]
    optimizer = torch.optim.Adam(groups, torch.tensor(0.5))
    steered = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
    steered.start(batches(), epochs=1, paused=True).set_lr([0.25, 0.125])
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.25, 0.125]
