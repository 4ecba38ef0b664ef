"""A loop that keeps its place in the data to itself: what undo says, and what is best after it."""

import warnings

import pytest
import torch

import trainwidget as tw
from tests.support import adam, assert_same_weights, batches, network, weights
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send

SCORES = [0.2, 0.6, 0.4, 0.9, 0.1, 0.3]


def start(scores=SCORES, model=None, **options):
    model, seen = model or network(), {}
    optimizer, data = adam(model), batches()
    optimizer.register_step_post_hook(lambda *_: seen.update({len(seen) + 1: weights(model)}))

    def train(run):
        for index, score in enumerate(scores):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(data[index][0]), data[index][1])
            loss.backward()
            optimizer.step()
            run.log({"loss": loss, "valid/accuracy": score})

    watcher = tw.watch(optimizer, model=model, monitor="accuracy", show=False, **options)
    return watcher.start(train), model, seen


@pytest.mark.parametrize(("changed_at", "best"), [(3, 2), (2, 2), (1, 6)])
def test_the_best_and_its_weights_are_of_the_steps_that_stay(changed_at, best, tmp_path):
    run, model, seen = start(paused=True, restore_best=True, folder=tmp_path)
    run.advance(changed_at), run.set_lr(0.1), run.advance(4 - changed_at)
    assert run.best.step == 4
    with pytest.warns(RuntimeWarning, match=r"roll-back.* step \d,.*run\.batches"):
        run.undo()
    run.resume(), run.wait()
    assert (run.best.step, run.best.value) == (best, SCORES[best - 1])
    assert_same_weights(model, seen[best])
    assert_same_weights(tw.load_weights(tmp_path / "best.pt"), seen[best])


def test_a_loop_that_loads_its_own_checkpoint_keeps_its_best_weights(tmp_path):
    run, trained, seen = start(folder=tmp_path)
    run.wait()
    (model := network()).load_state_dict(trained.state_dict())
    run, _, _ = start([0.5, 0.2], model, folder=tmp_path, if_exists="resume", restore_best=True)
    assert (run.wait().progress.step, run.best.step, run.best.value) == (8, 4, 0.9)
    assert_same_weights(model, seen[4])
    assert_same_weights(tw.load_weights(tmp_path / "best.pt"), seen[4])


def test_the_undo_button_says_it_in_the_dashboard_alone():
    run, _, _ = start(paused=True)
    run.advance(2), run.set_lr(0.1), run.advance(2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        send(run, command("undo", "control")).result()
    assert "roll-back" in record_of(run).notice.text and "run.batches" in record_of(run).notice.text
