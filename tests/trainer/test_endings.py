"""Every run ends, with its first error, whatever fails while it cleans up."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import adam, blobs, hooks, loader, network, trainer, wait_until
from trainwidget.core.control.control import Control
from trainwidget.core.host import Host
from trainwidget.core.record import Record
from trainwidget.features.knobs.plugin import KnobSet
from trainwidget.torchutil.randomness import Randomness

pytestmark = pytest.mark.timeout(90)


class Mute(Exception):
    def __str__(self):
        raise ValueError("no words")


class Unreadable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


def broken(*args, **kwargs):
    raise RuntimeError("a later error")


def trainers_run(at_each_step, folder):
    callback = hooks(on_batch_end=lambda context: at_each_step(context.progress.step))
    return trainer(callbacks=[callback]).start(loader(), epochs=2, folder=folder, show=False)


def train(run, model, optimizer, at_each_step):
    for step, (x, y) in enumerate(loader(), 1):
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        run.log(loss=loss)
        at_each_step(step)


def watched_run(at_each_step, folder):
    optimizer = adam(model := network())
    watch = tw.watch(optimizer, model=model, folder=folder, show=False)
    return watch.start(lambda run: train(run, model, optimizer, at_each_step))


def assert_failed_with(run, error, folder):
    wait_until(lambda: run.state not in ("running", "paused"))
    assert (run.state, run.error) == ("failed", error)
    run.stop()
    with run.hold():
        pass
    wait_until(lambda: tw.open_run(folder, show=False).state == "failed")
    assert "died" not in str(tw.open_run(folder, show=False).error)


SPOILED = {
    "the random state": (Randomness, "capture"),
    "restoring it": (Randomness, "restore"),
    "a plugin": (KnobSet, "publish"),
    "the gradients": (torch.optim.Adam, "zero_grad"),
    "the commands": (Control, "refresh"),
    "a listener": (Record, "announce"),
}


@pytest.mark.parametrize("start", [trainers_run, watched_run])
@pytest.mark.parametrize("what", SPOILED)
def test_the_first_error_stays_whatever_fails_next(start, what, tmp_path, monkeypatch):
    first = RuntimeError("device-side assert triggered")

    def spoil(step):
        if step == 3:
            monkeypatch.setattr(*SPOILED[what], broken)
            raise first

    run = start(spoil, tmp_path)
    wait_until(lambda: run.state == "failed")
    run.stop()
    monkeypatch.undo()
    assert_failed_with(run, first, tmp_path)


@pytest.mark.parametrize("start", [trainers_run, watched_run])
@pytest.mark.parametrize("error", [Mute(), Unreadable()], ids=["mute", "unreadable"])
def test_an_error_that_cannot_be_read_ends_the_run_and_its_folder(start, error, tmp_path):
    raised = []

    def once(step):
        if step == 3 and not raised:
            raised.append(step)
            raise error

    run = start(once, tmp_path)
    assert_failed_with(run, error, tmp_path)
    assert type(error).__name__ in run.summary()
    if start is trainers_run:
        run.rewind(1)
        assert (run.state, run.progress.step) == ("paused", 1)


def test_a_hold_is_granted_although_standing_aside_fails_the_run(monkeypatch):
    run = trainer().start(blobs(), phases=[tw.Phase("on")], show=False)
    wait_until(lambda: run.progress.step)
    monkeypatch.setattr(Randomness, "capture", broken)
    with run.hold():
        assert (run.state, str(run.error)) == ("failed", "a later error")


def test_a_with_block_raises_the_users_error_or_else_the_one_from_closing(monkeypatch):
    monkeypatch.setattr(KnobSet, "put_back", broken)
    optimizer = adam(model := network())
    for at_each_step, kind in [(lambda step: 1 / 0, ZeroDivisionError), (int, RuntimeError)]:
        with pytest.raises(kind), tw.watch(optimizer, model=model, show=False) as run:
            train(run, model, optimizer, at_each_step)
        assert (run.state, type(run.error)) == ("failed", kind)
        run.stop()


@pytest.mark.parametrize("start", [trainers_run, watched_run])
def test_a_host_that_fails_ends_the_run(start, tmp_path, monkeypatch):
    monkeypatch.setattr(Host, "training", contextmanager(broken))
    run = start(int, tmp_path)
    with pytest.raises(RuntimeError, match="a later error"):
        run.wait(60)
    assert_failed_with(run, run.error, tmp_path)


def test_a_run_that_could_not_be_shown_does_not_block_the_next(monkeypatch):
    own = trainer()
    with monkeypatch.context() as patched, pytest.raises(RuntimeError) as kept:
        patched.setattr(Host, "adopt", broken)
        own.start(loader(), epochs=1)
    assert own.run.error is kept.value
    assert own.fit(loader(), epochs=1).state == "finished"


def test_runs_that_follow_each_other_train_on_one_thread():
    """CUDA graphs belong to the thread that made the first."""
    seen = set()

    def note(*_):
        seen.add(threading.current_thread())

    off = hooks(on_batch_end=note, on_run_end=lambda _: torch.set_grad_enabled(False))
    own = trainer(callbacks=[off])
    for _ in range(5):
        run = own.fit(loader(), epochs=1, show=False)
    run.predict(blobs(3)[0])
    run.add_epochs(1)
    run.wait()
    own.start(loader(), phases=[tw.Phase("on")], show=False)
    own.fit(loader(), epochs=1, show=False)
    watched_run(note, None).wait()
    assert len(seen) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_a_model_with_cuda_graphs_is_fitted_twice():
    model = torch.compile(nn.Linear(8, 3).cuda(), mode="reduce-overhead")
    own = tw.Trainer(model, adam(model), nn.CrossEntropyLoss(), device="cuda")
    for _ in range(2):
        assert own.fit(blobs(96), epochs=2, show=False).state == "finished"


ASSERTING = """
import sys, torch, trainwidget as tw
from tests.support import batches, trainer
data = batches()
data[3][1][0] = 99
run = trainer(device="cuda").start(data, epochs=2, folder=sys.argv[1], show=False)
try:
    run.wait(60)
except Exception as error:
    assert not isinstance(error, TimeoutError) and error is run.error
run.stop()
print(run.state, tw.open_run(sys.argv[1], show=False).state, flush=True)
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_a_device_side_assert_fails_the_run(tmp_path):
    command = [sys.executable, "-c", ASSERTING, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["failed", "failed"], done.stderr
