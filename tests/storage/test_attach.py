"""Following and steering a run through its folder."""

import gc
import json
import os
import threading
from concurrent.futures import wait

import psutil
import pytest

import trainwidget as tw
from harness.kills import processes
from tests import support
from tests.jupyter.client import Kernel
from tests.storage import jobs
from tests.storage.compare import assert_same_record
from tests.support import assert_same_weights, blobs, loader, trainer, wait_until
from trainwidget import storage
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send


def attach(folder):
    wait_until(lambda: storage.holds_run(folder))
    run = tw.open_run(folder, show=False)
    wait_until(lambda: run.state == "paused")
    return run


@pytest.fixture
def spawn(tmp_path):
    started = []

    def spawn():
        started.append(processes().Process(target=jobs.paused_job, args=(tmp_path,)))
        started[-1].start()
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.join()


@pytest.fixture
def pair(tmp_path):
    """A paused run, and the same run through its folder."""
    options = {"paused": True, "show": False, "log_every": tw.Every(steps=3)}
    local = trainer().start(loader(), blobs(30), epochs=3, folder=tmp_path, **options)
    yield local, attach(tmp_path)
    local.stop()


def threads():
    names = ("trainwidget-reader", "trainwidget-folder")
    return {thread for thread in threading.enumerate() if thread.name in names}


def test_a_job_in_another_process_is_steered_as_a_local_one(tmp_path, spawn):
    job, run = spawn(), attach(tmp_path)
    run.advance(5)
    assert (run.state, run.progress.step, len(run.history["train/loss"])) == ("paused", 5, 5)
    assert storage.read_checkpoint(tmp_path)["progress"]["step"] == 5
    run.set_lr(1e-3)
    assert run.lr == 1e-3
    run.resume()
    assert run.wait(60).state == "finished"
    job.join()

    def slow_down(step, optimizer):
        optimizer.param_groups[0]["lr"] = 1e-2 if step < 5 else 1e-3

    model, losses = support.plain_loop(loader(), 3, before_step=slow_down)
    assert run.history["train/loss"].values.tolist() == losses
    assert_same_weights(storage.read_checkpoint(tmp_path)["model"], model)


def test_a_dead_job_is_shown_as_dead_and_can_be_resumed(tmp_path, spawn):
    job, run = spawn(), attach(tmp_path)
    run.advance(4)
    psutil.Process(job.pid).suspend()
    unanswered = send(run, command("set_lr", "code", lr=5.0))
    wait_until(lambda: list((tmp_path / "commands").glob("*.json")))
    job.kill()
    with pytest.raises(RuntimeError, match="has died"):
        run.wait(60)
    with pytest.raises(tw.CommandError, match="has died"):
        unanswered.result(60)
    assert tw.open_run(tmp_path, show=False).state == "failed"
    first = run._link.writer
    spawn()
    wait_until(lambda: storage.Reader(tmp_path).writer != first)
    run.advance(2)
    assert (run.state, run.error, run.progress.step, run.lr) == ("paused", None, 6, 1e-2)


def test_a_stalled_job_is_not_taken_for_dead(tmp_path, spawn, monkeypatch):
    monkeypatch.setattr(storage.reader, "_UNREADABLE_SECONDS", 0.1)
    monkeypatch.setattr(storage.reader, "_SILENT_SECONDS", 1.0)
    job, run = psutil.Process(spawn().pid), attach(tmp_path)
    job.suspend()
    assert "not answering" in wait_until(lambda: record_of(run).notice).text
    job.resume()
    run.advance()
    assert (run.state, record_of(run).notice) == ("paused", None)


def test_two_processes_never_write_to_one_folder(tmp_path, spawn):
    spawn()
    run = attach(tmp_path)
    with pytest.raises(tw.FolderError, match="Another run is writing"):
        trainer().start(loader(), blobs(30), epochs=3, folder=tmp_path, if_exists="resume")
    run.advance()
    assert run.progress.step == 1


def test_each_answer_comes_with_the_whole_record(pair):
    local, run = pair
    more = tw.Phase("more", epochs=1, scheduler="cosine", trainable=["4"], until=tw.Plateau())
    for act in (
        lambda: run.advance(9),
        lambda: run.set_lr(0.05),
        lambda: run.advance(epochs=1),
        run.undo,
        lambda: run.rewind(2),
        lambda: run.add_phase(more),
        run.next_phase,
        lambda: run.set_speed_limit(500),
        run.stop,
    ):
        act()
        assert_same_record(run, local)


def test_a_sweep_comes_back(pair):
    local, run = pair
    assert run.find_lr() == record_of(local).sweep


def test_refusals_keep_their_types(pair, tmp_path):
    _, run = pair
    with pytest.raises(tw.CommandError, match="nothing to undo"):
        run.undo()
    with pytest.raises(ValueError, match="ahead of the run"):
        run.rewind(99)
    with pytest.raises(tw.CommandError, match="on_begin"):
        run.add_phase(tw.Phase("more", epochs=1, on_begin=print))
    with pytest.raises(tw.CommandError, match="in a folder already"):
        run.save(tmp_path / "other")
    with pytest.raises(tw.CommandError, match="without its model"):
        run.predict(blobs()[0])


