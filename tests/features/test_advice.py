"""Advice is held against what the run would really have done."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import trainwidget as tw
from benchmarks.advice import final_loss
from benchmarks.diagnosis.jobs import job
from benchmarks.diagnosis.loops import LOOPS
from benchmarks.offers import TASKS, in_trainer, watched
from tests.support import blobs, trainer, wait_until
from trainwidget.core.present.text import event_text
from trainwidget.core.run import record_of
from trainwidget.features.advice import rollout
from trainwidget.features.advice.rollout import Rollout, RolloutSchedule
from trainwidget.features.advice.selection import Candidate, Selection
from trainwidget.torchutil import owners

DIGITS = TASKS["tuning"][0]  # the network of lessons 2 and 7
SHORT = replace(DIGITS, steps=120)


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr(rollout, "MAX_SECONDS", 600)


def notice(run):
    return record_of(run).notice.text


@pytest.mark.slow
@pytest.mark.parametrize("start", [in_trainer, watched])
@pytest.mark.parametrize(
    ("schedule", "lr", "step"),
    [
        ("one_cycle", 0.2, 2),
        ("one_cycle", 0.2, 60),
        ("one_cycle", 0.2, 200),
        ("constant", 0.1, 200),
    ],
)
def test_no_offer_ends_worse(start, schedule, lr, step):
    run = start(DIGITS, schedule, lr)
    run.advance(step)
    offer, unchanged = run.find_lr().lr, final_loss(run)
    run.rewind(step), run.set_lr(offer, peak=True)
    assert final_loss(run) <= unchanged


def test_an_offer_that_becomes_the_peak_ends_better_and_its_event_has_the_true_rates():
    run = in_trainer(SHORT, "one_cycle", 2e-3)
    run.advance(5)
    before, offer, unchanged = run.lr, run.find_lr().lr, final_loss(run)
    run.rewind(5), run.set_lr(offer, peak=True)
    event = run.events[-1]
    assert final_loss(run) < unchanged / 2
    assert (event["previous"], event["now"]) == (before, run.history["lr"].values[5])
    assert event["now"] < offer / 2 and "on its way to" in event_text(event)


@pytest.mark.parametrize("schedule", ["one_cycle", "constant"])
def test_the_figure_that_decides_is_the_one_that_the_run_ends_with(schedule):
    run = in_trainer(SHORT, schedule, 0.05)
    run.advance(10)
    table = run.try_out("lr", [run.lr / 3, run.lr], steps=10).set_index("branch")
    foreseen = table["valid/loss once cooled"][run.branch.name]
    assert final_loss(run) == pytest.approx(foreseen, rel=1e-3)


def sequential(optimizer):
    rise = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
    fall = lr_scheduler.CosineAnnealingLR(optimizer, 22)
    return lr_scheduler.SequentialLR(optimizer, [rise, fall], [8])


@pytest.mark.parametrize(
    "loop",
    [
        "Trainer",
        "run.batches",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("Lightning", "Hugging Face")),
    ],
)
def test_every_loop_foresees_its_schedule_with_a_typed_rate(loop):
    run = LOOPS[loop](replace(job("table"), epochs=2, schedule=sequential))
    run.advance(3), run.set_lr(run.lr / 2)
    owner = owners.owner_of(run.model)
    foreseen = [each["lr"] for each in owner.settings_ahead(range(27))]
    run.resume()
    assert run.wait().history["lr"].values[3:] == pytest.approx(foreseen)


def test_nothing_is_advised_in_a_warm_up_that_cannot_be_read_ahead():
    model, (x, y) = nn.Linear(8, 3), blobs(64)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def loop(run):
        for step in run.steps(100):
            optimizer.param_groups[0]["lr"] = 1e-4 * (step + 1)
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            run.log(loss=loss)

    run = tw.watch(optimizer, model=model, paused=True).start(loop)
    run.advance(20)
    assert run.find_lr().lr is None
    run.try_out("lr", [run.lr, 0.1], steps=10)
    assert "cannot be read ahead" in notice(run)
    run.resume()
    assert run.wait().history["lr"].values[-1] == pytest.approx(1e-2)


def test_leaving_it_as_it_is_is_always_a_candidate():
    run = in_trainer(SHORT, "constant", 0.05)
    run.advance(10)
    table = run.try_out("lr", [1e-6, 1e-5], steps=10)
    assert (len(table), run.progress.step, run.lr) == (2, 20, 0.05)
    assert "as it was" in notice(run) and run.as_code() == "replay=[]"
    run.undo()
    assert run.progress.step == 10


def test_a_dead_network_never_wins(attended):
    run = in_trainer(DIGITS, "constant", 0.05)
    run.advance(200), run.set_lr(3.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run.try_out("lr", [1.0, 3.0, 9.0], steps=100)
    assert "Every value diverged" in notice(run)
    assert run.progress.step == 200 and run.evaluate(DIGITS.data()[1])["accuracy"] > 0.9


def test_a_value_that_leads_and_is_not_kept_gets_the_real_reason():
    trial, squeezed = Selection("lr", 0.1, [0.1, 0.03], "valid/loss", False, False), [{"lr": 0.0}]
    for rate, loss, measured in ((0.1, 0.126, [0.1, 0.5, 0.1]), (0.03, 0.096, [0.3, 0.0, 0.2])):
        ahead = RolloutSchedule(
            [{"lr": rate}, *squeezed], is_whole=False, decays=True, eval_steps=3
        )
        seen = Rollout(rate, measured, measured, {"valid/loss": loss}, ahead)
        trial.tried.append(Candidate(rate, None, seen, {}, [], {}))
    kept, text = trial.choose("")
    assert kept.value == 0.1 and "0.096" in text and "varies by 94% with the batches" in text


@pytest.mark.parametrize("change", ["add_epochs", "set_lr"])
def test_a_change_in_a_cool_down_calls_it_off_and_says_so(change):
    class PauseAt25(tw.Callback):
        def on_batch_end(self, context):
            if context.progress.step == 25:
                context.run.pause()

    run = trainer(callbacks=[PauseAt25()]).start(blobs(64), epochs=10, batch_size=8, paused=True)
    run.advance(20), run.cool_down(10)
    wait_until(lambda: run.state == "paused" and run.progress.step == 25)
    assert [(each.epochs, each.steps) for each in record_of(run).plan] == [(4, 30)]
    with pytest.raises(tw.CommandError, match="cooling down"):
        run.find_lr()
    rate = run.lr
    with pytest.warns(RuntimeWarning, match="called off the cool-down"):
        run.add_epochs(1) if change == "add_epochs" else run.set_lr(rate / 2)
    event = run.events[-1]
    run.resume()
    assert run.wait().progress.step == 80 + 8 * (change == "add_epochs")
    if change == "set_lr":
        assert (event["previous"], event["lr"]) == pytest.approx(
            (5e-3, run.history["lr"].values[25])
        )
