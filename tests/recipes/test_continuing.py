"""A second call on a small model, and a resume, keep to what the first call meant."""

import numpy as np
import pandas as pd
import pytest

import trainwidget as tw

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)) * [1, 100], columns=["a", "b"])
TURNED = FRAME[["b", "a"]]
LABELS = np.where(FRAME["a"] > 0, "up", "down")
QUICK = {"epochs": 2, "show": False}
STILL = {"epochs": 1, "show": False, "lr": 0}  # the weights stay, so every number must


@pytest.mark.parametrize("target", [None, "b"])
def test_a_forecaster_goes_on_with_its_own_scale_and_loss(target):
    options = {"window": 5, "horizon": 2, "target": target}
    first = tw.train_forecaster(None, FRAME + 1000, **options, **QUICK)
    errors, forecast = first.evaluate(), first.forecast()
    second = tw.train_forecaster(first.model, TURNED + 1000, **options, **STILL)
    assert second.evaluate() == pytest.approx(errors)
    assert second.forecast().equals(forecast)
    with pytest.raises(ValueError, match="built for target="):
        tw.train_forecaster(first.model, FRAME, **options | {"target": "a"}, **STILL)


def test_a_regressor_goes_on_with_its_loss_and_its_columns():
    y = pd.DataFrame({"price": FRAME["a"] * 1e5, "rate": FRAME["b"] * 1e-4})
    first = tw.train_regressor(None, FRAME, y, **QUICK)
    errors = first.evaluate()
    second = tw.train_regressor(first.model, TURNED, y[["rate", "price"]], **STILL)
    assert second.evaluate() == pytest.approx(errors)


def test_a_classifier_goes_on_with_its_columns_and_classes():
    first = tw.train_classifier(None, FRAME, LABELS, classes=["up", "down", "flat"], **QUICK)
    chances = first.predict_proba(FRAME)
    second = tw.train_classifier(first.model, TURNED, LABELS, **STILL)
    assert second.classes.tolist() == ["up", "down", "flat"]
    np.testing.assert_array_equal(second.predict_proba(FRAME), chances)
    other = tw.train_classifier(first.model, FRAME, np.arange(60) % 3, **STILL)
    assert other.classes.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"X": TURNED}, "the columns had 'a' at position 0, and now have 'b'"),
        ({"classes": ["up", "down"]}, "the classes had 'down' at position 0"),
        ({"seed": 5}, "held out other rows"),
        ({"valid": 0.5}, "held out other rows"),
    ],
)
def test_a_resume_refuses_data_that_means_something_else(change, complaint, tmp_path):
    call = {"X": FRAME, "y": LABELS, "folder": tmp_path / "run", "if_exists": "resume", **QUICK}
    tw.train_classifier(None, **call)
    with pytest.raises(tw.FolderError, match=complaint):
        tw.train_classifier(None, **call | change)


def test_a_resume_refuses_other_targets(tmp_path):
    call = {"window": 5, "folder": tmp_path / "run", "if_exists": "resume", **QUICK}
    tw.train_forecaster(None, FRAME.to_numpy(), target=0, **call)
    with pytest.raises(tw.FolderError, match="the target channels had 0"):
        tw.train_forecaster(None, FRAME.to_numpy(), target=1, **call)


def test_a_resume_refuses_a_new_rate_and_a_new_split(tmp_path):
    call = {"folder": tmp_path / "run", "if_exists": "resume", **QUICK}
    tw.train_regressor(None, FRAME, FRAME["a"], **call)
    with pytest.raises(tw.FolderError, match=r"not 0\.1.*set_lr"):
        tw.train_regressor(None, FRAME, FRAME["a"], lr=0.1, **call)
    with pytest.raises(tw.FolderError, match="split 60 rows, and X has 50"):
        tw.train_regressor(None, FRAME[:50], FRAME["a"][:50], **call)


def test_a_number_for_the_series_points_to_steps():
    with pytest.raises(TypeError, match=r"forecast\(steps=7\)"):
        tw.train_forecaster(None, FRAME, window=5, **QUICK).forecast(7)
