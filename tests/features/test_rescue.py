"""The alarm, the rescue and the rate sweep, on real digits."""

import math

import pytest
import torch
from torch import nn

import trainwidget as tw
from harness.made_up import add_points, blank_record
from tests.support import assert_same_weights, batches, kinds, rates, trainer, wait_until, weights
from trainwidget.core.run import record_of, send
from trainwidget.features.alarms.cures import Anomaly, lower_rate_cure


@pytest.fixture(scope="module")
def digits():
    from sklearn.datasets import load_digits

    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16).float(), torch.tensor(y)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn():
    features = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *features, nn.Linear(512, 10))


def adam(parameters, lr=1e-3):
    return torch.optim.Adam(parameters, lr, fused=True)


def sgd(parameters, lr=0.03):
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def classifier(make=mlp, optimizer=adam, **options):
    torch.manual_seed(0)
    model = make()
    return tw.Trainer(model, optimizer(model.parameters(), **options), nn.CrossEntropyLoss())


def wrecked(steered, digits, lr, **options):
    run = steered.start(digits, epochs=4, paused=True, **options)
    run.advance(100), run.set_lr(lr), run.resume()
    return run


# The last two have no high loss to show: the network dies, and the loss is that of chance.
@pytest.mark.parametrize(
    ("make", "optimizer", "lr"), [(mlp, adam, 0.3), (mlp, sgd, 10), (cnn, adam, 1), (cnn, sgd, 1)]
)
def test_a_wrecking_rate_pauses_and_one_button_rescues(make, optimizer, lr, digits, attended):
    run = wrecked(classifier(make, optimizer), digits, lr)
    wait_until(lambda: run.state != "running")
    notice = record_of(run).notice
    assert (run.state, notice.level) == ("paused", "alarm")
    assert run.progress.step <= 112 and "back to step 100" in notice.offer_label
    send(run, notice.offer).result(60)
    assert max(rates(run.wait())) <= 0.03
    assert run.evaluate(digits)["accuracy"] > 0.85


def test_rescue_works_unattended_and_the_result_can_be_replayed(digits):
    run = wrecked(classifier(), digits, 1, rescue=True).wait()
    assert kinds(run).count("rescue") == len(run.branches) == 1
    assert_same_weights(classifier().fit(digits, epochs=4, replay=run.events).model, run.model)


@pytest.mark.parametrize("lr", [1, 100])
def test_rescue_lowers_a_rate_that_was_too_high_from_the_start(lr, digits):
    run = classifier(lr=lr).fit(digits, epochs=3, rescue=True)
    assert max(rates(run)) <= 0.1
    assert run.evaluate(digits)["accuracy"] > 0.8


def test_rescue_brings_back_a_regression_that_overflows():
    torch.manual_seed(0)
    x, model = torch.randn(64, 4) * 10, nn.Linear(4, 1)
    steered = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.5), nn.MSELoss())
    run = steered.fit((x, x.sum(1)), epochs=20, rescue=True)
    assert run.history["train/loss"].values[-1] < 1


def test_rescues_are_bounded():
    steered = trainer()
    with pytest.raises(FloatingPointError):
        steered.fit([(x * torch.nan, y) for x, y in batches()], epochs=9, rescue=2)
    assert len(steered.run.branches) == 2


@pytest.mark.parametrize("poison", [torch.nan, 1e6])
def test_rescue_leaves_out_a_bad_batch_in_every_epoch_and_keeps_the_rate(poison, digits):
    data = list(zip(digits[0].clone().split(64), digits[1].split(64), strict=True))
    data[12][0][0] = poison
    run = classifier().fit(data, epochs=7, rescue=2)
    assert set(rates(run)) == {1e-3} and "batch 13 of epoch 7" in record_of(run).notice.text
    assert_same_weights(run.model, classifier().fit(data[:12] + data[13:], epochs=7).model)
    assert_same_weights(run.model, classifier().fit(data, epochs=7, replay=run.events).model)


def test_rescue_does_not_blame_a_lowered_peak_for_a_bad_batch(digits):
    data = list(zip(digits[0].clone().split(16), digits[1].split(16), strict=True))
    data[20][0][0] = 1e6
    options = {"epochs": 1, "scheduler": "one_cycle", "rescue": True, "paused": True}
    run = classifier(lr=1e-2).start(data, **options)
    run.advance(10), run.set_lr(5e-3, peak=True), run.resume()
    (event,) = [each for each in run.wait().events if each["kind"] == "set_lr"]
    assert event["now"] < event["previous"] < event["lr"]
    assert len(run.branches) == 1 and "drop_batch" in kinds(run)


