"""What the three calls share with every other run."""

import _thread

import numpy as np
import pytest
import torch
from torch import nn

import trainwidget as tw
from tests import support

X = np.random.default_rng(0).normal(size=(40, 2))
CALLS = {
    "classifier": lambda **more: tw.train_classifier(
        None, X, np.where(X[:, 0] > 0, "a", "b"), **more
    ),
    "regressor": lambda **more: tw.train_regressor(None, X, 1000 * X[:, 0], **more),
    "forecaster": lambda **more: tw.train_forecaster(None, X, window=4, horizon=2, **more),
}


class Interrupt(tw.Callback):
    """The user presses Ctrl+C after the first epoch."""

    def __init__(self, armed=True):
        self.armed = armed

    def on_epoch_end(self, context):
        if self.armed and context.progress.epoch == 1:
            context.run.set_speed_limit(0.01)
            _thread.interrupt_main()


def interrupted(kind, **options):
    with pytest.raises(KeyboardInterrupt):
        CALLS[kind](callbacks=[Interrupt()], **options)
    return tw.runs()[-1]


def test_an_interrupt_leaves_a_paused_run_that_knows_its_labels():
    run = interrupted("classifier", show=False)
    try:
        support.wait_until(lambda: run.state == "paused")
        assert set(run.predict(X)) <= {"a", "b"}
    finally:
        run.stop()


@pytest.mark.parametrize("kind", CALLS)
def test_a_run_resumes_from_its_folder_exactly(kind, tmp_path):
    options = {"epochs": 3, "seed": 1, "show": False, "batch_size": 8}
    interrupted(kind, **options, folder=tmp_path / "run").stop()
    again = {"folder": tmp_path / "run", "if_exists": "resume", "callbacks": [Interrupt(False)]}
    resumed = CALLS[kind](**options, **again)
    assert [event["step"] > 0 for event in resumed.events if event["kind"] == "reopen"] == [True]
    support.assert_same_weights(resumed.model, CALLS[kind](**options).model)


@pytest.mark.parametrize("kind", CALLS)
def test_an_ended_run_can_be_rewound_and_lengthened(kind):
    run = CALLS[kind](epochs=2, seed=0, show=False, batch_size=8)
    before = run.evaluate()
    run.rewind(3)
    run.resume()
    assert run.wait().evaluate() == before
    run.add_epochs(1)
    assert run.wait().progress.epoch == 3


def test_a_refused_call_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    before = support.weights(model)
    with pytest.raises(ValueError, match="2 classes"):
        tw.train_classifier(model, X, X[:, 0] > 0)
    support.assert_same_weights(model, before)
    assert model.training


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_a_scripted_model_trains():
    model = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    run = tw.train_classifier(model, X, X[:, 0] > 0, epochs=2, show=False)
    assert run.progress.step == 2
