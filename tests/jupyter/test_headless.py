"""Notebooks run by nbclient and papermill, where no browser ever connects."""

import nbformat
import papermill
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from tests.jupyter.client import SETUP

CELLS = [
    SETUP,
    "make().fit(data, data, epochs=3)",
    "run = make().start(data, data, epochs=4, paused=True)",
    "run.set_lr(0.01); run.resume(); run.wait();",
    "broken = make().start((X * float('nan'), data[1]), epochs=1, show=False)\n"
    "until(lambda: broken.state != 'running'); print(broken.state)",
]


def by_nbclient(notebook, _folder):
    return NotebookClient(notebook, timeout=120).execute()


def by_papermill(notebook, folder):
    nbformat.write(notebook, folder / "in.ipynb")
    papermill.execute_notebook(folder / "in.ipynb", folder / "out.ipynb", progress_bar=False)
    return nbformat.read(folder / "out.ipynb", as_version=4)


@pytest.mark.parametrize("execute", [by_nbclient, by_papermill])
def test_each_run_leaves_one_small_current_picture_and_no_widget(execute, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "", "language": "python"}
    notebook = execute(notebook, tmp_path)

    _, (fitted,), (started,), steering, (nan,) = (cell.outputs for cell in notebook.cells)
    assert "finished after 3 epochs" in fitted.data["text/plain"]
    assert "finished after 4 epochs" in started.data["text/plain"]
    assert 5_000 < len(fitted.data["image/png"]) < 200_000
    assert steering == []
    assert nan.text == "failed\n"  # nobody is there to resume it
    assert "widgets" not in notebook.metadata
    html, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
    assert html.count("data:image/png;base64") == 2
