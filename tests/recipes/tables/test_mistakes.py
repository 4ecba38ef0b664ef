"""Slips in a table that would train without an error: each is refused, left out or named."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import trainwidget as tw

QUICK = {"epochs": 1, "show": False, "seed": 0}
NUMBERS = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=list("abc"))
TABLE = NUMBERS.assign(label=(NUMBERS.a > 0).astype(int))
DAYS = pd.date_range("2024-01-01", periods=100)


@pytest.mark.parametrize(
    ("X", "y", "named"),
    [
        (TABLE, TABLE.label, "'label'"),
        (TABLE, TABLE.label.astype(float).rename("y"), "'label'"),
        (TABLE, torch.tensor(TABLE.label.tolist()), "'label'"),
        (TABLE.to_numpy(), TABLE.label.to_numpy(), "3"),
    ],
)
def test_the_target_among_the_inputs_of_ones_own_model_is_refused(X, y, named):
    with pytest.raises(ValueError, match=f"target in its column {named}"):
        tw.train_classifier(nn.Linear(4, 2), X, y, **QUICK)


def test_an_autoencoder_may_have_its_inputs_as_targets():
    assert tw.train_regressor(nn.Linear(3, 3), NUMBERS, NUMBERS, **QUICK).state == "finished"


def test_repeated_rows_of_an_array_stay_on_one_side_whatever_their_id():
    chance = np.random.default_rng(0)
    rows, labels = chance.normal(size=(60, 20)), chance.integers(2, size=60)
    X = np.c_[chance.permutation(9000)[:300], np.tile(rows, (5, 1))]
    run = tw.train_classifier(None, X, np.tile(labels, 5), **QUICK)
    held = run._valid[0][:, 1]
    assert set(held.unique(return_counts=True)[1].tolist()) == {5}


@pytest.mark.parametrize(
    "dates",
    [
        DAYS.strftime("%Y%m%d").astype(int),
        45292 + np.arange(100),
        45292 + np.arange(100) / 24,
        (pd.date_range("2015", periods=100, freq="MS") - pd.Timestamp("1899-12-30")).days,
    ],
)
def test_a_forecaster_names_dates_that_are_numbers(dates):
    with pytest.warns(UserWarning, match="dates in column 'when'"):
        tw.train_forecaster(None, NUMBERS.assign(when=dates), window=5, **QUICK)


def test_a_running_total_is_no_date():
    total = 40_000 + np.random.default_rng(0).integers(1, 90, 100).cumsum()
    run = tw.train_forecaster(None, NUMBERS.assign(total=total), window=5, **QUICK)
    assert "total" in run.forecast()


@pytest.mark.parametrize(("placeholder", "rows"), [("9999-12-31", 1), ("1900-01-01", 30)])
def test_a_placeholder_date_is_named_and_leaves_the_trend(placeholder, rows):
    frame = pd.DataFrame({"day": [*DAYS.strftime("%Y-%m-%d")[rows:], *[placeholder] * rows]})
    y = np.arange(100.0).clip(max=100 - rows)
    with pytest.warns(UserWarning, match=f"{placeholder}.*column 'day'"):
        run = tw.train_regressor(None, frame, y, valid=0, **QUICK | {"epochs": 60, "lr": 0.01})
    early, late = run.predict(frame.iloc[[5, 65]])
    assert late - early > 25


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y"])
def test_a_year_of_two_digits_that_lands_in_the_future_is_named(form):
    born = pd.date_range("1985-01-13", periods=99, freq="47D").append(
        pd.to_datetime(["1967-03-25"])
    )
    with pytest.warns(UserWarning, match="two digits.*row 99, column 'born'.*read as 2067"):
        tw.train_classifier(None, TABLE.assign(born=born.strftime(form)), "label", **QUICK)


@pytest.mark.parametrize("slip", ["paid.", "piad"])
def test_a_rare_misspelling_of_a_label_is_named(slip):
    y = ["paid"] * 89 + ["unpaid"] * 10 + [slip]
    with pytest.warns(UserWarning, match=f"'{slip}' in row 99. Is it 'paid'"):
        tw.train_classifier(None, NUMBERS, y, **QUICK)
    assert len(tw.train_classifier(None, NUMBERS, y, classes=sorted({*y}), **QUICK).classes) == 3


@pytest.mark.parametrize("call", [tw.train_classifier, tw.train_regressor])
def test_a_file_that_was_read_as_one_column_gets_the_hint(call):
    frame = pd.read_csv(io.StringIO(TABLE.to_csv(sep=";", index=False)))
    with pytest.raises(ValueError, match="sep="):
        call(None, frame, frame.columns[-1], **QUICK)
