import warnings

import pytest
import torch

import trainwidget as tw
from trainwidget.core.host import Host


class AttendedHost(Host):
    attended = True


@pytest.fixture(autouse=True)
def quiet_and_strict(monkeypatch):
    """No progress bar, one torch thread, and a warning that no test expects is an error."""
    monkeypatch.setattr("trainwidget.hosts.make_host", Host)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        warnings.filterwarnings("error", message=".*lr_scheduler.step")
        yield
    for run in tw.runs():
        run.stop()
    torch.set_num_threads(threads)


@pytest.fixture
def attended(quiet_and_strict, monkeypatch):
    """As in a notebook: somebody could resume a paused run."""
    monkeypatch.setattr("trainwidget.hosts.make_host", AttendedHost)


@pytest.fixture(autouse=True)
def copies_are_dead(monkeypatch):
    """A copy of a live folder stands for a killed job, so its silence need not be waited for."""
    monkeypatch.setattr("trainwidget.storage.locks._DEAD_AFTER_SECONDS", 0.0)
