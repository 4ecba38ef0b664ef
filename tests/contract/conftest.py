import gc
import os

import pytest
import torch

from tests.contract.settings import DEVICE, SETTING, SETTINGS
from tests.fixtures import attended, quiet_and_strict  # noqa: F401


@pytest.fixture(autouse=DEVICE != "cpu")
def exact_and_prompt(monkeypatch):
    """On a GPU sums need a fixed order, and readings would come after so short a run has ended."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", 0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def setting(quiet_and_strict):  # noqa: F811
    with SETTING.applied():
        yield


@pytest.fixture(autouse=SETTING is not SETTINGS["plain"], scope="session")
def quick_collections():
    """Hugging Face collects garbage at each start, and would go through all that was imported."""
    gc.freeze()
