"""train_forecaster: windows, units, the naive forecasts and the index."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import trainwidget as tw
from trainwidget.core.run import record_of

RAMP = 100 + 3.0 * np.arange(50)


def train(model, series, **options):
    options = {"window": 4, "horizon": 2, "show": False, "seed": 0, "epochs": 1, **options}
    return tw.train_forecaster(model, series, **options)


class Line(nn.Module):
    """Continues some channels exactly if they are straight, and learns nothing."""

    def __init__(self, channels=(0,)):
        super().__init__()
        self.unused, self.channels = nn.Parameter(torch.zeros(())), list(channels)

    def forward(self, windows):
        last, before = windows[:, self.channels, -1:], windows[:, self.channels, -2:-1]
        return last + (last - before) * torch.tensor([1, 2]) + 0 * self.unused


def batches_of(series, **options):
    """The inputs and targets of training, and those of validation, as the model has them."""
    seen = {True: [], False: []}

    def forward(model, batch):
        seen[model.training].append(batch)
        return {"output": model(batch[0]), "target": batch[1]}

    train(Line(), series, forward=forward, shuffle=False, **options)
    return [[torch.cat(part) for part in zip(*seen[mode], strict=True)] for mode in (True, False)]


def test_the_split_is_by_time_and_the_scale_is_the_training_datas():
    (inputs, targets), (valid_inputs, valid_targets) = batches_of(RAMP)

    def rows(scores):
        return (scores * np.arange(40).std() + np.arange(40).mean()).round().int().tolist()

    assert rows(inputs) == [[list(range(i, i + 4))] for i in range(35)]
    assert rows(targets) == [[[i, i + 1]] for i in range(4, 39)]
    assert rows(valid_inputs) == [[list(range(i - 4, i))] for i in range(40, 49)]
    assert rows(valid_targets) == [[[i, i + 1]] for i in range(40, 49)]


def test_a_gap_across_the_split_lets_no_later_value_into_training():
    series = RAMP.copy()
    series[38:42] = np.nan
    other = np.r_[series[:42], -series[42:]]
    (first, valid), (second, _) = (batches_of(s, missing="interpolate") for s in (series, other))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert len(valid[0]) == 11 - 4  # the windows that end in the gap are left out


def test_errors_are_in_the_series_units_beside_the_naive_ones(capsys):
    series = 500 + 40 * np.random.default_rng(0).normal(size=50)
    run = train(Line(), series, season=3, metrics=["rmse"], show=True)
    starts, ahead = np.arange(40, 49)[:, None], np.arange(2)
    truth, last = series[starts + ahead], series[starts - 1]
    misses = last + (last - series[starts - 2]) * (ahead + 1) - truth
    expected = {
        "mae": abs(misses).mean(),
        "rmse": np.sqrt((misses**2).mean()),
        "naive_mae": abs(last - truth).mean(),
        "seasonal_naive_mae": abs(series[starts + ahead - 3] - truth).mean(),
    }
    report = run.evaluate()
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert run.history["valid/mae"].values[-1] == pytest.approx(expected["mae"], rel=1e-5)
    line = f"model {expected['mae']:.4g} · naive {expected['naive_mae']:.4g}"
    assert line in run.summary()
    assert line in capsys.readouterr().out
    levels = record_of(run).display.reference["mae"]
    assert levels["naive"] == pytest.approx(expected["naive_mae"])


@pytest.mark.parametrize(("unit", "offset"), [(1, 300), (1e-8, 0), (1, 1e10)])
@pytest.mark.slow
def test_the_small_model_follows_a_trend_out_of_the_training_range(unit, offset):
    times = np.arange(306)
    series = offset + unit * (0.1 * times + 3 * np.sin(2 * np.pi * times / 12))
    run = train(None, series[:300], window=12, horizon=6, season=12, epochs=12, batch_size=16)
    report = run.evaluate()
    assert report["mae"] < report["seasonal_naive_mae"] / 3
    assert abs(run.forecast() - series[300:]).max() < 0.6 * unit


def test_target_picks_columns_and_frames_are_read_by_name():
    table = pd.DataFrame({"a": RAMP, "flat": 1, "b": -1000 * RAMP})
    run = train(Line([2, 0]), table, target=["b", "a"])
    expected = pd.DataFrame({"b": [-250e3, -253e3], "a": [250.0, 253]}, index=[50, 51])
    pd.testing.assert_frame_equal(run.forecast(), expected)
    pd.testing.assert_frame_equal(run.forecast(table[["b", "a", "flat"]].tail(4)), expected)
    np.testing.assert_allclose(run.predict(table.to_numpy()[-4:].T[None])[0], expected.T, 1e-5)
    report = run.evaluate()
    assert (report["naive_mae/a"], report["naive_mae/b"]) == pytest.approx((4.5, 4500))
    assert "error of b" in run.summary()
    with pytest.raises(ValueError, match="other columns are not forecast"):
        run.forecast(steps=3)
    pd.testing.assert_series_equal(train(Line([2]), table, target="b").forecast(), expected["b"])
    assert train(None, table.to_numpy(), target=-1).forecast().shape == (2,)
    assert train(None, table.to_numpy()).forecast(steps=3).shape == (3, 3)


def test_more_steps_are_forecast_from_the_forecast():
    forecast = train(Line(), RAMP.tolist()).forecast(steps=5)
    np.testing.assert_allclose(forecast, [250, 253, 256, 259, 262], rtol=1e-5)


def test_a_model_of_one_target_may_leave_that_axis_out():
    run = train(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), RAMP)
    assert run.predict(torch.ones(7, 1, 4)).shape == run.predict(np.ones((7, 4))).shape == (7, 1, 2)


def dates(start, freq, **options):
    return pd.date_range(start, periods=52, freq=freq, **options)


INDEXES = {
    "days": dates("2020-01-01", "D", name="day"),
    "weeks": dates("2020-01-04", "W-SAT"),
    "workdays": dates("2020-01-01", "B"),
    "month starts": dates("2020-01-01", "MS"),
    "month ends": dates("2020-01-31", pd.offsets.MonthEnd()),
    "mid-months": dates("2020-01-15", pd.DateOffset(months=1)),
    "half months": dates("2020-01-01", "SMS"),
    "office hours": dates("2020-01-01 09:00", pd.offsets.BusinessHour()),
    "plain dates": pd.Index(dates("2020-01-01", "D").date),
    "quarters": dates("2000-01-01", "QS"),
    "years": dates("1950-12-31", pd.offsets.YearEnd()),
    "days over a clock change": dates("2021-03-01", pd.DateOffset(days=1), tz="Europe/Paris"),
    "hours over a clock change": dates("2021-10-30", pd.Timedelta(hours=1), tz="Europe/Paris"),
    "periods": pd.period_range("2020-01", periods=52, freq="M"),
    "durations": pd.to_timedelta(np.arange(52) * 15, "s"),
    "fives": pd.Index(1800 + 5 * np.arange(52)),
    "fractions": pd.Index(1990 + np.arange(52) / 4),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_the_forecast_continues_the_index_with_or_without_missing_rows(kind):
    index = INDEXES[kind]
    series = pd.Series(RAMP, pd.Index(list(index[:50]), name=index.name), name="load")  # no freq
    run = train(Line(), series, missing="interpolate")
    holed = series.drop(series.index[[7, 47, 48]])
    for forecast in (run.forecast(), run.forecast(holed)):
        assert list(forecast.index) == list(
            pd.to_datetime(index[50:]) if kind == "plain dates" else index[50:]
        )
        assert (forecast.name, forecast.index.name) == ("load", index.name)
        np.testing.assert_allclose(forecast, [250, 253], rtol=1e-5)
    with pytest.raises(ValueError, match=r"no row for .*missing=\"interpolate\""):
        train(Line(), holed)


def test_a_window_of_two_keeps_the_training_datas_step():
    series = pd.Series(RAMP, dates("2020-01-01", "B")[:50])
    run = train(Line(), series, window=2)
    thursday_and_friday = series.iloc[[1, 2]]
    thursday_and_friday.index = pd.DatetimeIndex(list(thursday_and_friday.index))
    assert run.forecast(thursday_and_friday).index[0] == pd.Timestamp("2020-01-06")
    with pytest.raises(ValueError, match="does not keep the step"):
        run.forecast(pd.Series(RAMP, dates("2020-01-01", "D")[:50]))


def test_a_later_series_is_validated_from_its_first_row():
    series = pd.Series(RAMP**2, INDEXES["days"][:50])
    run = train(Line(), series[:40], valid=series[40:])
    assert run.evaluate() == train(Line(), series).evaluate() == run.evaluate(series[40:])


@pytest.mark.parametrize("as_text", [False, True])
def test_a_later_series_is_in_the_zone_of_training(as_text):
    zoned = pd.Series(RAMP, dates("2020-01-01", "D", tz="Asia/Tokyo")[:50])
    run = train(Line(), zoned.rename(str) if as_text else zoned)
    for later in (None, zoned.tz_localize(None), zoned.tz_convert("UTC")):
        assert str(run.forecast(later).index[0]) == "2020-02-20 00:00:00+09:00"


def us_date(day):
    return f"{day.month}/{day.day}/{day.year}"


@pytest.mark.parametrize("index_col", [None, 0])
@pytest.mark.parametrize(
    ("step", "form"),
    [("D", "%Y-%m-%d"), ("D", "%d.%m.%Y"), ("MS", "%d/%m/%Y"), ("MS", "%m/%d/%y"), ("MS", "%b %Y")],
)
def test_dates_and_numbers_may_be_text(step, form, index_col):
    days = dates("2020-01-01", step)
    lines = [f'{day:{form}},"${1000 * n:,.2f}"' for day, n in zip(days, RAMP, strict=False)]
    table = pd.read_csv(io.StringIO("\n".join(["day,sales", *lines])), index_col=index_col)
    run = train(Line(), table, target=-1)
    for forecast in (run.forecast(), run.forecast(table.tail(4))):
        assert list(forecast.index) == list(days[50:])
        np.testing.assert_allclose(forecast, [250e3, 253e3], rtol=1e-5)


def test_a_position_counts_the_column_of_dates():
    table = pd.DataFrame({"day": dates("2020-01-01", "D")[:50], "a": RAMP, "b": -RAMP})
    assert train(Line(), table, target=1).forecast().name == "a"


class OnMps(torch.Tensor):
    """Stands in for a tensor on Apple's GPU."""

    device = torch.device("mps")


