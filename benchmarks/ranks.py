"""Under torchrun: the trainer against a plain DDP loop. ``processes`` starts this on two ranks."""

import tempfile
from functools import partial
from unittest.mock import patch

import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import trainwidget as tw
from trainwidget.distributed.ranks.stepping import _Learner

from . import cases
from .pairing import compare, report_ratios, timed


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


def main() -> None:
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as root:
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
