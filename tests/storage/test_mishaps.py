"""A save that fails says so, and one damaged file does not block the rest."""

import errno
import os
import warnings
from collections import Counter

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import adam, assert_same_weights, hooks, loader, network, plain_loop, trainer
from trainwidget import storage
from trainwidget.storage import log


def no_space(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


def saved_step(folder):
    return storage.read_checkpoint(folder)["progress"]["step"]


def test_save_raises_on_a_full_disk_and_can_be_tried_again(tmp_path, monkeypatch):
    run = trainer().start(loader(), epochs=2, folder=tmp_path / "a", paused=True, show=False)
    run.advance(3)
    with monkeypatch.context() as full:
        full.setattr(torch, "save", no_space)
        with pytest.warns(RuntimeWarning, match="Could not write a checkpoint"):
            run.advance(2)
        for name in "ab":
            with pytest.raises(tw.CommandError, match=r"not saved.*No space left"):
                run.save(tmp_path / name)
    assert (run.state, saved_step(tmp_path / "a")) == ("paused", 3)
    assert list((tmp_path / "b").iterdir()) == []
    run.advance()
    assert saved_step(tmp_path / "a") == 6  # it is still kept there
    run.save(tmp_path / "b")
    assert saved_step(tmp_path / "b") == 6
    run.stop()


def test_an_ended_run_that_cannot_be_saved_stays_as_it_ended(tmp_path, monkeypatch):
    run = trainer().fit(loader(), epochs=1, show=False)
    with monkeypatch.context() as full, pytest.raises(tw.CommandError, match="No space left"):
        full.setattr(torch, "save", no_space)
        run.save(tmp_path)
    assert run.state == "finished"
    run.save(tmp_path)
    assert saved_step(tmp_path) == 7


def test_the_last_checkpoint_has_a_warning_of_its_own(tmp_path, monkeypatch):
    fill = hooks(on_batch_end=lambda _: monkeypatch.setattr(torch, "save", no_space))
    options = {"folder": tmp_path, "checkpoint_every": tw.Every(steps=2), "show": False}
    with pytest.warns(RuntimeWarning, match="Could not write") as said:
        run = trainer(callbacks=[fill]).fit(loader(), epochs=1, **options)
    about = [str(each.message).split(" to ")[0] for each in said]
    assert about == ["Could not write a checkpoint", "Could not write the last checkpoint"]
    assert "last checkpoint" in run.summary()


def test_save_raises_if_the_state_cannot_be_stored(tmp_path):
    class Odd(nn.Linear):
        def get_extra_state(self):
            return range(3)

        def set_extra_state(self, state):
            pass

    model = Odd(8, 3)
    run = tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit(loader(), epochs=1, show=False)
    with pytest.warns(RuntimeWarning, match="range"), pytest.raises(tw.CommandError):
        run.save(tmp_path)


def watched(**options):
    optimizer = adam(model := network())
    with tw.watch(optimizer, show=False, **options) as run:
        for x, y in loader():
            (loss := nn.functional.cross_entropy(model(x), y)).backward()
            optimizer.step()
            run.log(loss=loss)
    return run


def test_save_of_a_watched_run_raises_too(tmp_path, monkeypatch):
    run = watched()
    with monkeypatch.context() as full, pytest.raises(tw.CommandError, match="No space left"):
        full.setattr(log.LogWriter, "_write", no_space)
        run.save(tmp_path)
    run.save(tmp_path)
    assert len(tw.open_run(tmp_path, show=False).history["train/loss"]) == 7


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])


def flip(file):
    file.write_bytes(file.read_bytes().replace(b"0.01", b"0.02", 1))


def lose(file):
    file.unlink()


def fit(folder, **options):
    arguments = {"if_exists": "resume", "checkpoint_every": tw.Every(steps=7), "show": False}
    return trainer().fit(loader(), folder=folder, **arguments, **options)


@pytest.mark.parametrize(("damage", "words"), [(lose, "missing"), (cut, "cut"), (flip, "damaged")])
def test_a_resume_goes_on_without_its_log_and_says_what_is_missing(tmp_path, damage, words):
    fit(tmp_path, epochs=2)
    damage(tmp_path / "log.jsonl")
    with pytest.warns(RuntimeWarning, match=rf"log\.jsonl is {words}.* to 14 are missing") as said:
        run = fit(tmp_path, epochs=3)
    assert_same_weights(run.model, plain_loop(loader(), 3)[0])
    steps = run.history["train/loss"].steps.tolist()
    kept = len(steps) - 7
    assert steps == [*range(1, kept + 1), *range(15, 22)]
    assert kept >= 7 if damage is cut else kept == 0
    assert f"steps {kept + 1} to" in str(said[0].message)
    assert (tmp_path / "log.jsonl.damaged").exists() == (damage is not lose)
    assert tw.open_run(tmp_path, show=False).history["train/loss"].steps.tolist() == steps
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(tmp_path, epochs=4)


@pytest.mark.parametrize("name", ["status.json", "best.pt", "writer.id"])
@pytest.mark.parametrize("damage", [lose, cut])
def test_no_other_file_is_needed_for_a_resume(tmp_path, name, damage):
    fit(tmp_path, epochs=1)
    damage(tmp_path / name)
    run = fit(tmp_path, epochs=2)
    assert run.history["train/loss"].values.tolist() == plain_loop(loader(), 2)[1]
    assert torch.load(tmp_path / "best.pt")["model"].keys() == run.model.state_dict().keys()


def test_a_watched_run_goes_on_without_its_status_or_its_log(tmp_path):
    watched(folder=tmp_path)
    cut(tmp_path / "status.json")
    assert len(watched(folder=tmp_path, if_exists="resume").history["train/loss"]) == 14
    lose(tmp_path / "log.jsonl")
    with pytest.warns(RuntimeWarning, match="steps 1 to 14 are missing"):
        assert watched(folder=tmp_path, if_exists="resume").progress.step == 21


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda_every_file_holds_cpu_tensors(tmp_path):
    trainer(device="cuda").fit(loader(), loader(), epochs=2, folder=tmp_path, show=False)
    places = set()
    for file in tmp_path.rglob("*.pt"):
        torch.load(file, map_location=lambda data, place: places.add(place) or data)
    assert places == {"cpu"}


def test_a_file_that_a_reader_holds_is_replaced_once_it_lets_go(tmp_path, monkeypatch):
    tries, replace = Counter(), os.replace

    def as_on_windows(source, target):
        tries[target] += 1
        if tries[target] % 4:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    run = trainer().fit(loader(), epochs=2, folder=tmp_path / "a", show=False)
    assert saved_step(tmp_path / "a") == run.progress.step
    assert tw.open_run(tmp_path / "a", show=False).state == "finished"
