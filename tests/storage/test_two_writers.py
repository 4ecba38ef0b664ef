"""On a file system whose locks hold within one machine only."""

import json
import time

import pytest

import trainwidget as tw
from tests.support import loader, trainer
from trainwidget.storage import locks, status


def start(folder):
    options = {"folder": folder, "if_exists": "resume", "paused": True, "show": False}
    return trainer().start(loader(), epochs=3, **options)


def move_to_another_machine(monkeypatch):
    monkeypatch.setattr(locks.FolderLock, "try_lock", lambda self: True)
    monkeypatch.setattr(status, "MACHINE", "elsewhere")


def test_a_fresh_heartbeat_refuses_a_second_job(tmp_path, monkeypatch):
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
def test_a_silent_jobs_folder_is_taken(tmp_path, monkeypatch, age, listening):
    run = start(tmp_path)
    run.advance(4)
    last = json.loads((tmp_path / "status.json").read_text())
    run.stop()
    (tmp_path / "status.json").write_text(json.dumps(last | {"time": time.time() - age}))
    move_to_another_machine(monkeypatch)
    monkeypatch.setattr(locks, "_LISTENING", listening)
    assert start(tmp_path).progress.step == 4
