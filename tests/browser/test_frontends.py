"""The same dashboard in Notebook 7, in Voilà, on the old widget stack and as Binder opens it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from harness.jupyter import REPO, Notebook, Server
from tests.jupyter.client import SETUP, stack_folder

pytestmark = pytest.mark.frontend

ARGUMENTS = "(data, data, epochs=FOREVER, paused=True)"


def steer(notebook):
    dashboard = notebook.dashboard()
    expect(dashboard.locator(".tw-state")).to_contain_text("Paused")
    notebook.button("Step").click()
    expect(dashboard.locator(".tw-position")).to_contain_text("step 1")
    notebook.button("÷2").click()
    expect(dashboard).to_contain_text("learning rate 0.1 → 5e-2")
    notebook.button("Resume").click()
    expect(dashboard.locator(".tw-state")).to_contain_text("Running")
    expect(dashboard.locator(".tw-card canvas").first).to_be_visible()
    notebook.button("Stop").click()
    expect(dashboard.locator(".tw-state")).to_contain_text("Stopped")


def test_notebook_7_steers_while_fit_blocks(browser, tmp_path):
    cells = [SETUP + f"run = make().fit{ARGUMENTS}", "print(run.state)"]
    with Server(tmp_path, "notebook") as server, Notebook(browser, server, cells) as notebook:
        notebook.command("notebook:run-all-cells", wait=False)
        steer(notebook)
        assert notebook.value("run.events[1]['lr']") == 0.05
        assert [output["text"] for output in notebook.outputs(1)] == ["stopped\n"]


def test_voila_steers_a_started_run(browser, tmp_path):
    cells = [SETUP + f"run = make().start{ARGUMENTS}"]
    with Server(tmp_path, "voila") as server, Notebook(browser, server, cells) as notebook:
        steer(notebook)
        expect(notebook.page.locator("img[src^='data:image/png']")).to_have_count(0)


def test_the_old_widget_stack_steers_while_fit_blocks(browser, tmp_path):
    stack = stack_folder("ipykernel-6.17")
    shutil.copytree(stack / "share/jupyter/labextensions", tmp_path / "extra/labextensions")
    cells = [SETUP + f"run = make().fit{ARGUMENTS}"]
    with Server(tmp_path) as server:
        path = tmp_path / "extra/kernels/python3/kernel.json"
        variables = {"PYTHONPATH": f"{stack}{os.pathsep}{REPO}"}
        path.write_text(json.dumps({**json.loads(path.read_text()), "env": variables}))
        with Notebook(browser, server, cells) as notebook:
            notebook.run(0, wait=False)
            steer(notebook)
            assert notebook.value("sys.modules['ipywidgets'].__version__") == "7.7.1"


@pytest.mark.slow
def test_a_reopened_notebook_shows_its_picture_and_no_widget_error(open_notebook):
    notebook = open_notebook(SETUP + "run = make().fit(data, data, epochs=2)")
    notebook.run(0)
    expect(notebook.dashboard().locator(".tw-state")).to_contain_text("Finished")
    expect(notebook.dashboard()).to_be_visible()
    notebook.save()
    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    notebook.reload()
    outputs = notebook.page.locator(".jp-OutputArea-child")
    expect(outputs.get_by_text("model not found")).to_have_count(1)
    expect(outputs.locator("img")).to_be_visible()
    expect(outputs.filter(visible=True)).to_have_count(1)


def test_binders_workspace_opens_the_quickstart(browser, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "jupyterlab", "workspaces", "import", "binder/workspace.json"],
        cwd=REPO,
        env={**os.environ, "JUPYTERLAB_WORKSPACES_DIR": str(tmp_path / "workspaces")},
        check=True,
    )
    with Server(tmp_path) as server, browser.new_context() as context:
        shutil.copytree(REPO / "notebooks", server.root / "notebooks")
        page = context.new_page()
        page.goto(f"{server.url}/lab?token={server.token}")
        expect(page.get_by_role("heading", name="Quickstart")).to_be_visible()
