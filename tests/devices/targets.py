"""What watching may cost a device, in each loop and under each setting.

It needs a process with TRAINWIDGET_TEST_DEVICE set to the stand-in or to "cuda". Each test prints
its figures, and records them for ``make test-gpu``.
"""

import gc
import warnings
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

from harness import accelerator
from tests.contract import loops, settings
from tests.contract.settings import DEVICE, SETTINGS
from tests.fixtures import quiet_and_strict  # noqa: F401
from tests.support import blobs
from trainwidget.core.run import record_of

KINDS = [loops.Trainer, loops.Epochs, loops.Lightning, loops.HuggingFace]
STEP_SECONDS, CLASSES = 0.0401, 200_000
FIRST_WAITS = 20  # for the first snapshot, the first steps' checks and the end

pytestmark = [
    pytest.mark.parametrize("kind", KINDS),
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory"),
]
gc.freeze()


@pytest.fixture(autouse=True, params=[name for name in SETTINGS if name != "noise"])
def setting(request, monkeypatch):
    """Each has the stand-in's noise, as a GPU has its own."""
    for module in (loops, settings):
        monkeypatch.setattr(module, "SETTING", SETTINGS[request.param])
    noise = accelerator.with_noise() if DEVICE == accelerator.NAME else nullcontext()
    with noise, SETTINGS[request.param].applied():
        yield


@pytest.fixture
def note(record_property):
    def write(**figures):
        print(figures)
        for item in figures.items():
            record_property(*item)

    return write


def peak_memory(work):
    """In MB, above what was in use before."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    before = accelerator.memory.peak = accelerator.memory.used
    work()
    return (accelerator.memory.peak - before) / 2**20


@contextmanager
def counted_waits():
    """By the file that asked. It is filled in at the end of the block."""
    found = Counter()
    if DEVICE != "cuda":
        accelerator.waits.clear()
        yield found
        found.update(accelerator.waits)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found.update(each.filename for each in caught if "synchronizing" in str(each.message))


def compiled():
    """How many graphs and graph breaks there have been since the last call."""
    found = len(settings.graphs), sum(counters["graph_break"].values())
    settings.graphs.clear(), counters.clear(), torch.compiler.reset()
    return found


class WideNet(loops.Net):
    """As in a language model, three steps' scores are over 32 MB, and so is one snapshot."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, CLASSES)
        self.unused = nn.Parameter(torch.zeros(9 * 2**20))

    def forward(self, x, labels=None):
        scores = self.head(super().forward(x))
        return scores if labels is None else {"loss": loops.cross_entropy(scores, labels)}


def test_memory_graphs_and_exactness(kind, monkeypatch, note):
    monkeypatch.setattr(loops, "Net", WideNet)
    monkeypatch.setattr(loops, "EPOCHS", 1)
    runs, _ = [], compiled()
    unwatched, graphs = peak_memory(kind().plain), compiled()
    loop = kind()
    more = peak_memory(lambda: runs.append(loop.start().wait())) - unwatched
    watched_graphs = len(settings.graphs), sum(counters["graph_break"].values())
    (run,) = runs
    run.rewind(2), run.resume(), run.wait()
    more_graphs, inexact = sum(watched_graphs) - sum(graphs), record_of(run).inexact
    note(megabytes=round(more, 1), more_graphs=more_graphs, not_exact=int(bool(inexact)))
    assert more <= 32 and watched_graphs == graphs
    assert bool(graphs[0]) == isinstance(settings.SETTING, settings.Compiled)
    assert (run.state, inexact) == ("finished", "")


def added_waits(kind, epochs, steps_an_epoch, monkeypatch):
    """From the start to the end, with validation. Also the seconds, by a clock of 40 ms a step."""
    steps = []
    monkeypatch.setattr("trainwidget.core.timing.perf_counter", lambda: STEP_SECONDS * len(steps))
    monkeypatch.setattr(loops, "EPOCHS", epochs)
    monkeypatch.setattr(loops, "blobs", lambda count: blobs(count // 6 * steps_an_epoch))
    loop = kind()
    with counted_waits() as unwatched:
        loop.plain()
    (loop := kind()).optimizer.register_step_post_hook(lambda *_: steps.append(None))
    loop.tables = [torch.ones(10_000, device=DEVICE) for _ in range(20)]  # we look for changes
    with counted_waits() as watched:
        loop.start().wait()
    print(watched - unwatched)
    return watched.total() - unwatched.total(), STEP_SECONDS * len(steps)


def test_waits_in_the_first_second(kind, monkeypatch, note):
    added, seconds = added_waits(kind, 1, 25, monkeypatch)
    note(first_waits=added)
    assert added <= 5 * seconds + FIRST_WAITS


@pytest.mark.parametrize("setting", ["plain"], indirect=True)
def test_waits_in_half_a_minute(kind, monkeypatch, note):
    added, seconds = added_waits(kind, 3, 250, monkeypatch)
    note(waits_a_second=round(added / seconds, 1))
    assert added <= 5 * seconds
