"""Ten faults of the data, and healthy data that resembles them.

All were written, and split in two halves, before the checks of the data were.
"""

from dataclasses import replace

import torch
from torch.nn import functional as F

from .faults import Apply, Fault, by_label, inserted, on_both, on_train
from .healthy import one_logit


def on_valid(change):
    return lambda job: replace(job, valid=change(*job.valid))


def with_loss(loss, plant):
    return lambda job: replace(plant(job), loss=loss)


def filled(tensor, every, value, column=...):
    tensor = tensor.clone()
    tensor[3::every, column] = value
    return tensor


def split_after_sorting(job):
    x, y = by_label(*map(torch.cat, zip(job.train, job.valid, strict=True)))
    cut = len(job.train[0])
    order = torch.randperm(cut)
    return replace(job, train=(x[order], y[order]), valid=(x[cut:], y[cut:]))


def two_hot(x, y):
    return x, (F.one_hot(y, 10) + F.one_hot((y + 3) % 10, 10)).float()


def masked_error(output, y):
    return ((output - y.nan_to_num()) * y.isfinite()).square().mean()


def filled_in_the_model(job):
    holes = on_both(lambda x, y: (filled(x, 8, torch.nan, 2), y))
    return holes(inserted(0, Apply(torch.nan_to_num))(job))


TUNING = [
    Fault("not_finite", "mlp", on_train(lambda x, y: (filled(x, 8, torch.nan), y))),
    Fault("bad_targets", "table", with_loss(one_logit, on_both(lambda x, y: (x, 2 * y - 1)))),
    Fault("validation_differs", "cnn", on_train(lambda x, y: ((x - x.mean()) / x.std(), y))),
    Fault("bad_targets", "regression", on_train(lambda x, y: (x, filled(y, 25, -999)))),
    Fault("validation_differs", "mlp", split_after_sorting),
]
HELD_OUT = [
    Fault("not_finite", "regression", on_train(lambda x, y: (x, filled(y, 120, torch.inf)))),
    Fault("not_finite", "table", on_valid(lambda x, y: (filled(x, 20, torch.nan, 5), y))),
    Fault("bad_targets", "cnn", on_both(two_hot)),
    Fault("validation_differs", "rnn", on_valid(lambda x, y: (1 - x, y))),
    Fault("validation_differs", "regression", on_valid(lambda x, y: (x, 77 * y + 152))),
]
HEALTHY = [
    ("NaN that the model fills", "table", filled_in_the_model),
    (
        "NaN targets that the loss masks",
        "regression",
        with_loss(masked_error, on_both(lambda x, y: (x, filled(y, 8, torch.nan)))),
    ),
    ("noise on the training set", "mlp", on_train(lambda x, y: (x + 0.2 * torch.randn_like(x), y))),
    ("a small validation set", "table", on_valid(lambda x, y: (x[:16], y[:16]))),
    ("soft labels", "cnn", on_both(lambda x, y: (x, 0.9 * F.one_hot(y, 10) + 0.01))),
    ("skewed targets", "regression", on_both(lambda x, y: (x, (0.8 * y).exp()))),
]
