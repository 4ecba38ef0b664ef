"""Snapshots of large models: frozen weights, the tiers, the folder, and all-or-nothing restores."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    blobs,
    hooks,
    loader,
    plain_loop,
    snapshots_of,
    trainer,
    wait_until,
    weights,
)
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send
from trainwidget.features.undo import store
from trainwidget.torchutil import memory_budget

UNFINISHED = shutil.ignore_patterns("*.partial")  # the writer may rename one during the copy


def counting(model):
    calls = []
    model.register_forward_hook(lambda m, *_: calls.append(1) if m.training else None)
    return calls


def wide():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 400), nn.Linear(400, 400), nn.Linear(400, 3))
    return tw.Trainer(model, adam(model, 1e-3), nn.CrossEntropyLoss())


def paused(made, **options):
    return made.start(loader(), paused=True, **({"epochs": 9} | options))


def test_undo_retrains_nothing_when_only_the_first_snapshot_fits_the_budget():
    run = paused(wide(), snapshots=tw.Snapshots(megabytes=1))
    run.advance(20)
    before, calls = weights(run.model), counting(run.model)
    run.set_lr(0.5), run.advance(2), run.undo()
    assert (len(calls), run.progress.step) == (2, 20)
    assert_same_weights(run.model, before)
    assert sum(each.size for each in snapshots_of(run) if not each.on_disk) <= 2**20


@pytest.fixture
def tight(monkeypatch):
    """A machine with room in memory for one snapshot of ``wide``."""
    monkeypatch.setattr(store, "_ALWAYS_FREE", 0)
    monkeypatch.setattr(memory_budget, "free_memory", lambda: 9 * 2**20)


def test_what_memory_cannot_hold_goes_to_a_file_without_a_name(tight):
    run, seen = paused(wide()), []
    for lr in (1e-4, 2e-4, 3e-4):
        run.advance(3), seen.append(weights(run.model)), run.set_lr(lr)
    assert sum(each.on_disk for each in snapshots_of(run)) >= 2
    assert not any(map(Path.is_file, Path(memory_budget.temporary_folder()).glob("trainwidget-*")))
    calls = counting(run.model)
    for before in reversed(seen):
        run.undo()
        assert_same_weights(run.model, before)
    assert not calls


def test_a_resume_without_room_or_a_snapshot_of_its_branch_trains_on(tight, monkeypatch, tmp_path):
    options = {"folder": tmp_path, "if_exists": "resume"}
    run = paused(wide(), **options)
    run.advance(3), run.set_lr(1e-4), run.rewind(1), run.stop()
    (first,) = (tmp_path / "snapshots").glob("0-*.pt")
    first.unlink()  # the one that is left is of the other branch
    monkeypatch.setattr(memory_budget, "free_memory", lambda: 0)
    monkeypatch.setattr(memory_budget, "free_disk", lambda folder: 0)
    run = paused(wide(), **options)
    run.advance()
    assert run.progress.step == 2
    assert "cannot be undone" in record_of(run).irreversible


def test_a_full_disk_costs_snapshots_and_the_user_hears_of_it_first(tight, monkeypatch):
    def full(state):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = wide().fit(loader(), epochs=2, snapshots=tw.Snapshots(megabytes=0)).model
    monkeypatch.setattr(memory_budget, "copied_to_disk", full)
    run = paused(wide(), epochs=2)
    for _ in range(4):
        run.advance(2), run.set_lr(1e-3)
    run.resume()
    assert_same_weights(run.wait().model, expected)

    monkeypatch.setattr(memory_budget, "free_memory", lambda: 3 * 2**20)
    monkeypatch.setattr(memory_budget, "free_disk", lambda folder: 0)
    run = paused(wide())
    run.advance(2)
    assert "would retrain from step 0" in record_of(run).irreversible


def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(memory_budget, "_CGROUPS", tmp_path)
    (tmp_path / "memory.max").write_text("2000\n")
    (tmp_path / "memory.current").write_text("1500\n")
    (tmp_path / "memory.stat").write_text("anon 1200\ninactive_file 200\nactive_file 100\n")
    assert memory_budget.free_memory() == 800


def with_a_frozen_body(monkeypatch):
    monkeypatch.setattr("trainwidget.torchutil.frozen.LEAST_BYTES", 2**16)
    made = wide()
    made.model[1].requires_grad_(False)
    return made


BODY = 400 * 400 * 4


def test_frozen_weights_are_copied_only_when_a_phase_thaws_them(monkeypatch):
    made = with_a_frozen_body(monkeypatch)
    phases = [tw.Phase("head", epochs=1), tw.Phase("all", epochs=1, trainable=made.model)]
    run = made.start(loader(), phases=phases, paused=True, restore_best=True)
    run.advance(3)
    before = weights(run.model)
    run.set_lr(1e-3)
    assert max(each.size for each in snapshots_of(run)) < BODY / 4
    run.resume()
    last = weights(run.wait().model)
    assert not torch.equal(last["1.weight"], before["1.weight"])
    run.undo()
    assert_same_weights(run.model, before)
    run.switch(run.branches[0].name)
    assert_same_weights(run.wait().model, last)


def test_a_teacher_that_changes_without_gradients_is_not_taken_for_frozen(monkeypatch):
    made = with_a_frozen_body(monkeypatch)
    made.add_callback(hooks(on_batch_end=lambda context: context.model[1].weight.data.mul_(0.99)))
    run = paused(made)
    run.advance(3)
    before = weights(run.model)
    run.set_lr(1e-4), run.advance(2), run.undo()
    assert_same_weights(run.model, before)
    with pytest.raises(tw.CommandError, match=r"reach back to step [1-3]"):
        run.rewind(0)


def bytes_in(folder):
    files = {
        each.stat().st_ino: each.stat().st_size for each in folder.rglob("*") if each.is_file()
    }
    return sum(files.values())


def test_a_folder_holds_frozen_weights_once_and_its_weights_load_at_any_time(monkeypatch, tmp_path):
    run = paused(with_a_frozen_body(monkeypatch), epochs=3, folder=tmp_path / "run")
    run.advance(9), run.set_lr(1e-4), run.advance(2)
    assert (tmp_path / "run/latest.pt").stat().st_size < BODY / 2
    assert BODY < bytes_in(tmp_path / "run") < 2 * BODY
    with run.hold():
        shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=UNFINISHED)
    run.resume(), run.wait()
    assert bytes_in(tmp_path / "run") < 2 * BODY
    for name in ("best.pt", "latest.pt"):
        assert_same_weights(tw.load_weights(tmp_path / "run" / name), run.model)
        wide().model.load_state_dict(tw.load_weights(tmp_path / "killed" / name))

    for folder in ("killed", "run"):
        made = with_a_frozen_body(monkeypatch)
        nn.init.zeros_(made.model[1].weight)
        again = made.fit(loader(), epochs=3, folder=tmp_path / folder, if_exists="resume")
        assert_same_weights(again.model, run.model)
        again.undo()
        assert again.progress.step == 9
        again.stop()


def test_best_weights_that_are_copied_alone_name_the_file_they_lack(monkeypatch, tmp_path):
    run = with_a_frozen_body(monkeypatch).fit(loader(), blobs(), epochs=1, folder=tmp_path / "run")
    shutil.copy(tmp_path / "run/best.pt", tmp_path)
    with pytest.raises(tw.FolderError, match=r"frozen-\*\.pt is missing.*weight 1\.weight\."):
        tw.load_weights(tmp_path / "best.pt")
    for file in (tmp_path / "run").glob("frozen-*.pt"):
        shutil.copy(file, tmp_path)
    assert_same_weights(tw.load_weights(tmp_path / "best.pt"), run.model)


def test_a_copy_on_disk_has_the_values_and_strides_of_one_in_memory():
    x = torch.randn(8, 6, 10, 12)
    state = {
        "channels_last": x.contiguous(memory_format=torch.channels_last),
        "one_by_one": torch.randn(64, 64, 1, 1).to(memory_format=torch.channels_last),
        "transposed": x.permute(3, 0, 2, 1),
        "with_gaps": x.flatten()[::2],
        "expanded": torch.randn(50).expand(50, 50),
    }
    for name, copy in memory_budget.copied_to_disk(state).items():
        assert copy.equal(state[name]) and copy.stride() == state[name].clone().stride(), name


def test_fused_adam_on_channels_last_goes_back_exactly_from_disk(monkeypatch):
    monkeypatch.setattr(store, "_LARGE", 0)
    x, y = torch.randn(48, 16, 5, 5), torch.arange(48) % 3

    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Conv2d(16, 3, 3), nn.Flatten())
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, fused=True)
        made = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
        return made.start((x, y), batch_size=8, epochs=2, paused=True)

    (plain := start()).resume(), plain.wait()
    run = start()
    run.advance(4), run.set_lr(0.5), run.advance(2)
    assert all(each.on_disk for each in snapshots_of(run))
    run.undo(), run.resume()
    assert_same_weights(run.wait().model, plain.model)


def test_undo_and_rewind_reach_back_past_a_resume_from_a_kill(tmp_path):
    run = paused(trainer(), epochs=3, folder=tmp_path / "run")
    run.advance(4)
    before = weights(run.model)
    run.set_lr(0.5), run.advance(5)
    wait_until(lambda: len(list((tmp_path / "run/snapshots").glob("*.pt"))) == 2)
    with run.hold():
        shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=UNFINISHED)
    run.stop()
    again = paused(trainer(), epochs=3, folder=tmp_path / "killed", if_exists="resume")
    calls = counting(again.model)
    again.undo()
    assert (again.progress.step, calls) == (4, [])
    assert_same_weights(again.model, before)
    again.rewind(2), again.resume()
    assert_same_weights(again.wait().model, plain_loop(loader(), 3)[0])


def situation(run):
    return run.state, run.progress, run.lr, run.events, len(run.branches), len(run.history["lr"])


@pytest.mark.parametrize("kind", ["pause", "stop"])
def test_a_pause_or_a_stop_calls_off_a_retraining_with_nothing_lost(kind):
    seen = []

    def interrupt(context):
        if record_of(run).retraining and not seen:
            seen.append(record_of(run).retraining)
            send(run, command(kind, "control"))

    run = paused(trainer(callbacks=[hooks(on_batch_end=interrupt)]), epochs=3)
    run.advance(6)
    before, there = weights(run.model), situation(run)
    with pytest.raises(tw.CommandError, match="nothing is lost"):
        run.rewind(5)
    assert seen == [(0, 5)]
    assert_same_weights(run.model, before)
    if kind == "pause":
        assert situation(run) == there
        run.resume()
        assert_same_weights(run.wait().model, plain_loop(loader(), 3)[0])
    else:
        assert (run.wait().state, run.progress.step, run.branches) == ("stopped", 6, ())


@pytest.mark.parametrize("when", ["loading", "retraining"])
def test_a_restore_that_fails_leaves_everything_as_it_was(when):
    faults = []

    class Fragile(tw.Callback):
        def load_state_dict(self, state):
            if faults and when == "loading":
                raise faults.pop()

        def on_batch_end(self, context):
            if faults and when == "retraining":
                raise faults.pop()

    run = paused(trainer(callbacks=[Fragile()]), epochs=3)
    run.advance(6)
    there = situation(run)
    faults.append(KeyError("lost"))
    with pytest.raises(tw.CommandError, match="lost"):
        run.rewind(3)
    assert situation(run) == there
    run.resume()
    assert_same_weights(run.wait().model, plain_loop(loader(), 3)[0])


@pytest.mark.slow
def test_a_run_in_its_own_process_is_undone_after_its_end():
    run = trainer().start(blobs(), epochs=2, seed=0, paused=True, processes=1)
    run.advance(3)
    before = weights(run.model)
    run.set_lr(0.5), run.resume(), run.wait(), run.undo()
    assert (run.state, run.progress.step) == ("paused", 3)
    assert_same_weights(run.model, before)
