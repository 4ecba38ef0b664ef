"""What people bring along from other loggers."""

import pytest
import torch

import trainwidget as tw


def logged(each, steps=4, **options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
    with tw.watch(optimizer, show=False, **options) as run:
        for index in range(steps):
            optimizer.step()
            each(run, index)
    return run


@pytest.mark.parametrize(
    ("step", "steps"),
    [
        (lambda i: i, [0, 1, 2, 3]),
        (lambda i: torch.tensor(10 * i + 10), [10, 20, 30, 40]),
        (lambda i: i % 2 + 1, [1, 2, 3, 4]),  # a curve never runs back
        (lambda i: 2**40 + i, [1, 2, 3, 4]),
        (lambda i: None, [1, 2, 3, 4]),
    ],
)
def test_step_is_a_step(step, steps):
    history = logged(lambda run, i: run.log({"x": i, "val/y": i}, step=step(i))).history
    assert sorted(history) == ["lr", "train/x", "valid/y"]
    for name in ("train/x", "valid/y"):
        assert (history[name].steps.tolist(), history[name].values.tolist()) == (
            steps,
            [0, 1, 2, 3],
        )


@pytest.mark.parametrize(
    "name", ["val_loss", "val/loss", "eval_loss", "validation/loss", "Loss/val"]
)
def test_the_usual_names_are_validation_loss(name, tmp_path):
    run = logged(lambda run, i: run.log({name: (i - 2) ** 2}), folder=tmp_path)
    assert (run.best.step, run.best.value) == (3, 0)
    for history in (run.history, tw.open_run(tmp_path, show=False).history):
        assert sorted(history) == ["lr", "valid/loss"]
        assert history["valid/loss"].values.tolist() == [4, 1, 0, 1]


def test_two_names_never_share_a_curve():
    history = logged(lambda run, i: run.log(loss=1, train_loss=2, loss_val=3)).history
    assert {name: history[name].values[0] for name in history if name != "lr"} == {
        "train/loss": 1,
        "train/train_loss": 2,
        "train/loss_val": 3,
    }
