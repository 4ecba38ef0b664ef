"""Healthy jobs: two MLPs, two CNNs, an RNN and a small transformer, each on real data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F


@cache
def data(name):
    """Shuffled and scaled."""
    from sklearn import datasets

    if name == "text":  # Python's own reference
        letters = torch.tensor(list(" ".join(topics["specialnames"].split()).encode()[:40_000]))
        rows = letters.clamp(max=127).unfold(0, 25, 25)
        x, y = rows[:, :-1], rows[:, 1:]
    elif name == "pictures":
        x, y = data("digits")
        x = x.view(-1, 1, 8, 8)
    elif name == "mnist1d":
        from mnist1d.data import make_dataset

        made = make_dataset()
        x, y = torch.tensor(made["x"]).float()[:, None], torch.tensor(made["y"])
    else:
        x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
        x = (x / 16 if name == "digits" else (x - x.mean(0)) / x.std(0)).float()
        y = ((y - y.mean()) / y.std()).float()[:, None] if name == "diabetes" else y
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:2400]
    return x[order], y[order]


def mlp(*sizes, activation=nn.ReLU):
    pairs = pairwise(sizes)
    return nn.Sequential(*[x for pair in pairs for x in (nn.Linear(*pair), activation())][:-1])


def cnn():
    body = [nn.Conv2d(1, 8, 3, 1, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(256, 10))


def cnn_with_norms():
    def block(before, after):
        return [nn.Conv1d(before, after, 5, 2, 2), nn.BatchNorm1d(after), nn.ReLU()]

    head = [nn.Flatten(), nn.Dropout(0.2), nn.Linear(160, 10)]
    return nn.Sequential(*block(1, 16), *block(16, 16), *head)


class Rows(nn.Module):
    """It reads a digit row by row."""

    def __init__(self, kind=nn.GRU, batch_first=True):
        super().__init__()
        self.rnn, self.head = kind(8, 32, batch_first=batch_first), nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 8, 8))[0][:, -1])


class Writer(nn.Module):
    def __init__(self, causal=True, batch_first=True):
        super().__init__()
        self.letters, self.places = nn.Embedding(128, 32), nn.Embedding(24, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=batch_first)
        self.head = nn.Linear(32, 128)
        self.mask = nn.Transformer.generate_square_subsequent_mask(24) if causal else None

    def forward(self, x):
        return self.head(self.block(self.letters(x) + self.places.weight, self.mask))


def by_token(scores, y):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten())


@dataclass
class Job:
    model: nn.Module
    train: tuple
    valid: tuple
    loss: Callable = F.cross_entropy
    lr: float = 3e-3
    make_optimizer: Callable = torch.optim.Adam
    optimizer: object = None
    schedule: Callable | None = None  # from the optimizer, and stepped at every step
    batch: int = 32
    epochs: int = 4
    shuffle: bool = True
    accumulate: int = 1
    clip: float | None = None
    delay: float = 0  # seconds to load a sample
    # Slips that only a loop of one's own can make.
    clears: str = "first"  # or "last", "never", "between"
    trains_again: bool = True
    validates_in_eval: bool = True

    def ready(self):
        self.optimizer = self.optimizer or self.make_optimizer(self.model.parameters(), self.lr)
        return self.optimizer, self.schedule and self.schedule(self.optimizer)


def job(name, seed=0):
    torch.manual_seed(seed)
    source, model, more = {
        "mlp": ("digits", lambda: mlp(64, 64, 32, 10), {}),
        "table": ("breast_cancer", lambda: mlp(30, 32, 2), {"epochs": 8}),
        "regression": ("diabetes", lambda: mlp(10, 32, 1), {"loss": F.mse_loss, "epochs": 12}),
        "cnn": ("pictures", cnn, {}),
        "cnn+bn": ("mnist1d", cnn_with_norms, {}),
        "rnn": ("digits", Rows, {"lr": 1e-2}),
        "transformer": ("text", Writer, {"loss": by_token, "epochs": 3}),
    }[name]
    x, y = data(source)
    cut = len(x) * 4 // 5
    return Job(model(), (x[:cut], y[:cut]), (x[cut:], y[cut:]), **more)
