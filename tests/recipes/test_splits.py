"""No row that is validated on has been trained on."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

import trainwidget as tw
from tests import support
from trainwidget.recipes import inputs
from trainwidget.recipes.splits import first_equal_rows, held_out

RNG = np.random.default_rng(0)
ROWS, LABELS = RNG.normal(size=(60, 12)), RNG.integers(0, 2, 60)
QUICK = {"show": False, "epochs": 1}


def sides(call, X, y, **options):
    """The rows of training and those of validation, as the model has them."""
    seen = {True: [], False: []}

    def forward(model, batch):
        seen[model.training] += [row.numpy().tobytes() for row in batch[0]]
        return {"output": model(batch[0]), "target": batch[1]}

    call(None, X, y, forward=forward, **QUICK, **options)
    return seen[True], seen[False]


@pytest.mark.parametrize("copies", [2, 10])
@pytest.mark.parametrize("call", [tw.train_classifier, tw.train_regressor])
@pytest.mark.parametrize(
    "form",
    [
        lambda X: X,
        lambda X: X.reshape(-1, 1, 3, 4),
        lambda X: X > 0,
        lambda X: pd.DataFrame(X).mask(X > 0.5).assign(t=np.where(X[:, 0] > 0, "a", "b")),
        lambda X: pd.DataFrame(X).assign(id=[f"r{n}" for n in range(len(X))]),
        lambda X: pd.DataFrame(X).assign(
            file=[None, None, *map("{}.png".format, range(2, len(X)))]
        ),
        lambda X: pd.DataFrame(X).assign(record=range(len(X)), t="a"),
        lambda X: pd.DataFrame(X).assign(t=np.resize(["a", "b"] * 30 + ["A", " B"] * 30, len(X))),
    ],
    ids=["array", "images", "flags", "gaps and text", "own ids", "files", "serials", "case"],
)
def test_equal_rows_stay_on_one_side(form, call, copies):
    train, valid = sides(call, form(np.tile(ROWS, (copies, 1))), np.tile(LABELS, copies))
    assert not set(train) & set(valid)
    assert len(valid) == pytest.approx(12 * copies, rel=0.1)


@pytest.mark.parametrize("sizes", [(3,), (60,), (5, 8)])
def test_every_combination_of_a_few_categories_is_trained_on(sizes):
    X = pd.DataFrame({n: RNG.integers(0, n, 1200) for n in sizes}).map("c{}".format)
    train, valid = sides(tw.train_regressor, X, RNG.normal(size=1200))
    assert set(valid) <= set(train) and len(valid) == 240


@pytest.mark.parametrize("seed", range(8))
def test_a_row_that_fills_much_of_the_table_is_trained_on(seed):
    X = np.r_[ROWS, np.zeros((60, 12))]
    assert not held_out(np.zeros(120, int), 0.5, seed, first_equal_rows(X))[60:].any()


@pytest.mark.parametrize("call", [tw.train_classifier, tw.train_regressor])
def test_a_resume_without_a_seed_has_the_stored_split(call, tmp_path):
    options = {"folder": tmp_path, "if_exists": "resume", "show": False, "scheduler": None}
    X = pd.DataFrame(ROWS).assign(t=np.where(ROWS[:, 0] > 0, "a", "b"))
    call(None, X, LABELS, epochs=1, seed=3, **options)
    call(None, X, LABELS, epochs=2, **options)
    resumed = call(None, X, LABELS, epochs=3, **options)
    unbroken = call(None, X, LABELS, epochs=3, seed=3, show=False, scheduler=None)
    assert resumed.evaluate() == unbroken.evaluate()
    support.assert_same_weights(resumed.model, unbroken.model)


def test_a_run_that_parted_equal_rows_resumes_with_its_split(tmp_path, monkeypatch):
    options = {"X": np.tile(ROWS, (2, 1)), "y": np.tile(LABELS, 2), "folder": tmp_path, **QUICK}
    with monkeypatch.context() as earlier:
        earlier.setattr(inputs, "first_equal_rows", lambda *given: None)
        scores = tw.train_classifier(None, **options).evaluate()
    assert tw.train_classifier(None, **options, if_exists="resume").evaluate() == scores


@pytest.mark.parametrize("model", [None, nn.Linear(12, 2)])
def test_a_model_that_is_trained_further_keeps_its_split(model):
    first = tw.train_classifier(model, ROWS, LABELS, seed=3, **QUICK)
    scores = first.evaluate()
    assert tw.train_classifier(first.model, ROWS, LABELS, lr=0, **QUICK).evaluate() == scores


def test_a_copy_of_a_target_of_lists_is_no_obstacle():
    X = pd.DataFrame(ROWS).assign(tags=[["a", "b"][: n % 3] for n in range(60)])
    assert tw.train_classifier(None, X, X["tags"], **QUICK).columns["tags"].endswith("target")


def test_the_split_adds_no_warning_and_takes_any_text():
    X = pd.DataFrame({"size": [*map(str, ROWS[6:, 0]), *["refused"] * 6]})
    X["t"] = pd.Series(["a\udc80", "b"] * 30, dtype=object)
    with pytest.warns(UserWarning, match="'refused' among numbers") as caught:
        tw.train_classifier(None, X, LABELS, **QUICK)
    assert len(caught) == 1
