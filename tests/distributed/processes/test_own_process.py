import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import assert_same_weights, blobs, loader, network, trainer, wait_until, weights

ROOT = Path(__file__).parents[3]
ENDLESS = [tw.Phase("on")]


def workers():
    """The training processes that this one has started, by rank."""
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    found = [child for child in children if any("processes.worker" in a for a in child.cmdline())]
    return sorted(found, key=lambda child: child.cmdline()[-3])


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    for run in tw.runs():
        run.stop()
    assert workers() == []


def steer(**where):
    class Local(nn.Sequential):  # only its code can travel, as with a class from a cell
        pass

    model = Local(*network())
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    own = tw.Trainer(model, optimizer, lambda output, y: nn.functional.cross_entropy(output, y))
    phases = [tw.Phase("head", epochs=9, trainable=[model[4]]), tw.Phase("all", epochs=2)]
    run = own.start(loader(), blobs(30), phases=phases, paused=True, show=False, **where)
    seen = {"first state": run.state}
    run.advance(3)
    run.set_lr(0.05)
    seen["lr"] = run.lr
    run.advance(2)
    seen["at a pause"] = weights(model)
    run.next_phase()
    run.set_lr(9)
    run.advance(2)
    run.undo()
    seen["after undo"] = weights(model)
    seen["predicted"] = run.predict(blobs(5)[0])
    run.add_phase(tw.Phase("last", epochs=1, trainable=[model[0]]))
    run.resume()
    run.wait(120)
    seen["at the end"] = weights(model)
    seen["moments"] = optimizer.state_dict()["state"][0]["exp_avg"].clone()
    seen["left behind"] = optimizer.param_groups[0]["lr"], len(workers())
    run.add_epochs(1)
    run.wait(120)
    seen["lengthened"] = weights(model)
    seen["next draw"] = torch.rand(3)
    seen["losses"] = torch.tensor(run.history["train/loss"].values)
    return seen


def test_a_process_gives_what_the_thread_gives():
    thread, process = steer(), steer(processes=1)
    assert process.pop("first state") == thread.pop("first state") == "paused"
    assert process["left behind"] == (1e-2, 0)
    torch.testing.assert_close(process, thread, rtol=0, atol=0)


def test_predict_sees_a_running_model_and_a_kill_names_its_signal():
    own = trainer()
    run = own.start(blobs(), phases=ENDLESS, processes=1, show=False)
    wait_until(lambda: run.progress.step > 20)
    assert run.evaluate(blobs())["accuracy"] > 0.6
    with run.hold(), torch.no_grad():
        own.model[0].weight.zero_()
    step = run.progress.step
    wait_until(lambda: run.progress.step > step + 200)
    with pytest.warns(RuntimeWarning, match="changed here"), run.hold():
        assert own.model[0].weight.any()
    assert (run.state, run.events, tw.runs()) == ("running", [], [run])
    workers()[0].send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match="killed by SIGKILL"):
        run.wait(60)
    assert run.state == "failed" and len(run.history["train/loss"]) > 20
    assert all(value.isfinite().all() for value in own.model.state_dict().values())


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_kill_keeps_a_change_and_leaves_its_lost_steps_as_a_branch(processes, tmp_path):
    options = {"phases": ENDLESS, "processes": processes, "show": False, "folder": tmp_path}
    options |= {"if_exists": "resume", "checkpoint_every": tw.Every(steps=10**6)}
    run = trainer().start(blobs(), **options)
    wait_until(lambda: run.progress.step > 5)
    run.set_lr(1e-3)
    changed = run.events[-1]["step"]
    wait_until(lambda: run.progress.step > changed + 20)
    for each in workers():
        each.kill()
    with pytest.raises(RuntimeError, match="SIGKILL"):
        run.wait(60)
    again = trainer().start(blobs(), paused=True, **options)
    wait_until(lambda: again.state == "paused")
    (branch,) = again.branches
    assert again.lr == 1e-3 and branch.name in again.summary()
    again.switch(branch.name)
    first, second = (each.history["train/loss"].values.tolist() for each in (run, again))
    assert second[: len(first)] == first and len(second) > changed + 10
    again.undo()
    assert (again.progress.step, again.lr) == (changed, 1e-2)


def test_an_error_there_is_raised_here_with_the_users_frames():
    calls = []

    def faulty_forward(model, batch):
        calls.append(1)
        print("from the process")
        if len(calls) == 6:
            raise ZeroDivisionError("sixth")
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    own = trainer(forward=faulty_forward)
    knob = tw.Knob("n", 1, low=0, high=3, on_change=lambda value: print("turned to", value))
    turn = {"knobs": [knob], "replay": [tw.at(2).set_knob("n", 2)]}
    with pytest.raises(ZeroDivisionError, match="sixth"):
        own.fit(loader(), epochs=2, processes=1, show=False, **turn)
    record = own.run._record
    assert 'raise ZeroDivisionError("sixth")' in record.error_text
    assert "turned to 2" in record.output.since(0)[0]
    assert "faulty_forward" in record.error_text and "from the process" in record.output.since(0)[0]
    reference = trainer().fit(loader(), epochs=1, replay=[tw.at(5).stop()], show=False)
    assert_same_weights(own.model, reference.model)


def test_what_cannot_be_sent_is_named_at_the_call():
    own = trainer()
    with pytest.raises(TypeError, match=r"^train cannot be sent"):
        own.start((batch for batch in loader()), epochs=1, processes=1)
    own.model[2].guard = threading.Lock()
    with pytest.raises(TypeError, match=r"^model\.2\.guard cannot be sent"):
        own.start(blobs(), epochs=1, processes=1)
    with pytest.raises(ValueError, match="processes=0"):
        own.start(blobs(), epochs=1, processes=0)


@pytest.mark.slow
def test_a_lost_rank_fails_the_run_and_leaves_a_folder_to_resume(tmp_path):
    options = {"epochs": 3, "batch_size": 8, "seed": 1, "processes": 2, "show": False}
    run = trainer().start(blobs(), blobs(30), folder=tmp_path / "run", paused=True, **options)
    run.advance(9)
    workers()[1].send_signal(signal.SIGKILL)
    with pytest.raises(RuntimeError, match="Rank 1 was killed by SIGKILL"):
        run.wait(60)
    assert workers() == []
    resumed = trainer().fit(
        blobs(), blobs(30), folder=tmp_path / "run", if_exists="resume", **options
    )
    assert ("reopen", 9) in [(event["kind"], event["step"]) for event in resumed.events]
    assert_same_weights(resumed.model, trainer().fit(blobs(), blobs(30), **options).model)


STARTER = """
import sys, psutil, trainwidget as tw
from tests.support import blobs, trainer
for folder in (None, sys.argv[1]):
    trainer().start(blobs(), phases=[tw.Phase("on")], processes=1, folder=folder,
                    show=tw.Display(speed_limit=50))
print(*[child.pid for child in sorted(psutil.Process().children(), key=psutil.Process.create_time)],
      flush=True)
input()
"""


@pytest.mark.slow
def test_only_a_run_with_a_folder_outlives_its_starter(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", STARTER, tmp_path / "run"],
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as starter:
        without, kept = map(int, starter.stdout.readline().split())
        os.killpg(starter.pid, signal.SIGKILL)
    run = tw.open_run(tmp_path / "run", show=False)
    try:
        wait_until(lambda: is_gone(without))
        step = run.progress.step
        wait_until(lambda: run.progress.step > step + 5)
        run.set_lr(1e-3)
        assert run.lr == 1e-3
    finally:
        run.stop()
    wait_until(lambda: is_gone(kept))
    assert run.state == "stopped"
