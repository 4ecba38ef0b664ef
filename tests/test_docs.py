"""Every ```python block of the README and the docs runs, top to bottom, page by page."""

import importlib
import re
import sys
import types
from pathlib import Path

import nbformat
import pytest
import torch

REPO = Path(__file__).resolve().parents[1]
PAGES = [REPO / "README.md", *sorted((REPO / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:|#)([^)#\s]+)")


def text_of(page):
    return page.read_text(encoding="utf-8")


def name_of(path):
    return path.name


@pytest.fixture
def afresh():
    """As in a new process, so that an earlier import cannot hide a fault. torch stays loaded."""

    def take_out():
        names = [name for name in sys.modules if name.partition(".")[0] == "trainwidget"]
        return {name: sys.modules.pop(name) for name in names}

    earlier = take_out()
    yield
    for run in importlib.import_module("trainwidget").runs():
        run.stop()
    take_out()
    sys.modules.update(earlier)


def examples():
    for page in PAGES:
        if code := "".join(BLOCK.findall(text_of(page))):
            downloads = ".from_pretrained(" in code
            yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] if downloads else [])


@pytest.mark.parametrize("page", list(examples()))
def test_the_examples_run(page, tmp_path, monkeypatch, afresh):
    text, main = text_of(page), types.ModuleType("__main__")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", main)
    torch.manual_seed(0)
    for block in BLOCK.finditer(text):
        # Blank lines in front give a traceback the page's own line numbers.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), vars(main))


def test_a_function_is_a_view_without_an_import_of_the_views(afresh):
    tw, model = importlib.import_module("trainwidget"), torch.nn.Linear(2, 1)
    trainer = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), torch.nn.MSELoss())
    data, views = (torch.ones(4, 2), torch.ones(4, 1)), [lambda ax, model: None]
    assert trainer.fit(data, epochs=1, views=views, show=False).state == "finished"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    targets = LINK.findall(FENCED.sub("", text_of(page)))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("path", sorted((REPO / "notebooks").glob("*.ipynb")), ids=name_of)
def test_the_notebooks_are_valid_and_stored_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    assert "widgets" not in notebook.metadata
