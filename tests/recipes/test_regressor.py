"""train_regressor: shapes and units."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import trainwidget as tw

X = np.random.default_rng(0).normal(size=(120, 3))
Y = X @ [2, -1, 0.5]


def train(model, X, y, **options):
    return tw.train_regressor(model, X, y, **{"show": False, "seed": 0, "epochs": 8, **options})


@pytest.mark.parametrize(("unit", "offset"), [(1e6, 3e6), (1e-9, 0), (1e30, 0), (1, 1e9)])
def test_the_small_model_learns_and_answers_in_any_units(unit, offset):
    inputs, y = np.c_[X * unit + offset, np.full(120, 7.0)], Y * unit + offset
    run = train(None, inputs[:100], y[:100], batch_size=8)
    error = abs(run.predict(inputs[100:]) - y[100:]).mean()
    assert error < 0.15 * y.std()
    assert run.evaluate((inputs[100:], y[100:]))["mae"] == pytest.approx(error, rel=1e-3)


def test_targets_of_different_sizes_are_learned_alike():
    y = pd.DataFrame({"price": 1e6 * X[:, 0], "rate": 1e-4 * X[:, 1]})
    run = train(None, X, y, batch_size=8)
    assert (abs(run.predict(X) - y).mean() < 0.15 * y.std()).all()
    assert run.evaluate((X, y[["rate", "price"]])) == run.evaluate((X, y))


@pytest.mark.parametrize("y", [Y, Y[:, None], pd.Series(Y, name="y"), Y.tolist()])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
def test_a_column_and_a_flat_target_never_broadcast(y, last):
    run = train(nn.Sequential(nn.Linear(3, 1), last), X, y, epochs=1)
    predicted = run.predict(X)
    assert predicted.shape == np.shape(y)
    expected = ((predicted.ravel() - Y) ** 2).mean()
    assert run.evaluate((X, y))["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_users_model_is_trained_on_the_data_as_it_is():
    model = nn.Linear(1, 1)
    train(model, [1, 2, 3, 4] * 8, [3, 5, 7, 9] * 8, lr=0.2, epochs=30, batch_size=8)
    assert model(torch.tensor([[5.0]])).item() == pytest.approx(11, abs=0.2)


def test_the_scale_comes_from_the_training_rows_alone():
    alone = train(None, X, Y, valid=0, epochs=1)
    beside = train(None, X, Y, valid=(X + 100, Y + 100), epochs=1)
    np.testing.assert_array_equal(alone.predict(X), beside.predict(X))


def test_a_constant_target_is_predicted():
    np.testing.assert_allclose(train(None, X, np.full(120, 250)).predict(X), 250, rtol=0.1)


def test_patience_ignores_gains_under_its_margin():
    run = train(nn.Linear(3, 1), X, Y, lr=1e-6, patience=2, epochs=25)
    assert (np.diff(run.history["valid/loss"].values) < 0).all()
    assert run.progress.epoch == 3


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (nn.Linear(3, 2), Y, r"gives shape \(N, 2\), but y has shape \(N,\)"),
        (None, pd.Series(Y, name="price").mask(lambda y: y.index == 5), "row 5, column 'price'"),
        (None, ["low"] * 120, "y has text, 'low', in row 0"),
    ],
)
def test_bad_targets_are_refused(model, y, message):
    with pytest.raises(ValueError, match=message):
        train(model, X, y)
