"""How well ``run.suspects()`` finds flipped labels, and what it costs a run that never asks."""

import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
from mnist1d.data import make_dataset
from sklearn.metrics import average_precision_score
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import trainwidget as tw
from trainwidget.features.suspects.plugin import Suspects

from . import cases
from .pairing import report
from .showcase import small

BATCH, SEEDS, SHARE = 100, range(3), 0.1


def flipped(labels: Tensor, seed: int) -> Tensor:
    generator, noisy = torch.Generator().manual_seed(seed), labels.clone()
    rows = torch.randperm(len(labels), generator=generator)[: int(SHARE * len(labels))]
    noisy[rows] = (labels[rows] + torch.randint(1, 10, rows.shape, generator=generator)) % 10
    return noisy


def area_under_margin(model: nn.Module, x: Tensor, y: Tensor, lr: float, epochs: int, seed: int):
    """Pleiss et al. (2020): each sample's margin as it is trained on, averaged over the epochs."""
    optimizer, area = torch.optim.Adam(model.parameters(), lr), torch.zeros(len(y))
    for epoch in range(epochs):
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed + epoch))
        for rows in order.split(BATCH):  # the batches that the trainer takes
            optimizer.zero_grad()
            cross_entropy(logits := model(x[rows]), y[rows]).backward()
            optimizer.step()
            logits, label = logits.detach(), y[rows, None]
            others = logits.scatter(1, label, -torch.inf)
            area[rows] += logits.gather(1, label)[:, 0] - others.amax(1)
    return area / epochs


def _timed(method: Callable, seconds: list[float]) -> Callable:
    def call(self):
        began = time.perf_counter()
        result = method(self)
        seconds.append(time.perf_counter() - began)
        return result

    return call


def one_case(make: Callable[[], nn.Module], x: Tensor, true: Tensor, lr: float, epochs: int) -> str:
    figures = []
    for seed in SEEDS:
        y, spent = flipped(true, seed), []
        torch.manual_seed(seed)
        area = area_under_margin(make(), x, y, lr, epochs, seed)
        torch.manual_seed(seed)
        model = make()
        trainer = tw.Trainer(model, torch.optim.Adam(model.parameters(), lr), cross_entropy)
        # A paired timing cannot resolve 1%, so the plugin's own calls are timed.
        hooks = {n: _timed(getattr(Suspects, n), spent) for n in ("on_boundary", "state_dict")}
        with mock.patch.multiple(Suspects, **hooks):
            run = trainer.fit((x, y), epochs=epochs, batch_size=BATCH, seed=seed, show=False)
        cost, began = sum(spent) / run.times.total, time.perf_counter()
        score, asking = run.suspects().score.sort_index(), time.perf_counter() - began
        precisions = [average_precision_score(y != true, each) for each in (score, -area)]
        figures.append([*precisions, cost, asking])
    ours, theirs, cost, asking = map(statistics.mean, zip(*figures, strict=True))
    verdict = "" if ours >= theirs - 0.02 else "  MISSED"
    return f"{ours:.3f}  {theirs:.3f}  {cost:.2%}  {asking:.2f} s{verdict}"


def main() -> None:
    made = make_dataset()
    series = torch.tensor(made["x"], dtype=torch.float32), torch.tensor(made["y"])
    jobs = {
        "MNIST-1D, MLP": (small._mlp, *series, 1e-2),
        "MNIST-1D, MLP at 1e-3": (small._mlp, *series, 1e-3),
        "MNIST-1D, CNN": (small._cnn, *series, 1e-2),
        "digits, MLP": (cases.mlp, *cases.digits()[0], 1e-2),
    }
    for epochs in (10, 40, 150):
        figures = {name: one_case(*job, epochs) for name, job in jobs.items()}
        report(f"{epochs} epochs: average precision, AUM's, cost unasked, time to ask", figures)


if __name__ == "__main__":
    main()
