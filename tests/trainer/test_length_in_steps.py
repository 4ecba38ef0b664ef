"""fit(steps=), going on for more of them, and the linear schedule."""

import pytest

import trainwidget as tw
from tests.support import assert_same_weights, blobs, kinds, loader, rates, trainer

DATA = pytest.mark.parametrize("data", [blobs, loader])


@DATA
@pytest.mark.parametrize("first", [5, 28])  # within an epoch, and at the end of one
def test_a_resume_that_asks_for_more_steps_ends_as_one_longer_run(data, first, tmp_path):
    (whole := trainer()).fit(data(), blobs(20), steps=37)
    for steps in (first, 30, 37, 37):
        options = {"steps": steps, "folder": tmp_path / "run", "if_exists": "resume"}
        run = (fitter := trainer()).fit(data(), blobs(20), **options)
        assert run.progress.step == run.history["valid/loss"].steps[-1] == steps
    assert_same_weights(fitter.model, whole.model)
    assert kinds(run).count("add_steps") == 2


@DATA
def test_added_steps_are_replayed_and_undone(data, attended):
    run = (fitter := trainer()).fit(data(), steps=5, scheduler="linear")
    run.add_steps(6)
    assert run.wait().progress.step == 11 and "tw.at(5).add_steps(6)" in run.as_code()
    (again := trainer()).fit(data(), steps=5, scheduler="linear", replay=run.events)
    assert_same_weights(fitter.model, again.model)
    run.undo()
    (short := trainer()).fit(data(), steps=5, scheduler="linear")
    assert_same_weights(fitter.model, short.model)
    run.stop()


def test_steps_are_added_to_a_phase_in_epochs():
    assert trainer().fit(loader(), epochs=2, replay=[tw.at(3).add_steps(4)]).progress.step == 18


def test_the_linear_schedule_falls_towards_zero_after_the_warm_up():
    run = trainer().fit(blobs(), steps=6, scheduler="linear", warmup=2)
    assert rates(run) == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025])


def test_steps_and_epochs_do_not_go_together():
    with pytest.raises(ValueError, match="Give one of"):
        trainer().fit(blobs(), epochs=1, steps=4)


@pytest.mark.parametrize("call", [tw.train_classifier, tw.train_regressor, tw.train_forecaster])
def test_the_one_call_functions_take_steps(call):
    x, y = blobs()
    data, options = ((x,), {"window": 4}) if call is tw.train_forecaster else ((x, y), {})
    assert call(None, *data, steps=7, show=False, **options).progress.step == 7
