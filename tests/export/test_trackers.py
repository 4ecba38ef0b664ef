"""Each exporter against its real client, and what is read back against the run's history."""

import json
import random
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    blobs,
    loader,
    network,
    plain_loop,
    trainer,
    wait_until,
)
from trainwidget.export import _following, _tensorboard
from trainwidget.features import export as plugin

VERSION_1 = Path(__file__).parents[1] / "storage" / "version-1"


class Board:
    def __init__(self, folder):
        self.folder, self.exporter = folder, tw.export.TensorBoard(folder)

    def read(self):
        """By run: each series as (step, value) pairs, and all its texts as one."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        runs = {}
        for folder in self.folder.glob("*"):
            events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
            tags = events.Tags()
            curves = {n: [(e.step, e.value) for e in events.Scalars(n)] for n in tags["scalars"]}
            texts = [
                e.tensor_proto.string_val[0] for n in tags["tensors"] for e in events.Tensors(n)
            ]
            runs[folder.name] = curves, b"\n".join(texts).decode()
        return runs


class Flow:
    def __init__(self, folder, uri=None):
        from mlflow import MlflowClient

        self.exporter = tw.export.MLflow(folder)
        self.client = MlflowClient(uri or f"sqlite:///{folder}/mlflow.db")

    def runs(self):
        return self.client.search_runs(
            [self.client.get_experiment_by_name("trainwidget").experiment_id]
        )

    def read(self):
        runs = {}
        for run in self.runs():
            curves = {
                name: [
                    (m.step, m.value) for m in self.client.get_metric_history(run.info.run_id, name)
                ]
                for name in run.data.metrics
            }
            texts = [f"{name}: {text}" for name, text in (run.data.params | run.data.tags).items()]
            runs[run.info.run_name] = curves, "\n".join(texts)
        return runs


class Biases:
    def __init__(self, folder):
        folder.mkdir()
        self.folder, self.exporter = folder, tw.export.WandB("tests", mode="offline", dir=folder)

    def records(self, file):
        """The file is a LevelDB log: blocks of 32 KiB, with a 7-byte head on each fragment."""
        from wandb.proto.wandb_internal_pb2 import Record

        data, at, whole = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if (left := -at % 32768) and left < 7:
                at += left
                continue
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""

    def read(self):
        runs = {}
        for file in sorted(self.folder.glob("wandb/offline-run-*/*.wandb")):
            for record in self.records(file):
                if record.HasField("run"):
                    curves, texts = runs.setdefault(record.run.display_name, ({}, []))
                    texts += [f"{x.key}: {x.value_json}" for x in record.run.config.update]
                if record.HasField("history"):
                    items = record.history.item
                    row = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}
                    texts.append(row.pop("event", ""))
                    for name in (name for name in row if name != "step" and name[0] != "_"):
                        curves.setdefault(name, []).append((row["step"], row[name]))
        return {name: (curves, "\n".join(texts)) for name, (curves, texts) in runs.items()}


@pytest.fixture(params=[Board, Flow, Biases])
def tracker(request, tmp_path):
    return request.param(tmp_path / "tracker")


@pytest.fixture
def board(tmp_path):
    return Board(tmp_path / "logs")


def assert_holds(curves, history):
    assert set(curves) == set(history)
    for name, series in history.items():
        steps, values = zip(*curves[name], strict=True)
        assert list(steps) == series.steps.tolist()
        np.testing.assert_allclose(values, series.values, rtol=1e-6)


def settled():
    wait_until(lambda: not any(t.name == "trainwidget-export" for t in threading.enumerate()))


def test_each_branch_is_a_run_with_every_step_once(tracker):
    options = {"name": "wide", "config": {"net": {"width": 16}}, "export": [tracker.exporter]}
    run = trainer().start(loader(), blobs(), epochs=3, paused=True, show=False, **options)
    drawn = random.getstate(), np.random.get_state()[1].tolist()
    run.advance(9), run.set_lr(0.5), run.advance(6), run.undo(), run.resume(), run.wait()
    settled()
    assert drawn == (random.getstate(), np.random.get_state()[1].tolist())
    assert_same_weights(run.model, plain_loop(loader(), 3)[0])

    runs = tracker.read()
    assert set(runs) == {"wide", "wide branch 1"}
    assert_holds(runs["wide"][0], run.branches[0].whole)
    assert_holds(runs["wide branch 1"][0], run.history)
    assert "net.width: 16" in runs["wide"][1] and "learning rate 1e-2 → 0.5" in runs["wide"][1]
    assert "undo from step 15" in runs["wide branch 1"][1]
    assert "→ 0.5" not in runs["wide branch 1"][1]


def test_a_switch_goes_on_with_that_branchs_run(board):
    run = trainer().start(
        loader(), epochs=3, paused=True, show=False, name="a", export=board.exporter
    )
    run.advance(4), run.try_out("lr", [1e-3, 3e-2], steps=5)
    run.switch(run.branches[-1].name), run.resume(), run.wait()
    settled()
    runs = board.read()
    for branch in (run.branch, *run.branches):
        assert_holds(
            runs.pop(f"a branch {branch.number}" if branch.number else "a")[0], branch.whole
        )
    assert runs == {}


@pytest.mark.slow
def test_an_ended_run_that_goes_on_stays_one_run(tracker):
    run = trainer().fit(loader(), epochs=1, show=False, name="on", export=tracker.exporter)
    settled()
    run.add_epochs(1), run.wait()
    settled()
    assert_holds(tracker.read()["on"][0], run.history)


@pytest.mark.slow
def test_odd_names_and_values_reach_the_tracker(tracker):
    model = network()
    options = {"name": "../a/b", "config": {"a%b": [1, "x"]}, "export": tracker.exporter}
    with tw.watch(optimizer := adam(model), show=False, **options) as run:
        for value in [1.0, float("nan"), float("inf")] + [2.0] * 1500:
            optimizer.step()
            run.log({"top-1 (%)": value})
    settled()
    ((curves, texts),) = tracker.read().values()
    (points,) = (points for name, points in curves.items() if "top-1" in name)
    assert [step for step, _ in points] == list(range(1, 1504))
    assert "optimizer: " in texts and "Adam" in texts


def test_mlflows_files_take_names_that_would_clash_and_the_runs_end(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    flow = Flow(tmp_path / "store", (tmp_path / "store").as_uri())
    optimizers = [adam(network()), adam(network())]
    logged = {"loss": 1, "loss/part": 2, "a%": 3, "a$": 4, "я" * 200: 5}
    with tw.watch(optimizers, show=False, name="a", export=flow.exporter) as run:
        for each in optimizers:
            each.step()
        run.log({f"train/{name}": value for name, value in logged.items()})
    settled()
    curves = flow.read()["a"][0]
    assert sorted(points[0][1] for points in curves.values()) == [0.01, 0.01, 1, 2, 3, 4, 5]
    assert {"lr", "lr.2", "train/loss"} <= curves.keys()
    assert [run.info.status for run in flow.runs()] == ["FINISHED"]


def test_a_saved_run_is_sent_with_its_branches(board, tmp_path):
    run = trainer().start(loader(), epochs=2, paused=True, show=False, folder=tmp_path / "kept")
    run.advance(3), run.set_lr(0.5), run.advance(3), run.undo(), run.resume(), run.wait()
    tw.open_run(tmp_path / "kept", show=False, export=[board.exporter])
    assert_holds(board.read()["kept branch 1"][0], run.history)
    assert_holds(board.read()["kept"][0], run.branches[0].whole)


def test_a_folder_of_version_1_is_sent_and_a_second_sending_is_another_run(board):
    run = tw.open_run(VERSION_1, show=False, export=board.exporter)
    board.exporter.send(run)
    runs = board.read()
    assert len(runs) == 2
    for curves, _ in runs.values():
        assert_holds(curves, run.history)


def test_a_live_run_is_followed_through_its_folder(board, tmp_path):
    run = trainer().start(loader(), epochs=2, paused=True, show=False, folder=tmp_path / "live")
    run.advance(3)
    tw.open_run(tmp_path / "live", show=False, export=board.exporter)
    run.resume(), run.wait()
    settled()
    assert_holds(board.read()["live"][0], run.history)


def test_a_tracker_that_is_down_warns_once_and_catches_up(board, monkeypatch):
    monkeypatch.setattr(_following, "TICK_SECONDS", 0.01)
    board.folder.write_text("a file is in the way")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        run = trainer().fit(loader(), epochs=3, show=False, name="a", export=board.exporter)
        assert run.state == "finished"
        board.folder.unlink()
        settled()
    assert ["TensorBoard could not be written to" in str(each.message) for each in heard] == [True]
    assert_holds(board.read()["a"][0], run.history)


def test_a_refusal_is_not_sent_again(board, monkeypatch):
    from mlflow.exceptions import MlflowException

    def refuse(*arguments):
        asked.append(arguments)
        raise MlflowException.invalid_parameter_value("https://ann:S3CR3T@a.example says no")

    asked = []
    monkeypatch.setattr(_tensorboard._EventFile, "write", refuse)
    with pytest.warns(RuntimeWarning, match=r"refused the run.*//\*\*\*@a.example says no"):
        trainer().fit(loader(), epochs=3, show=False, export=board.exporter)
    settled()
    assert len(asked) == 1


BESIDE = """
import sys, wandb, trainwidget as tw
from tests.support import loader, trainer
own = wandb.init(mode="offline", dir=sys.argv[1], name="own")
export = tw.export.WandB(mode="offline", dir=sys.argv[1])
run = trainer().start(loader(), epochs=1, paused=True, show=False, name="a")
run.advance(3), run.set_lr(0.5), run.advance(2), run.undo(), run.resume(), run.wait()
export.send(run)
assert wandb.run is own and own.id == "mine"
own.finish()
"""


@pytest.mark.slow
def test_each_branch_has_an_id_of_its_own_beside_the_users_wandb_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    biases = Biases(tmp_path / "biases")
    command = [sys.executable, "-c", BESIDE, biases.folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], start_new_session=True)
    assert set(biases.read()) == {"own", "a", "a branch 1"}
    assert len({file.name for file in biases.folder.glob("wandb/offline-run-*/*.wandb")}) == 3


def test_a_tracker_that_hangs_holds_nothing_up(board, monkeypatch):
    answer, write = threading.Event(), _tensorboard._EventFile.write
    monkeypatch.setattr(plugin, "END_SECONDS", 0.05)
    monkeypatch.setattr(_tensorboard._EventFile, "write", lambda *a: answer.wait() and write(*a))
    with pytest.warns(RuntimeWarning, match="TensorBoard is behind"):
        run = trainer().fit(loader(), epochs=3, show=False, name="a", export=board.exporter)
    answer.set()
    settled()
    assert_holds(board.read()["a"][0], run.history)


SCRIPT = """
import sys, trainwidget as tw
from tests.support import loader, trainer
export = [tw.export.TensorBoard(sys.argv[1]), tw.export.WandB(mode="offline", dir=sys.argv[2])]
trainer().start(loader(), epochs=9, paused=True, show=False, name="a", export=export).advance(10)
"""


@pytest.mark.slow
def test_a_process_that_exits_sends_the_rest_first(board, tmp_path):
    biases = Biases(tmp_path / "biases")
    command = [sys.executable, "-c", SCRIPT, board.folder, biases.folder]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], start_new_session=True)
    for each in (board, biases):
        assert [step for step, _ in each.read()["a"][0]["train/loss"]] == list(range(1, 11))


@pytest.mark.slow
def test_a_run_in_its_own_process_exports_and_has_its_config(board):
    earlier = trainer().fit(loader(), epochs=1, show=False)
    options = {"name": "a", "config": {"width": 16}, "show": tw.Display(compare=earlier)}
    run = trainer().fit(loader(), epochs=2, processes=1, export=board.exporter, **options)
    assert_holds(board.read()["a"][0], run.history)
    assert run.config["width"] == 16


def test_mistakes_are_named_before_anything_trains(monkeypatch):
    with pytest.raises(TypeError, match=r"export='logs'.*TensorBoard\("):
        trainer().fit(loader(), epochs=1, show=False, export="logs")
    with pytest.raises(TypeError, match="not a local folder"):
        tw.export.TensorBoard(torch.zeros(1))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"pip install '\.\[wandb\]'"):
        tw.export.WandB()


def test_a_lone_surrogate_in_any_name_is_spelt_out(tracker):
    odd = {"name": "a\ud800", "config": {"b\ud800": "c\udc80"}}
    phases = [tw.Phase("d\ud800", epochs=1), tw.Phase("e", epochs=1)]
    run = trainer().start(loader(), phases=phases, paused=True, show=False, **odd)
    run.advance(2), run.log({"f\ud800": 7}), run.next_phase(), run.stop()
    tracker.exporter.send(run)
    ((curves, texts),) = tracker.read().values()
    assert [points for name, points in curves.items() if "ud800" in name] == [[(2, 7)]]
    assert "udc80" in texts and "d\\ud800" in texts