@pytest.mark.parametrize("peak", [False, True])
def test_rescue_leaves_out_a_nan_batch_that_comes_just_after_a_change_of_rate(peak, digits):
    data = list(zip(digits[0].clone().split(16), digits[1].split(16), strict=True))
    data[12][0][0] = torch.nan
    options = {"epochs": 1, "scheduler": "one_cycle", "rescue": True, "paused": True}
    run = classifier(lr=1e-2).start(data, **options)
    run.advance(10), run.set_lr(5e-3, peak=peak), run.resume()
    assert run.wait().state == "finished" and run.progress.step == len(data) - 1
    assert len(run.branches) == 1


def test_in_a_script_an_explosion_only_warns(digits):
    with pytest.warns(RuntimeWarning, match="exploded.*rescue=True"):
        assert classifier(lr=1).fit(digits, epochs=1).state == "finished"


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_regression_on_single_heavy_tailed_samples_raises_no_alarm(scale):
    for seed in range(3):
        torch.manual_seed(seed)
        x, model = torch.randn(60, 4), nn.Linear(4, 1)
        y = scale * (x[:, 0] + torch.randn(60) * torch.randn(60).exp())
        with torch.no_grad():
            y[0] = model(x[0])  # the first loss is zero by luck
        steered = tw.Trainer(model, sgd(model.parameters(), 1e-3), nn.MSELoss())
        assert steered.fit((x, y), epochs=2, batch_size=1, shuffle=False).events == []


def test_an_unshuffled_series_with_a_trend_raises_no_alarm():
    torch.manual_seed(0)
    time, model = torch.linspace(0, 100, 1000), nn.Linear(1, 1)
    steered = tw.Trainer(model, adam(model.parameters(), 1e-2), nn.MSELoss())
    run = steered.fit((time[:, None], time + torch.randn(1000)), epochs=2, shuffle=False)
    losses = run.history["train/loss"].values
    assert losses.max() > 100 * losses[0]


def test_one_cycle_a_sound_raise_and_a_harder_phase_raise_no_alarm(digits):
    x, y = digits
    phases = [
        tw.Phase("cycle", epochs=3, lr=0.03, scheduler="one_cycle"),
        tw.Phase("other labels", epochs=2, lr=1e-3, data=(x * 3, (y + 1) % 10)),
        tw.Phase("back", epochs=1, lr=1e-2),
    ]
    run = classifier().start(digits, phases=phases, paused=True)
    run.advance(250), run.set_lr(1e-2), run.resume()
    assert "alarm" not in kinds(run.wait())
    assert run.history["train/loss"].values.max() > 20


@pytest.mark.parametrize("optimizer", [adam, sgd])
@pytest.mark.parametrize("trained", [0, 150])
def test_the_offered_rate_trains_well(optimizer, trained, digits):
    made = classifier(optimizer=optimizer, lr=2e-4)
    run = made.start(digits, phases=[tw.Phase("a")], paused=True)
    if trained:
        run.advance(trained)
    before, lr = weights(run.model), run.lr
    sweep = run.find_lr()
    assert_same_weights(run.model, before)
    assert (run.lr, run.progress.step, len(sweep.rates)) == (lr, trained, len(sweep.losses))
    run.set_lr(sweep.lr), run.advance(150)
    assert 3e-3 < sweep.lr < 0.2 and run.evaluate(digits)["loss"] < 0.18


def test_no_rate_is_offered_where_the_present_one_is_as_good(digits):
    run = classifier(deep, sgd, lr=0.05).start(digits, epochs=40, seed=0, paused=True)
    run.advance(1200)
    assert run.find_lr().lr is None


def deep():
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("step", "lr"), [(10, 1), (10, 3), (20, 1), (20, 3), (43, 1)])
def test_a_network_that_dies_early_is_rescued(step, lr, digits):
    made = classifier(deep, sgd, lr=0.05)
    run = made.fit(digits, epochs=5, seed=0, rescue=True, replay=[tw.at(step).set_lr(lr)])
    assert "rescue" in kinds(run) and run.evaluate(digits)["accuracy"] > 0.85


@pytest.mark.parametrize("options", [{"scheduler": "one_cycle"}, {"warmup": 50}])
def test_an_offer_becomes_the_peak_of_a_schedule(options, digits):
    run = classifier(deep, sgd, lr=1e-3).start(digits, epochs=4, seed=0, paused=True, **options)
    offer = run.find_lr().lr
    run.set_lr(offer, peak=True), run.resume()
    assert max(rates(run.wait())) == pytest.approx(offer, rel=0.02)
    assert run.evaluate(digits)["accuracy"] > 0.8


def test_a_run_that_was_never_sound_is_taken_back_to_its_start():
    record = blank_record()
    add_points(
        record, "train/loss", [2.3, 2.6, 9, 40, 8, 12, 5, 4, 4.4, 4.1, 4.6, 4.2] + [3.5] * 19
    )
    record.earliest = 0
    dead = Anomaly("The network has died.", None, since=25)
    assert lower_rate_cure(record, dead, "train/loss", math.inf).step == 0
