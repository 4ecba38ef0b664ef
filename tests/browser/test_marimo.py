"""The progress bar that a run gets in marimo's editor."""

import os
import signal
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from harness.jupyter import PATIENCE, REPO
from tests.support import wait_until

NOTEBOOK = """import marimo
app = marimo.App()

@app.cell
def _():
    import marimo as mo, torch, trainwidget as tw
    X = torch.randn(64, 4)
    data = X, (X.sum(dim=1) > 0).long()
    def make():
        model = torch.nn.Linear(4, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return tw.Trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    started = []

@app.cell
def _():
    make().fit(data, data, epochs=3).plot()

@app.cell
def _():
    own = make()
    with tw.watch(own.optimizer) as watched:
        for _step in range(5):
            own.optimizer.step()
            watched.log(loss=1.0)
    mo.plain_text(f"own loop: {watched.state}")

@app.cell
def _():
    run = make().start(data, phases=[tw.Phase("<b>*a*</b>", epochs=10)], paused=True)
    started.append(run)

@app.cell
def _():
    step = mo.ui.button(label="One epoch", on_click=lambda _: run.advance(epochs=1))
    look = mo.ui.button(label="Look", value=[], on_click=lambda _: [r.state for r in started])
    mo.hstack([step, look])

@app.cell
def _():
    mo.plain_text("states: " + " ".join(look.value))
"""
SETTINGS = "[runtime]\nauto_instantiate = true\n"


@pytest.fixture
def page(browser, tmp_path):
    (tmp_path / "notebook.py").write_text(NOTEBOOK)
    (tmp_path / ".marimo.toml").write_text(SETTINGS)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    options = f"--headless --no-token --skip-update-check --host 127.0.0.1 --port {address[1]}"
    server = subprocess.Popen(
        [sys.executable, "-m", "marimo", "edit", "notebook.py", *options.split()],
        cwd=tmp_path,
        env={**os.environ, "HOME": str(tmp_path), "PYTHONPATH": str(REPO)},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    try:
        wait_until(is_up)
        with browser.new_context(viewport={"width": 1200, "height": 1800}) as context:
            context.set_default_timeout(PATIENCE * 1000)
            page = context.new_page()
            page.goto(f"http://127.0.0.1:{address[1]}")
            yield page
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(PATIENCE)


@pytest.mark.slow
def test_the_bar_follows_a_run_after_its_cell_and_a_rerun_stops_the_run(page):
    bar, plot = page.locator("marimo-progress"), page.locator(".output-area img")
    expect(bar).to_contain_text("Paused after 0 steps")
    page.get_by_role("button", name="One epoch").click()
    expect(bar).to_contain_text("Paused after 1 epoch, 2 steps")
    expect(bar).to_contain_text("epoch 1 · <b>*a*</b> · train/loss")
    expect(plot).to_be_visible()  # a cell's value is not replaced by its bar's last update
    expect(page.get_by_text("own loop: finished")).to_be_visible()

    page.locator(".cm-content", has_text="started.append").press("Control+Enter")
    expect(bar).to_contain_text("Paused after 0 steps")

    def first_was_stopped():
        page.get_by_role("button", name="Look").click()
        return page.get_by_text("states: stopped paused").is_visible()

    wait_until(first_was_stopped)
