import pytest

from trainwidget.core.record import Record
from trainwidget.engine import viewing


@pytest.fixture
def watched(monkeypatch):
    """As if a page showed every run."""
    monkeypatch.setattr(Record, "watched", True)


@pytest.fixture
def every_step(watched, monkeypatch):
    """The views are drawn as often as they can be."""
    monkeypatch.setattr(viewing, "SHARE_OF_TIME", float("inf"))
    monkeypatch.setattr(viewing, "PUBLISH_SECONDS", 0)
