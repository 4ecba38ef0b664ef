import os
from contextlib import ExitStack

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from harness.jupyter import PATIENCE, Notebook, Server, launch_chromium
from tests.browser.desk import Desk

expect.set_options(timeout=PATIENCE * 1000)


# Not for the whole session: Playwright's event loop would be in the way of later tests.
@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        try:
            chromium = launch_chromium(playwright)
        except Error as error:
            give_up = pytest.fail if os.environ.get("CI") else pytest.skip
            give_up(
                "THE BROWSER TESTS DID NOT RUN. Put Chromium on PATH, or run "
                f"`playwright install chromium`. {error.message.splitlines()[0]}"
            )
        yield chromium
        chromium.close()


@pytest.fixture(scope="package")
def lab(browser, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def open_notebook(browser, lab):
    """Opens a notebook with the given cells, on a fresh kernel in the shared JupyterLab."""
    with ExitStack() as stack:
        yield lambda *cells, **options: stack.enter_context(
            Notebook(browser, lab, cells, **options)
        )


@pytest.fixture(scope="package")
def shared_desk(browser, lab):
    with Desk(browser, lab) as desk:
        yield desk


@pytest.fixture
def desk(shared_desk):
    yield shared_desk
    shared_desk.execute("for each in tw.runs(): each.stop()")
    errors, shared_desk.errors[:] = shared_desk.errors[:], []
    # anywidget loads our script from a blob. Other errors are the front end's own.
    assert not [error for error in errors if "blob:" in error]
