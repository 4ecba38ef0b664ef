"""The trainer on a GPU, against plain loops on the same GPU."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import (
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

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
HALVES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


def plain_loop(data, epochs, *, precision=None, clip_norm=None, optimizer=adam):
    model, losses, half = network().cuda(), [], HALVES[precision]
    opt, scaler = optimizer(model), torch.amp.GradScaler("cuda", enabled=precision == "fp16")
    for _ in range(epochs):
        for x, y in data:
            with torch.autocast("cuda", half, enabled=half is not None):
                loss = F.cross_entropy(model(x.cuda()), y.cuda())
            opt.zero_grad(), scaler.scale(loss).backward()
            if clip_norm:
                scaler.unscale_(opt), nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            scaler.step(opt), scaler.update()
            losses.append(loss.item())
    return model, losses


@pytest.mark.parametrize("clip_norm", [None, 0.5])
@pytest.mark.parametrize("precision", HALVES)
def test_a_run_equals_a_plain_loop(precision, clip_norm):
    options = {"precision": precision, "clip_norm": clip_norm}
    expected, losses = plain_loop(loader(), 3, **options)
    run = trainer(device="cuda", **options).start(loader(), loader(40), epochs=3, paused=True)
    run.advance(9), torch.rand(3, device="cuda"), run.evaluate(blobs()), run.resume()
    assert_same_weights(run.wait().model, expected)
    assert run.history["train/loss"].values.tolist() == losses


def test_auto_picks_the_gpu_and_the_optimizers_state_follows():
    first = trainer()
    first.fit(blobs(), epochs=1)
    moved = tw.Trainer(first.model, first.optimizer, nn.CrossEntropyLoss(), device="auto")
    run = moved.fit(blobs(), blobs(), epochs=1)
    assert run.model[0].weight.is_cuda
    assert all(state["exp_avg"].is_cuda for state in moved.optimizer.state.values())
    x = blobs()[0]
    assert run.predict(x).is_cpu and run.predict(x.numpy()).is_cpu and run.predict(x.cuda()).is_cuda
    assert 0 < run.memory.bytes.peak <= torch.cuda.max_memory_allocated()


def test_arrays_are_batched_on_the_device_as_a_loop_would():
    expected, _ = plain_loop(batches(100), 2)
    run = trainer(device="cuda").fit(blobs(), epochs=2, batch_size=16, shuffle=False)
    assert_same_weights(run.model, expected)


def fused(model):
    return torch.optim.AdamW(model.cuda().parameters(), 1e-2, fused=True)


@pytest.mark.parametrize("optimizer", [adam, fused])
@pytest.mark.parametrize("precision", [None, "fp16"])
def test_undo_rewind_and_a_sweep_leave_the_same_weights(precision, optimizer):
    expected, _ = plain_loop(loader(), 3, precision=precision, optimizer=optimizer)
    steered = trainer(optimizer, device="cuda", precision=precision)
    run = steered.start(loader(), loader(40), epochs=3, paused=True)
    run.advance(9), run.set_lr(1e-4), run.advance(3), run.undo(), run.find_lr(), run.resume()
    assert_same_weights(run.wait().model, expected)
    run.rewind(4), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_a_nan_batch_stays_out_of_weights_and_buffers_under_a_scaler(attended):
    data = batches()
    expected, _ = plain_loop(data[:2], 1, precision="fp16")
    data[2][0][0, 0] = float("nan")
    run = trainer(device="cuda", precision="fp16").start(data, epochs=1)
    wait_until(lambda: run.state != "running")
    assert (run.state, run.progress.step) == ("paused", 2)
    assert_same_weights(run.model, expected)


@pytest.mark.parametrize("options", [{}, {"clip_norm": 1e9}, {"precision": "bf16"}], ids=str)
def test_a_nan_batch_that_is_heard_late_is_rescued_as_if_left_out(options):
    data = batches()
    expected, _ = plain_loop(data[:2] + data[3:], 2, **options)
    data[2][0][0, 0] = float("nan")
    run = trainer(device="cuda", **options).fit(data, epochs=2, rescue=True)
    assert_same_weights(run.model, expected)


def test_a_nan_gradient_under_a_finite_loss_is_kept_out():
    def loss(output, target):
        return (output - output.detach()).abs().sqrt().sum()

    before = weights(model := network().cuda())
    with pytest.raises(FloatingPointError, match="gradient"):
        tw.Trainer(model, adam(model), loss).fit(batches(), epochs=1)
    assert_same_weights(model, before)


def test_an_exploding_loss_is_rescued():
    steered = trainer(device="cuda")
    run = steered.start(blobs(400), epochs=10, rescue=True, paused=True)
    run.advance(30), run.set_lr(100), run.resume()
    assert "rescue" in [event["kind"] for event in run.wait().events]
    assert run.evaluate(blobs(400))["accuracy"] > 0.8


def test_metrics_and_accumulation_agree_with_the_cpu():
    x, y = blobs()
    y = y.where(torch.arange(100) % 5 > 0, -100)

    def row(device):
        torch.manual_seed(0)
        model, loss = nn.Linear(8, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))
        metrics = {"top": lambda output, target: output.amax(1).mean()}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steered = tw.Trainer(model, optimizer, loss, metrics=metrics, accumulate=3, device=device)
        last = steered.fit((x, y), (x, y), epochs=2, batch_size=13, seed=0).history.epochs[-1]
        return {name: value for name, value in last.items() if "/" in name}

    assert row("cuda") == pytest.approx(row("cpu"), rel=1e-3)


def test_metrics_leave_the_device_in_batches(monkeypatch):
    """No step waits, in training or in validation."""
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", 3600)
    steered = trainer(device="cuda", clip_norm=1.0, metrics={"top": lambda x, y: x.max()})
    run = steered.start(blobs(1600), blobs(1600), epochs=1, batch_size=8, paused=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run.resume(), run.wait()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    # A snapshot, and the copy of the best weights, wait once for each tensor.
    in_steps = [each for each in waits if not each.filename.endswith("tensors.py")]
    assert len(in_steps) < 30
    assert len(run.history["train/top"]) == 200
