"""Validation, predict, evaluate and views put back whatever a forward pass changes."""

import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import adam, assert_same_weights, batches, blobs, wait_until, weights


class Restless(nn.Linear):
    """``move(self, x)`` changes something in either mode, and gives what is added to x."""

    def __init__(self, move):
        torch.manual_seed(0)
        super().__init__(8, 3)
        self.move, self.calls, self.seen, self.nested = move, 0, [], {"sum": [torch.zeros(8)]}
        self.plain, self.array = torch.zeros(8), np.zeros(1, np.float32)
        self.own = torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0)
        self.register_buffer("kept", torch.zeros(1))
        self.register_buffer("unsaved", torch.zeros(8), persistent=False)

    def forward(self, x):
        with torch.no_grad():
            x = x + self.move(self, x)
        return super().forward(x)


def assign(owner, name, value):
    setattr(owner, name, value)
    return 0


MOVES = {
    "a buffer": lambda m, x: m.unsaved.lerp_(x.mean(0), 0.5),
    "a replaced buffer": lambda m, x: m.kept + assign(m, "kept", x.mean()[None]),
    "a resized buffer": lambda m, x: len(m.kept.resize_(len(m.kept) + 1).fill_(1)) / 9,
    "a counter": lambda m, x: m.calls / 9 + assign(m, "calls", m.calls + 1),
    "a new attribute": lambda m, x: getattr(m, "state", 0) + assign(m, "state", x.mean()),
    "a list": lambda m, x: m.seen.append(1) or len(m.seen) / 9,
    "a plain tensor": lambda m, x: m.plain.add_(0.1),
    "a nested tensor": lambda m, x: m.nested["sum"][0].add_(0.1),
    "an array": lambda m, x: np.add(m.array, 0.1, out=m.array).item(),
    "a weight": lambda m, x: 0 * m.weight.mul_(0.9).sum(),
    "a weight's data": lambda m, x: assign(m.weight, "data", m.weight * 0.9),
    "generators": lambda m, x: (
        torch.rand(8, generator=m.own[0]) + sum(g.random() for g in m.own[1:])
    ),
}


def trainer(move, loss=None):
    model = Restless(move)
    return tw.Trainer(model, adam(model), loss or nn.CrossEntropyLoss())


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_looking_leaves_no_trace(move, attended):
    expected = trainer(move).fit(batches(48), epochs=2).model
    views = [tw.views.Confusion()]
    run = trainer(move).start(batches(48), batches(32), epochs=2, views=views, paused=True)
    run.predict(blobs()[0]), run.advance(2), run.predict(blobs()[0]), run.evaluate(blobs())
    run.resume()
    assert_same_weights(run.wait().model, expected)


def test_a_loss_with_a_state_is_put_back_too():
    class Centring(nn.Module):
        centre = 0

        def forward(self, output, target):
            self.centre = 0.5 * self.centre + output.detach().mean(0)
            return nn.functional.cross_entropy(output - self.centre, target)

    runs = [
        trainer(lambda m, x: 0, Centring()).fit(batches(), valid, epochs=2)
        for valid in (None, batches(32))
    ]
    assert_same_weights(runs[0].model, runs[1].model)


def test_a_predict_that_fails_leaves_no_trace():
    run = trainer(MOVES["a weight"]).fit(batches(), epochs=1)
    before = weights(run.model)
    with pytest.raises(RuntimeError):
        run.predict(torch.zeros(2, 5))
    assert_same_weights(run.model, before)
    assert run.model.training and torch.is_grad_enabled()


def test_weights_that_are_too_large_to_copy_are_named(monkeypatch):
    monkeypatch.setattr("trainwidget.torchutil.isolation._MOST_BYTES", 0)
    run = trainer(MOVES["a weight"]).fit(batches(), epochs=1)
    with pytest.warns(RuntimeWarning, match="writes into its own weights"):
        run.predict(blobs()[0])


def test_a_pause_within_validation_hands_over_the_training_model_and_keeps_edits():
    inside, asked = threading.Event(), threading.Event()

    x, y = batches(16)[0]

    class Slow:
        def __iter__(self):
            yield x, y
            inside.set()
            while not asked.is_set():  # nothing in these counts
                yield x, torch.full((16,), -100)

    run = trainer(MOVES["a counter"]).start(batches(48), Slow(), epochs=1)
    assert inside.wait(60)
    run.pause(), asked.set()
    with run.hold():
        assert run.model.calls == 3 and run.model.training
        run.model.bias.data.fill_(7)
    run.resume()
    wait_until(lambda: run.state == "finished")
    assert run.model.calls == 3 and run.model.bias.tolist() == [7, 7, 7]


def test_a_watched_loops_predict_leaves_no_trace():
    model = Restless(MOVES["a counter"])
    with tw.watch(optimizer := adam(model), model=model) as run:
        optimizer.step()
        run.predict(blobs()[0])
    assert model.calls == 0
