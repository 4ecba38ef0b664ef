"""What folder= costs a tiny model, and how long a command takes through a folder.

python benchmarks/folder.py
"""

import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import trainwidget as tw


def fit(epochs, **options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    data = torch.randn(1600, 64), torch.randint(10, (1600,))
    trainer = tw.Trainer(model, torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss())
    began = time.perf_counter()
    trainer.fit(data, epochs=epochs, show=False, **options)
    return time.perf_counter() - began


def cost(root):
    fit(2, folder=root / "warm")
    pairs = [(fit(60), fit(60, folder=root / "cost", if_exists="new")) for _ in range(7)]
    ratio = statistics.median(kept / bare for bare, kept in pairs)
    print(f"with folder= a run takes {ratio:.2f} times as long")


def latency(folder):
    context = multiprocessing.get_context("spawn")
    job = context.Process(target=fit, args=(10**5,), kwargs={"folder": folder}, daemon=True)
    job.start()
    while not (folder / "latest.pt").exists() and job.is_alive():
        time.sleep(0.1)
    run = tw.open_run(folder, show=False)
    commands = {"set_lr": lambda: run.set_lr(1e-3), "pause": run.pause, "resume": run.resume}
    times = {name: [] for name in commands}
    for turn in range(40):
        for name, send in commands.items():
            time.sleep(0.02 + turn / 800)  # so as not to fall in step with the polling
            began = time.perf_counter()
            send()
            times[name].append(1000 * (time.perf_counter() - began))
    run.stop()
    job.join()
    for name, each in times.items():
        print(f"{name}: median {statistics.median(each):.0f} ms, longest {max(each):.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        cost(Path(root))
        latency(Path(root) / "latency")
