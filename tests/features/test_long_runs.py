"""The corners of long runs. tests/contract/test_long_runs.py has what holds in every loop."""

import os
import subprocess
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    blobs,
    hooks,
    network,
    trainer,
    wait_until,
)
from trainwidget.core.run import record_of
from trainwidget.features import system
from trainwidget.storage import files
from trainwidget.torchutil import frozen

AT_ONCE = 1e-9  # each start then takes one step


def fit(own=None, **options):
    return (own or trainer()).fit(blobs(), blobs(30), **{"epochs": 3, "seed": 0} | options)


async def later(text):
    pass


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_time", x) for x in (0, -1, "11h", True, float("nan"), timedelta(0), {"hours": 1})]
    + [("notify", x) for x in ("https://me:hunter2@example.org", False, later, lambda: None)],
)
def test_a_bad_option_is_refused_at_the_call(name, value, tmp_path):
    for call in (fit, lambda **x: tw.watch(adam(network()), **x)):
        with pytest.raises((TypeError, ValueError), match=f"^{name}.*Give") as refusal:
            call(folder=tmp_path / "run", **{name: value})
        assert "hunter2" not in str(refusal.value) and not (tmp_path / "run").exists()


def test_max_time_ends_a_plan_that_has_no_end():
    run = fit(epochs=None, phases=[tw.Phase("on")], max_time=timedelta(milliseconds=50))
    assert run.state == "stopped" and run.progress.step


def test_a_run_that_is_lengthened_after_its_time_is_replayed_with_that_stop():
    run = fit(first := trainer(), max_time=AT_ONCE)
    run.add_steps(1)
    assert (run.wait().state, run.progress.step) == ("finished", 2)
    assert "max_time" not in run.summary()
    fit(second := trainer(), replay=run.events)
    assert_same_weights(first.model, second.model)


def test_a_one_call_function_goes_on_exactly(tmp_path):
    def train(**options):
        return tw.train_classifier(None, *blobs(), epochs=2, seed=0, show=False, **options)

    told = []
    options = {"folder": tmp_path / "run", "if_exists": "resume", "notify": told.append}
    assert [train(max_time=AT_ONCE, **options).state for _ in range(4)] == ["stopped"] * 4
    train(**options).save_weights(tmp_path / "model.pt")
    assert_same_weights(torch.load(tmp_path / "model.pt"), train().model)
    assert len(told) == 5


def test_only_what_nobody_asked_for_is_told_and_only_once(attended):
    told, (data := batches())[2][0][0] = [], float("nan")
    run = trainer().start(data, epochs=1, paused=True, name="a", notify=told.append)
    run.advance(), run.resume()
    wait_until(lambda: told)
    run.set_lr(1e-3), run.predict(data[0][0]), run.resume(), run.wait(), run.log(score=1)
    assert [text.split()[1] for text in told] == ["paused", "finished"] and "NaN" in told[0]
    fit(replay=[tw.at(2).stop()], notify=told.append)
    assert len(told) == 2


def test_notify_may_use_the_run_and_neither_its_error_nor_its_hanging_matters(tmp_path, caplog):
    def notify(text):
        own.run.wait().save_weights(tmp_path / "model.pt")
        raise SystemExit("token=abc123")

    own = trainer()
    assert fit(own, notify=notify).state == "finished"
    wait_until(lambda: "notify failed" in caplog.text)
    assert "abc123" not in caplog.text and (tmp_path / "model.pt").exists()
    released = threading.Event()
    assert fit(notify=lambda text: released.wait()).state == "finished"
    released.set()


SCRIPT = """
import sys, time, trainwidget as tw
from pathlib import Path
from tests.support import *
home = Path(sys.argv[1])

def notify(text):
    time.sleep({delay})
    with open(home / "told", "a") as file:
        print(text, file=file)
{code}
"""


def run_script(tmp_path, code, delay=0, launcher=()):
    (script := tmp_path / "job.py").write_text(SCRIPT.format(code=code, delay=delay))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    call = [sys.executable, *launcher, script, tmp_path]
    return subprocess.run(call, env=environment, timeout=200, check=False).returncode


