"""What the diagnosis costs a run that never asks, and a large model that does."""

import threading
import time
from contextlib import ExitStack, contextmanager
from unittest import mock

import psutil
import torch

import trainwidget as tw
from trainwidget.features import launch
from trainwidget.loop.plugin import Plugin

from ..pairing import report, spread
from .faults import setting
from .jobs import job
from .loops import LOOPS


def never_asking(rounds=12):
    """In processor time, so that other work on the machine counts for less."""

    def seconds(loop, *, records):
        with ExitStack() as stack:
            for name in () if records else ("StepRecorder", "Diagnosis"):
                stack.enter_context(mock.patch.object(launch, name, lambda *_, **__: Plugin()))
            planned, began = setting(epochs=45)(job("mlp")), time.process_time()
            run = LOOPS[loop](planned)
            run.resume()
            run.wait()
        return time.process_time() - began

    figures = {}
    for loop in ("Trainer", "run.batches"):
        seconds(loop, records=True)
        turns = ([bool(turn % 2), not turn % 2] for turn in range(rounds))
        pairs = [{each: seconds(loop, records=each) for each in turn} for turn in turns]
        figures[loop] = spread([each[True] / each[False] for each in pairs], "×", 3)
    report("2,025 steps of a small MLP, against the same without the diagnosis", figures)


@contextmanager
def _peak():
    sizes, done = [], threading.Event()

    def sample():
        while not done.wait(0.01):
            sizes.append(psutil.Process().memory_info().rss / 2**20)

    (thread := threading.Thread(target=sample)).start()
    yield sizes
    done.set()
    thread.join()


def distilbert():
    """Of the published size, with random weights and tokens: only time and memory count here."""
    import transformers

    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())
    data = {"input_ids": torch.randint(30_000, (400, 64)), "labels": torch.arange(400) % 2}
    trainer = tw.Trainer(model, torch.optim.AdamW(model.parameters(), 2e-5))
    with _peak() as training:
        run = trainer.start(data, epochs=3, batch_size=8, paused=True, show=False)
        run.advance(6)
    with _peak() as diagnosing:
        began = time.perf_counter()
        found = run.diagnose()
        seconds = time.perf_counter() - began
    run.stop()
    snapshot = 3 * sum(each.nbytes for each in model.parameters()) / 2**20
    figures = {
        "diagnose()": f"{seconds:.1f} s, where a step takes {run.times.batch:.1f} s",
        "peak memory in training": f"{max(training):,.0f} MB",
        "and in diagnose()": f"{max(diagnosing) - max(training):+,.0f} MB",
        "one snapshot": f"{snapshot:,.0f} MB",
        "findings": f"{[each.kind for each in found]}",
        "skipped": ", ".join(found.skipped),
    }
    report("DistilBERT with AdamW, 8 texts of 64 tokens", figures)
