"""The memory watch finds graphs that a model keeps alive."""

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import adam, batches, kinds, trainer, wait_until


class Leaky(nn.Linear):
    """Each call adds ``nodes`` to the graph that it holds, or with ``steady`` replaces them."""

    def __init__(self, nodes, steady=False):
        super().__init__(8, 3)
        self.nodes, self.steady, self.kept = nodes, steady, []

    def forward(self, x):
        held = output = super().forward(x)
        for _ in range(self.nodes):
            held = held.neg()
        self.kept = [held] if self.steady else [*self.kept, held]
        return output


def start(model, steps, **watch):
    steered = tw.Trainer(nn.Sequential(model), adam(model), nn.CrossEntropyLoss())
    phases = [tw.Phase("a", steps=steps)]
    return steered.start(batches(), phases=phases, memory=tw.MemoryWatch(**watch))


def test_a_leak_warns_once_by_name_and_pauses_at_fifty_thousand_nodes():
    with pytest.warns(RuntimeWarning, match=r"held by model\.0\.kept") as caught:
        run = start(Leaky(1000), 60)
        wait_until(lambda: run.state != "running")
    assert (len(caught), run.state, kinds(run)) == (1, "paused", ["alarm"])
    assert 50_000 <= run.memory.nodes.last < 52_000
    with pytest.raises(RuntimeError, match=r"kept.*detach"):
        run.wait()
    run.resume()
    assert run.wait().state == "finished"


def test_a_slow_leak_is_noticed_long_before_the_limit():
    with pytest.warns(RuntimeWarning, match="keeps growing"):
        run = start(Leaky(5), 150).wait()
    assert run.memory.nodes.peak < 2000


def test_detach_cuts_the_held_graphs_and_changes_no_weight():
    def fit(**watch):
        torch.manual_seed(0)
        return start(Leaky(50), 60, warn=False, **watch).wait()

    cut, whole = fit(limit=500, on_limit="detach"), fit(limit=None)
    assert cut.memory.nodes.peak < 700 < whole.memory.nodes.peak
    assert torch.equal(cut.model[0].weight, whole.model[0].weight)


def test_a_large_but_steady_graph_only_warns():
    with pytest.warns(RuntimeWarning, match="nodes") as caught:
        run = start(Leaky(300, steady=True), 40, warn_at=100, limit=200).wait()
    assert (len(caught), run.state) == (1, "finished")


def test_the_counters_report_total_peak_and_mean_and_can_be_reset():
    run = trainer().fit(batches(), epochs=2)
    nodes = run.memory.nodes
    assert nodes.samples > 1 and nodes.total == nodes.peak * nodes.samples
    assert nodes.mean == nodes.peak > 5 and run.memory.bytes.peak > 2**20
    run.reset_memory_counters()
    assert (run.state, run.memory.nodes.samples, run.memory.bytes.peak) == ("finished", 0, 0)
