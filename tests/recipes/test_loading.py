"""tw.load: a one-call run's model from its folder, with no data and no code."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import trainwidget as tw
from tests import support
from tests.recipes.tables.test_frames import NUMBERS, RAW
from tests.recipes.test_calls import CALLS, X, interrupted
from tests.recipes.test_forecaster import INDEXES, RAMP

QUICK = {"show": False, "seed": 0, "epochs": 1}
EXAMPLES = Path(__file__).parent / "version-1"


def assert_same(one, other):
    np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize(
    "y",
    [
        RAW["city"],
        RAW["plan"].astype("int16"),
        pd.cut(RAW["y"], 3),
        pd.Series(pd.date_range("2020", periods=2).repeat(100)),
        [[1, "two", 3.5][n % 3] for n in range(200)],
        [["a", "b"][: n % 3] for n in range(200)],
    ],
)
def test_a_classifier_answers_as_its_run_did(y, tmp_path):
    run = tw.train_classifier(None, RAW, y, folder=tmp_path, **QUICK)
    state = torch.get_rng_state()
    loaded = tw.load(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert_same(loaded.predict_proba(RAW.iloc[:, ::-1]), run.predict_proba(RAW))
    assert_same(loaded.predict(RAW), run.predict(RAW))
    assert_same(loaded.classes, run.classes)
    assert loaded.columns == run.columns


IMAGES = np.random.default_rng(0).normal(size=(200, 1, 8, 8))


@pytest.mark.parametrize("X", [RAW, NUMBERS + 1e9, IMAGES])
def test_a_regressor_has_the_best_weights_and_can_be_trained_further(X, tmp_path):
    y = RAW["y"].values
    run = tw.train_regressor(None, X, y, valid=(X, -y), folder=tmp_path, **QUICK | {"epochs": 2})
    loaded, expected = tw.load(tmp_path), run.predict(X)
    assert_same(loaded.predict(X), expected)
    if X is not IMAGES:  # BatchNorm learns at any rate
        assert_same(tw.train_regressor(loaded.model, X, y, lr=0, **QUICK).predict(X), expected)


@pytest.mark.parametrize("kind", INDEXES)
def test_a_forecaster_continues_its_series(kind, tmp_path):
    series = pd.Series(RAMP, pd.Index(list(INDEXES[kind][:50])), name="load")
    run = tw.train_forecaster(None, series, window=4, horizon=2, folder=tmp_path, **QUICK)
    loaded = tw.load(tmp_path)
    pd.testing.assert_series_equal(loaded.forecast(steps=5), run.forecast(steps=5))
    pd.testing.assert_series_equal(loaded.predict(series.head(9)), run.predict(series.head(9)))


@pytest.mark.parametrize("restore_best", [True, False])
def test_the_weights_are_those_that_the_run_ended_with(restore_best, tmp_path):
    y, call = X[:, 0] > 0, QUICK | {"epochs": 3, "restore_best": restore_best}
    run = tw.train_classifier(None, X, y, valid=(X, ~y), **call)
    assert run.best.epoch == 1
    run.save(tmp_path / "later")
    support.assert_same_weights(tw.load(tmp_path / "later").model, run.model)


@pytest.mark.parametrize("kind", CALLS)
def test_an_interrupted_run_in_a_numbered_folder_loads(kind, tmp_path):
    CALLS[kind](epochs=1, show=False, folder=tmp_path / "run")
    run = interrupted(kind, show=False, folder=tmp_path / "run", if_exists="new")
    support.wait_until(lambda: run.state == "paused")
    (folder,) = set(tmp_path.iterdir()) - {tmp_path / "run"}
    support.wait_until(lambda: (folder / "best.pt").exists() and tw.load(folder))
    run.stop()
    assert_same(tw.load(folder).predict(X), run.predict(X))


def test_a_model_of_ones_own_is_given(tmp_path):
    def build(activation=nn.Tanh):
        return nn.Sequential(nn.LazyLinear(4), activation(), nn.Dropout(), nn.Linear(4, 1))

    run = tw.train_regressor(build(), RAW, "y", folder=tmp_path, **QUICK)
    with pytest.raises(tw.FolderError, match=r"tw.load\(folder, model="):
        tw.load(tmp_path)
    other = nn.Sequential(nn.Linear(3, 4))
    before = support.weights(other)
    with pytest.raises(tw.FolderError, match=r"another model: 0.weight is \(4, \d+\) there"):
        tw.load(tmp_path, model=other)
    support.assert_same_weights(other, before)
    assert_same(tw.load(tmp_path, model=build()).predict(RAW), run.predict(RAW))


def test_a_small_model_that_was_altered_is_not_mistaken_for_the_original(tmp_path):
    model = tw.train_regressor(None, NUMBERS, "a", **QUICK).model
    model[2] = nn.Tanh()
    tw.train_regressor(model, NUMBERS, "a", folder=tmp_path, **QUICK)
    with pytest.raises(tw.FolderError, match="model of your own"):
        tw.load(tmp_path)


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_a_folder_that_cannot_be_loaded_says_why_and_runs_nothing(tmp_path):
    with pytest.raises(tw.FolderError, match="no model to load"):
        tw.load(tmp_path)
    checkpoint = torch.load(EXAMPLES / "regressor" / "latest.pt", weights_only=True)
    call = {"kind": "os.mkdir", "path": str(tmp_path / "ran")}
    for recipe, message in [
        ("", "does not say how its data is read"),
        (json.dumps({"version": 3}), "version 3.*Upgrade"),
        ("{", "damaged"),
        (json.dumps({"version": 1, "content": call}), "damaged"),
        (Touch(tmp_path / "ran"), "more than tensors and plain data"),
    ]:
        checkpoint["job"]["meaning"]["recipe"] = recipe
        torch.save(checkpoint, tmp_path / "latest.pt")
        with pytest.raises(tw.FolderError, match=message):
            tw.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_version_1_stored_still_loads():
    """Never write these files again: a new version gets a folder of its own."""
    expected = json.loads((EXAMPLES / "expected.json").read_text())
    rows = pd.DataFrame(expected["rows"])
    classifier = tw.load(EXAMPLES / "classifier", model=nn.LazyLinear(3))
    assert classifier.classes.tolist() == ["Lima", "Oslo", "Rome"]
    np.testing.assert_allclose(classifier.predict_proba(rows), expected["classifier"], 1e-4)
    regressor = tw.load(EXAMPLES / "regressor", model=nn.LazyLinear(1))
    np.testing.assert_allclose(regressor.predict(rows), expected["regressor"], 1e-4)
    forecast = tw.load(EXAMPLES / "forecaster", model=nn.Linear(4, 2)).forecast()
    assert list(map(str, forecast.index.date)) == ["2024-03-01", "2024-04-01"]
    np.testing.assert_allclose(forecast, expected["forecaster"], 1e-4)


def test_the_small_models_are_built_as_version_1_built_them():
    """A folder holds only their weights, so a change to one needs a new version."""
    expected = json.loads((EXAMPLES / "expected.json").read_text())["small models"]
    assert small_models() == expected


def small_models():
    runs = [tw.train_regressor(None, np.ones((4, *[8] * n)), range(4), **QUICK) for n in (1, 2, 3)]
    runs.append(tw.train_forecaster(None, RAMP, window=4, **QUICK))
    return [
        [
            f"{name} {type(each).__name__} {[*getattr(each, 'weight', torch.ones(())).shape]}"
            for name, each in run.model.named_modules()
        ]
        for run in runs
    ]


def test_version_1s_frame_of_numbers_keeps_its_means_for_gaps(tmp_path):
    run = tw.train_regressor(None, NUMBERS, RAW["y"], folder=tmp_path, **QUICK)
    checkpoint = torch.load(tmp_path / "latest.pt")
    recipe = json.loads(checkpoint["job"]["meaning"]["recipe"])
    inputs = recipe["content"]["coding"]["inputs"]
    del inputs["seed"], inputs["means"]
    items = [{"kind": "numbers", "name": name, "mean": 7.0, "spread": 1.0} for name in NUMBERS]
    columns = {"kind": "tuple", "items": items}
    inputs["encoding"] = {"kind": "encoding", "columns": columns, "plain": True}
    checkpoint["job"]["meaning"]["recipe"] = json.dumps(recipe | {"version": 1})
    torch.save(checkpoint, tmp_path / "latest.pt")
    with pytest.warns(UserWarning, match="read as the mean"):
        filled = tw.load(tmp_path).predict(NUMBERS.assign(b=None))
    assert_same(filled, run.predict(NUMBERS.assign(b=7.0)))


def test_what_version_2_stored_still_loads():
    """Its dates were in Asia/Tokyo. Never write these files again."""
    folder = EXAMPLES.with_name("version-2")
    expected = json.loads((folder / "expected.json").read_text())
    regressor = tw.load(folder, model=nn.LazyLinear(1))
    rows = pd.DataFrame(expected["rows"])
    np.testing.assert_allclose(regressor.predict(rows), expected["regressor"], 1e-4)
