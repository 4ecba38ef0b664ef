"""Under torchrun: our loops against plain DDP. ``processes`` starts this on two ranks."""

import tempfile
import threading
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainwidget as tw
from trainwidget.distributed.ranks.stepping import _Learner

from . import cases
from .pairing import compare, report, report_ratios, spread, timed


def wide() -> nn.Module:
    """Compute-bound: much arithmetic for each weight that the ranks exchange."""
    blocks = [layer for _ in range(3) for layer in (nn.Conv2d(64, 64, 3, padding=1), nn.ReLU())]
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 64, 3, padding=1), *blocks, *head)


CASES = {"compute-bound CNN": cases.Case(wide, 16), "MLP": cases.Case(cases.mlp, 100)}


def _loader() -> DataLoader:
    dataset = TensorDataset(*cases.digits()[0])
    return DataLoader(dataset, 48, sampler=DistributedSampler(dataset))


def _plain(case: cases.Case) -> None:
    (model, optimizer), loader, curve = case.start(), _loader(), []
    wrapped = nn.parallel.DistributedDataParallel(model)
    for epoch in range(case.epochs):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            optimizer.zero_grad()
            output = wrapped(x)
            loss = nn.functional.cross_entropy(output, y)
            loss.backward()
            optimizer.step()
            curve.append((loss.item(), (output.argmax(1) == y).sum().item()))
        dist.all_reduce(torch.tensor(curve[-len(loader) :]).sum(0))


def _steerable(case: cases.Case, root: str) -> None:
    trainer = tw.Trainer(*case.start(), nn.CrossEntropyLoss())
    trainer.fit(_loader(), epochs=case.epochs, folder=f"{root}/run", if_exists="new", show=False)


def _apart(case: cases.Case, root: str) -> None:
    """The step's metrics get a collective of their own, as they do on a GPU."""
    build = _Learner.__init__

    def without_carrier(self, config) -> None:
        build(self, config)
        self.carrier = None

    with patch.object(_Learner, "__init__", without_carrier):
        _steerable(case, root)


def _own_loop(case: cases.Case, root: str | None) -> None:
    """Watched if it has a ``root`` for its folder."""
    (model, optimizer), dataset = case.start(), cases.row_loaders()[0].dataset
    loader = DataLoader(dataset, 16, sampler=DistributedSampler(dataset))
    wrapped = nn.parallel.DistributedDataParallel(model)
    options = {"folder": f"{root}/run", "if_exists": "new", "show": False}
    with tw.watch(optimizer, model=wrapped, **options) if root else nullcontext() as run:
        for epoch in run.epochs(case.epochs) if run else range(case.epochs):
            loader.sampler.set_epoch(epoch)
            for x, y in run.batches(loader) if run else loader:
                optimizer.zero_grad()
                (loss := nn.functional.cross_entropy(wrapped(x), y)).backward()
                optimizer.step()
                if run:
                    run.log(loss=loss)


def _latencies(root: str) -> list[float]:
    """From a command's call in an attached run until it returns, in milliseconds."""
    found = []

    def steer() -> None:
        while not (Path(root) / "run/latest.pt").exists():
            time.sleep(0.1)
        job = tw.open_run(f"{root}/run", show=False)
        for turn in range(15):
            time.sleep(0.3 + 0.007 * turn)
            began = time.perf_counter()
            job.set_lr(1e-3 / (turn + 2))
            found.append(1000 * (time.perf_counter() - began))
        job.stop()

    (thread := threading.Thread(target=steer if dist.get_rank() == 0 else None)).start()
    _own_loop(cases.Case(wide, 10_000), root)
    thread.join()
    return found


def _watched(root: str) -> None:
    latencies, case = _latencies(root), cases.Case(wide, 22)
    bare, watched = (timed(partial(_own_loop, case, each)) for each in (None, root))
    step = 1000 * bare() / (22 * 45)
    ratios = compare(bare, {"watched": watched}, rounds=3, warm_up=False)["watched"]
    if dist.get_rank() == 0:
        figures = {f"990 steps of {step:.0f} ms, against unwatched": spread(ratios, "×")}
        figures["A command through the folder, until it has applied"] = spread(latencies, " ms", 0)
        report("An own loop on two ranks, with a folder", figures)


def main() -> None:
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(shared := [own])
        _watched(root := shared[0])
        for name, case in CASES.items():
            ours = {name: timed(partial(_steerable, case, root))}
            ratios = compare(timed(partial(_plain, case)), ours, rounds=5)
            if dist.get_rank() == 0:
                report_ratios("Two ranks with a folder to steer through, against plain DDP", ratios)
        short = cases.Case(cases.mlp, 30)
        apart = {"metrics sent apart": timed(partial(_apart, short, root))}
        ratios = compare(timed(partial(_steerable, short, root)), apart, rounds=7)
        if dist.get_rank() == 0:
            report_ratios("MLP on two ranks, against metrics that ride with the gradients", ratios)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
