"""On a file system that has no locks, or whose locks hold within one machine only."""

import errno
import json
import time

import pytest

import trainwidget as tw
from tests.support import loader, trainer
from trainwidget.storage import locks, status


@pytest.fixture(autouse=True)
def no_run_is_left_paused():
    yield
    for run in tw.runs():
        run.stop()


def start(folder):
    options = {"folder": folder, "if_exists": "resume", "paused": True, "show": False}
    return trainer().start(loader(), epochs=3, **options)


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["localflock", "noflock", "nolockd"])
def weak_locks(request, monkeypatch):
    def flock(descriptor, operation):
        if request.param:
            raise OSError(request.param, "No locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)


def move_to_another_machine(monkeypatch):
    monkeypatch.setattr(status, "MACHINE", "elsewhere")


def test_a_fresh_heartbeat_refuses_a_second_job(tmp_path, monkeypatch, weak_locks):
    first = start(tmp_path)
    move_to_another_machine(monkeypatch)
    with pytest.raises(tw.FolderError, match="Another run is writing"):
        start(tmp_path)
    first.advance(2)
    assert tw.storage.read_checkpoint(tmp_path)["progress"]["step"] == 2


def test_a_lock_file_that_was_deleted_lets_no_second_job_in(tmp_path):
    start(tmp_path)
    (tmp_path / "writer.lock").unlink()
    with pytest.raises(tw.FolderError, match="Another run is writing"):
        start(tmp_path)


@pytest.mark.parametrize(("age", "listening"), [(0, 0.2), (3600, 1000)])
def test_a_silent_jobs_folder_is_taken(tmp_path, monkeypatch, weak_locks, age, listening):
    run = start(tmp_path)
    run.advance(4)
    last = json.loads((tmp_path / "status.json").read_text())
    lock = (tmp_path / "writer.lock").read_bytes() if (tmp_path / "writer.lock").exists() else b""
    run.stop()
    (tmp_path / "writer.lock").write_bytes(lock)  # as a kill leaves it
    (tmp_path / "status.json").write_text(json.dumps(last | {"time": time.time() - age}))
    move_to_another_machine(monkeypatch)
    monkeypatch.setattr(locks, "_DEAD_AFTER_SECONDS", listening)
    assert start(tmp_path).progress.step == 4


def test_of_two_jobs_that_start_together_the_later_is_refused(tmp_path, weak_locks):
    first, second = locks.claim(tmp_path), locks.claim(tmp_path)
    first.sign()
    with pytest.raises(tw.FolderError, match="Another run is writing"):
        second.sign()
    assert (tmp_path / "writer.id").read_text() == first.id
