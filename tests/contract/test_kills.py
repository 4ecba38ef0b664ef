"""What a kill between two checkpoints costs is said, and stays as a branch, in every loop."""

import shutil
from functools import cache

import pytest
from lightning import Trainer as Fitter
from lightning.pytorch.callbacks import ModelCheckpoint

import trainwidget as tw
from tests.contract.loops import Epochs, HuggingFace, Lightning, Steps, Trainer, has
from tests.fixtures import copies_are_dead  # noqa: F401
from tests.support import kinds, wait_until
from trainwidget.core.run import record_of

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
every_loop = pytest.mark.parametrize("kind", [Trainer, Epochs, Steps, Lightning, HuggingFace])
RARELY = tw.Every(steps=1000)


@cache
def unwatched(kind, at=None, rate=None):
    return kind().unwatched(at, rate)


def start(kind, folder, **options):
    options = {"paused": True, "if_exists": "resume", "checkpoint_every": RARELY} | options
    return (loop := kind()), loop.start(folder=folder, **options)


def kill(run, work, folder):
    """What a kill would leave after ``work``, if no checkpoint had been written during it."""
    own = record_of(run).folder
    checkpoint = (own / "latest.pt").read_bytes()
    work()
    run.stop(), run.wait()
    shutil.copytree(own, folder, ignore=shutil.ignore_patterns("writer.*"))
    (folder / "latest.pt").write_bytes(checkpoint)
    lines = (folder / "log.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "log.jsonl").write_bytes(b"".join(lines).replace(b'"stop"', b'"pause"') + b'{"poi')
    return folder


def names(run):
    return [each.name for each in run.branches]


@every_loop
def test_lost_steps_and_changes_are_named_and_can_be_switched_to(kind, tmp_path):
    plain, steered = unwatched(kind), unwatched(kind, 11, 1e-3)
    _, first = start(kind, tmp_path / "run")
    first.advance(8)
    folder = kill(
        first, lambda: (first.advance(3), first.set_lr(1e-3), first.advance(4)), tmp_path / "left"
    )
    shutil.rmtree(folder / "snapshots")  # the checkpoint alone is enough
    with pytest.warns(RuntimeWarning, match=r"step 8.*steps 9 to 15; learning .* 1e-3 at step 11"):
        loop, run = start(kind, folder)
    assert run.progress.step == 8 and has(loop, plain[8]) and "set_lr" not in kinds(run)
    for each in (run, tw.open_run(folder, show=False)):
        (branch,) = each.branches
        assert (branch.name, branch.step) == ("cut off at step 15", 8)
        assert [e["step"] for e in branch.events if e["kind"] == "set_lr"] == [11]
        lost = first.history["train/loss"].values[7:]
        assert branch.history["train/loss"].values.tolist() == lost.tolist()
    run.switch("cut off at step 15")
    assert run.progress.step == 15 and has(loop, steered[15])
    run.resume()
    assert run.wait().state == "finished" and has(loop, steered[-1])


@every_loop
def test_a_resume_that_lost_nothing_says_nothing(kind, tmp_path, caplog):
    _, run = start(kind, tmp_path)
    run.advance(8), run.set_lr(1e-3), run.stop(), run.wait()
    for _ in ("stopped", "finished"):
        _, run = start(kind, tmp_path, paused=False)
        assert (run.wait().state, names(run), record_of(run).notice) == ("finished", [], None)
    assert "loses" not in caplog.text


@every_loop
def test_a_change_and_its_undo_outlast_a_kill_before_any_pause(kind, tmp_path):
    plain = unwatched(kind)
    _, run = start(kind, tmp_path / "run")
    run.advance(2), run.set_speed_limit(5), run.resume(), run.set_lr(1e-3)
    (step,) = [e["step"] for e in run.events if e["kind"] == "set_lr"]
    wait_until(lambda: run.progress.step > step + 1)
    with run.hold():
        ignore = shutil.ignore_patterns("writer.*", "*.partial")
        shutil.copytree(tmp_path / "run", tmp_path / "left", ignore=ignore)
    run.stop(), run.wait()
    loop, run = start(kind, tmp_path / "left")
    assert "set_lr" in kinds(run)
    run.undo()
    assert run.progress.step == step and has(loop, plain[step])


def test_many_kills_leave_one_duplicate_and_each_line_that_was_steered_apart(tmp_path, caplog):
    options = {"replay": [tw.at(5).set_lr(1e-3)]}
    _, run = start(Trainer, tmp_path / "run", **options)
    for index, (kept, lost, end) in enumerate([(2, 6, 8), (1, 2, 8), (0, 5, 8), (4, 3, 10)]):
        if kept:
            run.advance(kept)
        folder = kill(run, lambda: run.advance(lost), tmp_path / str(index))  # noqa: B023
        _, run = start(Trainer, folder, **options)
        assert len(names(run)) == 1 and names(run)[0].startswith(f"cut off at step {end}")
        assert names(run) == names(tw.open_run(folder, show=False))
        assert names(run)[0] in record_of(run).notice.text
    assert "steps 8 to 10" in caplog.text
    folder = kill(run, lambda: (run.set_lr(0.1), run.advance(5)), tmp_path / "steered")
    with pytest.warns(RuntimeWarning, match="0.1 at step 7"):
        _, run = start(Trainer, folder, **options)
    _, run = start(Trainer, kill(run, lambda: run.advance(9), tmp_path / "last"), **options)
    assert names(run) == ["cut off at step 12", "cut off at step 16"]


def test_resumes_from_one_checkpoint_of_a_framework_leave_one_duplicate(tmp_path, caplog):
    def fit(stop, **checkpoint):
        replay = [tw.at(stop).stop()]
        watch = tw.lightning.Watch(folder=tmp_path / "run", if_exists="resume", replay=replay)
        keep = [] if checkpoint else [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]
        options = {"callbacks": [watch, *keep], "enable_checkpointing": bool(keep)}
        Fitter.fit(*Lightning().arguments(**options), **checkpoint)
        return watch.run

    fit(9)
    for stop, longest in [(11, 9), (8, 11), (10, 11), (7, 11)]:
        run = fit(stop, ckpt_path=tmp_path / "epoch=0.ckpt")
        assert names(run) == [f"cut off at step {longest}"]
    assert "steps 7 to 10" in caplog.text


def test_an_undo_that_no_checkpoint_has_is_named_and_its_branch_stays(tmp_path):
    plain = unwatched(Trainer)
    _, run = start(Trainer, tmp_path / "run")
    run.advance(3), run.set_lr(0.1), run.advance(3)
    folder = kill(run, lambda: (run.undo(), run.advance(7)), tmp_path / "left")
    with pytest.warns(RuntimeWarning, match='gone back .* to the branch "main"'):
        loop, run = start(Trainer, folder)
    assert run.progress.step == 6 and names(tw.open_run(folder, show=False)) == ["main"]
    run.switch("main")
    assert has(loop, plain[10])
