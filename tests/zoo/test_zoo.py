"""Each kind trains, validates, predicts, undoes and resumes as a plain loop, bit for bit."""

import random
import shutil

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.fixtures import quiet_and_strict  # noqa: F401
from tests.support import assert_same_weights
from tests.zoo.cases import SLOW, ZOO

EPOCHS = 3  # of 4 steps
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def built(case):
    seed(0)
    model = case.model()
    return model, case.optimizer(model), case.data()


def plain_loop(case):
    """It only trains, and ends ready to be used."""
    model, optimizer, data = built(case)
    losses = []
    getattr(optimizer, "train", bool)()
    for epoch in range(EPOCHS):
        getattr(data.sampler, "set_epoch", bool)(epoch)
        for batch in data:
            optimizer.zero_grad()
            loss = case.loss_of(model, batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    getattr(optimizer, "eval", bool)()
    return model.eval(), losses


def start(case, valid, folder):
    model, optimizer, data = built(case)
    trainer = tw.Trainer(model, optimizer, **case.options)
    return trainer.start(data, valid, epochs=EPOCHS, paused=True, folder=folder, if_exists="resume")


def marked(name):
    marks = [pytest.mark.slow] * (name in SLOW)
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [marked(name) for name in ZOO])
def test_it_equals_a_plain_loop(name, tmp_path):
    case = ZOO[name]
    valid = list(case.data())[::-1]
    expected, losses = plain_loop(case)

    run = start(case, valid, tmp_path / "first")
    run.predict(case.inputs), run.evaluate(valid)
    run.advance(2), run.rewind(0)
    run.advance(6), run.predict(case.inputs), run.evaluate(valid)
    run.set_lr(1e-4), run.advance(3), run.undo()
    assert run.progress.step == 6
    unfinished = shutil.ignore_patterns("*.partial", "*.lock")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", ignore=unfinished)
    run.resume(), run.wait()

    resumed = start(case, valid, tmp_path / "copy")
    assert resumed.progress.step == 6
    resumed.resume(), resumed.wait()

    for each in (run, resumed):
        assert_same_weights(each.model, expected)
        assert each.history["train/loss"].values.tolist() == pytest.approx(losses, rel=1e-12)
    with torch.no_grad():
        assert torch.equal(run.predict(case.inputs), case.output_of(expected, case.inputs))
    expected, _ = plain_loop(case)  # a forward pass changes some models
    with torch.no_grad():
        means = [case.loss_of(expected, batch).item() for batch in valid]
    mean = np.average(means, weights=[case.count(batch) for batch in valid])
    assert run.history["valid/loss"].values[-1] == pytest.approx(mean, rel=1e-6)
