"""What recording the first steps keeps, and that a compiler does not notice it."""

import gc
import queue
import threading
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from tests.contract.loops import Unwatched
from tests.support import adam, blobs, loader, network
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send

X, Y = blobs(96)


def train(model, loss, data, watch=tw.watch, epochs=1):
    optimizer = adam(model)
    with watch(optimizer, model=model) as run:
        for _ in run.epochs(epochs):
            for batch in run.batches(data):
                optimizer.zero_grad()
                (value := loss(*batch)).backward()
                optimizer.step()
                run.log(loss=value)
    return run


def live_tensors(shape):
    gc.collect()
    found = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return [each for each in found if each.shape == shape and not each.is_meta]


@pytest.mark.parametrize("ours", [True, False])
def test_no_logits_are_kept(ours):
    model = nn.Sequential(nn.Linear(8, 7), nn.Linear(7, 1013))
    data = DataLoader(TensorDataset(X, Y), 12)
    if ours:
        run = tw.Trainer(model, adam(model), cross_entropy).fit(data, epochs=1)
    else:
        run = train(model, lambda x, y: cross_entropy(model(x), y), data)
    assert not live_tensors((12, 1013))
    assert "double_softmax" in run.diagnose().checked


@pytest.mark.parametrize("columns", [2**17 + 1, pytest.param(2**20 + 1, marks=pytest.mark.slow)])
def test_at_most_32_megabytes_are_kept_and_larger_batches_are_read_again(columns):
    model = nn.Sequential(nn.AdaptiveAvgPool1d(2), nn.Linear(2, 3))
    data = DataLoader(TensorDataset(X[:80, :1].expand(-1, columns), Y[:80]), 8)
    run = train(model, lambda x, y: cross_entropy(model(x), y), data)
    assert sum(each.nbytes for each in live_tensors((8, columns))) <= 32e6
    assert "dead_units" in run.diagnose().checked


def test_a_loops_own_logits_are_not_taken_for_its_data():
    model = nn.Linear(8, 1019)
    optimizer = adam(model)

    def loop():
        with tw.watch(optimizer, model=model) as run:
            for _ in run.steps(4):
                optimizer.zero_grad()
                (loss := cross_entropy(logits := model(X), Y)).backward()
                optimizer.step()
                run.log(loss=loss, top=logits.max())
                run.diagnose()
        return run

    run = loop()
    assert run.state == "finished" and not live_tensors((96, 1019))


def test_tensors_inside_other_objects_are_followed():
    @dataclass(frozen=True)
    class Rows:
        values: torch.Tensor

    class Head(nn.Linear):
        def forward(self, rows):
            return super().forward(rows.values)

    model = nn.ModuleList([nn.Linear(2, 4), nn.GRU(4, 8), Head(8, 3)])

    def loss(x, y):
        packed = pack_padded_sequence(model[0](x.view(-1, 4, 2)), [4] * len(x), batch_first=True)
        return cross_entropy(model[2](Rows(model[1](packed)[1][0])), y)

    report = train(model, loss, loader(), epochs=2).diagnose()
    assert not report and {"no_gradient", "rate_too_high"} <= set(report.checked)


def test_a_loss_that_calls_no_module_is_recorded():
    torch.compiler.reset()
    model = nn.Linear(8, 3)
    run = train(model, lambda x, y: cross_entropy(x @ model.weight.T + model.bias, y), loader())
    assert "rate_too_high" in run.diagnose().checked


@pytest.mark.parametrize("ending", ["finish", "pause", "error"])
def test_in_trial_is_true_for_the_whole_of_try_out(ending, recwarn):
    model, seen = network(), queue.SimpleQueue()  # which no rewind takes back
    optimizer = adam(model)

    def loop(run):
        for _ in run.steps(12):
            seen.put(record_of(run).in_trial)
            optimizer.zero_grad()
            (loss := cross_entropy(model(X), Y)).backward()
            optimizer.step()
            run.log(loss=loss)
            if seen.qsize() == 6 and ending == "error":
                raise KeyError
            if seen.qsize() == 6 and ending == "pause":
                send(run, command("pause", "user"))

    run = tw.watch(optimizer, model=model, paused=True).start(loop)
    run.advance(2)
    with suppress(tw.CommandError):
        run.try_out("lr", [1e-3, 1e-2], steps=3)
    assert [seen.get() for _ in range(6)] == [False] * 2 + [True] * 4 and not record_of(
        run
    ).in_trial


class Graphs(list):
    """A backend that counts."""

    def __call__(self, graph, inputs):
        self.append(len(graph.graph.nodes))
        return graph


def unwatched(*_, **__):
    return nullcontext(Unwatched())


def whole_model(model, compile):
    compiled = compile(model)
    return lambda x, y: cross_entropy(compiled(x), y)


def whole_loss(model, compile):
    return compile(lambda x, y: cross_entropy(model(x), y))


def in_place(model, compile):
    model.forward = compile(model.forward)
    return lambda x, y: cross_entropy(model(x), y)


def in_another_thread(model, compile):
    other, calls = compile(Block()), []

    def loss(x, y):
        if len(calls) == 2:
            (cell := threading.Thread(target=lambda: calls.append(other(x)))).start()
            cell.join()
            assert len(calls) == 3
        calls.append(None)
        return cross_entropy(model(x), y)

    return loss


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        return self.layers(x)


@pytest.mark.parametrize("make", [whole_model, whole_loss, in_place, in_another_thread])
def test_the_same_graphs_are_compiled_as_unwatched(make):
    def graphs(watch):
        torch.compiler.reset()
        compile = partial(torch.compile, backend=(found := Graphs()).__call__, fullgraph=True)
        for _ in range(2):  # the second time, it finds the first's code
            model = Block()
            train(model, make(model, compile), DataLoader(TensorDataset(X, Y), 16), watch)
        return found

    assert graphs(tw.watch) == graphs(unwatched) != []


def test_a_compiled_forward_of_trainer_is_one_graph_and_is_diagnosed():
    torch.compiler.reset()
    found = Graphs()

    @torch.compile(backend=found.__call__, fullgraph=True)
    def forward(model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    for _ in range(2):
        made = tw.Trainer(model := Block(), adam(model), forward=forward)
        assert "dead_units" in made.fit((X, Y), epochs=2, batch_size=16).diagnose().checked
    assert len(found) == 1
