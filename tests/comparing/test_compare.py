import shutil
from pathlib import Path

import numpy as np
import pytest

import trainwidget as tw
from harness.made_up import add_points, blank_record
from tests.support import adam, blobs, loader, network, trainer, wait_until
from trainwidget.core.run import record_of
from trainwidget.ui.comparison import frame_of

VERSION_1 = Path(__file__).parents[1] / "storage" / "version-1"


def start(lr=1e-2, **options):
    made = trainer(lambda model: adam(model, lr), metrics=["accuracy"])
    return made.start(loader(), blobs(60, 1), **{"epochs": 3, "show": False, **options})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    runs = {
        name: start(lr, folder=folder / name, config={"net": {"width": width}, "state": 1}).wait()
        for name, lr, width in [("narrow", 1e-2, 8), ("wide", 2.0, 256)]
    }
    return folder, runs


def test_a_folder_of_runs_gives_a_row_for_each(saved):
    folder, runs = saved
    frame = tw.compare(folder, show=False).to_frame()
    assert frame.index.tolist() == ["narrow", "wide"]
    assert frame["net.width"].tolist() == [8, 256] and frame["lr"].tolist() == [1e-2, 2.0]
    assert frame["state"].tolist() == ["finished"] * 2 and frame["config.state"].tolist() == [1, 1]
    for name, run in runs.items():
        best = run.history.epochs[run.best.epoch - 1]
        assert frame.loc[name, "valid/loss"] == run.history["valid/loss"].values.min()
        assert frame.loc[name, "valid/accuracy"] == best["valid/accuracy"]


def test_a_script_prints_what_differs(saved, capsys):
    tw.compare(saved[0], show=False)
    assert capsys.readouterr().out == ""
    tw.compare(saved[0])
    columns = capsys.readouterr().out.splitlines()[0].split()
    assert {"valid/loss", "net.width", "lr"} <= set(columns) and "optimizer" not in columns


def test_runs_and_folders_mix_and_each_counts_once(saved, tmp_path):
    folder, runs = saved
    shutil.copytree(folder / "wide", tmp_path / "copy")
    twins = [start(name="twin", epochs=1).wait() for _ in range(2)]
    comparison = tw.compare(runs["wide"], folder, [tmp_path / "copy", *twins], show=False)
    assert list(comparison.runs) == ["wide", "twin", "twin (2)", "narrow", "copy"]


def test_what_is_damaged_or_no_run_is_named_and_skipped(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "wide" / "log.jsonl").write_text("{}")
    (tmp_path / "plots").mkdir()
    (tmp_path / "notes.txt").touch()
    with pytest.warns(RuntimeWarning) as heard:
        comparison = tw.compare(tmp_path, show=False)
    assert list(comparison.runs) == ["narrow"]
    assert [Path(each).name for each in comparison.skipped] == ["plots", "wide"]
    assert "plots holds no run" in str(heard[0].message) and "damaged" in str(heard[1].message)


def test_nothing_to_compare_is_an_error(tmp_path):
    with pytest.raises(tw.FolderError, match=r"no run to compare.*typo"):
        tw.compare(tmp_path / "typo")
    with pytest.raises(TypeError, match="Give runs"):
        tw.compare([3])


def test_a_folder_of_version_1_is_compared(saved):
    frame = tw.compare(VERSION_1, saved[0], show=False).to_frame()
    old = tw.open_run(VERSION_1, show=False)
    assert frame.iloc[0]["valid/loss"] == old.best.value and frame.iloc[0]["lr"] == 1e-2


def test_it_follows_live_runs_and_finds_new_ones(tmp_path):
    run = start(folder=tmp_path / "a", paused=True)
    comparison = tw.compare(tmp_path, show=False)
    assert comparison.to_frame()["step"].tolist() == [0]
    run.resume(), run.wait()
    start(folder=tmp_path / "b", epochs=1).wait()
    wait_until(lambda: comparison.to_frame()["step"].tolist() == [21, 7])


def test_runs_to_lay_under_are_not_saved_with_the_run(saved, tmp_path):
    run = start(show=tw.Display(compare=saved[0] / "wide"), folder=tmp_path / "a", epochs=1).wait()
    assert list(record_of(run).compared) == ["wide"]
    assert record_of(tw.open_run(tmp_path / "a", show=False)).display == tw.Display()


def test_a_history_by_step_has_every_curve(saved):
    history = saved[1]["narrow"].history
    frame = history.to_frame(by="step")
    assert frame["step"].tolist() == list(range(1, 22))
    np.testing.assert_array_equal(frame["train/loss"], history["train/loss"].values)
    assert frame.dropna()["step"].tolist() == [7, 14, 21]
    with pytest.raises(ValueError, match="'epoch' or 'step'"):
        history.to_frame(by="batch")


def test_an_ended_run_that_is_resumed_trained_anew_or_deleted_shows_as_it_is_now(tmp_path):
    folder = tmp_path / "runs" / "a"
    start(folder=folder, epochs=1).wait()
    comparison, opened = tw.compare(folder.parent, show=False), tw.open_run(folder, show=False)
    start(folder=folder, epochs=2, if_exists="resume").wait()
    assert comparison.to_frame()["step"].tolist() == [opened.progress.step] == [14]
    shutil.rmtree(folder)
    anew = start(0.123, folder=folder, epochs=1).wait()
    for each in (comparison, opened):
        each.to_html(tmp_path / "page.html")
        assert "0.123" in (tmp_path / "page.html").read_text("utf-8")
    assert opened.history.epochs == anew.history.epochs
    shutil.rmtree(folder)
    assert comparison.runs == {}


def test_only_a_loss_that_blew_up_is_left_out_of_the_range():
    records = {name: blank_record() for name in ("quick", "slow", "wild")}
    for record, end in zip(records.values(), (1e-9, 1.9, 1e9), strict=True):
        add_points(record, "train/loss", losses := np.geomspace(2, end, 100))
        add_points(record, "valid/loss", losses[50:])
    assert frame_of(records, {})[0]["wild"] == ["2//train/loss", "2//valid/loss"]


def test_folders_are_listed_by_their_numbers(saved, tmp_path):
    for number in (10, 2, 1):
        shutil.copytree(saved[0] / "wide", tmp_path / "runs" / f"trial-{number}")
    runs = tw.compare(tmp_path / "runs", show=False).runs.values()
    assert [run._link.path.name for run in runs] == ["trial-1", "trial-2", "trial-10"]


def test_a_pruned_trial_has_not_failed(tmp_path):
    for error in (type("TrialPruned", (Exception,), {"__module__": "optuna.exceptions"}), KeyError):
        model = network()
        with pytest.raises(error), tw.watch(adam(model), folder=tmp_path / error.__name__):
            raise error
    assert tw.compare(tmp_path, show=False).to_frame()["state"].tolist() == ["failed", "pruned"]
