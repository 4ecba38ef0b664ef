"""Samples follow the branch, are kept in the folder, and stay within their budget."""

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    hooks,
    loader,
    network,
    plain_loop,
    trainer,
    wait_until,
)
from trainwidget.core.history import History
from trainwidget.core.samples import store


def tell(context):
    context.run.log_text("story", f"rate {context.run.lr:g}")
    context.run.log_images("weights/first", context.model[0].weight)


def start(**options):
    made = trainer(callbacks=[hooks(on_epoch_end=tell)])
    return made.start(loader(), **{"epochs": 3, "show": False} | options)


def stories(run):
    return dict(run.samples["story"])


def test_samples_are_read_by_step_and_leave_no_trace():
    expected, _ = plain_loop(loader(), 3)
    run = start().wait()
    assert stories(run) == dict.fromkeys([7, 14, 21], "rate 0.01")
    assert run.samples["weights/first"][21].size == (8, 16)
    assert_same_weights(run.model, expected)
    assert set(run.history) == {"lr", "train/loss", "train/accuracy"} and len(run.history) == 3
    assert run.events == []
    with pytest.raises(KeyError, match="step 8"):
        run.samples["story"][8]


def test_samples_follow_an_undo_also_for_a_reader_of_the_folder(tmp_path):
    run = start(paused=True, folder=tmp_path)
    reader = tw.open_run(tmp_path, show=False)
    run.advance(9), run.set_lr(0.5), run.advance(6)
    assert stories(run) == {7: "rate 0.01", 14: "rate 0.5"}
    wait_until(lambda: reader.progress.step == 15 and stories(reader) == stories(run))
    run.undo()
    assert stories(run) == {7: "rate 0.01"}
    run.advance(6)
    assert stories(run) == {7: "rate 0.01", 14: "rate 0.01"}
    run.switch(run.branches[0].name)
    assert stories(run) == {7: "rate 0.01", 14: "rate 0.5"}
    run.stop()
    assert stories(reader.wait()) == stories(run)
    run.rewind(0)
    assert run.samples == {}
    run.stop()


def test_samples_survive_a_resume_and_a_save_elsewhere(tmp_path):
    first = start(paused=True, folder=tmp_path / "a")
    first.advance(9), first.stop()
    run = start(folder=tmp_path / "a", if_exists="resume").wait()
    run.save(tmp_path / "b")
    for each in (run, *(tw.open_run(tmp_path / name, show=False) for name in "ab")):
        assert list(each.samples["story"]) == [7, 14, 21]
        old, new = (np.asarray(one.samples["weights/first"][7]) for one in (first, each))
        np.testing.assert_array_equal(old, new)


def test_a_cell_can_log_also_through_the_folder_and_after_the_end(tmp_path):
    run = start(paused=True, folder=tmp_path)
    run.advance(2)
    run.log_text("../note", "replaced")
    reader = tw.open_run(tmp_path, show=False)
    reader.log_text("../note", ["one", "two"])
    reader.log_images("noise", torch.rand(3, 700, 700))
    assert dict(reader.samples["../note"]) == {2: "one\n\ntwo"}
    run.resume(), run.wait()
    run.log({"test/accuracy": torch.tensor(0.5)})
    run.log_text("../note", "done")
    saved = tw.open_run(tmp_path, show=False)
    assert (saved.state, saved.samples["../note"][21]) == ("finished", "done")
    assert saved.history["test/accuracy"].values.tolist() == [0.5]
    assert saved.samples["noise"][2].size == (700, 700)


def test_a_watched_loop_logs_samples_at_its_step(tmp_path):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    with tw.watch(optimizer, show=False, folder=tmp_path) as run:
        for step in (1, 2, 3):
            optimizer.step()
            run.log_text("story", str(step))
    assert stories(run) == stories(tw.open_run(tmp_path, show=False)) == {1: "1", 2: "2", 3: "3"}


def test_samples_follow_a_rewind_of_a_watched_loop():
    model, data, laps = network(), batches(48), iter(range(100))
    optimizer = adam(model)
    with tw.watch(optimizer, model=model, show=False) as run:
        for _ in run.epochs(2):
            for x, y in run.batches(data):
                optimizer.zero_grad()
                (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
                optimizer.step()
                run.log(loss=loss)
                run.log_text("story", repr(loss.item()))
                if next(laps) == 3:
                    run.rewind(2), run.resume()
    losses = run.history["train/loss"].values.tolist()
    assert stories(run) == dict(zip(range(1, 7), map(repr, losses), strict=True))
    assert len(run.branches) == 1


def test_many_steps_are_thinned_evenly_in_memory_and_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MOST_STEPS", 10)
    each_batch = hooks(on_batch_end=lambda context: context.run.log_text("story", "the same"))
    run = trainer(callbacks=[each_batch]).fit(loader(), epochs=15, show=False, folder=tmp_path)
    steps = list(run.samples["story"])
    assert (len(steps), steps[0], steps[-1]) == (10, 1, 105)
    assert np.diff(steps).max() <= 2 * 105 / 9
    assert len(list((tmp_path / "samples").iterdir())) == 10


def test_the_budget_takes_from_the_heaviest_name_and_from_other_branches_first(monkeypatch):
    monkeypatch.setattr(store, "MOST_BYTES", 1050)
    kept, abandoned, curves = store.SampleStore(), History(), History()
    for step in range(5):
        kept.add(abandoned, "heavy", step, "txt", b"a" * 100)
    for step in range(30):
        kept.add(curves, "heavy", step, "txt", b"b" * 100)
        kept.add(curves, "light", step, "txt", b"c")
        assert sum(each.size for name in kept.kept.values() for each in name) <= 1050
    assert {name: len(each) for name, each in kept.on(curves).items()} == {"heavy": 10, "light": 30}
    assert kept.on(abandoned) == {}


def test_bad_input_is_refused_at_the_call_and_the_run_goes_on():
    run = start(paused=True)
    with pytest.raises(TypeError, match="name comes first"):
        run.log_images(torch.rand(8, 8), "digits")
    with pytest.raises(TypeError, match="decode"):
        run.log_text("story", torch.arange(3))
    with pytest.raises(ValueError, match="no range"):
        run.log_images("digits", torch.rand(8, 8), value_range=(1, 0))
    with pytest.raises(ValueError, match="no step in them"):
        for number in range(33):
            run.log_text(f"story {number}", "text")
    run.log_text("story 0", "long" * 9000)
    assert len(run.samples["story 0"][0]) == 20_000
    run.advance(1), run.stop()
    assert run.state == "stopped"


def test_names_that_no_file_could_have_are_kept_whole(tmp_path):
    names = ["я" * 37, "я" * 300 + "1", "я" * 300 + "2", "a\ud800", "a+name"]
    run = trainer().start(loader(), epochs=1, folder=tmp_path / "a", paused=True, show=False)
    for index, name in enumerate(names):
        run.log_text(name, str(index))
    run.stop()
    samples = tw.open_run(tmp_path / "a", show=False).samples
    assert [samples[name][0] for name in names] == list("01234")
