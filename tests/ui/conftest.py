import pytest

from harness.page import Page


@pytest.fixture
def show():
    pages = []

    def show(record):
        pages.append(Page(record))
        return pages[-1]

    yield show
    for page in pages:
        page.dashboard.close()
