"""Loops as people write them, with choices that are no faults."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import adam, blobs

X, Y = blobs(640)
TOKENS = (torch.arange(640)[:, None] * 7 + torch.arange(13) * (1 + Y[:, None])) % 29


def mlp(*sizes):
    return nn.Sequential(nn.Linear(*sizes[:2]), nn.ReLU(), nn.Linear(*sizes[1:]))


def variational():
    model = nn.ModuleList([mlp(8, 32, 8), mlp(4, 32, 8)])

    def loss(rows):
        mean, spread = model[0](X[rows]).chunk(2, 1)
        made = model[1](mean + torch.randn_like(mean) * (spread / 2).exp())
        return F.mse_loss(made, X[rows]) + 0.01 * (mean**2 + spread.exp() - spread).mean()

    return model, loss


def contrastive():
    model = mlp(8, 32, 8)

    def loss(rows):
        one, other = (F.normalize(model(X[rows] + 0.1 * torch.randn(32, 8))) for _ in range(2))
        return F.cross_entropy(one @ other.T / 0.1, torch.arange(32))

    return model, loss


def linear_probe():
    model = nn.ModuleList([nn.Linear(8, 32), nn.Linear(32, 3)])

    def loss(rows):
        with torch.no_grad():
            features = model[0](X[rows])
        return F.cross_entropy(model[1](features), Y[rows])

    return model, loss


def positions_first():
    model = nn.ModuleList([nn.Embedding(29, 16), nn.LSTM(16, 32), nn.Linear(32, 29)])

    def loss(rows):
        text = TOKENS[rows].T
        scores = model[2](model[1](model[0](text[:-1]))[0])
        return F.cross_entropy(scores.view(-1, 29), text[1:].reshape(-1))

    return model, loss


def causal_model():
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 13}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=29, **sizes))
    return model, lambda rows: model(input_ids=TOKENS[rows], labels=TOKENS[rows]).loss


def masked_model():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=30, intermediate_size=32, **sizes)
    )
    both = nn.ModuleList([model, nn.Linear(16, 29)])

    def loss(rows):
        hidden = torch.rand(32, 13) < 0.2
        scores = both[1](model(TOKENS[rows].masked_fill(hidden, 29)).last_hidden_state)
        return F.cross_entropy(scores.transpose(1, 2), TOKENS[rows].masked_fill(~hidden, -100))

    return both, loss


def mixup():
    model = mlp(8, 32, 3)

    def loss(rows):
        scores = model(0.7 * X[rows] + 0.3 * X[rows.roll(1)])
        return 0.7 * F.cross_entropy(scores, Y[rows]) + 0.3 * F.cross_entropy(
            scores, Y[rows.roll(1)]
        )

    return model, loss


def weighted():
    model = nn.ModuleList([mlp(8, 32, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))])
    return model, lambda rows: model[1](model[0](X[rows]), Y[rows])


def in_bfloat16():
    model = mlp(8, 32, 3)

    def loss(rows):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(X[rows]), Y[rows])

    return model, loss


def compiled():
    model = torch.compile(mlp(8, 32, 3), backend="eager")
    return model, lambda rows: F.cross_entropy(model(X[rows]), Y[rows])


def physics():
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def loss(rows):
        t = torch.rand(32, 1, requires_grad=True)
        (slope,) = torch.autograd.grad(model(t).sum(), t, create_graph=True)
        return (slope + model(t)).square().mean() + (model(torch.zeros(1, 1)) - 1).square().mean()

    return model, loss


def reports(model, loss):
    optimizer = adam(model, 5e-3)

    def loop(run):
        for _ in run.steps(80):
            optimizer.zero_grad()
            (value := loss(torch.randint(640, (32,)))).backward()
            optimizer.step()
            run.log(loss=value)

    run = tw.watch(optimizer, model=model, paused=True).start(loop)
    run.advance(70)
    yield run.diagnose()
    run.resume()
    yield run.wait(60).diagnose()


MAKERS = [variational, contrastive, linear_probe, positions_first, mixup, in_bfloat16, physics]
SLOW = [pytest.param(x, marks=pytest.mark.slow) for x in (causal_model, masked_model, compiled)]


@pytest.mark.parametrize("make", [*MAKERS, weighted, *SLOW])
def test_nothing_is_found_and_no_check_fails(make, attended):
    torch.manual_seed(0)
    for report in reports(*make()):
        assert list(report) == []
        assert [reason for reason in report.skipped.values() if "failed" in reason] == []
        assert "dead_units" in report.checked or make is compiled


@pytest.mark.parametrize("given", [1, 2])
def test_a_gan_is_no_fault_with_one_optimizer_given_or_both(given):
    torch.manual_seed(0)
    maker, judge = model = nn.ModuleList([mlp(4, 16, 8), mlp(8, 16, 1)])
    optimizers, ones = [adam(maker, 1e-3), adam(judge, 1e-3)], torch.ones(32, 1)
    error = F.binary_cross_entropy_with_logits
    with tw.watch(optimizers[:given], model=model) as run:
        for _ in run.steps(40):
            fake = maker(torch.randn(32, 4))
            optimizers[0].zero_grad()
            error(judge(fake), ones).backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            (loss := error(judge(X[:32]), ones) + error(judge(fake.detach()), 0 * ones)).backward()
            optimizers[1].step()
            run.log(loss=loss)
    report = run.diagnose()
    assert list(report) == []
    assert "gradients_not_cleared" in report.checked
    assert "Several optimizers" in report.skipped["rate_too_high"]
