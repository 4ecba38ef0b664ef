"""diagnose and find_lr experiment on a watched loop's model, and never run the loop."""

import queue
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Sampler, TensorDataset

import trainwidget as tw
from benchmarks.diagnosis.jobs import job
from benchmarks.diagnosis.loops import hugging_face
from tests.contract.loops import LOOPS, HuggingFace, Lightning, Module, Steps, has
from tests.support import adam, assert_same_weights, blobs, loader, network, trainer
from trainwidget.core.run import record_of

pytestmark = pytest.mark.usefixtures("attended")
X, Y = blobs(640)


def diagnose(run):
    report = run.diagnose()
    assert "dead_units" in report.checked
    assert not [reason for reason in report.skipped.values() if "failed" in reason]


def find_lr(run):
    assert len(run.find_lr().losses) > 50


@pytest.fixture(params=[diagnose, find_lr])
def ask(request):
    return request.param


def learn(run, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log(loss=loss)


def paused_at(step, optimizer, model, loop):
    run = tw.watch(optimizer, model=model, paused=True).start(loop)
    run.advance(step)
    return run


def finished(run):
    run.resume()
    assert run.wait(60).state == "finished"
    return run


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))


def trained(make_loop, ask=None, at=9):
    """The model, and whatever else the loop keeps."""
    model, kept = network(), []
    optimizer = adam(model)
    run = paused_at(at, optimizer, model, partial(make_loop, model, optimizer, kept))
    if ask:
        ask(run)
    finished(run)
    return model, kept


def stops_early(model, optimizer, kept, run):
    best, patience, data = float("inf"), 0, loader()
    for _ in run.epochs(6):
        for x, y in run.batches(data):
            learn(run, optimizer, cross_entropy(model(x), y))
        with torch.no_grad():
            kept.append(loss := float(cross_entropy(model.eval()(X), Y)))
        model.train()
        best, patience = min(best, loss), 0 if loss < best else patience + 1
        if patience == 2:
            break


def counts_its_steps(model, optimizer, kept, run):
    data = loader()
    for _ in run.epochs(100):
        for x, y in run.batches(data):
            learn(run, optimizer, cross_entropy(model(x), y))
            kept.append(len(kept))
            if len(kept) >= 12:
                return


def one_cycle(model, optimizer, kept, run):
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=11)
    for _ in run.steps(11):
        rows = torch.randint(640, (16,))
        learn(run, optimizer, cross_entropy(model(X[rows]), Y[rows]))
        scheduler.step()
        kept.append(optimizer.param_groups[0]["lr"])


class WarmUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.after = lr_scheduler.ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 3:
            self.after.step()


def warms_up(model, optimizer, kept, run):
    scheduler, data = WarmUp(optimizer), loader()
    for _ in run.epochs(4):
        for x, y in run.batches(data):
            learn(run, optimizer, cross_entropy(model(x), y))
            scheduler.step()
            kept.append(optimizer.param_groups[0]["lr"])


def has_hooks(model, optimizer, kept, run):
    data, first = loader(), next(model.parameters())
    model[0].register_forward_hook(lambda *_: kept.append("forward"))
    model.register_forward_pre_hook(lambda *_: kept.append("before"))
    first.register_hook(lambda _: kept.append("gradient"))
    first.register_post_accumulate_grad_hook(lambda _: kept.append("accumulated"))
    optimizer.register_step_post_hook(lambda *_: kept.append("step"))
    for _ in run.epochs(4):
        for x, y in run.batches(data):
            learn(run, optimizer, cross_entropy(model(x), y))


