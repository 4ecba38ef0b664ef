"""Branches: their names and parents, switching between them, and trying values out."""

import random

import pytest
import torch

import trainwidget as tw
from tests.support import assert_same_weights, blobs, hooks, loader, rates, trainer, weights
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send


def paused(made=None, valid=True, **options):
    data = blobs(40) if valid else None
    return (made or trainer()).start(loader(), data, epochs=6, paused=True, **options)


def test_a_branch_says_what_differs_and_a_rewind_past_its_fork_keeps_it():
    run = paused()
    run.advance(8), run.set_lr(3e-2), run.advance(7)
    name, tip, code = run.branch.name, weights(run.model), run.as_code()
    run.undo()
    (ghost,) = run.branches
    assert (ghost.name, ghost.parent, ghost.step) == (name, "main", 8)
    assert name == "lr 3e-2 at step 8" and ghost.valid.keys() == {"valid/loss", "valid/accuracy"}
    run.advance(2), run.rewind(3), run.set_lr(1e-3)
    family = [(each.name, each.parent, each.step) for each in run.branches]
    assert family == [(name, "main", 8), ("main", "lr 1e-3 at step 3", 3)]
    run.switch(name)
    assert (run.branch.name, run.progress.step, run.as_code()) == (name, 15, code)
    assert_same_weights(run.model, tip)
    with pytest.raises(ValueError, match="lr 1e-3 at step 3"):
        run.switch("nothing")


@pytest.mark.parametrize("seed", range(4))
def test_any_branch_is_reached_bit_for_bit_also_after_a_resume(seed, tmp_path):
    chance, tips = random.Random(seed), {}
    options = {"folder": tmp_path, "snapshots": tw.Snapshots(megabytes=0.3 if seed % 2 else None)}
    run = paused(**options)

    def note():
        tips[run.branch.number] = weights(run.model), rates(run), run.as_code()

    for turn in range(12):
        run.set_lr(chance.choice([1e-3, 3e-3, 2e-2])), run.advance(chance.randint(1, 3)), note()
        if turn == 6:
            run.stop()
            run = paused(**options, if_exists="resume")
        if run.branches and chance.random() < 0.4:
            run.switch(chance.choice(run.branches).name)
        else:
            run.rewind(chance.randint(0, run.progress.step))
    run.advance(), note()
    names = [each.name for each in (*run.branches, run.branch)]
    assert len(set(names)) == len(names) == len(tips)
    assert all(each.parent in names for each in run.branches)
    for branch in run.branches:
        run.switch(branch.name)
        assert (run.branch.name, rates(run), run.as_code()) == (
            branch.name,
            *tips[branch.number][1:],
        )
        assert_same_weights(run.model, tips[branch.number][0])
    run.stop()

    def shape(run):
        return [(b.name, b.parent, b.step, b.events, len(b.whole["lr"])) for b in run.branches]

    assert shape(tw.open_run(tmp_path, show=False)) == shape(run)


def test_trying_rates_ends_as_if_the_best_had_been_typed():
    run = paused()
    run.advance(3)
    table = run.try_out("lr", [1e-5, 2e-2, 1e30], steps=10)
    assert table["lr"].tolist() == [1e-5, 2e-2, 1e30]
    assert table["branch"][1] == run.branch.name == "lr 2e-2 at step 3"
    assert table["valid/loss"][1] == pytest.approx(run.evaluate(blobs(40))["loss"])
    assert table["valid/loss"][0] > table["valid/loss"][1]
    assert (run.state, run.progress.step, len(run.branches)) == ("paused", 13, 3)
    assert record_of(run).notice.level == "info"
    run.resume(), run.wait()
    typed = trainer().fit(loader(), blobs(40), epochs=6, replay=[tw.at(3).set_lr(2e-2)])
    assert_same_weights(run.model, typed.model)
    assert run.as_code() == typed.as_code()


def test_a_knob_that_moves_the_training_loss_itself_is_tried_and_left_to_the_user():
    run = paused(valid=False, knobs=["dropout"])
    table = run.try_out("dropout", [0.9, 0.0], epochs=2)
    assert list(table) == ["dropout", "branch", "train/loss"]
    assert (run.progress.step, len(run.branches)) == (0, 3)
    assert "cannot rank" in record_of(run).notice.text
    run.switch(table["branch"][1])
    assert (run.knobs["dropout"], run.progress.epoch) == (0.0, 2)
    with pytest.raises(ValueError, match="too large"):
        run.try_out("dropout", [0.1, 2.0], steps=1)
    assert len(run.branches) == 3


def test_a_try_that_outlasts_the_plan_finishes_on_the_best():
    run = paused()
    run.advance(38)
    run.try_out("lr", [1e-2, 10.0], steps=100)
    assert (run.wait().progress.step, rates(run)[-1]) == (42, 1e-2)


def test_when_every_value_diverges_the_run_is_back_where_it_was():
    run = paused()
    run.advance(3)
    before = weights(run.model)
    run.try_out("lr", [1e30, 1e31], steps=5)
    assert (run.progress.step, run.lr) == (3, 1e-2)
    assert_same_weights(run.model, before)


def test_a_pause_in_the_middle_keeps_what_was_tried():
    def interrupt(context):
        if context.run.branches and context.progress.step == 2:
            send(run, command("pause", "control"))

    run = paused(trainer(callbacks=[hooks(on_batch_end=interrupt)]))
    table = run.try_out("lr", [1e-2, 1e-3, 1e-4], steps=5)
    assert (len(table), run.state, run.progress.step) == (1, "paused", 2)
    run.switch(table["branch"][0])
    assert torch.isfinite(run.model[0].weight).all() and rates(run) == [1e-2] * 5
