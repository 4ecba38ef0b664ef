"""Two models on scikit-learn's digits, and the plain loop that everything is compared with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw

BATCH = 32
Pair = tuple[Tensor, Tensor]


@cache
def digits() -> tuple[Pair, Pair]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]
    return (x[:1440], y[:1440]), (x[1440:], y[1440:])


def loaders(dataset: type = TensorDataset) -> tuple[DataLoader, DataLoader]:
    train, valid = (dataset(*pair) for pair in digits())
    return DataLoader(train, BATCH, shuffle=True), DataLoader(valid, BATCH)


class _OwnDataset(TensorDataset):
    """It does what its parent does, but the trainer cannot know that and reads it row by row."""


def row_loaders() -> tuple[DataLoader, DataLoader]:
    return loaders(_OwnDataset)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)),
    )


@dataclass(frozen=True)
class Case:
    make: Callable[[], nn.Module]
    epochs: int

    def start(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        model = self.make()
        return model, torch.optim.Adam(model.parameters(), 1e-3)


CASES = {"MLP": Case(mlp, 60), "CNN": Case(cnn, 12)}


def plain(case: Case, after_epoch: Callable[[dict], None] = lambda row: None) -> None:
    model, optimizer = case.start()
    loop(model, optimizer.step, optimizer, case.epochs, after_epoch)


def loop(model, update, optimizer, epochs, after_epoch) -> None:
    """It computes what the dashboard shows: loss and accuracy, in training and validation."""
    (train, valid), loss_of, curve = loaders(), nn.CrossEntropyLoss(), []
    for _ in range(epochs):
        model.train()
        total = correct = 0.0
        for x, y in train:
            optimizer.zero_grad()
            output = model(x)
            loss = loss_of(output, y)
            loss.backward()
            update()
            curve.append((loss.item(), (output.argmax(1) == y).sum().item()))
            total, correct = total + curve[-1][0] * len(y), correct + curve[-1][1]
        row = {"loss": total / len(train.dataset), "accuracy": correct / len(train.dataset)}
        model.eval()
        total = correct = 0.0
        with torch.no_grad():
            for x, y in valid:
                output = model(x)
                total += loss_of(output, y).item() * len(y)
                correct += (output.argmax(1) == y).sum().item()
        count = len(valid.dataset)
        after_epoch({**row, "val_loss": total / count, "val_accuracy": correct / count})


def ours(case: Case, data: Callable[[], tuple] = loaders, **options) -> tw.Run:
    trainer = tw.Trainer(*case.start(), nn.CrossEntropyLoss())
    return trainer.fit(*data(), epochs=case.epochs, **options)


def usual_recipe(case: Case) -> None:
    """train_classifier's recipe, written with a DataLoader and the default AdamW."""
    model, _ = case.start()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, case.epochs * len(loaders()[0]))
    best = {"loss": float("inf")}

    def update() -> None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    def keep_best(row: dict) -> None:
        if row["val_loss"] < best["loss"]:
            weights = {name: value.clone() for name, value in model.state_dict().items()}
            best.update(loss=row["val_loss"], weights=weights)

    loop(model, update, optimizer, case.epochs, keep_best)
    model.load_state_dict(best["weights"])


def our_recipe(case: Case, **options) -> tw.Run:
    (model, _), (train, valid) = case.start(), digits()
    return tw.train_classifier(
        model, *train, valid=valid, epochs=case.epochs, batch_size=BATCH, **options
    )
