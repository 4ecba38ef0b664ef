"""Runs on the stand-in accelerator. ``test_stand_in.py`` gives them a process of their own."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from harness import accelerator
from tests.fixtures import attended, quiet_and_strict  # noqa: F401
from tests.support import (
    Unwatched,
    adam,
    assert_same_weights,
    batches,
    blobs,
    loader,
    network,
    trainer,
    wait_until,
    weights,
)
from trainwidget.core.run import record_of
from trainwidget.torchutil.randomness import Randomness
from trainwidget.torchutil.tensors import copied

DEVICE = accelerator.install()


def plain_loop(data, epochs, *, clip_norm=None):
    model, losses = network().to(DEVICE), []
    optimizer = adam(model)
    for _ in range(epochs):
        for x, y in data:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE))
            loss.backward()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            losses.append(loss.item())
    return model, losses


def test_the_device_refuses_mixing_counts_waits_and_has_its_own_generator():
    there = torch.arange(3.0, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.stack([there[0], torch.tensor(1.0)])
    accelerator.waits.clear()
    doubled, state = there * torch.tensor(2.0), torch.get_rng_state()
    torch.rand(2, device=DEVICE)
    assert not accelerator.waits and torch.equal(state, torch.get_rng_state())
    assert (doubled.tolist(), doubled.sum().item()) == ([0, 2, 4], 6)
    assert accelerator.waits.total() == 2


@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_training_and_undo_equal_a_plain_loop(clip_norm):
    expected, losses = plain_loop(loader(50), 2, clip_norm=clip_norm)
    steered = trainer(device="auto", clip_norm=clip_norm)
    run = steered.start(loader(50), loader(20), epochs=2, paused=True)
    run.advance(3), run.set_lr(1e-4), run.advance(2), run.undo(), run.evaluate(blobs(20))
    torch.rand(3, device=DEVICE), run.resume()
    assert_same_weights(run.wait().model, expected)
    assert run.history["train/loss"].values.tolist() == losses
    x = blobs(4)[0]
    assert run.predict(x).is_cpu and run.predict(x.to(DEVICE)).device == DEVICE


def test_a_resumed_run_equals_a_plain_loop(tmp_path):
    expected, _ = plain_loop(loader(50), 2)
    options = {"epochs": 2, "folder": tmp_path / "run", "if_exists": "resume"}
    run = trainer(device=DEVICE).start(loader(50), loader(20), paused=True, **options)
    run.advance(5), run.stop()
    resumed = trainer(device=DEVICE).fit(loader(50), loader(20), **options)
    assert_same_weights(resumed.model, expected)


def test_metrics_and_accumulation_agree_with_the_cpu():
    torchmetrics = pytest.importorskip("torchmetrics")

    def row(device):
        torch.manual_seed(0)
        model, loss = nn.Linear(8, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
        f1 = torchmetrics.F1Score("multiclass", num_classes=3)
        metrics = {"top": lambda output, _: output.amax(1).mean(), "f1": f1}
        metrics["on the host"] = lambda output, _: output.cpu().mean()
        steered = tw.Trainer(model, adam(model), loss, metrics=metrics, accumulate=2, device=device)
        last = steered.fit(blobs(40), blobs(20), epochs=1, batch_size=13, seed=0).history.epochs[-1]
        return {name: value for name, value in last.items() if "/" in name}

    assert row(DEVICE) == pytest.approx(row("cpu"), rel=1e-5)


def test_a_step_never_waits_and_validation_hardly_at_all(monkeypatch):
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", 3600)
    steered = trainer(device=DEVICE, clip_norm=1.0, metrics={"top": lambda x, y: x.max()})
    run = steered.start(blobs(80), blobs(80), epochs=1, batch_size=4, paused=True)
    accelerator.waits.clear()
    run.resume(), run.wait()
    assert accelerator.waits.total() <= 12, accelerator.waits  # of 20 steps and 20 batches


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"precision": "fp16"}])
def test_accumulation_never_waits_and_a_scaler_once_a_step_as_in_a_plain_loop(options):
    accelerator.waits.clear()
    trainer(device=DEVICE, **options).fit(batches(), epochs=1)
    own = sum(n for module, n in accelerator.waits.items() if ".trainer." in module)
    assert own <= (0 if "accumulate" in options else 6)


def test_accumulated_batches_with_ignored_targets_weigh_as_on_the_cpu():
    def trained(device):
        torch.manual_seed(0)
        data, model = batches(), nn.Linear(8, 3)
        for index, count in enumerate([16, 3, 0, 5, 16, 1]):
            data[index] = data[index][0], data[index][1].index_fill(0, torch.arange(count), -100)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        made = tw.Trainer(model, optimizer, F.cross_entropy, accumulate=3, device=device)
        return made.fit(data, epochs=1).model.cpu().state_dict()

    torch.testing.assert_close(trained(DEVICE), trained("cpu"))


def test_a_logged_parameter_has_the_value_of_its_step():
    model, seen = nn.Linear(8, 1), []

    def forward(model, batch):
        seen.append(model.bias.item())
        return {"loss": model(batch[0]).square().mean(), "bias": model.bias}

    run = tw.Trainer(model, adam(model), forward=forward, device=DEVICE).fit(batches(), epochs=1)
    assert run.history["train/bias"].values.tolist() == seen


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_a_model_on_two_devices_trains_as_on_one(clip_norm):
    class Split(nn.Sequential):
        def forward(self, x):
            return self[2:](self[1](self[0](x)).to(self[2].weight.device)).to(x.device)

        def __getitem__(self, index):
            layers = list(self.children())[index]
            return nn.Sequential(*layers) if isinstance(index, slice) else layers

    def trained(first, second):
        torch.manual_seed(0)
        model = Split(
            nn.Linear(8, 4).to(first),
            nn.BatchNorm1d(4).to(first),
            nn.Linear(4, 3).to(second),
            nn.BatchNorm1d(3).to(second),
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steered = tw.Trainer(model, optimizer, nn.CrossEntropyLoss(), clip_norm=clip_norm)
        return steered.fit(batches(48), batches(16), epochs=1).model.cpu().state_dict()

    for devices in [(DEVICE, "cpu"), ("cpu", DEVICE)]:
        torch.testing.assert_close(trained(*devices), trained("cpu", "cpu"))


@pytest.mark.parametrize("seed", [None, 0])
def test_the_default_device_is_followed(seed):
    def forward(model, batch):
        return F.cross_entropy(model(batch[0] + torch.zeros(8)), batch[1])

    data = tuple(each.numpy() for each in blobs(40))
    with torch.device(DEVICE):
        model = network()
        run = tw.Trainer(model, adam(model), forward=forward).fit(data, data, epochs=1, seed=seed)
        assert run.evaluate(data)["loss"] == run.history["valid/loss"].values[-1]
        assert run.predict(data[0]).shape == (40, 3)


def poisoned(index):
    data = batches()
    data[index][0][0, 0] = float("nan")
    return data


@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_a_nan_batch_stays_out_of_weights_and_buffers(clip_norm):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    expected = trainer(sgd, device=DEVICE, clip_norm=clip_norm).fit(batches()[:2], epochs=1).model
    with pytest.raises(FloatingPointError, match="at step 3"):
        (steered := trainer(sgd, device=DEVICE, clip_norm=clip_norm)).fit(poisoned(2)[:3], epochs=1)
    assert_same_weights(steered.model, expected)


def test_a_nan_gradient_under_a_finite_loss_is_kept_out():
    def loss(output, target):
        return (output - output.detach()).abs().sqrt().sum()

    before = weights(model := network().to(DEVICE))
    with pytest.raises(FloatingPointError, match="gradient"):
        tw.Trainer(model, adam(model), loss).fit(batches(), epochs=1)
    assert_same_weights(model, before)


@pytest.mark.parametrize("heard_after", [0, 3600])
def test_a_nan_batch_that_is_heard_late_is_rescued_as_if_left_out(heard_after, monkeypatch):
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", heard_after)
    data = poisoned(2)
    expected, losses = plain_loop(data[:2] + data[3:], 2)
    run = trainer(device=DEVICE).fit(data, epochs=2, rescue=True)
    assert_same_weights(run.model, expected)
    assert run.history["train/loss"].values.tolist() == losses
    assert_same_weights(
        trainer(device=DEVICE).fit(data, epochs=2, replay=run.events).model, expected
    )


def test_a_nan_batch_is_survived_without_snapshots():
    off = tw.Snapshots(megabytes=0)
    run = trainer(device=DEVICE).fit(poisoned(2), epochs=2, rescue=True, snapshots=off)
    assert all(each.isfinite().all() for each in run.model.state_dict().values())
    assert np.isfinite(run.history.epochs[-1]["train/loss"])


def test_a_nan_batch_pauses_an_attended_run(attended):  # noqa: F811
    run = trainer(device=DEVICE).start(poisoned(2), epochs=2)
    wait_until(lambda: run.state != "running")
    assert run.state == "paused" and "batch 3 of epoch 1" in record_of(run).notice.text
    run.stop()


def drawn(run):
    scenes = record_of(run).views
    assert not [scene.data for scene in scenes if scene.kind in ("error", "note")]
    return len(scenes)


def test_views_draw_and_leave_no_trace(attended):  # noqa: F811
    expected, _ = plain_loop(loader(50), 1)
    views = [tw.views.Confusion(), tw.views.Worst(), tw.views.Layers()]
    run = trainer(device=DEVICE).start(loader(50), loader(20), epochs=1, views=views, paused=True)
    run.advance(2), run.resume()
    assert_same_weights(run.wait().model, expected)
    assert drawn(run) == 3


@pytest.fixture
def recipe(attended):  # noqa: F811
    return {"epochs": 1, "device": "auto", "seed": 0}


@accelerator.without_doubles()
def test_a_classifier(recipe):
    x, y = (each.numpy() for each in blobs(40))
    run = tw.train_classifier(
        None, x[:, :2].astype(float), y, views=[tw.views.Boundary()], **recipe
    )
    assert run.predict(x[:, :2].astype(float)).shape == (40,) and drawn(run)


@accelerator.without_doubles()
def test_a_regressor(recipe):
    x = np.linspace(0, 1, 40)[:, None]
    run = tw.train_regressor(None, x, 2 * x[:, 0], views=[tw.views.Fit()], **recipe)
    assert run.predict(x).shape == (40,) and drawn(run)


def test_a_forecaster(recipe):
    series, views = np.sin(np.arange(80.0)), [tw.views.Forecast()]
    run = tw.train_forecaster(None, series, window=6, horizon=2, views=views, **recipe)
    assert len(run.forecast(steps=5)) == 5 and drawn(run)
    assert len(run.predict(series[None, :6])) == 1


def test_shared_and_expanded_buffers_come_through_sound_and_nan_batches():
    model, mask = network().to(DEVICE), torch.full((3,), 1.5, device=DEVICE)
    model[0].register_buffer("mask", mask), model[4].register_buffer("mask", mask)
    model.register_buffer("ones", torch.ones(1, device=DEVICE).expand(4))
    with pytest.raises(FloatingPointError):
        tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit(poisoned(2), epochs=1)
    assert (model[0].mask.tolist(), model.ones.tolist()) == ([1.5] * 3, [1.0] * 4)


def own_loop(model, optimizer, data, epochs=2):
    def loop(run):
        for _ in run.epochs(epochs):
            for x, y in run.batches(data):
                optimizer.zero_grad()
                device = next(model.parameters()).device
                (loss := F.cross_entropy(model(x.to(device)), y.to(device))).backward()
                optimizer.step()
                run.log(loss=loss, half=loss.half())

    return loop


def watched(model, data, **options):
    optimizer = adam(model)
    return tw.watch(optimizer, model=model, **options).start(own_loop(model, optimizer, data))


def test_the_device_counts_its_memory_and_has_noise_only_in_backward():
    before, weight = accelerator.memory.used, torch.randn(64, 64, device=DEVICE).requires_grad_()
    assert accelerator.memory.used - before == weight.nbytes
    with accelerator.with_noise():
        losses = [(weight @ weight).sum() for _ in range(2)]
        one, other = (torch.autograd.grad(each, weight)[0].cpu() for each in losses)
    assert losses[0] == losses[1] and not one.equal(other) and one.allclose(other, atol=1e-4)


@accelerator.with_noise()
@pytest.mark.parametrize("is_changed", [False, True])
def test_noise_in_a_bias_before_batch_norm_is_no_difference_but_other_data_is(is_changed):
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten()
    run = watched(nn.Sequential(*layers).to(DEVICE), data := batches(), paused=True)
    run.advance(2)
    if is_changed:
        run.set_lr(1e-3), run.advance(), run.undo(), data[2][0].neg_()
        with pytest.warns(RuntimeWarning, match="not exact"):
            run.advance()
    else:
        run.try_out("lr", [1e-7, 1e-1, 1e-6], steps=4)
        assert run.state == "paused", repr(record_of(run).error)
        assert not record_of(run).inexact and run.lr == 1e-1


def test_a_watched_loop_fetches_its_values_once_for_each_report(monkeypatch):
    """Each look at the clock finds that a step of 40 ms has passed."""
    steps = []
    monkeypatch.setattr("trainwidget.core.timing.perf_counter", lambda: 0.0401 * len(steps))
    optimizer = adam(model := network().to(DEVICE))
    optimizer.register_step_post_hook(lambda *_: steps.append(None))
    accelerator.waits.clear()
    with tw.watch(optimizer, model=model) as run:
        own_loop(model, optimizer, batches() * 10, epochs=1)(run)
    assert 6 <= accelerator.waits["trainwidget.torchutil.transfers"] <= 5 * 0.04 * 60 + 6
    assert len(run.history["train/loss"].values) == 60


def test_a_copy_of_many_small_tensors_waits_once_and_keeps_their_layout():
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    state = [image, image[:, :2], torch.tensor(True), torch.ones(0), torch.arange(3).expand(2, 3)]
    there = [each.to(DEVICE) for each in state]
    accelerator.waits.clear()
    back = copied(there)
    assert accelerator.waits.total() == 1 and back[0].stride() == image.stride()
    torch.testing.assert_close(back, state, rtol=0, atol=0)


def test_a_loss_with_one_element_in_one_dimension():
    def losses(device):
        def forward(model, batch):
            return F.cross_entropy(model(batch[0]), batch[1]).reshape(1)

        torch.manual_seed(0)
        made = tw.Trainer(model := nn.Linear(8, 3), adam(model), forward=forward, device=device)
        return made.fit(batches(), batches(), epochs=1).history["train/loss"].values.tolist()

    assert losses(DEVICE) == pytest.approx(losses("cpu"))


def test_the_default_device_reaches_a_loop_in_the_background_and_is_taken_away():
    def loop(run):
        for _ in run.steps(4):
            optimizer.zero_grad()
            (loss := model(torch.randn(4, 8)).square().mean()).backward()
            optimizer.step()
            run.log(loss=loss)

    for device in (DEVICE, None):  # the second may be given the same thread
        torch.set_default_device(device)
        try:
            optimizer = adam(model := network())
            run = tw.watch(optimizer, model=model).start(loop).wait()
            run.rewind(1), run.resume()
            assert run.wait().progress.step == 4
        finally:
            torch.set_default_device(None)


class ShuffledThere:
    def __iter__(self):
        x, y = (each.to(DEVICE) for each in blobs(96))
        return ((x[rows], y[rows]) for rows in torch.randperm(96, device=DEVICE).split(16))


class Split(nn.Sequential):
    """Its first layer is on the CPU."""

    def forward(self, x):
        return self[2](self[1](self[0](x).to(DEVICE))).cpu()


def split():
    torch.manual_seed(0)
    return Split(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 3).to(DEVICE))


@pytest.mark.parametrize(
    ("make", "data"), [(lambda: network().to(DEVICE), ShuffledThere()), (split, batches())]
)
def test_what_the_data_or_a_later_layer_draws_on_the_device_goes_back(make, data):
    own_loop(expected := make(), adam(expected), data)(Unwatched())
    run = watched(make(), data, paused=True)
    run.advance(3), run.set_lr(1e-4), run.advance(5), run.undo(), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_the_generator_of_each_device_is_saved(monkeypatch):
    states, module = {0: torch.tensor(0), 1: torch.tensor(1)}, torch.get_device_module(DEVICE)
    monkeypatch.setattr(module, "device_count", lambda: 2)
    monkeypatch.setattr(module, "get_rng_state", lambda device: states[device.index])
    monkeypatch.setattr(module, "set_rng_state", lambda x, device: states.update({device.index: x}))
    saved = Randomness(DEVICE).state_dict()
    states.update({0: torch.tensor(5), 1: torch.tensor(6)})
    Randomness(DEVICE).load_state_dict(saved)
    assert states == {0: 0, 1: 1}
    Randomness(torch.device(DEVICE.type, 1)).load_state_dict(saved)  # it resumes on the other one
    assert states[1] == 0


def test_data_on_the_device_stays_there():
    x, y = (each.to(DEVICE) for each in blobs(40))
    accelerator.waits.clear()
    trainer(device=DEVICE).fit((x, y), epochs=1)
    assert "trainwidget.torchutil.tensors" not in accelerator.waits


def test_a_sweep_leaves_data_on_the_device_where_it_is():
    model, data = nn.Linear(8, 3).to(DEVICE), [[x.to(DEVICE) for x in each] for each in batches()]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def loop(run):
        for x, y in run.batches(data):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    run = tw.watch(optimizer, model=model, paused=True).start(loop)
    run.advance(3)
    accelerator.waits.clear()
    assert len(run.find_lr().losses) > 10
    assert "trainwidget.features.diagnosis.fresh_steps" not in accelerator.waits
    assert "check_failed" not in [each.kind for each in run.diagnose()]


@accelerator.without_doubles()
def test_a_diagnosis_needs_no_doubles():
    torch.manual_seed(0)
    layers = [each for _ in range(8) for each in (nn.Linear(8, 8), nn.Sigmoid())]
    model = nn.Sequential(*layers, nn.Linear(8, 3)).to(DEVICE)
    made = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), F.cross_entropy)
    report = made.fit(batches(), epochs=1).diagnose()
    assert "vanishing_gradients" in [each.kind for each in report]


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_goes_back_after_its_end_has_moved_all_to_the_cpu():
    lightning = pytest.importorskip("lightning.pytorch")

    class StandIn(lightning.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Module(lightning.LightningModule):
        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return adam(self)

    (module := Module()).net = network()
    strategy = lightning.strategies.SingleDeviceStrategy(DEVICE, StandIn())
    made = lightning.Trainer(strategy=strategy, max_epochs=1, barebones=True)
    run = tw.lightning.start(made, module, loader(50), paused=True)
    run.advance(2), run.set_lr(1e-4), run.resume(), run.wait()
    assert run.predict(blobs(4)[0]).shape == (4, 3)
    run.undo(), run.resume()
    assert_same_weights(run.wait().model.net, plain_loop(loader(50), 1)[0].cpu())
