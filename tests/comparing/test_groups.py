import base64

import numpy as np
import pytest

import trainwidget as tw
from harness.made_up import add_points, blank_record, run_of
from tests.comparing.test_pages import data_of
from trainwidget import figures
from trainwidget.core import history
from trainwidget.core.facts import Best
from trainwidget.core.present.axes import scale_of
from trainwidget.core.present.charts import charts_of
from trainwidget.core.present.curves import mean_curve
from trainwidget.core.run import record_of

VALID = charts_of(["valid/loss"], {})[0].lines[0]


def made(losses, per_epoch=10, **config):
    """An ended run with these validation losses, one for each epoch."""
    record = blank_record()
    add_points(record, "train/loss", np.repeat(losses, per_epoch))
    ends = per_epoch * np.arange(1, len(losses) + 1)
    history.extend(record.history, "valid/loss", ends, losses)
    for epoch, step in enumerate(ends.tolist(), start=1):
        history.add_epoch(record.history, {"epoch": epoch, "step": step, "seconds": 1.0})
    record.config, record.state = config, "finished"
    record.best = Best(len(losses), int(ends[-1]), losses[-1])
    return run_of(record)[0]


def sweep():
    return [
        made([4.0, 3.0], width=64, seed=0),
        made([3.0, 2.0, 1.0], width=8, seed=0),
        made([5.0, 4.0], width=8, seed=1),
    ]


def mean_of(runs, x):
    curve = mean_curve([(record_of(run), scale_of(record_of(run), x)) for run in runs], VALID)
    return curve and (curve.places.tolist(), curve.mean[0].tolist(), curve.low[0].tolist())


def test_a_group_is_a_row_with_each_figures_mean_and_deviation():
    frame = tw.compare(sweep(), group_by=["width"], show=False).to_frame()
    assert frame.index.tolist() == ["width 8", "width 64"] and "seed" not in frame
    assert frame[["width", "runs", "step", "valid/loss"]].values.tolist() == [
        [8, 2, 20, 2.5],
        [64, 1, 20, 3],
    ]
    np.testing.assert_allclose(frame["valid/loss_std"], [np.std([1, 4], ddof=1), np.nan])


def test_any_values_group_and_a_missing_one_is_a_group_of_its_own():
    values = [{"x": 0}, {"x": 0.0}, {"x": [1, 2]}, {"x": [1, 2]}, {"x": "a"}, {"runs": 7}]
    frame = tw.compare([made([1.0], **x) for x in values], group_by="x", show=False).to_frame()
    assert frame["runs"].to_dict() == {"x 0": 2, "x a": 1, "x [1, 2]": 2, "x –": 1}


def test_runs_are_averaged_only_where_all_have_a_value():
    assert mean_of(sweep()[1:], "step") == ([10, 20], [4, 3], [4 - 2**0.5, 3 - 2**0.5])
    assert mean_of([made([1.0], 10), made([1.0], 20)], "step") is None
    diverged = mean_of([made([1.0, 2.0, 3.0]), made([3.0, np.nan, 5.0])], "step")
    np.testing.assert_equal(diverged[1], [2, np.nan, 4])


def test_runs_with_other_batch_sizes_are_averaged_at_the_same_epoch_or_time():
    runs = [made([3.0, 2.0, 1.0], 7), made([5.0, 4.0, 3.0], 30)]
    assert mean_of(runs, "epoch")[:2] == mean_of(runs, "time")[:2] == ([1, 2, 3], [4, 3, 2])


def test_the_page_and_the_picture_have_the_band(tmp_path):
    tw.compare(sweep(), group_by="width", show=False).to_html(tmp_path / "page.html")
    data = data_of(tmp_path / "page.html")
    numbers, curves = np.frombuffer(base64.b64decode(data["points"]), "<f8"), {}
    for header in data["frame"]["curves"]:
        own, numbers = np.split(numbers, [3 * header["count"]])
        curves[header["name"]] = own.reshape(3, -1)[:2]
    np.testing.assert_allclose(curves["0@epoch//valid/loss@high"], [[1, 2], np.add([4, 3], 2**0.5)])
    assert data["frame"]["rows"][0]["cells"][0] == ["2.5 ± 2.1", 2.5]
    records = [record_of(run) for run in sweep()[1:]]
    loss = figures.plot(records, rows={"width 8": records}).axes[0]
    assert loss.collections[1].get_paths()[0].vertices[:, 1].max() == 4 + 2**0.5


def test_an_unknown_name_is_an_error_that_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"group_by='widht' is unknown.*'width' or 'seed'"):
        tw.compare(sweep(), group_by=["widht"])
    with pytest.raises(ValueError, match=r"'train/los'.*train/loss, valid/loss"):
        tw.compare(sweep(), show=tw.Display(charts={"both": ["train/los"]}))
    with pytest.raises(ValueError, match="'step' or 'epoch' or 'time'"):
        tw.Display(x="epochs")
    with pytest.raises(TypeError, match="Write charts="):
        tw.Display(charts=["train/loss"])
