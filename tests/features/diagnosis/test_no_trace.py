"""A diagnosis leaves the run as it was, in every loop."""

import copy
import pickle
import random
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

import trainwidget as tw
from tests.contract.loops import LOOPS, STEPS, Epochs, Unwatched, has
from tests.support import adam, assert_same_weights, blobs, loader, network, trainer, weights
from trainwidget.core.commands import command
from trainwidget.core.run import send
from trainwidget.features.diagnosis import plugin
from trainwidget.features.diagnosis.checks import Check

pytestmark = pytest.mark.usefixtures("attended")


class OwnData(Epochs):
    def train(self, run):
        for _ in range(4):
            for x, y in self.loader:
                self.step(run, x, y)
            self.validate(run)


def failures(report):
    return [reason for reason in report.skipped.values() if "failed" in reason]


@pytest.mark.parametrize("kind", [*LOOPS, OwnData])
def test_the_run_goes_on_bit_for_bit(kind):
    expected, loop = kind().unwatched(), kind()
    run = loop.start(paused=True)
    for steps in (0, 6, 9):
        run.advance(steps) if steps else None
        report = run.diagnose()
        assert (run.state, list(report), failures(report)) == ("paused", [], [])
    assert {"rate_too_high", "mixes_samples", "double_softmax"} <= set(report.checked)
    run.resume()
    assert run.diagnose() is not None
    run.wait(60)
    assert has(loop, expected[-1])
    assert run.history["train/loss"].steps.tolist() == list(range(1, STEPS + 1))
    before, random_state = weights(loop.model), torch.get_rng_state()
    assert "mixes_samples" in run.diagnose().checked
    assert_same_weights(before, loop.model)
    assert torch.equal(random_state, torch.get_rng_state())
    assert run.state == "finished"


def test_gradients_that_the_loop_never_clears_are_kept():
    def trained(asks):
        model, data = network(), loader()
        optimizer = adam(model, 1.0)

        def loop(run):
            for _ in run.epochs(2):
                for x, y in run.batches(data):
                    (loss := cross_entropy(model(x), y) / 1e3).backward()
                    optimizer.step()
                    run.log(loss=loss)

        run = tw.watch(optimizer, model=model, paused=True).start(loop)
        run.advance(4)
        assert not asks or run.diagnose()[0].kind == "gradients_not_cleared"
        run.resume()
        return run.wait(60).model

    with pytest.warns(RuntimeWarning, match="old gradients pile up"):
        assert_same_weights(trained(asks=True), trained(asks=False))


def test_a_loop_that_asks_by_itself_is_answered_at_once():
    class Asks(Epochs):
        def validate(self, run):
            super().validate(run)
            with torch.no_grad():
                reports.append(run.diagnose())

    reports, expected, loop = [], Epochs().unwatched(), Asks()
    loop.start().wait(60)
    assert [each.step for each in reports] == [6, 12, 18, 24]
    assert all("dead_units" in each.checked and not failures(each) for each in reports)
    assert has(loop, expected[-1])


def test_an_ended_run_keeps_its_best_weights_and_goes_on_from_its_last():
    def trained(asks):
        run = trainer().fit(loader(), blobs(30, 1), epochs=3, restore_best=True, scheduler="cosine")
        best = weights(run.model)
        assert not asks or not run.diagnose()
        assert_same_weights(best, run.model)
        run.add_epochs(2)
        return run.wait(60).history["train/loss"].values.tolist()

    assert trained(asks=True) == trained(asks=False)


def test_a_dataset_keeps_the_state_of_its_own_generator():
    class Noisy(Dataset):
        def __init__(self):
            self.samples, self.noise = blobs(64), random.Random(0)

        def __len__(self):
            return 64

        def __getitem__(self, row):
            return self.samples[0][row] + self.noise.random(), self.samples[1][row]

    def trained(asks):
        run = trainer().start(DataLoader(Noisy(), 16), blobs(30, 1), epochs=3, paused=True)
        run.advance(5)
        assert not asks or "validation_leak" in run.diagnose().checked
        run.resume()
        return run.wait(60).model

    assert_same_weights(trained(asks=True), trained(asks=False))


def test_a_check_that_fails_in_a_trial_is_skipped_and_harms_nothing(monkeypatch):
    def dead_units(ctx):
        with ctx.replayer.trial():
            nn.init.zeros_(ctx.model[0].weight)
            raise KeyError("slip")

    monkeypatch.setattr(plugin, "ALL_CHECKS", [Check(dead_units)])
    run = trainer().fit(loader(), epochs=1)
    before = weights(run.model)
    report = run.diagnose()
    assert report.skipped == {"dead_units": "The check failed: KeyError('slip')"}
    assert [each.kind for each in report] == ["check_failed"] and "Nothing" not in repr(report)
    assert_same_weights(before, run.model)


@pytest.mark.parametrize("kind", LOOPS[:2])
def test_stop_calls_it_off(kind, monkeypatch):
    began = threading.Event()

    def never_ends(ctx):
        began.set()
        while True:
            ctx.replayer.train(ctx.steps, 0.1, None)

    monkeypatch.setattr(plugin, "ALL_CHECKS", [Check(never_ends)])
    run = kind().start(paused=True)
    run.advance(5)
    before, answer = weights(run.model), send(run, command("diagnose", "code"))
    assert began.wait(60)
    run.stop()
    assert "called off" in str(answer.exception(60))
    assert_same_weights(before, run.model)


def test_the_first_steps_leave_no_hook_in_a_copy_a_file_or_in_torch():
    model, copies, files, hooked = network(), [], [], []
    optimizer = adam(model)
    with tw.watch(optimizer, model=model) as run:
        for x, y in run.batches(loader()):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
            copies.append(copy.deepcopy(model))
            files.append(pickle.dumps(model))
            hooked.append(bool(model._forward_hooks))
            assert not nn.modules.module._has_any_global_hook()
    assert any(hooked) and not any(b"trainwidget" in each for each in files)
    for each in (part for made in [model, *copies] for part in made.modules()):
        assert not (each._forward_pre_hooks or each._forward_hooks or vars(each._forward_hooks))
    assert not torch.overrides._get_current_function_mode_stack()
    assert not optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize("given", ["apart", "in a list", "in a module"])
def test_a_frozen_transformer_keeps_its_fast_path_and_a_default_device_its_place(given):
    def trained(watch):
        torch.manual_seed(0)
        teacher = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
        model, x = nn.Linear(32, 32), torch.randn(16, 20, 32)
        optimizer = adam(model)
        teacher = nn.Sequential(teacher) if given == "in a module" else teacher
        whole = model if given == "apart" else nn.ModuleList([model, teacher.requires_grad_(False)])
        with watch(optimizer, model=whole) as run:
            for _ in range(6):
                output = model(x)
                with torch.no_grad():
                    target = teacher(x)
                with torch.device("cpu"):
                    optimizer.zero_grad()
                    (loss := nn.functional.mse_loss(output, target)).backward()
                    optimizer.step()
                    run.log(loss=loss)
        return model

    assert_same_weights(trained(tw.watch), trained(lambda *_, **__: nullcontext(Unwatched())))
