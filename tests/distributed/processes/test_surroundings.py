"""What a run's own process takes over from its starter, and what it is deaf to."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import trainwidget as tw
from tests.support import blobs, loader, trainer, wait_until

ROOT = Path(__file__).parents[3]

SCRIPT = """
import collections, json, multiprocessing, sys, torch, trainwidget as tw
from trainwidget.distributed.processes import settings

Pair = collections.namedtuple("Pair", "x y")

class Own(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, i): return Pair(torch.full((2,), i / 8), torch.ones(1))

class Report(tw.Callback):
    def state_dict(self): return {"seen": settings.present()}
    def load_state_dict(self, state): self.seen = state["seen"]

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True, warn_only=True)
    model, report = torch.nn.Linear(2, 1), Report()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    data = torch.utils.data.DataLoader(Own(), 4, num_workers=1)
    trainer = tw.Trainer(model, optimizer, torch.nn.MSELoss(), callbacks=[report])
    run = trainer.fit(data, epochs=1, processes=1, show=False)
    assert report.seen == settings.present()
    print(json.dumps({"steps": run.progress.step, **report.seen}, default=str))
"""


@pytest.mark.parametrize("method", ["spawn", pytest.param("forkserver", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_settings_carry_over_and_spawned_loaders_get_a_scripts_own_classes(tmp_path, method):
    new_names = hasattr(torch.backends, "fp32_precision")
    source = SCRIPT if new_names else SCRIPT.replace('fp32_precision = "tf32"', "allow_tf32 = True")
    (script := tmp_path / "train.py").write_text(source)
    done = subprocess.run(
        [sys.executable, script, method],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert (seen["steps"], seen["start method"]) == (2, method)
    assert (seen["deterministic"], seen["flash"]) == (1, False)
    assert seen["cuda.matmul.fp32_precision"] == "tf32" if new_names else seen["matmul"] == "high"


class Picky(tw.Callback):
    def state_dict(self):
        return {"anything": 1}

    def load_state_dict(self, state):
        raise KeyError("not here")


@pytest.mark.slow
def test_an_interrupt_passes_it_by_and_a_failed_handback_ends_the_run():
    own = trainer(callbacks=[Picky()])
    run = own.start(loader(num_workers=1), phases=[tw.Phase("on")], processes=1, show=False)
    worker = psutil.Process(*run._link.process_ids)
    for _ in range(3):
        for each in [worker, *worker.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.send_signal(signal.SIGINT)
        step = run.progress.step
        wait_until(lambda step=step: run.progress.step > step + 10 or run.error)
    assert (run.state, run.error) == ("running", None)
    run.stop()
    with pytest.raises(KeyError, match="not here"):
        run.wait(60)
    assert run.state == "failed"


@pytest.mark.slow
def test_an_error_that_can_be_neither_printed_nor_sent_ends_the_run():
    class Mute(Exception):
        def __init__(self, needed, too):
            super().__init__()

        def __str__(self):
            raise ValueError("no words")

    def forward(model, batch):
        raise Mute(1, 2)

    with pytest.raises(RuntimeError, match=r"^Mute: "):
        trainer(forward=forward).start(blobs(), epochs=1, processes=1, show=False).wait(120)
