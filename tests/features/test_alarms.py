"""When the alarm sounds and when it does not: it acts on evidence, up to a run's last step."""

import itertools
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import trainwidget as tw
from benchmarks import cases, healthy
from tests.support import assert_same_weights, kinds, wait_until
from trainwidget.core import timing
from trainwidget.core.run import record_of, send
from trainwidget.features.alarms.loss_checks import ExplosionDetector
from trainwidget.features.alarms.weight_checks import is_dead

TRAIN, VALID = cases.digits()


def classifier(**options):
    torch.manual_seed(0)
    model = healthy.mlp(64, 64, 64, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    return tw.Trainer(model, optimizer, nn.CrossEntropyLoss(), **options)


def raised(step, lr, **options):
    run = classifier().start(TRAIN, seed=0, paused=True, **options)
    run.advance(step), run.set_lr(lr), run.resume()
    return run


def untouched(**options):
    return classifier().fit(TRAIN, seed=0, **options).model


def offer_of(run):
    notice = record_of(run).notice
    return notice.offer if notice and notice.level == "alarm" else None


def watched_loop(run, made, steps, before_step=lambda step: None):
    for step in run.steps(steps):
        before_step(step)
        rows = torch.randint(1440, [32], generator=torch.Generator().manual_seed(step))
        loss = cross_entropy(made.model(TRAIN[0][rows]), TRAIN[1][rows])
        made.optimizer.zero_grad(), loss.backward(), made.optimizer.step()
        run.log(loss=loss)


@pytest.mark.parametrize("loop", [healthy.under_watch, healthy.under_trainer])
@pytest.mark.parametrize(
    "make",
    [
        lambda: healthy.dqn(sync=5, size=32),
        lambda: healthy.longer_sums(lambda step: 2 if step < 300 else 12),
    ],
    ids=["dqn", "curriculum"],
)
def test_a_loss_that_rises_by_design_gets_at_most_a_quiet_line(make, loop):
    run = healthy.train(make, loop, steps=500)
    losses, notice = run.history["train/loss"].values, record_of(run).notice
    assert losses.max() > 10 * losses[:10].max()
    assert run.events == [] and (notice is None or notice.level == "info")


def test_a_schedule_that_ruins_the_weights_still_sounds_the_alarm():
    made = classifier()

    def schedule(step):
        made.optimizer.param_groups[0]["lr"] = 0.05 if step < 100 else 5

    with pytest.warns(RuntimeWarning), tw.watch(made.optimizer, model=made.model) as run:
        watched_loop(run, made, 150, schedule)
    assert 100 < next(each["step"] for each in run.events if each["kind"] == "alarm") < 110


def test_a_slow_divergence_is_no_drift():
    torch.manual_seed(0)
    x, model = torch.randn(64, 4), nn.Linear(4, 1, bias=False)
    steepest = torch.linalg.eigvalsh(x.T @ x / 32).max().item()
    made = tw.Trainer(model, torch.optim.SGD(model.parameters(), 2.03 / steepest), nn.MSELoss())
    run = made.fit((x, x.sum(1, keepdim=True)), steps=400, batch_size=64, rescue=True)
    assert "rescue" in kinds(run) and run.history["train/loss"].values[-1] < 0.01


PHASES = {"phases": [tw.Phase("a", steps=100), tw.Phase("b", steps=60, lr=0.01)]}


@pytest.mark.parametrize(("step", "lr"), [(98, 3), (99, 10), (95, 1)])
def test_ruin_at_the_end_of_a_phase_is_rescued_across_its_start(step, lr, attended):
    run = raised(step, lr, **PHASES)
    wait_until(lambda: run.state != "running")
    assert run.state == "paused" and run.progress.step <= 115
    send(run, offer_of(run)).result()
    assert_same_weights(run.wait().model, untouched(**PHASES))


def test_a_rescue_keeps_the_end_of_a_phase_that_was_ended_by_hand():
    phases = [tw.Phase("a"), PHASES["phases"][1]]
    run = classifier().start(TRAIN, seed=0, phases=phases, paused=True, rescue=True)
    run.advance(99), run.set_lr(10), run.advance(1), run.next_phase(), run.resume()
    assert_same_weights(run.wait(timeout=60).model, untouched(**PHASES))


@pytest.mark.parametrize(("step", "lr"), [(139, 0.5), (147, 3), (149, 3)])
def test_a_run_that_finishes_in_ruins_offers_the_way_back(step, lr, attended):
    run = raised(step, lr, steps=150)
    wait_until(lambda: run.state != "running")
    assert run.evaluate(VALID)["accuracy"] < 0.6
    send(run, offer_of(run)).result()
    assert_same_weights(run.wait().model, untouched(steps=150))
    assert offer_of(run) is None


def test_a_replay_that_finishes_in_ruins_offers_it_too():
    run = classifier().fit(TRAIN, seed=0, steps=150, replay=[tw.at(147).set_lr(3)])
    send(run, offer_of(run)).result()
    assert_same_weights(run.wait().model, untouched(steps=150))


@pytest.mark.parametrize("step", [139, 149])
def test_a_sound_raise_in_the_last_steps_gets_no_alarm(step):
    run = raised(step, 0.1, steps=150).wait()
    assert record_of(run).notice is None


@pytest.mark.parametrize("by", ["hand", "the loop"])
def test_a_watched_loop_is_rescued_at_its_last_step(by):
    made = classifier()

    def ruin(step):
        if step == 99 and by == "the loop":
            made.optimizer.param_groups[0]["lr"] = 4

    replay = [tw.at(99).set_lr(4)] if by == "hand" else []
    with tw.watch(made.optimizer, model=made.model, rescue=True, replay=replay) as run:
        watched_loop(run, made, 100, ruin)
    assert "rescue" in kinds(run) and run.progress.step == 100
    assert (made.model(VALID[0]).argmax(1) == VALID[1]).float().mean() > 0.8


def test_the_alarm_stays_after_resume_while_the_network_is_dead(attended):
    run = raised(100, 3, steps=400)
    wait_until(lambda: run.state == "paused" and offer_of(run))
    step = run.progress.step
    run.advance(100)
    assert run.progress.step == step + 100
    send(run, offer_of(run)).result()
    assert_same_weights(run.wait().model, untouched(steps=400))


def test_an_alarm_stands_on_the_dead_branch_of_a_trial(attended):
    run = classifier().start(TRAIN, VALID, seed=0, steps=400, paused=True)
    run.advance(100), run.set_lr(3), run.try_out("lr", [3, 9], steps=40)
    run.switch(run.branches[-1].name)
    assert run.progress.step > 100
    send(run, offer_of(run)).result()
    assert run.wait().evaluate(VALID)["accuracy"] > 0.9


def test_training_on_from_a_dead_branch_of_a_trial_is_rescued():
    run = classifier().start(TRAIN, VALID, seed=0, steps=400, paused=True, rescue=True)
    run.advance(100), run.try_out("lr", [3, 9], steps=40)
    run.switch(run.branches[-1].name), run.resume()
    assert_same_weights(run.wait().model, untouched(steps=400))


def test_no_rescue_is_offered_that_cannot_reach_the_cause(tmp_path, attended):
    options = {"steps": 400, "folder": tmp_path, "if_exists": "resume"}
    run = raised(100, 3, **options)
    wait_until(lambda: run.state == "paused" and offer_of(run))
    run.advance(30), run.stop()
    for file in (tmp_path / "snapshots").iterdir():
        file.unlink()
    run = classifier().start(TRAIN, seed=0, paused=True, **options)
    run.advance(1)
    assert record_of(run).notice.level == "alarm" and offer_of(run) is None
    run.stop()


def test_a_dead_network_is_told_from_a_live_one_and_from_an_idle_part():
    def verdict(model, loss):
        model.zero_grad(), loss.backward()
        return is_dead(model)

    model, other, (x, y) = healthy.mlp(64, 8, 8, 10), healthy.mlp(64, 8, 8, 10), VALID
    assert verdict(model, cross_entropy(model(x), y)) is False
    both = nn.ModuleList([model, other])
    assert verdict(both, 0 * model(x).sum() + cross_entropy(other(x), y)) is None
    nn.init.constant_(model[0].bias, -100)
    assert verdict(model, cross_entropy(model(x), y)) is True


def spiked_from_step_150(kind, accumulate):
    """The steps of the alarms, if from there each step's last batch has a huge loss."""
    made, batches = classifier(), itertools.count(1)

    def loss_of(output, target):
        step, within = divmod(next(batches), accumulate)
        return cross_entropy(output, target) + (1e6 if step >= 150 and not within else 0)

    if kind == "Trainer":
        trainer = tw.Trainer(made.model, made.optimizer, loss_of, accumulate=accumulate)
        run = trainer.fit(TRAIN, steps=200, batch_size=16)
    else:
        with tw.watch(made.optimizer, model=made.model) as run:
            for _ in run.steps(200):
                made.optimizer.zero_grad()
                for _ in range(accumulate):
                    loss = loss_of(made.model(TRAIN[0][:32]), TRAIN[1][:32])
                    loss.backward(), run.log(loss=loss)
                made.optimizer.step()
    return [event["step"] for event in run.events if event["kind"] == "alarm"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["Trainer", "watch"])
def test_taking_calm_losses_in_batches_does_not_delay_an_alarm(kind, accumulate, monkeypatch):
    monkeypatch.setattr(timing, "PUBLISH_SECONDS", 1000)  # so that no publishing takes them in
    with pytest.warns(RuntimeWarning, match="exploded"):
        in_batches = spiked_from_step_150(kind, accumulate)
    monkeypatch.setattr(ExplosionDetector, "harmless_up_to", lambda *_: -math.inf)
    with pytest.warns(RuntimeWarning, match="exploded"):
        one_by_one = spiked_from_step_150(kind, accumulate)
    assert in_batches == one_by_one
    assert 150 <= in_batches[0] <= 152


def test_after_a_rewind_into_a_streak_the_alarm_comes_at_the_same_step():
    losses = torch.linspace(0.1, 0.01, 600)
    losses[44:48] = 0.9  # too high just after a raised rate, and harmless at any other time
    data = [(torch.zeros(32, 2), torch.full((32, 1), each.item())) for each in losses]
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    trainer = tw.Trainer(model, optimizer, lambda output, y: (output * 0).sum() + y.mean())
    snapshots = tw.Snapshots(every=tw.Every(steps=47))
    run = trainer.start(data, epochs=1, paused=True, snapshots=snapshots)
    run.advance(38), run.set_lr(2e-3), run.advance(9), run.set_lr(1.9e-3)
    for steps in (400, 20):
        with pytest.warns(RuntimeWarning) if steps == 400 else nullcontext():
            run.advance(steps)
        assert [event["step"] for event in run.events if event["kind"] == "alarm"] == [48]
        run.rewind(47)
