"""Undo, rescue and views in a loop of the user's own, against the same loop unwatched."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, kinds, network, rates, weights
from trainwidget.core.run import record_of


class Bare:
    """Stands in for the run in the unwatched loop."""

    epochs, batches, phases = staticmethod(range), staticmethod(iter), staticmethod(iter)

    def log(self, *values, **named):
        pass


class Loop:
    def __init__(self, *, iterates=True, spoil=None, accumulate=1):
        self.model, (x, y) = network(), blobs(96)
        self.optimizer = adam(self.model)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        shuffling = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        self.loader = DataLoader(TensorDataset(x, y), 16, **shuffling)
        self.bad = x[3]
        self.iterates, self.spoil, self.accumulate = iterates, spoil, accumulate

    def __call__(self, run):
        source = run if self.iterates else Bare()
        for phase in source.phases(["head", "all"]):
            self.model[0].requires_grad_(phase == "all")
            for epoch in source.epochs(2):
                self.model.train()
                for index, (x, y) in enumerate(source.batches(self.loader), 1):
                    loss = nn.functional.cross_entropy(self.model(x), y)
                    if self.spoil and (phase, epoch) == ("all", 0) and (x == self.bad).all(1).any():
                        loss = loss * self.spoil
                    loss.backward()
                    if index % self.accumulate == 0:
                        self.optimizer.step(), self.optimizer.zero_grad()
                    run.log(loss=loss)
                    if index % self.accumulate == 0:
                        self.scheduler.step()
                self.model.eval()
                run.log({"valid/loss": self.model(x).sum().item() + torch.rand(1).item()})

    def start(self, **options):
        options = {"show": False, **options}
        return tw.watch(self.optimizer, model=self.model, **options).start(self)


def unwatched(**options):
    (loop := Loop(**options))(Bare())
    return loop.model


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loop_on_the_iterators_rewinds_exactly_across_epochs_and_phases(accumulate):
    expected, last = unwatched(accumulate=accumulate), 24 // accumulate - 1
    run, seen = Loop(accumulate=accumulate).start(paused=True), []
    for _ in range(last):
        seen.append(weights(run.model)), run.advance()
    assert record_of(run).way_back == "rewind"
    valid = run.history["valid/loss"].values.tolist()
    for step in (last - 1, 7, 6, 1, 0):
        run.rewind(step)
        assert (run.state, run.progress.step) == ("paused", step)
        assert_same_weights(run.model[4], {k[2:]: v for k, v in seen[step].items() if k[0] == "4"})
        run.advance(last - step)
        assert run.history["valid/loss"].values.tolist() == valid
    run.resume()
    assert_same_weights(run.wait().model, expected)
    assert [row["epoch"] for row in run.history.epochs] == [1, 2, 3, 4]


@pytest.mark.parametrize("step", [0, 4, 6])
def test_undo_takes_back_a_typed_rate_and_leaves_a_branch(step):
    expected, run = unwatched(), Loop().start(paused=True)
    step and run.advance(step)
    run.set_lr(1e-5), run.advance(11), run.undo()
    assert (run.progress.step, run.branches[0].name) == (step, f"lr 1e-5 at step {step}")
    run.resume()
    assert_same_weights(run.wait().model, expected)


def test_values_are_tried_in_such_a_loop_too():
    run = Loop().start(paused=True)
    run.advance(2), run.try_out("lr", [3e-2, 1e-6], steps=8), run.resume(), run.wait()
    assert_same_weights(run.model, Loop().start(replay=[tw.at(2).set_lr(3e-2)]).wait().model)


def test_any_other_loop_rolls_back_and_a_replay_repeats_that():
    run = (loop := Loop(iterates=False)).start(paused=True)
    run.advance(4)
    before = weights(run.model)
    run.set_lr(1e-5), run.advance(5)
    with pytest.warns(RuntimeWarning, match="roll-back"):
        run.undo()
    assert (record_of(run).way_back, run.progress.step, run.branches) == ("roll back", 9, ())
    assert_same_weights(run.model, before)
    assert run.lr == loop.scheduler.get_last_lr()[0] < 1e-2
    with pytest.raises(tw.CommandError, match="nothing to undo"):
        run.undo()
    with pytest.raises(tw.CommandError, match=r"run\.batches"):
        run.rewind(2)
    run.resume(), run.wait()
    for replay in (run.events, eval(f"dict({run.as_code()})")["replay"]):
        assert_same_weights(Loop(iterates=False).start(replay=replay).wait().model, run.model)


def test_after_the_end_a_loop_in_the_background_still_rewinds():
    run = Loop().start(paused=True)
    run.advance(4)
    before = weights(run.model)
    run.set_lr(1e-5), run.resume(), run.wait(), run.undo()
    assert (run.state, kinds(run)[-1]) == ("paused", "undo")
    assert_same_weights(run.model, before)
    run.stop()


@pytest.mark.parametrize("iterates", [True, False])
@pytest.mark.parametrize("spoil", [float("nan"), 1e4])
def test_rescue_leaves_out_a_bad_batch_and_keeps_the_rate(iterates, spoil):
    run = Loop(iterates=iterates, spoil=spoil).start(rescue=True).wait()
    assert ("drop_batch" if iterates else "roll_back") in kinds(run)
    assert "set_lr" not in kinds(run) and min(rates(run)) > 7e-3
    assert re.search(
        r"batch \d of epoch 3" if iterates else r"batch 1\d ", record_of(run).notice.text
    )
    assert all(each.isfinite().all() for each in run.model.parameters())
    again = Loop(iterates=iterates, spoil=spoil)
    assert_same_weights(again.start(replay=run.events).wait().model, run.model)


@pytest.mark.parametrize("iterates", [True, False])
def test_rescue_takes_back_a_ruinous_rate(iterates):
    run = Loop(iterates=iterates).start(rescue=True, paused=True)
    run.advance(13), run.set_lr(1e6), run.resume(), run.wait()
    assert kinds(run).count("rescue" if iterates else "roll_back") == 1
    assert rates(run)[-1] < 1e-2 and run.history["train/loss"].values[-1] < 1.5


def test_an_alarm_does_not_pause_and_the_summary_tells_of_it():
    with pytest.warns(RuntimeWarning, match="not finite"):
        run = Loop(spoil=float("nan")).start().wait()
    assert (run.state, kinds(run).count("alarm")) == ("finished", 1)
    assert "not finite" in run.summary()


def test_without_a_model_the_run_says_what_to_pass():
    loop = Loop()
    run = tw.watch(loop.optimizer, paused=True, show=False).start(loop)
    with pytest.raises(tw.CommandError, match="model=model"):
        run.undo()
    run.stop()
    with pytest.raises(ValueError, match="model=model"):
        tw.watch(loop.optimizer, rescue=True).start(loop)
    with pytest.raises(TypeError, match="variable's name"):
        tw.watch(loop.optimizer, state=[3])


def test_views_draw_the_batches_of_the_loop_and_leave_no_trace(monkeypatch):
    monkeypatch.setattr("trainwidget.core.record.Record.watched", True)
    expected, views = unwatched(), [tw.views.Confusion(), tw.views.Layers()]
    run = Loop().start(views=views).wait()
    assert_same_weights(run.model, expected)
    matrix, layers = record_of(run).views
    assert (sum(matrix.content["totals"]), layers.kind) == (96, "layers")


@pytest.mark.parametrize("iterates", [True, False])
def test_rescue_works_with_a_scaler_that_skips_every_step_once_the_weights_overflow(iterates):
    model, (x, y) = network(), blobs(96)
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    watching = {"state": [scaler], "rescue": True, "replay": [tw.at(7).set_lr(1e6)], "show": False}
    with tw.watch(optimizer, model=model, **watching) as run:
        source = run if iterates else Bare()
        for _ in source.epochs(30):
            for index, rows in enumerate(source.batches(torch.arange(96).split(16)), 1):
                with torch.autocast("cpu", torch.float16):
                    loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
                scaler.scale(loss / 2).backward()
                if index % 2 == 0:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                run.log(loss=loss)
    assert run.history["train/loss"].values[-1] < 1 and run.progress.step > 40
    assert scaler.get_scale() == 64


def test_undo_takes_back_next_phase():
    expected, run = unwatched(), Loop().start(paused=True)
    run.advance(3), run.next_phase(), run.advance(2), run.undo(), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_a_state_that_cannot_be_copied_costs_undo_and_not_the_training():
    class Stubborn:
        load_state_dict = None

        def state_dict(self):
            raise OSError("sharded")

    expected, run = unwatched(), Loop().start(state=[Stubborn()]).wait()
    assert_same_weights(run.model, expected)
    assert "sharded" in record_of(run).irreversible


def regression(run, optimizer, model, steps, at_step=lambda step: None):
    torch.manual_seed(0)
    x = torch.randn(64, 8)
    for step in range(steps):
        optimizer.zero_grad()
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
        run.log({"valid/loss": loss} if step % 10 == 9 else {}, loss=loss)
        at_step(step)


def linear(rate):
    torch.manual_seed(1)
    return torch.optim.SGD((model := nn.Linear(8, 1)).parameters(), rate), model


def test_what_was_rolled_back_is_neither_the_best_nor_the_plans_rate():
    optimizer, model = linear(1e-3)
    replay = [tw.at(20).set_lr(0.2), tw.at(60).roll_back(20, 0)]
    with tw.watch(optimizer, model=model, replay=replay, show=False) as run:
        regression(run, optimizer, model, 80)
    valid = run.history["valid/loss"].values
    assert valid[5] < valid[-1] / 100
    assert (run.best.step, run.best.value, run.plan[0].lr) == (80, valid[-1], 1e-3)
    assert tw.compare(run, show=False).to_frame()["valid/loss"].tolist() == [valid[-1]]
    assert "epoch 0" not in run.summary() and "0 epochs" not in run.summary()


def test_after_a_stop_undo_brings_back_the_rate():
    run = Loop(iterates=False).start(paused=True)
    run.advance(4), run.set_lr(1e-5), run.advance(2), run.stop()
    with pytest.warns(RuntimeWarning, match="roll-back"):
        run.undo()
    assert 9e-3 < run.lr < 1e-2


def test_a_leap_of_the_rate_from_inside_the_loop_is_not_blamed_on_a_batch():
    optimizer, model = linear(1e-3)
    with tw.watch(optimizer, model=model, rescue=True, show=False) as run:
        regression(run, optimizer, model, 80, lambda step: step == 30 and run.set_lr(100))
    assert kinds(run).count("roll_back") == 1 and run.lr == 1e-3
    assert "batch" not in record_of(run).notice.text


def test_under_a_warm_up_the_config_has_the_peak_rate():
    optimizer, model = linear(5e-3)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 10, 1))
    with tw.watch(optimizer, model=model, state=[warm_up], show=False) as run:
        regression(run, optimizer, model, 2)
    assert run.config["lr"] == 5e-3