def test_a_flood_from_two_readers_is_applied_once_each_and_in_order(pair, tmp_path):
    local, one = pair
    runs = one, attach(tmp_path)
    rates = [(i + 1) / 1000 for i in range(30)]
    sent = [send(runs[i % 2], command("set_lr", "code", lr=lr)) for i, lr in enumerate(rates)]
    assert [each.result(60) for each in sent] == [None] * 30
    applied = [event["lr"] for event in local.events if event["kind"] == "set_lr"]
    assert sorted(applied) == rates
    assert [lr for lr in applied if lr in rates[::2]] == rates[::2]


def test_a_file_that_is_not_a_sound_command_is_refused(pair, tmp_path):
    local, run = pair
    good = {"writer": run._link.writer, "kind": "set_lr", "args": {"lr": 0.5}, "source": "code"}
    changes = [
        {"writer": "an earlier one"},
        {"kind": "explode"},
        {"source": "callback"},
        {"args": {"lr": "fast"}},
        {"args": {"lr": 0.5, "attachment": 1}},
        {"kind": "save", "args": {"folder": str(tmp_path / "elsewhere")}},
        {"kind": "add_phase", "args": {"phase": {"name": "a", "epochs": 1, "data": [[1]]}}},
    ]
    texts = ["", "{", "[1]", *(json.dumps(good | change) for change in changes)]
    for index, text in enumerate(texts):
        (tmp_path / "commands" / "draft").write_text(text)
        os.replace(tmp_path / "commands" / "draft", tmp_path / "commands" / f"0{index:02}.json")
    run.advance()
    lines = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    refusals = [a for line in lines for a in line.get("answers", {}).values() if "refusal" in a]
    assert len(refusals) == len(texts)
    assert [event["kind"] for event in local.events] == ["advance"]
    assert not (tmp_path / "elsewhere").exists()


def test_without_write_access_it_is_a_view(pair, tmp_path, monkeypatch):
    local, _ = pair
    with monkeypatch.context() as patch:  # permissions do not bind the root user, nor Windows
        patch.setattr(os, "access", lambda path, mode: False)
        view = tw.open_run(tmp_path, show=False)
    local.advance(3)
    wait_until(lambda: view.progress.step == 3)
    assert record_of(view).commands == {}
    with pytest.raises(tw.CommandError, match="only a view"):
        view.stop()


def test_an_alarm_and_its_offer_reach_the_reader(tmp_path, monkeypatch):
    class Attended(tw.core.host.Host):
        attended = True

    monkeypatch.setattr("trainwidget.hosts.make_host", Attended)
    local = trainer().start(loader(), epochs=30, folder=tmp_path, paused=True)
    run = attach(tmp_path)
    run.advance(15)
    run.set_lr(1e4)
    run.advance(100)
    notice = record_of(run).notice
    assert (notice.level, notice.text) == ("alarm", record_of(local).notice.text)
    send(run, notice.offer).result(60)
    assert run.wait(60).state == "finished"
    assert_same_record(run, local.wait())


def test_an_ended_run_costs_no_thread_and_takes_no_commands(tmp_path):
    before = threads()
    local = trainer().start(loader(), epochs=1, folder=tmp_path, paused=True, show=False)
    run, forgotten = attach(tmp_path), attach(tmp_path)
    assert len(threads() - before) == 3
    del forgotten
    gc.collect()
    wait_until(lambda: len(threads() - before) == 2)
    local.stop()
    wait_until(lambda: not threads() - before)
    assert run.state == "stopped"
    run.stop()
    with pytest.raises(tw.CommandError, match='if_exists="resume"'):
        run.add_epochs(1)
    local.add_epochs(1)
    local.wait()
    run._link.follow()
    assert_same_record(run, local)


def test_commands_that_race_the_end_are_all_answered(pair):
    _, run = pair
    kinds = ["resume", "stop", "next_phase", "pause", "find_lr", "stop"]
    sent = [send(run, command(kind, "code")) for kind in kinds]
    assert not wait(sent, 60).not_done
    assert [sent[i].exception() for i in (1, 3, 5)] == [None] * 3
    assert run.wait(60).state in ("stopped", "finished")


def test_a_notebook_steers_it_and_running_the_cell_again_does_not_stop_it(pair, tmp_path_factory):
    local, run = pair
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    try:
        kernel.reset()
        for step in (1, 2):
            kernel.run(f"tw.open_run({str(run._link.path)!r})", cell="the same")
            kernel.click("Step")
            wait_until(lambda step=step: (local.progress.step, local.state) == (step, "paused"))
        kernel.click("Stop")
        assert local.wait(60).events[-1] == {"step": 2, "kind": "stop", "source": "control"}
    finally:
        kernel.close()
