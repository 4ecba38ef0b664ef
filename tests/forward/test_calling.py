"""Wrappers, structured inputs, and errors that need a cure."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, loader, trainer
from tests.zoo.cases import Labelled, Packed, packed

X, Y = blobs(20)


class Passing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class Pair(nn.Linear):
    def forward(self, a, b):
        return super().forward(a + b)


@pytest.mark.parametrize("wrap", [Passing, lambda model: Passing(Passing(model))])
@pytest.mark.parametrize(
    ("make", "data", "loss"),
    [
        (Labelled, {"x": X, "labels": Y}, None),
        (lambda: Pair(8, 3), ((X, X), Y), nn.CrossEntropyLoss()),
    ],
)
def test_a_wrapped_model_is_called_as_the_bare_one(wrap, make, data, loss):
    def trained(wrap):
        torch.manual_seed(0)
        model = make()
        tw.Trainer(wrap(model), adam(model), loss).fit(data, epochs=1, seed=0)
        return model

    assert_same_weights(trained(wrap), trained(lambda model: model))


def test_predict_takes_a_packed_sequence_beside_other_inputs():
    class Scaled(Packed):
        def forward(self, sequences, scale):
            return super().forward(sequences) * scale

    model, inputs = Scaled(), (packed(X), X[:, :1])
    run = tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit([(inputs, Y)], epochs=1)
    assert torch.equal(run.predict(inputs), model(*inputs))


def test_predict_takes_an_object_and_gives_a_packed_sequence_back():
    @dataclass
    class Inputs:
        x: torch.Tensor

    class Model(nn.Linear):
        def forward(self, inputs):
            return packed(super().forward(inputs.x))

    model = Model(8, 4)
    steered = tw.Trainer(model, adam(model), forward=lambda m, b: m(b).data.mean())
    output = steered.fit([Inputs(X)], epochs=1).predict(Inputs(X))
    assert torch.equal(output.data, model(Inputs(X)).data)


class Records:
    """As a Hugging Face dataset without a format."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return {"x": self.rows[row], "label": int(Y[row])}


def test_a_column_of_lists_becomes_a_tensor():
    run = trainer().fit(Records(X.tolist()), epochs=1, seed=0)
    assert_same_weights(run.model, trainer().fit((X, Y), epochs=1, seed=0).model)


def test_lists_of_different_lengths_are_refused_with_the_cure():
    with pytest.raises(ValueError, match="collate_fn"):
        trainer().fit(Records([[1.0] * 8, [1.0]]), epochs=1)


def test_gradients_in_validation_name_enable_grad():
    def forward(model, batch):
        x = batch[0].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    with pytest.raises(RuntimeError, match=r"torch\.enable_grad\(\)"):
        trainer(forward=forward).fit((X, Y), (X, Y), epochs=1)


def test_one_sample_left_over_names_the_cure():
    with pytest.raises(ValueError, match=r"drop_last.*batch_size"):
        trainer().fit(loader(33, 32), epochs=1)


def test_a_sparse_buffer_has_its_true_size():
    model = nn.Linear(8, 3)
    diagonal = torch.arange(10_000).expand(2, -1)
    edges = torch.sparse_coo_tensor(diagonal, torch.ones(10_000), check_invariants=True)
    model.register_buffer("edges", edges)
    steered = tw.Trainer(model, adam(model), nn.CrossEntropyLoss())
    run = steered.fit((X, Y), (X, Y), epochs=1, snapshots=tw.Snapshots(megabytes=1))
    run.rewind(0)
    assert run.progress.step == 0


def test_sparse_gradients_are_clipped_as_dense_ones():
    def trained(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(nn.EmbeddingBag(5, 4, sparse=sparse), nn.Linear(4, 3))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        steered = tw.Trainer(model, optimizer, F.cross_entropy, clip_norm=0.01, accumulate=2)
        run = steered.fit((X.long() % 5, Y), epochs=2, batch_size=8, seed=0)
        return model.state_dict(), run.history["train/grad_norm"].values.copy()

    torch.testing.assert_close(trained(True), trained(False), rtol=1e-5, atol=1e-6)


def test_auto_is_the_cpu_where_torch_raises_for_want_of_an_accelerator(monkeypatch):
    def as_in_torch_2_6():
        raise RuntimeError("Cannot access accelerator device when none is available.")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", as_in_torch_2_6)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    steered = trainer(device="auto")
    monkeypatch.undo()
    assert steered.fit((X, Y), epochs=1, show=False).model[0].weight.is_cpu
