"""Kinds of model, optimizer and data that people really use. To add one, add a line to ``ZOO``."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

from tests.support import adam, blobs, network

X, Y = blobs(22)  # in batches of 6, the last one short
TOKENS = torch.randint(1, 12, (22, 5), generator=torch.Generator().manual_seed(0))


def loader(*columns, **options):
    return DataLoader(TensorDataset(*columns or (X, Y)), 6, shuffle=True, **options)


def tokens():
    return loader(TOKENS, Y)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@dataclass(frozen=True)
class Case:
    model: Callable = network
    optimizer: Callable = adam
    data: Callable = loader
    loss_of: Callable = classify  # what a plain loop would write
    count: Callable = lambda batch: len(batch[1])  # what that is a mean over
    inputs: object = field(default_factory=lambda: X)
    output_of: Callable = lambda model, inputs: model(inputs)
    options: dict = field(default_factory=lambda: {"loss": nn.CrossEntropyLoss()})


def own_forward(loss_of, **fields):
    return Case(loss_of=loss_of, options={"forward": loss_of}, **fields)


# Models.


def quantization_aware():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


def normed():
    first, last = nn.Linear(8, 8), nn.Linear(8, 3)
    return nn.Sequential(parametrizations.spectral_norm(first), parametrizations.weight_norm(last))


def convolutional():
    layers = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), *layers)


def lazy():
    return nn.Sequential(nn.Dropout(0.1), nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(3))


def embedding(**options):
    return nn.Sequential(nn.Embedding(12, 4, **options), nn.Flatten(), nn.Linear(20, 3))


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    return nn.Sequential(nn.Embedding(12, 4), layer, nn.Flatten(), nn.Linear(20, 3))


class Centred(nn.Linear):
    """Its buffer is None until the first batch."""

    def __init__(self):
        super().__init__(8, 3)
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        return super().forward(x - self.centre)


class Codebook(nn.Linear):
    """A frozen parameter that follows its inputs in either mode, through ``.data``."""

    def __init__(self):
        super().__init__(8, 3)
        self.code = nn.Parameter(torch.zeros(8), requires_grad=False)

    def forward(self, x):
        self.code.data.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.code)


class OnGraph(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.register_buffer("edges", torch.eye(8).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.edges, x.T).T)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.recur, self.head = nn.Embedding(12, 4), nn.GRU(4, 4), nn.Linear(4, 12)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.recur(self.embed(ids))[0])


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.recur, self.head = nn.LSTM(1, 4), nn.Linear(4, 3)

    def forward(self, packed):
        return self.head(self.recur(packed)[1][0][-1])


class Labelled(nn.Module):
    """It is called as Hugging Face's models are."""

    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, x, labels=None):
        logits = self.body(x)
        return {
            "logits": logits,
            "loss": None if labels is None else F.cross_entropy(logits, labels),
        }


def lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(Labelled(), peft.LoraConfig(r=2, target_modules=["body.0"]))


def labelled(model):
    return Case(
        model,
        data=lambda: DataLoader(torch_data.StackDataset(x=X, labels=Y), 6, shuffle=True),
        loss_of=lambda model, batch: model(**batch)["loss"],
        count=lambda batch: len(batch["labels"]),
        inputs={"x": X},
        output_of=lambda model, inputs: model(**inputs)["logits"],
        options={},
    )


def with_slope(model, batch):
    """As in a physics-informed network."""
    with torch.enable_grad():
        x = batch[0].clone().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return F.cross_entropy(output, batch[1]) + slope.square().mean()


# Optimizers.


class Lookahead(optim.Optimizer):
    """A wrapper with a state of its own, which shares its groups with the optimizer inside."""

    def __init__(self, optimizer):
        self.optimizer, self.defaults, self.steps = optimizer, optimizer.defaults, 0
        self.slow = [each.detach().clone() for each in self.param_groups[0]["params"]]

    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)

    def zero_grad(self):
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.steps % 3 == 0:
                fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"inner": self.optimizer.state_dict(), "slow": self.slow, "steps": self.steps}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["inner"])
        self.slow, self.steps = state["slow"], state["steps"]


def schedule_free(model):
    return pytest.importorskip("schedulefree").AdamWScheduleFree(model.parameters(), 0.05)


def schedule_free_wrapper(model):
    inner = optim.SGD(model.parameters(), 0.1)
    return pytest.importorskip("schedulefree").ScheduleFreeWrapper(inner)


def groups(model):
    first, rest = model[0].parameters(), model[1:].parameters()
    return optim.SGD([{"params": first, "lr": 0.01}, {"params": rest}], 0.1, 0.9, nesterov=True)


# Data.


class Augmented(torch_data.Dataset):
    def __len__(self):
        return len(Y)

    def __getitem__(self, row):
        return X[row] + (torch.rand(()) + np.random.rand() + random.random()) / 9, Y[row]


