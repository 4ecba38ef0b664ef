"""The saved notebook has the views, though no page ever watched."""

import base64
import io

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from PIL import Image

from tests.jupyter.client import SETUP

FIT = """
def green(axes, model):
    axes.set_facecolor("#00ff00")

run = make().fit(data, data, epochs=1, views=[green])
"""


@pytest.mark.slow
def test_a_headless_notebook_keeps_the_last_picture_of_a_view():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [SETUP, FIT])))
    (output,) = NotebookClient(notebook, timeout=200).execute().cells[1].outputs
    picture = Image.open(io.BytesIO(base64.b64decode(output.data["image/png"]))).convert("RGB")
    assert (abs(np.asarray(picture) - np.array([0, 255, 0])).sum(2) < 30).sum() > 10_000