def scales(model, optimizer, kept, run):
    scaler, data = torch.amp.GradScaler("cpu", growth_interval=4), loader()
    for _ in run.epochs(4):
        for x, y in run.batches(data):
            optimizer.zero_grad()
            scaler.scale(loss := cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            run.log(loss=loss)
            kept.append(scaler.get_scale())


class Reshuffles(Sampler):
    def __init__(self):
        self.rows, self.noise, self.passes = list(range(96)), np.random.default_rng(0), 0

    def __len__(self):
        return 96

    def __iter__(self):
        self.passes += 1
        self.noise.shuffle(self.rows)
        return iter(self.rows)


def has_a_sampler(model, optimizer, kept, run):
    data = DataLoader(TensorDataset(X, Y), 16, sampler=Reshuffles(), generator=torch.Generator())
    for _ in run.epochs(3):
        for x, y in run.batches(data):
            learn(run, optimizer, cross_entropy(model(x), y))
    kept += [data.sampler.passes, data.generator.get_state().tolist()]


def has_workers(model, optimizer, kept, run):
    options = {"num_workers": 1, "persistent_workers": True, "shuffle": True}
    data = DataLoader(TensorDataset(X, Y), 32, **options)
    for _ in run.epochs(2):
        for x, y in run.batches(data):
            learn(run, optimizer, cross_entropy(model(x), y))
            kept.append(y.tolist())


LOOP_SHAPES = [stops_early, counts_its_steps, one_cycle, warms_up, has_hooks, scales, has_a_sampler]


@pytest.mark.parametrize("loop", [*LOOP_SHAPES, pytest.param(has_workers, marks=pytest.mark.slow)])
def test_the_loop_does_all_as_if_nobody_had_asked(loop):
    (model, kept), (expected, unasked) = trained(loop, both), trained(loop)
    assert kept == unasked != []
    assert_same_weights(model, expected)


def both(run):
    diagnose(run)
    find_lr(run)


def test_trainers_warm_up_goes_on_into_the_scheduler_that_it_holds(ask):
    def rates(asks):
        made = trainer()
        schedule = tw.Schedule(WarmUp(made.optimizer), "step")
        run = made.start(loader(), epochs=4, scheduler=schedule, paused=True)
        run.advance(6)
        if asks:
            ask(run)
        return finished(run).history["lr"].values.tolist()

    assert rates(asks=True) == (expected := rates(asks=False))
    assert expected[-1] < expected[-2]


def test_the_loops_files_and_views_are_left_alone(ask, tmp_path):
    model, file = network(), tmp_path / "mine.pt"
    optimizer, whole = adam(model), torch.zeros(2, 12)
    losses, row = np.memmap(tmp_path / "losses", "f4", "w+", shape=12), whole[1]

    def loop(run):
        for step in run.steps(12):
            learn(run, optimizer, loss := cross_entropy(model(X[step::13]), Y[step::13]))
            losses[step] = row[step] = loss.item()
            torch.save(model.state_dict(), file)

    run = paused_at(6, optimizer, model, loop)
    written = file.stat().st_mtime_ns, file.read_bytes()
    ask(run)
    assert (file.stat().st_mtime_ns, file.read_bytes()) == written
    assert not losses[6:].any()
    curve = finished(run).history["train/loss"].values
    losses.flush()
    assert np.allclose(np.fromfile(tmp_path / "losses", "f4"), curve)
    assert np.allclose(whole[1], curve)


@pytest.mark.parametrize("kind", LOOPS[1:4])
def test_before_any_step_it_says_to_take_one(kind):
    torch.compiler.reset()
    run = kind().start(paused=True)
    with pytest.raises(tw.CommandError, match="Take a step"):
        run.find_lr()
    assert "Take a step" in run.diagnose().skipped["rate_too_high"]
    run.advance(1)
    find_lr(run)


@pytest.mark.parametrize("kind", [Lightning, HuggingFace])
def test_a_framework_needs_no_step_first(kind):
    expected, loop = kind().unwatched(), kind()
    run = loop.start(paused=True)
    both(run)
    finished(run)
    assert has(loop, expected[-1])


def test_lightnings_logs_hear_nothing_of_a_sweep_before_the_first_step(monkeypatch, tmp_path):
    def training_step(self, batch):
        self.log("seen", loss := self.net(*batch)["loss"])
        for each in self.loggers:
            each.log_metrics({"direct": 1})
        return loss

    monkeypatch.setattr(Module, "training_step", training_step)
    logger, logged = CSVLogger(tmp_path), queue.SimpleQueue()
    logger.log_metrics = lambda *given, **named: logged.put(given or named)
    arguments = Lightning().arguments(logger=logger, log_every_n_steps=1, num_sanity_val_steps=0)
    run = tw.lightning.start(*arguments, paused=True, show=False)
    find_lr(run)
    assert logged.empty() and not arguments[0].callback_metrics
    run.advance(1)
    assert not logged.empty() and "seen" in arguments[0].callback_metrics


def by_batches(model, optimizer, loss=cross_entropy, data=None):
    data = data or DataLoader(TensorDataset(X, Y), 32, shuffle=True)

    def loop(run):
        for _ in run.epochs(5):
            for x, y in run.batches(data):
                learn(run, optimizer, loss(model(x.flatten(1).float()), y))

    return loop


def by_steps(model, optimizer):
    def loop(run):
        for _ in run.steps(100):
            rows = torch.randint(640, (32,))
            learn(run, optimizer, cross_entropy(model(X[rows]), Y[rows]))

    return loop


@pytest.mark.parametrize(("make", "step"), [(by_batches, 2), (by_steps, 16)])
def test_an_offer_mends_a_rate_that_is_far_too_low(make, step):
    model = mlp()
    run = paused_at(step, optimizer := adam(model, 1e-6), model, make(model, optimizer))
    run.set_lr(run.find_lr().lr)
    losses = finished(run).history["train/loss"].values
    assert losses[-10:].mean() < 0.6 * losses[0]


def test_fresh_batches_are_cast_and_shaped_as_the_loop_does():
    model, data = mlp(), DataLoader(TensorDataset(X.double().view(-1, 2, 4), Y), 48, shuffle=True)
    optimizer = adam(model, 1e-6)
    run = paused_at(2, optimizer, model, by_batches(model, optimizer, data=data))
    assert run.find_lr().lr > 1e-3


def test_a_few_recorded_batches_give_a_curve_and_no_offer():
    model = mlp()
    sweep = paused_at(
        4, optimizer := adam(model, 1e-6), model, by_steps(model, optimizer)
    ).find_lr()
    assert sweep.lr is None and min(sweep.losses) < 0.5 * sweep.losses[0]


def test_learning_recorded_batches_by_heart_earns_no_offer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 3))
    optimizer = adam(model, 1e-6)

    def noise(run):
        for _ in run.steps(100):
            learn(run, optimizer, cross_entropy(model(torch.randn(8, 64)), torch.randint(3, (8,))))

    sweep = paused_at(20, optimizer, model, noise).find_lr()
    assert min(sweep.losses) < 0.7 * sweep.losses[0] and sweep.lr is None


