"""Kill a training job at random times, resume it each time, and compare with an unbroken run."""

import multiprocessing
import random
import sys
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import trainwidget as tw

INTERVAL = 5  # steps; an epoch has 13


class Noisy(Dataset):
    """Augmented by all three global generators."""

    def __init__(self):
        self.y = torch.arange(100) % 3
        self.X = torch.randn(100, 8, generator=torch.Generator().manual_seed(0)) + self.y[:, None]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.X[i] + torch.rand(8) * np.random.rand() + random.random(), self.y[i]


class Odometer(tw.Callback):
    def __init__(self, reached):
        self.reached = reached

    def on_batch_end(self, context):
        self.reached.value = context.progress.step


def train(folder, reached):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)
    model, data = nn.Sequential(*layers), Noisy()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    tw.Trainer(model, optimizer, nn.CrossEntropyLoss(), callbacks=[Odometer(reached)]).fit(
        DataLoader(data, 8, shuffle=True),
        (data.X, data.y),
        phases=[
            tw.Phase("head", epochs=4, trainable=["4"]),
            tw.Phase("all", epochs=12, scheduler="one_cycle"),
        ],
        replay=[tw.at(30).set_lr(3e-3), tw.at(120).set_lr(1e-3)],
        seed=1,
        show=False,
        folder=folder,
        if_exists="resume",
        checkpoint_every=tw.Every(steps=INTERVAL),
    )


def processes():
    """Where it can, each job is forked from a server that has done the slow imports."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trainwidget.training", "torch._dynamo", "filelock", "psutil"])
    return context


def outcome(folder):
    run = tw.open_run(folder, show=False)
    files = [torch.load(folder / name, weights_only=True) for name in ("latest.pt", "best.pt")]
    return {
        "state": run.state,
        "weights": [{name: w.tolist() for name, w in each["model"].items()} for each in files],
        "curves": {n: (s.steps.tolist(), s.values.tolist()) for n, s in run.history.items()},
        "epochs": [row | {"seconds": 0} for row in run.history.epochs],
        "events": [event for event in run.events if event["kind"] != "reopen"],
    }


@dataclass
class Tally:
    lost: list = field(default_factory=list)  # steps, for each kill
    while_writing: int = 0
    runs_exact: list = field(default_factory=list)


def measure(root, kills, seed):
    context, chance, tally = processes(), random.Random(seed), Tally()
    reached = context.RawValue("i")

    def job(folder):
        reached.value = 0
        process = context.Process(target=train, args=(folder, reached))
        process.start()
        return process

    job(root / "unbroken").join()
    unbroken = outcome(root / "unbroken")
    while len(tally.lost) < kills:
        folder, saved = root / f"run-{len(tally.runs_exact)}", 0
        while True:
            process = job(folder)
            if len(tally.lost) < kills:
                # Most kills land in training. The others may land in starting and resuming.
                goal = saved + chance.randint(1, 25) if chance.random() < 0.75 else 0
                while reached.value < goal and process.is_alive():
                    time.sleep(0.001)
                process.join(chance.uniform(0, 0.02 if goal else 0.15))
                process.kill()
            process.join()
            if process.exitcode == 0:
                break
            if process.exitcode == 1:
                raise RuntimeError(f"The job in {folder} failed.")
            latest = folder / "latest.pt"
            saved = (
                torch.load(latest, weights_only=True)["progress"]["step"] if latest.exists() else 0
            )
            tally.lost.append(max(reached.value - saved, 0))
            tally.while_writing += any(folder.glob("*.partial"))
            if latest.exists():
                tw.open_run(folder, show=False)  # it raises if the folder is damaged
        tally.runs_exact.append(outcome(folder) == unbroken)
    return tally
