"""XOR and MNIST-1D, on the plain Trainer."""

from collections.abc import Iterator

import torch
from torch import nn

import trainwidget as tw

from .result import Result, near_published


def xor(seeds: range) -> Iterator[Result]:
    data = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([0.0, 1, 1, 0])
    losses = []
    for seed in seeds:
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        trainer = tw.Trainer(model, optimizer, nn.BCEWithLogitsLoss())
        losses.append(trainer.fit(data, epochs=200, seed=seed, show=False).evaluate(data)["loss"])
    found = "loss " + ", ".join(f"{loss:.3f}" for loss in losses)
    yield Result("XOR", found, "each under 0.1", max(losses) < 0.1)


def _linear() -> nn.Module:
    return nn.Linear(40, 10)


class _Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _mlp() -> nn.Module:
    hidden = _Residual(nn.Linear(100, 100), nn.ReLU())
    return nn.Sequential(nn.Linear(40, 100), nn.ReLU(), hidden, nn.Linear(100, 10))


def _cnn() -> nn.Module:
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 40))]
    for channels, size in [(1, 5), (25, 3), (25, 3)]:
        layers += [nn.Conv1d(channels, 25, size, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(125, 10))


def mnist1d(seeds: range) -> Iterator[Result]:
    from mnist1d.data import make_dataset

    data = make_dataset()
    train, test = (data["x"], data["y"]), (data["x_test"], data["y_test"])
    for name, make, published in [("linear", _linear, 32), ("MLP", _mlp, 68), ("CNN", _cnn, 94)]:
        accuracies = []
        for seed in seeds:
            torch.manual_seed(seed)
            model = make()
            optimizer = torch.optim.Adam(model.parameters(), 1e-2)
            trainer = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
            run = trainer.fit(train, epochs=150, batch_size=100, seed=seed, show=False)
            accuracies.append(run.evaluate(test)["accuracy"])
        yield near_published(f"MNIST-1D, {name}", accuracies, published, points=4)
