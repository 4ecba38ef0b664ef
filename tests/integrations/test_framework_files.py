"""A framework's files are never copied or deleted by us, and its checkpoints follow the branch."""

import fnmatch
import os
import signal
from concurrent.futures import Future
from pathlib import Path

import huggingface_hub
import lightning
import pytest
import torch
import transformers
from lightning.pytorch import callbacks, loggers
from torch.utils.tensorboard import SummaryWriter

import trainwidget as tw
from tests.contract.loops import HuggingFace, Lightning
from tests.fixtures import copies_are_dead, quiet_and_strict  # noqa: F401
from tests.support import assert_same_weights
from trainwidget.integrations.frameworks.saved_files import SavedFiles

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
BEST = {"eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}


def saving(every, home=None, **options):
    loop = HuggingFace()
    trainer = loop.made(save_strategy="steps", save_steps=every, **options)
    trainer.args.output_dir = str(home or loop.home.name)
    return loop, trainer, Path(trainer.args.output_dir)


def keeping(home, **options):
    loop, keep = Lightning(), callbacks.ModelCheckpoint(home, **options)
    return loop, keep, loop.arguments(callbacks=[keep], enable_checkpointing=True)


def names(home, pattern="[!_]*"):
    return sorted(each.name for each in home.glob(pattern))


def weights_in(file):
    return {name[4:]: x for name, x in torch.load(file)["state_dict"].items()}


def test_the_users_own_writer_in_lightnings_log_folder_keeps_its_file(tmp_path):
    logger = loggers.TensorBoardLogger(tmp_path)
    run = tw.lightning.start(*Lightning().arguments(logger=logger), paused=True)
    run.advance(2), run.set_lr(1e-3), run.advance(2)
    with SummaryWriter(logger.log_dir, filename_suffix=".mine") as writer:
        writer.add_scalar("mine", 1.0)
    before = {each: each.read_bytes() for each in Path(logger.log_dir).glob("events.*")}
    run.undo(), run.resume(), run.wait()
    assert len(before) == 2 and all(x.read_bytes().startswith(old) for x, old in before.items())


def test_checkpoints_of_abandoned_steps_are_renamed_and_return_with_their_branch():
    _, trainer, home = saving(5)
    run = tw.transformers.start(trainer, paused=True)
    run.advance(7), run.set_lr(1e-6), run.advance(4)
    first = (home / "checkpoint-10/model.safetensors").read_bytes()
    run.undo()
    assert names(home) == ["checkpoint-5"] and len(names(home, "_checkpoint-10.abandoned-*")) == 1
    run.advance(9)
    assert (home / "checkpoint-10/model.safetensors").read_bytes() != first
    run.switch(run.branches[0].name)
    assert names(home) == ["checkpoint-10", "checkpoint-5"] and len(names(home, "_*")) == 2
    assert (home / "checkpoint-10/model.safetensors").read_bytes() == first


def test_with_a_limit_of_one_an_undo_across_a_save_leaves_a_checkpoint_of_this_branch():
    (plain := HuggingFace()).made().train()
    _, trainer, home = saving(10, save_total_limit=1)
    run = tw.transformers.start(trainer, paused=True)
    run.advance(12), run.set_lr(1e-6), run.advance(10), run.undo()
    assert names(home) == ["checkpoint-12"]
    (again := HuggingFace()).made().train(resume_from_checkpoint=str(home / "checkpoint-12"))
    assert again.trainer.state.global_step == 24
    resumed = again.trainer.lr_scheduler.state_dict()["_last_lr"]
    assert resumed == plain.trainer.lr_scheduler.state_dict()["_last_lr"]
    run.resume()
    assert_same_weights(run.wait().model, plain.model)
    assert names(home) == ["checkpoint-24"]


def test_a_best_checkpoint_that_the_trainer_removed_on_abandoned_steps_is_named():
    _, trainer, home = saving(4, save_total_limit=1, **BEST)
    run = tw.transformers.start(trainer, paused=True)
    run.advance(5), run.set_lr(9e-3), run.advance(4)
    with pytest.warns(RuntimeWarning, match="removed .*checkpoint-4, the best"):
        run.undo()
    assert (trainer.state.best_model_checkpoint, names(home)) == (None, ["checkpoint-5"])
    run.resume(), run.wait()
    assert names(home) == [Path(trainer.state.best_model_checkpoint).name]


def test_a_best_checkpoint_that_lightning_removed_on_abandoned_steps_is_named(tmp_path):
    _, keep, arguments = keeping(tmp_path, monitor="val_loss")
    run = tw.lightning.start(*arguments, paused=True)
    run.advance(7), run.set_lr(9e-3), run.advance(6)
    with pytest.warns(RuntimeWarning, match="removed .*step=6.ckpt, the best"):
        run.undo()
    assert (keep.best_model_path, keep.best_model_score, names(tmp_path)) == ("", None, [])
    run.resume(), run.wait()
    assert names(tmp_path) == [Path(keep.best_model_path).name]


@pytest.mark.parametrize("last", [True, "link"])
def test_lightnings_latest_checkpoint_is_of_this_branch_after_an_undo(last, tmp_path):
    loop, keep, arguments = keeping(tmp_path, save_last=last)
    run = tw.lightning.start(*arguments, paused=True)
    run.advance(7), run.set_lr(1e-6), run.advance(6), run.undo()
    assert names(tmp_path) == ["epoch=1-step=7.ckpt", "last.ckpt"]
    for path in (keep.best_model_path, keep.last_model_path):
        assert_same_weights(loop.model, weights_in(path))
    run.resume(), run.wait()
    assert names(tmp_path) == ["epoch=3-step=24.ckpt", "last.ckpt"]


def test_a_discarded_trial_leaves_lightnings_checkpoints_as_they_were(tmp_path):
    _, keep, arguments = keeping(tmp_path, monitor="val_loss", save_last=True)
    run = tw.lightning.start(*arguments, paused=True)
    run.advance(7)
    before, best = {each: each.read_bytes() for each in tmp_path.iterdir()}, keep.best_model_path
    run.try_out("lr", [1e-3, 2e-3], steps=6)
    if run.progress.step != 7:  # one was kept
        assert keep.best_model_path.endswith("step=12.ckpt") and len(names(tmp_path)) == 2
        run.undo()
    assert {each: each.read_bytes() for each in tmp_path.glob("[!_]*")} == before
    assert keep.best_model_path == best and names(tmp_path, "_*")


@pytest.fixture
def uploads(monkeypatch):
    """The files of each upload to the Hub, by the rules of ``upload_folder``."""

    def upload_folder(*_, folder_path, ignore_patterns=(), **options):
        paths = (x.relative_to(folder_path) for x in Path(folder_path).rglob("*") if x.is_file())
        kept = (x for x in paths if not any(fnmatch.fnmatch(x, each) for each in ignore_patterns))
        seen.append((options["commit_message"], sorted(map(str, kept))))
        (done := Future()).set_result(None)
        return done

    def without_a_repository(trainer, **_):
        trainer.push_in_progress = None

    seen = []
    monkeypatch.setattr(huggingface_hub.HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr("transformers.trainer.upload_folder", upload_folder, raising=False)
    monkeypatch.setattr(transformers.Trainer, "init_hf_repo", without_a_repository)
    monkeypatch.setattr(transformers.Trainer, "create_model_card", lambda *_, **__: None)
    return seen


def test_the_hub_gets_what_it_would_unwatched_and_nothing_of_a_trial(uploads):
    options = {"push_to_hub": True, "save_total_limit": 1}
    _, trainer, _ = saving(5, **options)
    trainer.train(), trainer.push_to_hub()
    expected, uploads[:] = uploads[:], []
    loop, trainer, home = saving(5, **options)
    run = tw.transformers.start(trainer, paused=True)
    run.advance(6), run.try_out("lr", [1e-7, 1e-8], steps=6)
    if run.progress.step != 6:  # one was kept
        run.undo()
    assert names(home, "checkpoint-*") == ["checkpoint-5"] and len(names(home, "_*")) == 3
    run.resume(), run.wait(), trainer.push_to_hub()
    assert uploads == expected and len(expected) == 6 and loop


@pytest.mark.parametrize("blocks", [False, True])
def test_a_finished_lightning_run_is_as_it_was_when_its_cell_runs_again(blocks, tmp_path):
    def cell():
        options = {"folder": tmp_path / "run", "if_exists": "resume"}
        keep = callbacks.ModelCheckpoint(tmp_path / "kept", monitor="val_loss", save_last=True)
        own = [keep, callbacks.EMAWeightAveraging(decay=0.5)]
        own += [tw.lightning.Watch(**options)] if blocks else []
        trainer, *rest = (loop := Lightning()).arguments(callbacks=own, enable_checkpointing=True)
        trainer.fit(*rest) if blocks else tw.lightning.fit(trainer, *rest, **options)
        files = {each.name: each.read_bytes() for each in (tmp_path / "kept").iterdir()}
        told = keep.best_model_path, keep.best_model_score, trainer.callback_metrics
        return loop.model, (*told, trainer.global_step, trainer.current_epoch, files)

    (first, before), (second, after) = cell(), cell()
    assert after == before and Path(after[0]).exists() and after[3] == 24
    assert_same_weights(second, first)


@pytest.mark.parametrize("blocks", [False, True])
def test_a_finished_hugging_face_run_is_as_it_was_when_its_cell_runs_again(blocks, tmp_path):
    def cell():
        options = {"folder": tmp_path / "run", "if_exists": "resume"}
        own = {"save_strategy": "epoch", "load_best_model_at_end": True, "greater_is_better": True}
        trainer = (loop := HuggingFace()).made(**own)
        trainer.args.output_dir = str(tmp_path / "out")
        if blocks:
            trainer.add_callback(tw.transformers.Watch(**options))
        trainer.train() if blocks else tw.transformers.train(trainer, **options)
        return loop.model, (trainer.state, names(tmp_path / "out", "*"))

    (first, before), (second, after), (_, last) = cell(), cell(), cell()
    assert last == after == before and after[0].best_model_checkpoint.endswith("checkpoint-6")
    assert_same_weights(second, first)


@pytest.mark.parametrize("kind", [Lightning, HuggingFace])
def test_an_interrupt_of_a_blocking_fit_resumes_from_the_very_step(kind, tmp_path):
    def cell(interrupt_at=None):
        def hook(*_):
            steps.append(watch.run.progress.step)
            if steps[-1] == interrupt_at and steps.count(interrupt_at) == 1:
                os.kill(os.getpid(), signal.SIGINT)

        module = tw.lightning if kind is Lightning else tw.transformers
        loop, watch = kind(), module.Watch(folder=tmp_path, if_exists="resume")
        loop.model.register_forward_hook(hook)
        if kind is Lightning:
            lightning.Trainer.fit(*loop.arguments(callbacks=[watch], num_sanity_val_steps=0))
        else:
            loop.made([watch]).train()
        return loop.model

    (plain := kind()).plain()
    steps, handler = [], signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises((KeyboardInterrupt, SystemExit)):  # Lightning exits on one
            cell(interrupt_at=9)
    finally:
        signal.signal(signal.SIGINT, handler)  # and ignores any further one
    steps.clear()
    assert_same_weights(cell(), plain.model)
    assert steps[0] == 10


def test_after_a_kill_in_a_trial_the_checkpoint_that_it_wrote_over_is_back(tmp_path):
    before, last = SavedFiles(), tmp_path / "last.ckpt"
    last.write_text("kept"), before.add(str(last))
    state = before.state_dict()
    before.set_aside(str(last)), last.write_text("tried")
    SavedFiles().load_state_dict(state)
    assert last.read_text() == "kept"
    assert [each.read_text() for each in tmp_path.glob("_*")] == ["tried"]
