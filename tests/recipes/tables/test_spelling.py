"""Numbers and dates as people write them are read as what they are, or named."""

import io

import numpy as np
import pandas as pd
import pytest

from trainwidget.recipes.tables.cells import column_of
from trainwidget.recipes.tables.dates import read_dates
from trainwidget.recipes.tables.encoding import Encoding
from trainwidget.recipes.tables.numbers import read_numbers

pytestmark = pytest.mark.filterwarnings("error")
NAN = np.nan


def through_csv(cells):
    return pd.read_csv(io.StringIO(pd.DataFrame({"c": cells, "x": range(len(cells))}).to_csv()))


def learn(cells, kind=None):
    frame = through_csv(cells)[["c"]].assign(x=np.linspace(0, 1, len(cells)))
    encoding = Encoding.learn(frame, np.ones(len(frame), bool), {"c": kind} if kind else {}, [])
    encoding.table("X", frame)
    return encoding


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,000.0", "12", "2,500"], [1000, 12, 2500]),
        (["1.000,5", "12", "2.500"], [1000.5, 12, 2500]),
        (["1\xa0000,5", "0,125"], [1000.5, 0.125]),
        (["1'000.5", "12,34,567"], [1000.5, 1234567]),
        (["$12", "7", "-$1,200", "($3.50)", "$-4"], [12, 7, -1200, -3.5, -4]),
        (["12,50 €", "3 €"], [12.5, 3]),
        (["1.5", "#DIV/0!", "?", " - ", "2"], [1.5, NAN, NAN, NAN, 2]),
        (["−3", "4-", "(5)", "+1e3", "６．５", "'7"], [-3, -4, -5, 1000, 6.5, 7]),
        (["40%", "2.5 %", "0"], [40, 2.5, 0]),
        (["7 kg", "8.5kg"], [7, 8.5]),
        (["1:30", "12:15 am", "2:00:36 PM"], [1.5, 0.25, 14.01]),
    ],
)
def test_numbers_in_text_are_numbers(cells, values):
    assert learn(cells).readings["c"].startswith("numbers")
    read = read_numbers(column_of("X", through_csv(cells), "c"))
    np.testing.assert_allclose(read.values, values)


TWENTY = [f"{n}.5" for n in range(20)]


@pytest.mark.parametrize(
    ("cells", "warning", "reading"),
    [
        ([*TWENTY, "about 7"], "'about 7' among numbers in row 20, column 'c'", "numbers"),
        ([*TWENTY, "7,5"], "'7,5' among numbers", "numbers"),
        ([*TWENTY, "7k"], "'7k' among numbers", "numbers"),
        ([*TWENTY, "7%"], "'7%' among numbers", "numbers"),
        ([*TWENTY, *["refused"] * 50], "'refused' among numbers.*'category'", "numbers"),
        ([f"{n} {unit}" for n in TWENTY for unit in ("kg", "lb")], "is left out", "left out"),
    ],
)
def test_what_is_in_doubt_among_numbers_is_named_once(cells, warning, reading):
    with pytest.warns(UserWarning, match=warning) as caught:
        assert learn(cells).readings["c"].startswith(reading)
    assert len(caught) == 1


@pytest.mark.parametrize("cells", [["1,200", "987"], ["1.200 €", "987 €"], ["1,200 kg", "3 kg"]])
def test_a_mark_that_the_column_does_not_settle_is_refused(cells):
    with pytest.raises(ValueError, match=r"ambiguous number, '1.200.*row 0.*thousands="):
        learn(cells)


def test_minutes_and_seconds_beside_hours_are_refused():
    with pytest.raises(ValueError, match="ambiguous time, '59:30', in row 1"):
        learn(["1:02:03", "59:30"])


def test_thousands_points_that_pandas_took_for_fractions_are_refused():
    frame = pd.read_csv(io.StringIO("price;count\n1.200,5;3.860\n7,25;950"), sep=";")
    with pytest.raises(ValueError, match=r"ambiguous number, 3\.86, in row 0, column 'count'"):
        Encoding.learn(frame, np.ones(2, bool), {}, [])


@pytest.mark.parametrize("cells", [["1st", "2nd", "3rd", "3rd"], ["18-25", "26-40", "41+"]])
def test_categories_with_digits_are_categories(cells):
    assert learn(cells * 3).readings["c"].startswith("3 categories")


DAYS = pd.to_datetime(["2024-01-02", "2023-03-25", "2024-11-05"])
FORMS = (
    "%Y-%m-%d|%Y/%m/%d|%Y%m%d|%d/%m/%Y|%m/%d/%Y|%d.%m.%y|%m-%d-%y|%d %b %Y|%B %d, %Y|%d-%b-%y"
    "|%a, %d %b %Y|%d/%m/%Y %H:%M|%m/%d/%Y %I:%M %p|%Y-%m-%dT%H:%M:%SZ|%Y-%m-%d 01:00+01:00"
    "|%Y-%m-%d 01:00 GMT+0100"
)


@pytest.mark.parametrize("form", FORMS.split("|"))
def test_the_column_settles_how_its_dates_are_written(form):
    cells = list(DAYS.strftime(form))
    assert learn(cells).readings["c"].endswith("from 2023-03-25 to 2024-11-05")
    times = read_dates(column_of("X", through_csv(cells), "c")).times
    assert list(times.tz_localize(None)) == list(DAYS)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "day or the month first, '01/02/2024'.*'c': 'day first'"),
        (["25/02/2024", "26/02/2024", "02/27/2024"], "month first, '02/27/2024', in row 2"),
        (["24-01-05", "24-02-17", "24-03-28"], "day or the year first"),
    ],
)
def test_dates_that_nothing_settles_are_refused_by_name(cells, message):
    with pytest.raises(ValueError, match=message):
        learn(cells)


@pytest.mark.parametrize(
    ("kind", "first"),
    [("day first", "2003-02-01"), ("month first", "2003-01-02"), ("year first", "2001-02-03")],
)
def test_the_user_settles_them(kind, first):
    assert f"from {first} to" in learn(["01/02/03", "04/05/06"], kind).readings["c"]


def test_later_cells_are_read_as_those_of_training_were():
    def same(encoding, one, other):
        tables = (encoding.table("X", pd.DataFrame({"c": [c], "x": 0})) for c in (one, other))
        return np.array_equal(*(each.values for each in tables))

    dates = learn(["25/01/2024", "03/04/2024"])
    assert same(dates, "01/02/2024", pd.Timestamp("2024-02-01"))
    assert same(learn(["1.000,5", "2,25"]), "1.500", 1500)
    assert same(learn(["007", "A", "12", "B", "C"] * 2), 7, "007")
    assert same(learn([-1, 2, None], "category"), -1, -1.0)
    assert same(learn([-1, 2], "category"), -1, -1.0)
    with pytest.raises(ValueError, match=r"'50 lb' among numbers.*as in the training data"):
        same(learn(["40 kg", "5 kg"]), "50 lb", None)
    with pytest.raises(ValueError, match="1704067200 among dates"):
        same(dates, 1704067200, None)
    with pytest.raises(ValueError, match="month first, '01/25/2024'"):
        same(dates, "01/25/2024", None)
    with pytest.raises(ValueError, match=r"bare number 0\.4"):
        same(learn(["40%", "5%"]), 0.4, None)
    with pytest.raises(ValueError, match="a number with a unit, '40%'"):
        same(learn([0.4, 0.05]), "40%", 0.4)