class WithoutDoubles(torch.overrides.TorchFunctionMode):
    """Refuses float64 on MPS as torch does, and keeps the rest on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(each is OnMps.device for each in [*args, *kwargs.values()]):
            if (tensor := torch.as_tensor(args[0])).dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return tensor.as_subclass(OnMps)
        return function(*args, **kwargs)


def test_windows_on_mps_are_answered_there_in_float32():
    run, windows = train(Line(), RAMP), torch.tensor([[[1.0, 2, 3, 4]]])
    assert run.predict(windows).dtype == torch.float64
    with WithoutDoubles():
        answer = run.predict(windows.as_subclass(OnMps))
    assert (answer.device.type, answer.dtype) == ("mps", torch.float32)
    assert answer.flatten().tolist() == pytest.approx([5, 6], rel=1e-4)


DAYS = pd.Series(RAMP, INDEXES["days"][:50], name="load")
LATE = DAYS.index[:9].append(DAYS.index[9:] + pd.Timedelta(minutes=7))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"series": DAYS.mask(DAYS == 106)}, "row 2020-01-03, column 'load'.*interpolate"),
        ({"series": DAYS.drop(DAYS.index[2])}, "no row for 2020-01-03"),
        ({"series": DAYS.iloc[[0, 1, 2, *range(2, 50)]]}, "repeats the time 2020-01-03"),
        ({"series": DAYS.iloc[[0, 2, 1, *range(3, 50)]]}, "2020-01-02 comes after 2020-01-03"),
        ({"series": DAYS.set_axis(LATE)}, "from 2020-01-09 to 2020-01-10 00:07"),
        ({"series": DAYS.set_axis([f"day {n}" for n in range(50)])}, "to_datetime"),
        ({"series": DAYS.reset_index().assign(paid=LATE)}, "columns 'day', 'paid'.*set_index"),
        ({"series": DAYS.to_frame().assign(paid=LATE)}, "a time in .* column 'paid'.*set_index"),
        ({"series": DAYS.set_axis([*DAYS.index[1:].astype(str), "Total"])}, "'Total' for a date"),
        ({"series": DAYS.astype(str).mask(DAYS == 106, "ca. 9")}, "'ca. 9', in row 2020-01-03"),
        ({"series": DAYS[[*DAYS.index[:4], *DAYS.index[5:12]]].rename(us_date)}, "dayfirst"),
        ({"series": DAYS * np.nan, "missing": "interpolate"}, "no values in column 'load'"),
        ({"series": DAYS[:7]}, "has 7 rows, but window=4 and horizon=2 need 8"),
        ({"series": np.ones((9, 2, 50))}, r"\(time, channels\)"),
        ({"valid": DAYS[40:]}, "valid has times that series has too"),
        ({"target": "lode"}, "not a column. Use one of 'load'"),
        ({"season": 5}, "longer than window"),
        ({"window": 0}, "window=0"),
        ({"missing": "drop"}, "missing='drop'"),
        ({"model": nn.Linear(4, 3)}, r"\(N, 1, 3\).*\(N, 1, 2\)"),
    ],
)
def test_bad_series_are_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**{"model": None, "series": DAYS, **arguments})
