"""The lessons in JupyterLab with the kernel on one CPU, and what the views cost. Linux only.

``python -m benchmarks.lessons [number ...] [views]`` runs those named, or all.
"""

import os
import shutil
import sys
import tempfile
import time

import psutil
from playwright.sync_api import Browser, sync_playwright

from harness.jupyter import REPO, Notebook, Server, launch_chromium

from .pairing import report, spread

TALL = (1300, 7000)  # every dashboard is in sight, so every one is drawn
LONGEST_MS = 600_000
PEAK_BYTES = "__import__('resource').getrusage(0).ru_maxrss * 1024"
FIRST_CURVE = """() => [...document.querySelectorAll(".tw-card-head .tw-value")]
    .slice(0, 1).some((value) => /\\d/.test(value.textContent))"""
RUN_ALL = """() => {
    window.jupyterapp.commands.execute("notebook:run-all-cells").then(() => (window.done = true));
}"""
FRAMES_A_SECOND = """async (seconds) => {
    let frames = 0;
    const observer = new MutationObserver(() => frames++);
    const changes = {characterData: true, childList: true, subtree: true};
    observer.observe(document.querySelector(".tw-view-step"), changes);
    await new Promise((done) => setTimeout(done, seconds * 1000));
    observer.disconnect();
    return frames / seconds;
}"""
SETUP = """
import time, torch, trainwidget as tw
from sklearn.datasets import make_moons
from torch import nn
from trainwidget.features.viewer import Viewer
from trainwidget.views import *

spent = 0.0

def timed(hook):
    def call(*arguments):
        global spent
        began = time.perf_counter()
        hook(*arguments)
        spent += time.perf_counter() - began
    return call

Viewer.on_boundary, Viewer.on_step_end = timed(Viewer.on_boundary), timed(Viewer.on_step_end)

def weights(axes, model):
    axes.hist(model[2].weight.flatten(), 30)

def start(views):
    model = nn.Sequential(
        nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    )
    trainer = tw.Trainer(model, torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss())
    train, valid = (make_moons(count, noise=0.3, random_state=0) for count in (1000, 500))
    return trainer.start(train, valid, epochs=1_000_000, views=views)
"""
VIEWS = {
    "boundary alone": "[Boundary()]",
    "with four more, one in matplotlib": "[Boundary(), Confusion(), Worst(), Layers(), weights]",
}


def _pin_kernel(notebook: Notebook) -> None:
    cpu = max(os.sched_getaffinity(0))
    for thread in psutil.Process(notebook.value("__import__('os').getpid()")).threads():
        os.sched_setaffinity(thread.id, {cpu})


def _lesson(browser: Browser, server: Server, number: str) -> None:
    (path,) = (REPO / "notebooks").glob(f"{int(number):02}-*.ipynb")
    shutil.copy(path, server.root)
    with Notebook(browser, server, name=path.name, size=TALL) as notebook:
        _pin_kernel(notebook)
        page, began = notebook.page, time.perf_counter()
        page.evaluate(RUN_ALL)
        page.wait_for_function(FIRST_CURVE, polling=100)
        first = time.perf_counter() - began
        page.wait_for_function("window.done", polling=200, timeout=LONGEST_MS)
        total = time.perf_counter() - began
        assert not page.locator(".tw-view-error").count(), f"A view failed in {path.name}."
        outputs = [each for cell in notebook.save().cells for each in cell.get("outputs", ())]
        assert not [each for each in outputs if each.output_type == "error"], path.name
        figures = {
            "from Run All to the first curve": f"{first:.1f} s",
            "to the end": f"{total:.0f} s",
            "the kernel's peak memory": f"{notebook.value(PEAK_BYTES) / 2**20:.0f} MB",
        }
        report(path.name, figures)


def _views(browser: Browser, server: Server) -> None:
    with Notebook(browser, server, [""], size=(1300, 1400)) as notebook:
        _pin_kernel(notebook)
        notebook.execute(SETUP)
        for name, views in VIEWS.items():
            notebook.run(0, f"run = start({views})")
            notebook.page.locator(".tw-view[data-kind=boundary]").wait_for()
            now = "[spent, time.perf_counter()]"
            spent, began = notebook.value(now)
            rates = [notebook.page.evaluate(FRAMES_A_SECOND, 3) for _ in range(7)]
            later, ended = notebook.value(now)
            notebook.execute("run.stop()")
            figures = {
                "the boundary's frames a second, as painted": spread(rates, digits=1),
                "the views' share of the time": f"{(later - spent) / (ended - began):.1%}",
            }
            report(f"Views of a 2-32-32-2 network at full speed: {name}", figures)


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        sync_playwright() as playwright,
        Server(folder) as server,
    ):
        browser = launch_chromium(playwright)
        for name in sys.argv[1:] or [*"123456789", "10", "11", "views"]:
            if name == "views":
                _views(browser, server)
            else:
                _lesson(browser, server, name)


if __name__ == "__main__":
    main()
