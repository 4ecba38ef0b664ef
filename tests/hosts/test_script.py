import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

import trainwidget as tw
from tests.jupyter.client import PATIENCE, REPO, SETUP

X = torch.linspace(-1, 1, 256).reshape(64, 4)
DATA = X, (X.sum(dim=1) > 0).long()


def make():
    model = torch.nn.Linear(4, 2)
    return tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss())


def test_a_script_gets_a_full_bar_under_one_line_for_each_epoch(capsys):
    make().fit(DATA, DATA, phases=[tw.Phase("first", epochs=2), tw.Phase("second", epochs=1)])
    out, err = capsys.readouterr()
    lines = err.splitlines()
    assert [line.split(" · ")[:2] for line in lines if line.startswith("epoch")] == [
        ["epoch 1", "first"],
        ["epoch 2", "first"],
        ["epoch 3", "second"],
    ]
    assert lines[-1].startswith("second: 100%")
    assert "6/6" in lines[-1]
    assert out == ""


def test_log_lines_every_few_steps_are_printed_too(capsys):
    make().fit(DATA, epochs=3, log_every=tw.Every(steps=3))
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(" · ")[0] for line in lines if line.startswith("step")] == [
        "step 3",
        "step 6",
    ]


def test_show_false_is_silent(capsys):
    make().fit(DATA, epochs=1, show=False)
    assert capsys.readouterr() == ("", "")


def test_a_lengthened_run_gets_a_new_bar_and_repeats_no_epoch_line(capsys):
    run = make().fit(DATA, epochs=1)
    run.add_epochs(2)
    run.wait()
    err = capsys.readouterr().err
    assert [err.count(f"epoch {n} ·") for n in (1, 2, 3)] == [1, 1, 1]
    assert "6/6" in err.splitlines()[-1]


def test_the_bar_starts_no_thread():
    before = set(threading.enumerate())  # another library's bar may have left one
    make().fit(DATA, epochs=1)
    assert not [each for each in {*threading.enumerate()} - before if "tqdm" in each.name.lower()]


def test_a_closed_stderr_does_not_fail_the_run(monkeypatch, tmp_path):
    with (tmp_path / "log").open("w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
    assert make().fit(DATA, epochs=2).state == "finished"


def test_plot_names_what_is_not_a_run():
    with pytest.raises(TypeError, match="other runs"):
        make().fit(DATA, epochs=1, show=False).plot(True)


INTERRUPTED = """
torch.multiprocessing.set_start_method(sys.argv[1])
samples = torch.utils.data.TensorDataset(*data)
loader = torch.utils.data.DataLoader(samples, 1, num_workers=1, persistent_workers=True)
run = make().start(loader, epochs=FOREVER)
until(lambda: run.progress.step > 2)
try:
    threading.Timer(0.2, print, ["waiting"], {"flush": True}).start()
    run.wait()
except KeyboardInterrupt:
    print(run.state)
run.advance(steps=100)
run.resume()
print(run.state, [name for name in ("IPython", "ipywidgets", "matplotlib") if name in sys.modules])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs process groups and fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ctrl_c_pauses_a_script_and_it_exits_cleanly_in_mid_training(method):
    with subprocess.Popen(
        [sys.executable, "-c", SETUP + INTERRUPTED, method],
        cwd=REPO,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as script:
        try:
            assert script.stdout.readline() == "waiting\n"
            os.killpg(script.pid, signal.SIGINT)
            out, err = script.communicate(timeout=PATIENCE)
        finally:
            script.kill()
    assert (script.returncode, out) == (0, "paused\nrunning []\n"), err
    assert "Traceback" not in err
