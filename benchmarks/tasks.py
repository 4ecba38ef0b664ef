"""Six small tasks on which advice is judged. Each has validation data, and needs a few seconds."""

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pydoc_data.topics import topics

import torch
from sklearn.datasets import make_friedman1
from torch import nn

import trainwidget as tw

from . import cases
from .showcase.pretrained import CHECKPOINT, TOPICS

SGD = partial(torch.optim.SGD, momentum=0.9)
CONTEXT = 8


def _split(x, y, valid=2000):
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return tuple((x[rows], y[rows]) for rows in (order[valid:], order[:valid]))


@cache
def noisy_digits():
    noise = torch.Generator().manual_seed(0)
    copies = [(x.repeat(8, 1), y.repeat(8)) for x, y in cases.digits()]
    return tuple((x + 0.3 * torch.randn(x.shape, generator=noise), y) for x, y in copies)


@cache
def characters():
    """The next character of Python's own reference manual."""
    text = " ".join(" ".join(topics.values()).split())[:60_000].encode("ascii", "ignore")
    windows = torch.tensor(list(text)).unfold(0, CONTEXT + 1, 1)
    return _split(windows[:, :-1], windows[:, -1])


@cache
def friedman():
    x, y = map(torch.Tensor, make_friedman1(12_000, noise=1.0, random_state=0))
    return _split((x - 0.5) * 3, (y[:, None] - 14) / 5)


@cache
def shapes():
    """One of ten short curves, at a random place in a noisy signal."""
    random = torch.Generator().manual_seed(0)
    curves, y = torch.randn(10, 12, generator=random), torch.arange(14_000) % 10
    places = torch.randint(20, (len(y), 1), generator=random) + torch.arange(12)
    x = torch.randn(len(y), 32, generator=random).scatter_add(1, places, curves[y])
    return _split(x[:, None], y)


@cache
def docstrings():
    """Ten tokens from a line of SciPy's documentation, and its subpackage."""
    from transformers import AutoTokenizer

    labels = {}
    for label, topic in enumerate(TOPICS):
        module = importlib.import_module(f"scipy.{topic}")
        for _, function in inspect.getmembers(module, inspect.isfunction):
            lines = (inspect.getdoc(function) or "").splitlines()[:25]
            labels |= {line: label for line in lines if len(line.split()) >= 8}
    tokenize = AutoTokenizer.from_pretrained(CHECKPOINT)
    x = tokenize(list(labels), truncation=True, max_length=10, return_tensors="pt")["input_ids"]
    return _split(x, torch.tensor(list(labels.values())), 400)


def character_mlp():
    hidden = nn.Linear(CONTEXT * 12, 96), nn.Tanh(), nn.Linear(96, 128)
    return nn.Sequential(nn.Embedding(128, 12), nn.Flatten(), *hidden)


def regressor():
    layers = nn.Linear(10, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)
    return nn.Sequential(*layers)


def shape_cnn():
    return nn.Sequential(
        *(nn.Conv1d(1, 16, 7), nn.BatchNorm1d(16), nn.ReLU()),
        *(nn.Conv1d(16, 24, 6), nn.BatchNorm1d(24), nn.ReLU()),
        *(nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(24, 10)),
    )


class CharacterRnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(128, 16), nn.RNN(16, 48, batch_first=True)
        self.head = nn.Linear(48, 128)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0][:, -1])


class MiniLM(nn.Module):
    """The pretrained embeddings, frozen, and the pretrained first layer under a new head."""

    def __init__(self):
        from transformers import AutoModel, logging

        super().__init__()
        logging.set_verbosity_error(), logging.disable_progress_bar()
        self.body = AutoModel.from_pretrained(CHECKPOINT, num_hidden_layers=1)
        self.body.embeddings.requires_grad_(False)
        self.head = nn.Linear(self.body.config.hidden_size, len(TOPICS))

    def forward(self, x):
        return self.head(self.body(x).last_hidden_state.mean(1))


@dataclass(frozen=True)
class Task:
    data: Callable
    model: Callable
    optimizer: Callable
    lr: float  # a usual one for it
    loss: Callable = nn.functional.cross_entropy
    steps: int = 1000
    batch: int = 32

    def start(self, lr, **options) -> tw.Run:
        torch.manual_seed(0)
        model = self.model()
        trainer = tw.Trainer(model, self.optimizer(model.parameters(), lr), self.loss)
        options |= {
            "show": False,
            "steps": self.steps,
            "validate_every": tw.Every(steps=self.steps),
        }
        return trainer.start(*self.data(), batch_size=self.batch, seed=0, paused=True, **options)


# The thresholds of the advice may be chosen on the first three only.
TUNING = {
    "noisy digits, MLP, SGD": Task(noisy_digits, cases.mlp, SGD, 0.03),
    "characters, MLP, Adam": Task(characters, character_mlp, torch.optim.Adam, 3e-3),
    "regression, MLP, Adam": Task(friedman, regressor, torch.optim.Adam, 3e-3, nn.MSELoss()),
}
HELD_OUT = {
    "shapes, CNN, Adam": Task(shapes, shape_cnn, torch.optim.Adam, 3e-3),
    "characters, RNN, SGD": Task(characters, CharacterRnn, SGD, 0.1),
    "MiniLM, AdamW": Task(docstrings, MiniLM, torch.optim.AdamW, 2e-4, steps=200, batch=8),
}
