"""Lesson 10, as a student works through it."""

import shutil

import nbformat
import pytest
from playwright.sync_api import expect

from harness.jupyter import PANEL, REPO, Notebook

LESSON = REPO / "notebooks/10-five-broken-runs.ipynb"
IDS = [cell.id for cell in nbformat.read(LESSON, as_version=4).cells]


def run_cell(notebook, name, source=None, *, wait=True):
    """Returns the cell, on the screen."""
    notebook.run(index := IDS.index(name), source, wait=wait)
    notebook.page.evaluate(f"{PANEL}.content.scrollToItem({index}, 'start')")
    return notebook.page.locator(f".jp-Cell[data-windowed-list-index='{index}']")


def button(cell, name):
    return cell.get_by_role("button", name=name, exact=True)


@pytest.mark.slow
def test_the_broken_runs_are_diagnosed_and_cured_by_hand(browser, lab):
    shutil.copy(LESSON, lab.root)
    with Notebook(browser, lab, name=LESSON.name, size=(1280, 720)) as notebook:
        run_cell(notebook, "setup")
        cell = run_cell(notebook, "first")
        expect(cell.locator(".tw-notice")).to_contain_text("will not train")

        cell = run_cell(notebook, "second")
        button(cell, "Why?").click()
        expect(cell.locator(".tw-report")).to_contain_text("rate_too_low")

        cell = run_cell(notebook, "fifth")
        expect(button(cell, "Smooth")).to_have_attribute("aria-pressed", "false")
        button(cell, "Why?").click()
        expect(cell.locator(".tw-report")).to_contain_text("10% by chance for the 10 classes")

        cell = run_cell(notebook, "mislabelled")
        cell.locator(".tw-tab-more").click(), button(cell, "Suspects").click()
        expect(cell.locator(".tw-suspect img")).to_have_count(24)
        cell.locator(".tw-suspect").first.click(), button(cell, "Drop and retrain").click()
        notebook.until("mislabelled.branches and mislabelled.state == 'finished'")
        drops = notebook.value("[e for e in mislabelled.events if e['kind'] == 'drop_samples']")
        assert [(each["step"], each["indices"][0] < 20) for each in drops] == [(0, True)]

        source = "model = network()\nyours = train(model, sgd(model, lr=5))"
        cell = run_cell(notebook, "by-hand", source, wait=False)
        expect(cell.locator(".tw-notice.tw-alarm")).to_be_visible()
        button(cell, "Why?").click()
        use = cell.locator(".tw-report").get_by_role("button", name="from step 0")
        expect(use).to_be_visible()
        use.click()
        expect(cell.locator(".tw-report")).to_be_hidden()
        expect(button(cell, "Stop")).to_be_enabled()
        expect(cell.locator(".tw-latest")).to_contain_text("learning rate 5 →")
        button(cell, "Resume").click()
        expect(cell.locator(".tw-state")).to_have_text("Finished")
        expect(button(cell, "Resume")).to_be_hidden()
        assert notebook.value("yours.history.epochs[-1]['valid/accuracy']") > 0.9
