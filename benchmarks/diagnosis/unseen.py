"""Faults that were written once the checks were finished. No check is changed for their sake."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from .faults import (
    NOT_HF,
    SGD,
    Apply,
    Fault,
    by_label,
    ending_in,
    inserted,
    modelled,
    on_both,
    on_train,
    setting,
    shuffled_labels,
)
from .jobs import Rows, Writer
from .loops import OWN


class PlainList(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = [nn.Linear(30, 32), nn.Linear(32, 32)], nn.Linear(32, 2)

    def forward(self, x):
        for layer in self.hidden:
            x = layer(x).relu()
        return self.out(x)


class ThroughNumPy(Rows):
    def forward(self, x):
        states = self.rnn(x.view(-1, 8, 8))[0]
        return self.head(torch.from_numpy(states.detach().numpy()[:, -1].copy()))


class ViewedAsPermuted(Rows):
    def __init__(self):
        super().__init__(batch_first=False)

    def forward(self, x):
        return self.head(self.rnn(x.view(8, -1, 8))[0][-1])


class BothWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters, self.head = nn.Embedding(128, 16), nn.Linear(32, 128)
        self.rnn = nn.GRU(16, 16, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.rnn(self.letters(x))[0])


def mask_too_wide():
    model = Writer()
    model.mask = torch.full((24, 24), -torch.inf).triu(2)
    return model


def without_head(job):
    held = [each for name, each in job.model.named_parameters() if not name.startswith("head")]
    return replace(job, optimizer=torch.optim.Adam(held, job.lr))


def initialised(write, names="weight"):
    def plant(job):
        for name, each in job.model.named_parameters():
            if name.endswith(names):
                write(each.detach())
        return job

    return plant


def half_leaked(job):
    pairs = zip(job.train, job.valid, strict=True)
    return replace(job, train=tuple(torch.cat([own, held[::2]]) for own, held in pairs))


def mostly_zeros(x, y):
    return x + 3 * torch.randn_like(x), ((y == 3) & (torch.arange(len(y)) % 2 == 0)).long()


def one_logit(scores, y):
    return F.binary_cross_entropy_with_logits(scores[:, 0], y.float())


def deep_cnn():
    body = [x for size in (1, *[8] * 6) for x in (nn.Conv2d(size, 8, 3, 1, 1), nn.Sigmoid())]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(512, 10))


def in_eval_mode(job):
    return replace(job, model=job.model.eval(), trains_again=False)


SHORT_LINE = partial(lr_scheduler.LinearLR, start_factor=1, end_factor=0, total_iters=10)
UNCLEARED = setting(clears="never", accumulate=2, clip=1)
MOMENTUM = partial(SGD, momentum=0.9)
UNSEEN = [
    Fault("not_in_optimizer", "table", modelled(PlainList)),
    Fault("not_in_optimizer", "transformer", without_head),
    Fault("no_gradient", "rnn", modelled(ThroughNumPy)),
    Fault("no_gradient", "cnn", inserted(4, Apply(lambda x: (8 * x).round() / 8))),
    Fault("gradients_not_cleared", "rnn", UNCLEARED, tuple(OWN)),
    Fault("wrong_mode", "transformer", in_eval_mode, tuple(OWN)),
    Fault("wrong_mode", "mlp", inserted(2, Apply(F.dropout))),
    Fault("double_softmax", "table", ending_in(nn.Sigmoid(), loss=one_logit)),
    Fault("double_softmax", "cnn+bn", ending_in(Apply(lambda x: x.exp() / x.exp().sum(1, True)))),
    Fault(
        "broadcast_loss", "regression", setting(loss=lambda out, y: ((y[:, 0] - out) ** 2).mean())
    ),
    Fault("limited_output", "regression", ending_in(nn.ReLU(), loss=F.l1_loss)),
    Fault("mixes_samples", "rnn", modelled(ViewedAsPermuted)),
    Fault("mixes_samples", "cnn+bn", inserted(3, Apply(lambda x: x - x.mean(0)))),
    Fault("sees_future", "transformer", modelled(BothWays)),
    Fault("sees_future", "transformer", modelled(mask_too_wide)),
    Fault("dead_units", "cnn", initialised(lambda x: x.fill_(-1), "bias")),
    Fault("vanishing_gradients", "cnn", modelled(deep_cnn, epochs=2)),
    Fault("rate_too_high", "cnn", setting(make_optimizer=MOMENTUM, lr=1.5)),
    Fault("rate_too_high", "rnn", setting(make_optimizer=torch.optim.RMSprop, lr=0.3)),
    Fault("rate_too_low", "transformer", setting(make_optimizer=SGD, lr=1e-4)),
    Fault("rate_too_low", "cnn+bn", setting(schedule=SHORT_LINE)),
    Fault("unscaled_inputs", "regression", on_both(lambda x, y: (40 * x + 150, y))),
    Fault("unscaled_inputs", "rnn", on_both(lambda x, y: (x / 255, y))),
    Fault("unshuffled", "regression", on_train(by_label, shuffle=False), NOT_HF),
    Fault("labels_unrelated", "cnn+bn", on_both(shuffled_labels)),
    Fault("validation_leak", "transformer", half_leaked),
    Fault("one_class", "mlp", on_both(mostly_zeros)),
    Fault("overfitting", "cnn+bn", on_train(lambda x, y: (x[:96], y[:96]), epochs=70, lr=1e-2)),
    Fault("slow_data", "cnn", setting(delay=0.0004, epochs=1)),
]
