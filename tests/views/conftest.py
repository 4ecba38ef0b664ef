import pytest

from trainwidget.core.record import Record
from trainwidget.features import viewer


@pytest.fixture
def watched(monkeypatch):
    """As if a page showed every run."""
    monkeypatch.setattr(Record, "watched", True)


@pytest.fixture
def every_step(watched, monkeypatch):
    """The views are drawn as often as they can be."""
    monkeypatch.setattr(viewer, "SHARE_OF_TIME", float("inf"))
    monkeypatch.setattr(viewer, "PUBLISH_SECONDS", 0)
