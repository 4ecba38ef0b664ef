"""Frames as they were read, from any library, with the target by name."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from torch import nn

import trainwidget as tw
from tests import support
from trainwidget.recipes.splits import held_out

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QUICK = {"show": False, "seed": 0, "epochs": 1}
RNG, N = np.random.default_rng(0), 200
RAW = pd.DataFrame(
    {
        "id": np.arange(N),
        "code": [f"C{n:04}" for n in range(N)],
        "shop": "north",
        "city": RNG.choice(["Oslo", "Rome", "Lima"], N),
        "plan": RNG.choice([10, 20, 30, 40], N),
        "size": np.where(RNG.random(N) < 0.2, np.nan, RNG.normal(50, 10, N)),
        "day": pd.date_range("2022-01-01", periods=N, freq="3D").strftime("%d/%m/%Y"),
        "note": [f"parcel {n} came {word}" for n, word in enumerate(RNG.choice(["late", "ok"], N))],
    }
)
EFFECTS = {
    "city": RAW["city"] == "Rome",
    "plan": RAW["plan"].isin([10, 30]),
    "size": RAW["size"].isna(),
    "day": pd.to_datetime(RAW["day"], dayfirst=True).dt.day_of_week > 4,
    "note": RAW["note"].str.contains("late"),
}
RAW["y"] = sum(EFFECTS.values()).astype(float)
NUMBERS = pd.DataFrame({"a": RNG.normal(size=N), "b": RNG.normal(5, 100, N), "k": RAW["plan"]})


def test_each_kind_of_column_is_learnt_from_and_has_its_line(capsys):
    run = tw.train_regressor(None, RAW[:160], "y", seed=0, batch_size=16, lr=3e-3)
    assert abs(run.predict(RAW[160:]) - RAW["y"][160:]).max() < 0.5  # each effect is 1
    assert run.evaluate(RAW[160:]) == run.evaluate((RAW[160:], RAW["y"][160:]))
    assert capsys.readouterr().out.splitlines()[:8] == [
        "id    left out: it is an identifier",
        "code  left out: it is an identifier, with 128 different values",
        "shop  left out: it is constant",
        "city  3 categories ('Lima', 'Oslo', 'Rome')",
        "plan  numbers, and 4 categories",
        f"size  numbers; {EFFECTS['size'][:160].sum()} gaps",
        "day   dates, day first, from 2022-01-01 to 2023-04-23",
        "note  text, by 4 common words",
    ]


def test_the_user_overrules_a_reading():
    columns = {"id": "number", "plan": "category", "city": "drop", "day": "drop"}
    run = tw.train_regressor(None, RAW, "y", columns=columns, **QUICK)
    assert [run.columns[name] for name in ("id", "plan", "city")] == [
        "numbers",
        "4 categories (10, 20, 30 and 1 more)",
        "left out: as asked",
    ]
    assert run.predict(RAW[["note", "size", "plan", "id"]]).tolist() == run.predict(RAW).tolist()


def test_unseen_categories_gaps_and_single_rows_are_predicted():
    run = tw.train_regressor(None, RAW, "y", **QUICK)
    new = RAW[:3].assign(city=["Baku", None, " ROME "], size=None, note=["", None, "?"], day=None)
    assert np.isfinite(run.predict(new)).all()
    assert run.predict(new)[2] == run.predict(new.assign(city="Rome"))[2]
    for row in (RAW.iloc[5], RAW.iloc[5].to_dict(), [RAW.iloc[5].to_dict()]):
        assert run.predict(row) == run.predict(RAW[5:6])
    with pytest.raises(ValueError, match=r"lacks the column 'city'\. Is it 'City'"):
        run.predict(RAW.rename(columns={"city": "City"}))
    with pytest.raises(TypeError, match="read by name"):
        run.predict(RAW.to_numpy())


def test_a_gap_where_training_had_none_is_the_mean_and_is_named():
    run = tw.train_regressor(None, NUMBERS, RAW["y"], valid=0, **QUICK)
    with pytest.warns(UserWarning, match="missing value in row 0, column 'b'") as caught:
        filled = run.predict(NUMBERS.assign(b=None))
    assert caught[0].filename == __file__
    np.testing.assert_allclose(filled, run.predict(NUMBERS.assign(b=NUMBERS["b"].mean())), 1e-5)


def test_validation_rows_have_no_say_in_the_encoding():
    held, other = held_out(np.zeros(N, int), 0.2, 0), RAW.copy()
    other.loc[held, ["shop", "city", "size", "note"]] = ["south", "Baku", 1e6, "never came"]
    other.loc[held, "size"] += np.arange(held.sum())  # equal rows would be split otherwise
    other.loc[held, "day"] = "25/12/2040"
    call = QUICK | {"restore_best": False}
    with pytest.warns(UserWarning, match="an outlier|a date far"):
        first, second = (tw.train_regressor(None, each, "y", **call) for each in (RAW, other))
    np.testing.assert_array_equal(first.predict(RAW), second.predict(RAW))


@pytest.mark.parametrize("y", [NUMBERS["a"], NUMBERS["a"].to_numpy(), NUMBERS[["a"]]])
def test_the_target_is_left_out_of_a_frame_of_numbers(y):
    assert tw.train_regressor(None, NUMBERS, y, **QUICK).columns["a"].endswith("it is the target")


def test_a_frame_of_numbers_with_its_own_y_is_its_array():
    X = NUMBERS.assign(id=np.arange(N), one=1, c=pd.Categorical(RAW["plan"]))
    frame, array = (
        tw.train_regressor(None, x, RAW["y"], **QUICK) for x in (X, X.astype(float).values)
    )
    support.assert_same_weights(frame.model, array.model)
    by_name = tw.train_regressor(None, X.assign(y=RAW["y"]), "y", **QUICK)
    assert [by_name.columns[name][:8] for name in ("id", "one", "c")] == ["left out"] * 2 + [
        "4 catego"
    ]


def test_many_columns_of_counts_are_not_taken_for_codes():
    pixels = pd.DataFrame(np.random.default_rng(0).integers(0, 16, (N, 40))).assign(y=RAW["y"])
    run = tw.train_regressor(None, pixels, "y", **QUICK)
    assert repr(run.columns).count("numbers\n") == 39


def test_the_target_is_never_an_input():
    assert tw.train_classifier(None, RAW, RAW["city"], **QUICK).columns["city"].endswith("target")


def test_rows_without_a_target_are_left_out_and_its_numbers_may_be_text():
    texts = RAW.assign(y=[f"${1000 * y:,.2f}" for y in RAW["y"]])
    texts.loc[[3, 4], "y"] = ["#DIV/0!", None]
    with pytest.warns(UserWarning, match=r"no target in row 3, column 'y' \(and 1 more\)"):
        run = tw.train_regressor(None, texts, "y", **QUICK)
    clean = tw.train_regressor(None, RAW.assign(y=1000 * RAW["y"]).drop([3, 4]), "y", **QUICK)
    support.assert_same_weights(run.model, clean.model)


@pytest.mark.parametrize("model", [None, nn.LazyLinear(1)])
def test_a_model_that_is_trained_further_keeps_its_encoding(model):
    first = tw.train_regressor(model, RAW, "y", **QUICK)
    before, fewer = first.predict(RAW), RAW[RAW["city"] != "Lima"].iloc[:, ::-1].assign(new="x")
    second = tw.train_regressor(first.model, fewer, "y", lr=0, **QUICK)
    np.testing.assert_array_equal(second.predict(RAW), before)
    assert second.columns["new"] == "left out: the model was built without it"


def test_one_column_of_text_is_a_table():
    run = tw.train_classifier(None, RAW["note"], EFFECTS["note"].values, **QUICK | {"epochs": 5})
    assert run.predict(["it came late", "ok"]).tolist() == [True, False]


def as_polars(frame):
    return pl.DataFrame({name: frame[name].tolist() for name in frame}).fill_nan(None)


@pytest.mark.parametrize("frame", [NUMBERS, RAW.drop(columns="y")])
def test_polars_frames_are_read_by_name(frame):
    theirs, y = as_polars(frame), pl.Series(RAW["y"].values > 2)
    run = tw.train_classifier(None, theirs, y, **QUICK)
    expected = tw.train_classifier(None, frame, y.to_numpy(), **QUICK).predict_proba(frame)
    for asked in (theirs[:, ::-1], theirs[:, ::-1].lazy(), frame.iloc[:, ::-1]):
        np.testing.assert_array_equal(run.predict_proba(asked), expected)
    with pytest.raises(ValueError, match=f"lacks the column '{frame.columns[-1]}'"):
        run.predict(theirs[:, :-1])


def test_polars_targets_and_series_are_read_by_name():
    theirs = as_polars(NUMBERS)
    run = tw.train_regressor(None, theirs, theirs["a", "b"], **QUICK)
    assert run.evaluate((theirs, theirs["b", "a"])) == run.evaluate((theirs, theirs["a", "b"]))
    run = tw.train_forecaster(None, theirs, window=4, **QUICK)
    np.testing.assert_array_equal(run.forecast(theirs[:, ::-1]), run.forecast())
    dated = theirs.with_columns(day=pl.Series(RAW["day"].tolist()).str.to_date("%d/%m/%Y"))
    forecast = tw.train_forecaster(None, dated, window=4, **QUICK).forecast()
    assert forecast.index[0] == pd.Timestamp("2022-01-01") + pd.Timedelta(days=3 * N)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": "Y"}, "lacks the column 'Y'. Is it 'y'"),
        ({"X": pd.DataFrame({"a;y": ["1;2"]})}, "sep="),
        ({"X": NUMBERS.values}, "X is not a frame"),
        ({"X": RAW[["shop", "y"]]}, "no column to learn from"),
        ({"X": RAW.assign(size=np.inf)}, "infinite value in row 0, column 'size'"),
        ({"X": RAW.assign(tags=[["a"]] * N)}, "a list in row 0, column 'tags'"),
        ({"X": RAW.rename(columns={"id": "city"})}, "two columns named 'city'"),
        ({"X": RAW.assign(y=["1.5", "2.5", "3.5", "lots"] * 50)}, "text, 'lots', in row 3"),
        ({"columns": {"town": "drop"}}, "lacks the column 'town'"),
        ({"columns": {"city": "words"}}, "Use one of 'number'"),
        ({"columns": ["city"]}, "a kind for each column"),
        ({"model": nn.Linear(8, 1)}, r"nn.Linear\(\d+, ...\) or nn.LazyLinear"),
    ],
)
def test_bad_tables_are_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.train_regressor(**{"model": None, "X": RAW, "y": "y", **QUICK, **arguments})


def test_a_cell_far_outside_the_training_range_is_named_and_a_late_date_is_held():
    run = tw.train_regressor(None, RAW, "y", **QUICK)
    # 28 years on, a date has the same place in the year and the week.
    late, later = (RAW[:5].assign(day=f"15/06/{year}") for year in (2040, 2068))
    with pytest.warns(UserWarning, match="a date far from those of training.*column 'day'"):
        assert run.predict(late).tolist() == pytest.approx(run.predict(later).tolist(), abs=0.01)
    with pytest.warns(UserWarning, match="an outlier, 5000.*column 'size'"):
        run.predict(RAW[:5].assign(size=5000.0))


@pytest.mark.parametrize("kind", [pl.Categorical, pl.Enum(["10", "20", "30", "40"])])
def test_polars_categories_of_digits_and_wide_integers_are_as_in_pandas(kind):
    wide = RAW["plan"].mask(RAW.index == 3) * 7 + RAW["id"] % 5
    ours = pd.DataFrame({"k": pd.Categorical(RAW["plan"].astype(str)), "n": wide, "y": RAW["y"]})
    theirs = as_polars(ours).cast({"k": kind, "n": pl.Int128})
    run, expected = (tw.train_regressor(None, each, "y", **QUICK) for each in (theirs, ours))
    assert run.columns == expected.columns and run.columns["k"].startswith("4 categories")
    np.testing.assert_array_equal(run.predict(theirs), expected.predict(ours))


CLOCK = pd.Series(pd.date_range("2024-03-20 03:00", periods=N, freq="6h"))


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/St_Johns", "Europe/Paris"])
@pytest.mark.parametrize("form", ["pandas", "polars", "text"])
def test_dates_are_read_by_the_clock_of_their_own_zone(zone, form, tmp_path):
    naive = pd.DataFrame({"at": CLOCK})
    zoned = given = naive.assign(at=CLOCK.dt.tz_localize(zone))
    if form == "polars":
        given = pl.DataFrame({"at": CLOCK.to_numpy()}).select(pl.all().dt.replace_time_zone(zone))
    elif form == "text":
        given = zoned.astype(str)
    run = tw.train_regressor(None, given, RAW["y"].values, folder=tmp_path, **QUICK)
    expected = tw.train_regressor(None, naive, RAW["y"].values, **QUICK).predict(naive)
    asked = [given, naive, naive.astype(str), zoned]
    if (form, zone) != ("text", "Europe/Paris"):  # two offsets do not name a zone
        asked.append(zoned.assign(at=zoned["at"].dt.tz_convert("UTC")))
    for frame in asked:
        np.testing.assert_array_equal(tw.load(tmp_path).predict(frame), expected)
    assert "from 2024-03-20" in run.columns["at"]