@pytest.mark.slow
def test_a_script_that_fails_waits_for_a_slow_message(tmp_path):
    code = "with tw.watch(adam(network()), notify=notify): 1 / 0"
    assert run_script(tmp_path, code, delay=3) == 1
    assert "ZeroDivisionError" in (tmp_path / "told").read_text()


@pytest.mark.slow
def test_a_process_that_outlives_its_starter_sends_the_message_itself(tmp_path):
    options = "processes=1, paused=True, folder=home / 'run', notify=notify"
    assert run_script(tmp_path, f"trainer().start(blobs(), epochs=1, {options})") == 0
    tw.open_run(tmp_path / "run", show=False).resume()
    wait_until(lambda: (tmp_path / "told").exists() and (tmp_path / "told").read_text())
    assert (tmp_path / "told").read_text().startswith("run finished")


RANKS = """
import os
rank = int(os.environ["RANK"])
def fit(**options):
    return trainer().fit(blobs(), blobs(30), epochs=3, seed=0, show=False, **options)
whole = fit()
options = {"folder": home / "run", "if_exists": "resume", "notify": notify}
short = fit(max_time=3600 if rank else 1e-9, **options)  # only rank 0's clock counts
assert (short.state, short.progress.step) == ("stopped", 1)
paused = fit(max_time=3600 if rank else 0.5, paused=True, **options)
assert (paused.state, paused.progress.step) == ("stopped", 1)
run = fit(max_time=3600 if not rank else 1e-9, **options)
run.save_weights(home / "model.pt", best=False)
if not rank:
    assert_same_weights(torch.load(home / "model.pt"), whole.model)
"""


@pytest.mark.slow
def test_ranks_stop_together_and_one_tells(tmp_path):
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    assert run_script(tmp_path, RANKS, launcher=launcher) == 0
    lines = (tmp_path / "told").read_text().splitlines()
    assert [line.split()[1] for line in lines] == ["stopped", "stopped", "finished"]


@pytest.mark.slow
def test_a_run_in_another_process_tells_its_starter_and_hands_over_its_weights(tmp_path):
    told, file = [], tmp_path / "model.safetensors"
    options = {"folder": tmp_path / "run", "if_exists": "resume", "notify": told.append}
    assert fit(processes=1, max_time=AT_ONCE, **options).progress.step == 1
    run = fit(processes=1, monitor="valid/loss", **options)
    run.save_weights(file)
    assert_same_weights(load_file(file), fit(restore_best=True).model)
    assert [text.split()[1] for text in told] == ["stopped", "finished"] and len(run.system) > 1

    run = trainer().start(blobs(), epochs=9, processes=1, paused=True, notify=told.append)
    psutil.Process(run._link.process_ids[0]).kill()
    with pytest.raises(RuntimeError):
        run.wait(60)
    assert len(told) == 3 and "failed" in told[2]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.one, self.two, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.two.weight = self.one.weight
        self.register_buffer("turned", torch.randn(8, 8).t())

    def forward(self, x):
        return self.head(self.two(self.one(self.base(x @ self.turned)).tanh()))


@pytest.mark.parametrize("restore_best", [False, True])
@pytest.mark.parametrize("ema", [None, 0.9])
def test_tied_frozen_and_averaged_weights_predict_as_the_run(
    ema, restore_best, tmp_path, monkeypatch
):
    def train(**options):
        model = Tied()
        own = tw.Trainer(model, adam(model), nn.CrossEntropyLoss(), ema=ema)
        return fit(own, monitor_mode="max", **options)

    monkeypatch.setattr(frozen, "LEAST_BYTES", 1)
    x, file = blobs()[0], tmp_path / "new" / "model.safetensors"
    wanted = {best: train(restore_best=best).predict(x) for best in (True, False)}
    run = train(folder=tmp_path / "run", restore_best=restore_best)
    assert list((tmp_path / "run").glob("frozen-*")) and not wanted[True].equal(wanted[False])
    for each in (run, tw.open_run(tmp_path / "run", show=False)):
        for best, output in wanted.items():
            each.save_weights(file, best=best)
            (model := Tied()).load_state_dict(load_file(file))
            assert model(x).equal(output)


