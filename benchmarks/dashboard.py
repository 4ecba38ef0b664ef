"""With the dashboard live in JupyterLab in Chromium: time to train, latency, frames and load.

`python -m benchmarks.dashboard live` leaves out the times to train.
"""

import sys
import tempfile
import time
from collections.abc import Callable

import psutil
from playwright.sync_api import sync_playwright

from harness.jupyter import Notebook, Server, launch_chromium

from .pairing import compare, report, report_ratios, spread

SETUP = """
from benchmarks import cases
from benchmarks.pairing import timed
import threading, time, torch, trainwidget as tw

def sending_seconds():
    senders = [t for t in threading.enumerate() if t.name in ("trainwidget-frames", "IOPub")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(t.ident)) for t in senders)
"""
ENDLESS = """
trainer = tw.Trainer(*cases.CASES["MLP"].start(), torch.nn.CrossEntropyLoss())
run = trainer.{}(*cases.loaders(), epochs=100_000)
"""
# From the click until the first frame painted with the new state.
CLICK = """async ([label, state]) => {
    const button = [...document.querySelectorAll(".tw-dashboard button")]
        .find((each) => each.textContent.trim() === label);
    const began = performance.now();
    button.click();
    while (!document.querySelector(".tw-state").textContent.includes(state))
        await new Promise(requestAnimationFrame);
    return performance.now() - began;
}"""


def _in_cell(notebook: Notebook, call: str) -> Callable[[], float]:
    def seconds() -> float:
        notebook.run(1, f"seconds = timed(lambda: {call})()")
        return notebook.value("seconds")

    return seconds


def _training(notebook: Notebook) -> None:
    notebook.execute("from benchmarks import others")
    # Longer than in a script, as runs that people watch are: showing a dashboard has a fixed cost.
    for name, epochs in (("MLP", 100), ("CNN", 20)):
        notebook.execute(f"case = cases.Case(cases.CASES[{name!r}].make, {epochs})")
        calls = {
            "DataLoader": "cases.ours(case)",
            "DataLoader read row by row": "cases.ours(case, cases.row_loaders)",
            "(X, y)": "cases.ours(case, cases.digits)",
        }
        contenders = {f"trainwidget, {k}": _in_cell(notebook, call) for k, call in calls.items()}
        baseline = _in_cell(notebook, "cases.plain(case)")
        ratios = compare(baseline, contenders, rounds=5 if name == "MLP" else 3)
        if name == "MLP":
            ours = {"train_classifier, against its usual form": "cases.our_recipe(case)"}
            usual = _in_cell(notebook, "cases.usual_recipe(case)")
            ratios |= compare(usual, {k: _in_cell(notebook, call) for k, call in ours.items()}, 3)
        notebook.execute("case = cases.Case(case.make, 8)")
        rival = {"livelossplot": _in_cell(notebook, "others.with_livelossplot(case)")}
        report_ratios(f"{name}, live, against the plain loop", ratios | compare(baseline, rival, 3))


def _pause_latency(notebook: Notebook) -> str:
    page, latencies = notebook.page, []
    for turn in range(21):
        notebook.button("Pause").wait_for()
        page.wait_for_timeout(200 + 7 * turn)  # so as not to fall in step with the frames
        latencies.append(page.evaluate(CLICK, ["Pause", "Paused"]))
        notebook.button("Resume").wait_for()
        page.evaluate(CLICK, ["Resume", "Running"])
    return spread(latencies, " ms", 0)


class _Load:
    """Frames that reach the page, and the processor time of all the browser's processes."""

    def __init__(self, notebook: Notebook) -> None:
        self._page = notebook.page
        self._page.evaluate("""() => {
            const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
            window.frames_seen = 0;
            kernel.iopubMessage.connect((_, message) => {
                if (message.content.data?.content?.curves) window.frames_seen += 1;
            });
        }""")

    def _sample(self) -> tuple[float, float, int]:
        browser = [p for p in psutil.Process().children(recursive=True) if "chrom" in p.name()]
        busy = sum(sum(process.cpu_times()[:2]) for process in browser)
        return time.monotonic(), busy, self._page.evaluate("window.frames_seen")

    def measure(self, windows: int) -> str:
        self._page.wait_for_timeout(2500)
        rates, shares = [], []
        for _ in range(windows):
            before = self._sample()
            self._page.wait_for_timeout(2000)
            seconds, busy, frames = (b - a for a, b in zip(before, self._sample(), strict=True))
            rates.append(frames / seconds)
            shares.append(100 * busy / seconds)
        return f"{spread(rates, ' frames/s', 1)}, {spread(shares, '% of a core', 0)}"


def _kernel_share(notebook: Notebook) -> str:
    shares = []
    for _ in range(3):
        before = notebook.value("[sending_seconds(), time.monotonic()]")
        notebook.page.wait_for_timeout(1500)
        after = notebook.value("[sending_seconds(), time.monotonic()]")
        shares.append(100 * (after[0] - before[0]) / (after[1] - before[1]))
    return spread(shares, "% of a core", 1)


def _liveliness(notebook: Notebook) -> None:
    figures, load = {}, _Load(notebook)
    notebook.run(1, ENDLESS.format("fit"), wait=False)
    figures["Pause until the screen says so, during fit()"] = _pause_latency(notebook)
    figures["Live chart, during fit()"] = load.measure(5)
    notebook.button("Stop").click()
    notebook.run(1, ENDLESS.format("start"))
    figures["Pause until the screen says so, after start()"] = _pause_latency(notebook)
    figures["Live chart, after start()"] = load.measure(5)
    figures["The kernel's threads that send it"] = _kernel_share(notebook)
    notebook.command("launcher:create")
    figures["Hidden behind another tab"] = load.measure(2)
    notebook.command("docmanager:open", {"path": notebook.name})
    notebook.button("Pause").click()
    figures["Paused"] = load.measure(2)
    report("The dashboard", figures)


def main(*, live_only: bool = False) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        sync_playwright() as playwright,
        Server(folder) as server,
        Notebook(launch_chromium(playwright), server, [SETUP, ""]) as notebook,
    ):
        notebook.run(0)
        if not live_only:
            _training(notebook)
        _liveliness(notebook)


if __name__ == "__main__":
    main(live_only=sys.argv[1:] == ["live"])