class Stream(torch_data.IterableDataset):
    def __iter__(self):
        return ((X[row], Y[row]) for row in torch.randperm(len(Y)))


class FromPolars(torch_data.Dataset):
    def __init__(self):
        self.frame = pytest.importorskip("polars").from_numpy(X.numpy())

    def __len__(self):
        return self.frame.height

    def __getitem__(self, row):
        return torch.tensor(self.frame.row(row)), Y[row]


@dataclass(frozen=True)
class Rows:
    x: torch.Tensor
    y: torch.Tensor


def packed(rows):
    return rnn.pack_sequence([x[: 3 + int(x[0] > 0), None] for x in rows], enforce_sorted=False)


def collated(make):
    return lambda: loader(collate_fn=lambda rows: make(*torch_data.default_collate(rows)))


def by_epoch():
    sampler = torch_data.DistributedSampler(Y, num_replicas=1, rank=0)
    return DataLoader(TensorDataset(X, Y), 6, sampler=sampler)


def weighted():
    own = torch.Generator().manual_seed(3)
    sampler = torch_data.WeightedRandomSampler(Y + 1.0, 22, generator=own)
    return DataLoader(TensorDataset(X, Y), 6, sampler=sampler)


def next_token(model, batch):
    """Time comes first, and 0 is padding."""
    (ids,) = batch
    return F.cross_entropy(model(ids[:-1]).flatten(0, 1), ids[1:].flatten(), ignore_index=0)


def padded():
    ids = TOKENS * (torch.arange(5) < 2 + TOKENS[:, :1] % 4)
    return loader(ids, collate_fn=lambda rows: (torch.stack([row for (row,) in rows], 1),))


ZOO = {
    "convolutions": Case(convolutional),
    "attention": Case(attention, data=tokens, inputs=TOKENS),
    "quantization-aware": Case(quantization_aware),
    "spectral and weight norm": Case(normed),
    "lazy modules": Case(lazy),
    "a buffer that starts as None": Case(Centred),
    "a codebook that follows its inputs": Case(Codebook),
    "an embedding with max_norm": Case(lambda: embedding(max_norm=1), data=tokens, inputs=TOKENS),
    "a sparse embedding": Case(
        lambda: embedding(sparse=True),
        lambda model: optim.SGD(model.parameters(), 0.1),
        tokens,
        inputs=TOKENS,
    ),
    "a sparse buffer": Case(OnGraph),
    "activation checkpoints": Case(lambda: Checkpointed(nn.Dropout(), nn.Linear(8, 3))),
    "TorchScript": Case(lambda: torch.jit.script(network())),
    "a model's own loss": labelled(Labelled),
    "DataParallel": labelled(lambda: nn.DataParallel(Labelled().cpu())),
    "torch.compile": labelled(lambda: torch.compile(Labelled(), backend="eager")),
    "LoRA": labelled(lora),
    "gradients in the loss": own_forward(with_slope),
    "groups with their own rates": Case(optimizer=groups),
    "fused AdamW": Case(optimizer=lambda model: optim.AdamW(model.parameters(), fused=True)),
    "a rate in a tensor": Case(optimizer=lambda model: adam(model, torch.tensor(0.01))),
    "Lookahead": Case(optimizer=lambda model: Lookahead(adam(model))),
    "schedule-free": Case(optimizer=schedule_free),
    "a schedule-free wrapper": Case(optimizer=schedule_free_wrapper),
    "augmentation": Case(data=lambda: DataLoader(Augmented(), 6, shuffle=True)),
    "a stream": Case(data=lambda: DataLoader(Stream(), 6)),
    "polars": Case(data=lambda: DataLoader(FromPolars(), 6, shuffle=True)),
    "a sampler with set_epoch": Case(data=by_epoch),
    "a sampler with a generator": Case(data=weighted),
    "packed sequences": Case(Packed, data=collated(lambda x, y: (packed(x), y)), inputs=packed(X)),
    "dataclass batches": own_forward(
        lambda model, rows: F.cross_entropy(model(rows.x), rows.y),
        data=collated(Rows),
        count=lambda rows: len(rows.y),
    ),
    "tied weights, time first, with padding": own_forward(
        next_token,
        model=Tied,
        data=padded,
        count=lambda batch: int(batch[0][1:].count_nonzero()),
        inputs=TOKENS.T,
    ),
}
# Slow to import, or close to what other tests hold.
SLOW = {
    *("torch.compile", "LoRA", "convolutions", "attention", "spectral and weight norm"),
    *("activation checkpoints", "a model's own loss", "groups with their own rates"),
    *("fused AdamW", "augmentation", "a stream", "a sampler with a generator"),
}
if not hasattr(torch.jit, "script"):
    del ZOO["TorchScript"]
