"""The faults that the checks were written against. Each changes a healthy job."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional as F

from .jobs import Rows, Writer, mlp
from .loops import LOOPS, OWN


@dataclass
class Fault:
    kind: str
    job: str
    plant: object
    loops: tuple = tuple(LOOPS)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


NOT_HF = tuple(LOOPS)[:-1]  # it always shuffles
NOT_OURS = tuple(LOOPS)[1:]  # Trainer refuses it at the call


def setting(**values):
    return lambda job: replace(job, **values)


def modelled(make, **values):
    return lambda job: replace(job, model=make(), **values)


def ending_in(layer, **values):
    return lambda job: replace(job, model=nn.Sequential(job.model, layer), **values)


def on_both(change):
    return lambda job: replace(job, train=change(*job.train), valid=change(*job.valid))


def on_train(change, **values):
    return lambda job: replace(job, train=change(*job.train), **values)


def inserted(place, layer):
    return lambda job: replace(job, model=job.model.insert(place, layer))


def new_head(job):
    job.ready()
    job.model[-1] = nn.Linear(job.model[-1].in_features, 10)
    return job


def older_model(job):
    return replace(job, optimizer=torch.optim.Adam(mlp(64, 64, 32, 10).parameters()))


def negative_bias(job):
    nn.init.constant_(job.model[2].bias, -5)
    return job


def leak(job):
    return replace(job, valid=tuple(each[:200] for each in job.train))


def by_label(x, y):
    order = y.flatten().argsort(stable=True)
    return x[order], y[order]


def shuffled_labels(x, y):
    return x, y[torch.randperm(len(y))]


def few_and_noisy(x, y):
    return x[:128], torch.where(torch.arange(128) % 3 == 0, (y[:128] * 7 + 1) % 10, y[:128])


def dies_at_once(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.1)


SGD = torch.optim.SGD
SEEN = [
    Fault("not_in_optimizer", "mlp", older_model, NOT_OURS),
    Fault("not_in_optimizer", "cnn", new_head),
    Fault("no_gradient", "mlp", inserted(2, Apply(torch.detach))),
    Fault("no_gradient", "rnn", setting(clears="between"), tuple(OWN)),
    Fault("gradients_not_cleared", "cnn", setting(clears="never"), tuple(OWN)),
    Fault("wrong_mode", "cnn+bn", setting(trains_again=False), tuple(OWN)),
    Fault("wrong_mode", "transformer", setting(validates_in_eval=False), tuple(OWN)),
    Fault("double_softmax", "mlp", ending_in(nn.Softmax(1))),
    Fault("double_softmax", "transformer", ending_in(nn.Softmax(-1))),
    Fault("broadcast_loss", "regression", on_both(lambda x, y: (x, y[:, 0])), NOT_OURS),
    Fault("limited_output", "regression", ending_in(nn.Sigmoid())),
    Fault("mixes_samples", "rnn", modelled(lambda: Rows(batch_first=False))),
    Fault("mixes_samples", "cnn", ending_in(nn.LogSoftmax(0), loss=F.nll_loss)),
    Fault("sees_future", "transformer", modelled(lambda: Writer(causal=False))),
    Fault("dead_units", "mlp", negative_bias),
    Fault(
        "vanishing_gradients",
        "mlp",
        modelled(lambda: mlp(64, *[32] * 9, 10, activation=nn.Sigmoid), make_optimizer=SGD, lr=0.1),
    ),
    Fault("rate_too_high", "mlp", setting(lr=1.0)),
    Fault("rate_too_high", "regression", setting(make_optimizer=SGD, lr=2.0)),
    Fault("rate_too_high", "transformer", setting(lr=0.5)),
    Fault("rate_too_low", "cnn", setting(lr=1e-6)),
    Fault("rate_too_low", "rnn", setting(schedule=dies_at_once)),
    Fault("unscaled_inputs", "cnn", on_both(lambda x, y: (x * 255, y))),
    Fault(
        "unscaled_inputs", "table", on_both(lambda x, y: (x * x.new_tensor([1e3] + [1] * 29), y))
    ),
    Fault("unshuffled", "cnn", on_train(by_label, shuffle=False), NOT_HF),
    Fault("labels_unrelated", "mlp", on_train(shuffled_labels)),
    Fault("validation_leak", "cnn", leak),
    Fault("one_class", "table", on_both(lambda x, y: (x, y * 0))),
    Fault("overfitting", "mlp", on_train(few_and_noisy, epochs=60, lr=1e-2)),
    Fault("slow_data", "table", setting(delay=0.0005, epochs=2)),
]