def test_a_scaled_loss_gives_the_curve_of_a_plain_one():
    def curve(*, enabled):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=enabled)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def loop(run):
            for step in run.steps(20):
                optimizer.zero_grad()
                scaler.scale(loss := cross_entropy(model(X[step::20]), Y[step::20])).backward()
                scaler.step(optimizer)
                scaler.update()
                run.log(loss=loss)

        torch.compiler.reset()
        return paused_at(12, optimizer, model, loop).find_lr().losses[:80]

    assert curve(enabled=True) == pytest.approx(curve(enabled=False), rel=1e-3)


def test_a_hook_that_changes_the_output_is_part_of_the_model():
    model = mlp()
    model[2].register_forward_hook(lambda layer, args, output: 0 * output)
    run = paused_at(3, optimizer := adam(model), model, by_batches(model, optimizer))
    assert run.find_lr().losses[0] == pytest.approx(np.log(3))


def test_reentrant_checkpointing_is_replayed():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[2], self[1](self[0](x)), use_reentrant=True)

    model = Checkpointed(*mlp())
    run = paused_at(30, optimizer := adam(model, 1e-7), model, by_batches(model, optimizer))
    assert run.diagnose()[0].kind == "rate_too_low"


def test_a_loss_that_bypasses_the_output_is_refused_with_a_cure():
    model, seen = mlp(), {}
    model[0].register_forward_hook(lambda layer, args, output: seen.update(first=output))
    optimizer = adam(model)
    loop = by_batches(model, optimizer, lambda x, y: cross_entropy(x, y) + seen["first"].var())
    with pytest.raises(tw.CommandError, match=r"part of the loss.*try_out"):
        paused_at(5, optimizer, model, loop).find_lr()


@pytest.mark.parametrize("kind", [LOOPS[1], Steps])
def test_try_out_judges_a_rate_once_cooled(kind):
    run = kind().start(paused=True)
    run.advance(12)
    table = run.try_out("lr", [1e-7, 1e-2, 1e-7], steps=8)
    low, high, again = table["train/loss once cooled"]
    assert high < low == again


def test_the_warning_filters_are_as_they_were(ask):
    run = LOOPS[1]().start(paused=True)
    run.advance(6)
    before = list(warnings.filters)
    ask(run)
    assert warnings.filters == before


@pytest.mark.slow
def test_hugging_face_gets_no_advice_for_a_plain_loop_after_a_reset():
    run = hugging_face(job("table"))
    run.advance(20), run.rewind(0)
    record = record_of(run)
    assert (record.inexact, record.notice, record.way_back) == ("", None, "rewind")
