import os
import socket
import subprocess
import sys

import pytest
import torch
from playwright.sync_api import expect

import trainwidget as tw
from harness.jupyter import PANEL, REPO
from tests.support import assert_same_weights, wait_until

SCRIPT = """
import sys, torch, trainwidget as tw
from tests.support import blobs, trainer

own = trainer()
phases = [tw.Phase("head", trainable=[own.model[4]]), tw.Phase("whole")]
run = own.fit(blobs(), blobs(30), phases=phases, folder=sys.argv[1],
              show=tw.Display(speed_limit=40))
torch.save([run.events, own.model.state_dict()], f"{sys.argv[1]}-{torch.distributed.get_rank()}")
"""


@pytest.fixture
def two_nodes(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen(
            [*torchrun, *meeting, f"--node-rank={node}", script, tmp_path / "run"],
            env={**os.environ, "PYTHONPATH": str(REPO), "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        for node in (0, 1)
    ]
    yield nodes
    for node in nodes:
        node.terminate()  # torchrun ends its ranks
        node.wait()


@pytest.mark.slow
def test_two_torchrun_nodes_are_steered_from_a_notebook(two_nodes, open_notebook, tmp_path):
    folder = tmp_path / "run"
    notebook = open_notebook(f"import trainwidget as tw\nrun = tw.open_run({str(folder)!r})")
    wait_until((folder / "latest.pt").exists, timeout=150)
    notebook.run(0)
    state = notebook.dashboard().locator(".tw-state")
    notebook.until("run.progress.step > 5")
    notebook.button("Pause").click()
    expect(state).to_contain_text("Paused")
    notebook.button("÷2").click()
    notebook.until("run.lr == 5e-3")
    notebook.button("Next phase").click()
    expect(notebook.dashboard().locator(".tw-position")).to_contain_text("whole")
    step = notebook.value("run.progress.step")
    notebook.button("Resume").click()
    notebook.until(f"run.progress.step > {step + 5}")
    notebook.button("Stop").click()
    expect(state).to_contain_text("Stopped")

    assert [node.wait(90) for node in two_nodes] == [0, 0]
    (events, weights), (other_events, other_weights) = (
        torch.load(f"{folder}-{rank}") for rank in (0, 1)
    )
    assert events == other_events == notebook.value("run.events")
    assert [e["kind"] for e in events] == ["pause", "set_lr", "next_phase", "resume", "stop"]
    assert_same_weights(weights, other_weights)


CELL = """
import torch, trainwidget as tw
from tests.support import blobs

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.tanh())

model = Net(8, 3)
trainer = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.CrossEntropyLoss())
run = trainer.start(blobs(), phases=[tw.Phase("on")], processes=1, folder={folder!r},
                    show=tw.Display(speed_limit=40))
"""


def test_a_process_with_a_folder_outlives_a_kernel_restart(open_notebook, tmp_path):
    folder = str(tmp_path / "run")
    attach = f"import trainwidget as tw\nrun = tw.open_run({folder!r})"
    notebook = open_notebook(CELL.format(folder=folder), attach)
    notebook.run(0)
    try:
        notebook.button("×2").click()
        notebook.until("run.lr == 0.2")
        notebook.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
        expect(notebook.dashboard().locator(".tw-lost")).to_contain_text(f"tw.open_run({folder!r})")
        expect(notebook.dashboard().locator(".tw-pace")).to_have_text("")
        marked = notebook.page.locator(".jupyter-widgets-disconnected")
        icons = marked.evaluate_all("all => all.map(x => getComputedStyle(x, '::before').display)")
        assert set(icons) == {"none"}
        notebook.command("notebook:clear-all-cell-outputs")
        notebook.run(1)
        step = notebook.value("run.progress.step")
        notebook.until(f"run.progress.step > {step + 5}")
        notebook.button("Stop").click()
        notebook.until("run.state == 'stopped'")
        assert [event["kind"] for event in notebook.value("run.events")] == ["set_lr", "stop"]
    finally:
        tw.open_run(folder, show=False).stop()


def test_a_process_that_fit_waits_for_trains_on_after_a_kernel_restart(open_notebook, tmp_path):
    folder = str(tmp_path / "run")
    notebook = open_notebook(CELL.format(folder=folder).replace(".start(", ".fit("))
    notebook.run(0, wait=False)
    expect(notebook.button("Pause")).to_be_enabled()
    job = tw.open_run(folder, show=False)
    try:
        notebook.page.evaluate(f"{PANEL}.sessionContext.restartKernel()")
        step = job.progress.step
        wait_until(lambda: job.state == "running" and job.progress.step > step + 50)
        assert [event["kind"] for event in job.events] in ([], ["pause", "resume"])
    finally:
        job.stop()