@pytest.mark.slow
def test_a_compiled_model_is_saved_under_its_plain_names(tmp_path):
    model = network()
    own = tw.Trainer(torch.compile(model, backend="eager"), adam(model), nn.CrossEntropyLoss())
    fit(own).save_weights(tmp_path / "model.pt", best=False)
    assert_same_weights(torch.load(tmp_path / "model.pt"), model)


def test_a_job_that_is_training_gives_its_present_weights_through_its_folder(tmp_path):
    seen = {}
    keep = hooks(on_step_end=lambda _: seen.update({len(seen) + 1: own.model[0].bias.clone()}))
    options = {"checkpoint_every": tw.Every(steps=10**6), "show": tw.Display(speed_limit=100)}
    own = trainer(callbacks=[keep])
    run = own.start(blobs(), steps=10**6, folder=tmp_path / "run", **options)
    wait_until(lambda: len(seen) > 5)
    tw.open_run(tmp_path / "run", show=False).save_weights(tmp_path / "a.pt", best=False)
    assert not run.events
    run.stop()
    saved = torch.load(tmp_path / "a.pt")["0.bias"]
    assert next(step for step, bias in seen.items() if bias.equal(saved)) > 5


def test_weights_are_written_whole_or_refused(tmp_path, monkeypatch):
    run = fit(own := trainer(), folder=tmp_path / "run")
    with pytest.raises(ValueError, match=r"\.safetensors or \.pt"):
        run.save_weights(tmp_path / "model.bin")
    with pytest.raises(ValueError, match="is a checkpoint"):
        run.save_weights(tmp_path / "run" / "best.pt")
    (file := tmp_path / "model.pt").write_bytes(b"earlier")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: os.stat(tmp_path / "the disk has gone"))
        with pytest.raises(OSError, match="disk has gone"):
            run.save_weights(file)
    assert file.read_bytes() == b"earlier" and sorted(os.listdir(tmp_path)) == ["model.pt", "run"]
    fit(own)
    with pytest.raises(tw.CommandError, match="later run"):
        run.save_weights(file, best=False)
    with tw.watch(adam(network()), folder=tmp_path / "bare") as bare:
        pass
    for each in (bare, tw.open_run(tmp_path / "bare", show=False)):
        with pytest.raises(tw.CommandError, match="model=model"):
            each.save_weights(file)


class Slow(list):
    def __iter__(self):
        for batch in super().__iter__():
            time.sleep(0.03)
            yield batch


def test_a_slow_loader_shows_and_a_figure_that_cannot_be_read_is_left_out(monkeypatch):
    def refuse(self):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "cpu_percent", refuse)
    slow, quick = (trainer().fit(kind(batches()), epochs=2).system for kind in (Slow, list))
    assert list(slow) == ["steps_per_second", "data_wait", "memory"]
    assert 1 >= slow.data_wait.mean() > 5 * quick.data_wait.mean()


def test_the_rows_of_a_night_stay_few_even_and_true_to_its_mean():
    rows = ()
    for second in range(1, 4001):
        rows = system._thinned([*rows, {"time": second, "seconds": 1.0, "cpu": second % 7}])
    lengths = [row["seconds"] for row in rows]
    assert len(rows) == 240 and lengths[-60:] == [1] * 60 and max(lengths) <= 32
    mean = sum(row["cpu"] * row["seconds"] for row in rows) / sum(lengths)
    assert mean == pytest.approx(sum(second % 7 for second in range(1, 4001)) / 4000)


def test_a_damaged_file_of_figures_costs_only_them(tmp_path):
    assert record_of(fit(folder=tmp_path)).system
    (tmp_path / files.SYSTEM).write_text('{"rows": [{"time": "noon"}]}')
    opened = tw.open_run(tmp_path, show=False)
    assert opened.state == "finished" and opened.system.empty
