"""Healthy runs, with the choices that a careless check would take for faults."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from .faults import Apply, ending_in, modelled, on_both, setting
from .jobs import Rows, mlp
from .loops import steps_of


class WithPooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.pooler = mlp(64, 48, 48), nn.Linear(48, 10), nn.Linear(48, 48)

    def forward(self, x):
        self.pooled = self.pooler(features := self.body(x)).detach()
        return self.head(features.relu())


def frozen_start(job):
    job.model[0].requires_grad_(False)
    return job


def head_only(job):
    return replace(job, optimizer=torch.optim.Adam(job.model[-1].parameters(), 1e-2))


def cosine(job):
    length = steps_of(job) + job.epochs
    return replace(job, schedule=partial(lr_scheduler.CosineAnnealingLR, T_max=length))


def warm_up(job):
    return replace(job, schedule=partial(lr_scheduler.LinearLR, start_factor=1e-3, total_iters=400))


def one_logit(scores, y):
    return F.binary_cross_entropy_with_logits(scores[:, 1], y.float())


def noisy_labels(x, y):
    return x, torch.where(torch.rand(len(y)) < 0.6, torch.randint_like(y, 10), y)


MOMENTUM = partial(torch.optim.SGD, momentum=0.9)
ANY = ["mlp", "table", "regression", "cnn", "cnn+bn", "rnn", "transformer"]
CHOICES = {
    "as it is": (ANY, setting()),
    "Adam's default rate": (ANY, setting(lr=1e-3)),
    "a cautious rate": (ANY, setting(lr=3e-4)),
    "a bold rate": (ANY, setting(lr=2e-2)),
    "SGD with momentum": (ANY, setting(make_optimizer=MOMENTUM, lr=0.02)),
    "accumulation": (ANY, setting(accumulate=2, batch=16, clears="last")),
    "clipping and AdamW": (ANY, setting(clip=0.5, make_optimizer=torch.optim.AdamW)),
    "a cosine to zero": (ANY, cosine),
    "a long warm-up": (ANY[::2], warm_up),
    "one epoch": (ANY[1::2], setting(epochs=1)),
    "small batches": (["mlp", "regression"], setting(batch=4, epochs=1)),
    "a frozen layer": (["mlp", "cnn", "cnn+bn"], frozen_start),
    "only the head": (["mlp", "cnn+bn"], head_only),
    "an unused pooler": (["mlp"], modelled(WithPooler)),
    "log_softmax": (["mlp", "cnn", "rnn"], ending_in(nn.LogSoftmax(1), loss=F.nll_loss)),
    "one logit": (["table"], setting(loss=one_logit)),
    "label smoothing": (["cnn"], setting(loss=nn.CrossEntropyLoss(label_smoothing=0.1))),
    "a loss by hand": (["regression"], setting(loss=lambda out, y: (out - y).abs().mean())),
    "a hard task": (["mlp", "cnn"], on_both(noisy_labels)),
    "digits from 0 to 16": (["mlp"], on_both(lambda x, y: (x * 16, y))),
    "scaled in the model": (
        ["cnn"],
        lambda job: on_both(lambda x, y: (x * 255, y))(
            replace(job, model=job.model.insert(0, Apply(lambda x: x / 255)))
        ),
    ),
    "an LSTM": (["rnn"], modelled(lambda: Rows(nn.LSTM))),
    "tanh": (["mlp"], modelled(lambda: mlp(64, 32, 32, 32, 10, activation=nn.Tanh))),
}
HEALTHY = [(name, job, change) for name, (jobs, change) in CHOICES.items() for job in jobs]
