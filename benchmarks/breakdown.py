"""Where a live run's time goes: one suspect at a time, on the MLP with a dataset of one's own."""

import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
from playwright.sync_api import sync_playwright

from harness.jupyter import Notebook, Server, launch_chromium

from . import cases
from .pairing import compare, report, report_ratios, spread, timed

EPOCHS, ROUNDS = 100, 3
SETUP = f"""
from benchmarks import cases
from benchmarks.pairing import timed
from concurrent.futures import ThreadPoolExecutor
import gc, importlib, threading, time, trainwidget as tw
from trainwidget.core.run import record_of

case = cases.Case(cases.mlp, {EPOCHS})
plain = lambda: cases.plain(case)
ours = lambda **options: cases.ours(case, cases.row_loaders, **options)

def uncollected(work):
    gc.disable(), work(), gc.enable()

def clocks():
    read = lambda thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return {{thread: read(thread) for thread in threading.enumerate()}}

def shares(work):
    gc.collect()
    before, began = clocks(), time.perf_counter()
    work()
    seconds = time.perf_counter() - began
    return {{t.name: 100 * (now - before.get(t, 0)) / seconds for t, now in clocks().items()}}
"""
# It sends as many frames as a run at full speed, and takes next to no time to train.
BESIDE = """
from benchmarks import cases
import torch, trainwidget as tw
trainer = tw.Trainer(*cases.CASES["MLP"].start(), torch.nn.CrossEntropyLoss())
run = trainer.start(*cases.digits(), epochs=10_000, paused=True, show=tw.Display(speed_limit=12))
"""
HIDE = "(on) => { document.querySelector('.jp-Notebook').style.display = on ? 'none' : ''; }"


def _contenders(notebook: Notebook, beside: Notebook) -> dict[str, Callable[[], float]]:
    def seconds(call: str, *, in_cell: bool = True) -> float:
        code = f"seconds = timed(lambda: {call})()"
        notebook.run(1, code) if in_cell else notebook.execute(code)
        return notebook.value("seconds")

    def hidden() -> float:
        notebook.page.evaluate(HIDE, True)
        taken = seconds("ours()")
        notebook.page.evaluate(HIDE, False)
        return taken

    def beside_a_dashboard() -> float:
        beside.execute("run.resume()")
        taken = seconds("plain()")
        beside.execute("run.pause()")
        return taken

    return {
        "baseline": partial(seconds, "plain()"),
        "The plain loop in a script": timed(partial(cases.plain, cases.Case(cases.mlp, EPOCHS))),
        "The plain loop on another thread": partial(
            seconds, "ThreadPoolExecutor().submit(plain).result()"
        ),
        "The plain loop beside another kernel's dashboard": beside_a_dashboard,
        "show=False": partial(seconds, "ours(show=False)"),
        "show=False, without snapshots": partial(
            seconds, "ours(show=False, snapshots=tw.Snapshots(megabytes=0))"
        ),
        "show=False, without the garbage collector": partial(
            seconds, "uncollected(lambda: ours(show=False))"
        ),
        "A dashboard that no page draws": partial(seconds, "ours()", in_cell=False),
        "A hidden page": hidden,
        "A live page": partial(seconds, "ours()"),
    }


def _quarters(notebook: Notebook) -> None:
    """A cost that the page pays once, as it builds the widgets, falls in the first."""

    def epochs(call: str) -> np.ndarray:
        notebook.run(1, f"seconds = [row['seconds'] for row in {call}.history.epochs]")
        return np.reshape(notebook.value("seconds"), (4, -1)).sum(1)

    ratios = np.transpose([epochs("ours()") / epochs("ours(show=False)") for _ in range(5)])
    quarters = {f"Quarter {number}": each.tolist() for number, each in enumerate(ratios, 1)}
    report_ratios("The epochs of a live run, against show=False", quarters)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        sync_playwright() as playwright,
        Server(folder) as server,
        Notebook(browser := launch_chromium(playwright), server, [BESIDE]) as beside,
        Notebook(browser, server, [SETUP, ""]) as notebook,
    ):
        beside.run(0), notebook.run(0)
        notebook.execute("record = record_of(ours(show=False))")
        load = "importlib.import_module('trainwidget.figures')"
        calls = {"The import of matplotlib": load, "The first drawing": f"{load}.picture(record)"}
        calls["A later drawing"] = calls["The first drawing"]
        taken = {name: notebook.value(f"timed(lambda: {call})()") for name, call in calls.items()}
        report("The saved picture", {name: f"{each:.2f} s" for name, each in taken.items()})

        contenders = _contenders(notebook, beside)
        ratios = compare(contenders.pop("baseline"), contenders, ROUNDS)
        report_ratios("Against the plain loop on a kernel's main thread", ratios)

        runs = []
        for _ in range(ROUNDS):
            notebook.run(1, "found = shares(ours)")
            runs.append(notebook.value("found"))
        threads = {name: [run.get(name, 0.0) for run in runs] for name in runs[-1]}
        busy = {name: spread(each, "%", 1) for name, each in threads.items() if max(each) > 0.05}
        report("Each thread's share of a live run", busy)
        _quarters(notebook)


if __name__ == "__main__":
    main()
