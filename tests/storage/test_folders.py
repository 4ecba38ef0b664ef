"""What is written when, and what is refused."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import trainwidget as tw
from harness.kills import processes
from tests import support
from tests.storage import jobs
from tests.storage.compare import assert_same_record
from tests.support import assert_same_weights, blobs, loader, trainer, wait_until, weights
from trainwidget import storage
from trainwidget.core import history
from trainwidget.core.facts import Branch
from trainwidget.core.record import Record
from trainwidget.core.run import record_of
from trainwidget.storage import checkpoints, log

VERSION_1 = Path(__file__).parent / "version-1"


def fit(folder, made=None, **options):
    arguments = {"epochs": 2, "show": False, "folder": folder, **options}
    return (made or trainer()).fit(loader(), blobs(30), **arguments)


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


@pytest.fixture
def written(monkeypatch):
    """The step of each checkpoint."""
    steps, write = [], checkpoints.write

    def spy(file, content):
        if file.name == "latest.pt":
            steps.append(content["progress"]["step"])
        write(file, content)

    monkeypatch.setattr(checkpoints, "write", spy)
    return steps


@pytest.mark.parametrize(
    ("every", "steps"),
    [(tw.Every(steps=10), [0, 10, 20, 30, 35]), (tw.Every(epochs=2), [0, 14, 28, 35])],
)
def test_checkpoints_follow_the_interval_and_replace_each_other(tmp_path, written, every, steps):
    fit(tmp_path, epochs=5, checkpoint_every=every)
    assert written == steps
    assert sorted(each.name for each in tmp_path.glob("*.pt*")) == ["best.pt", "latest.pt"]


@pytest.mark.parametrize(("seconds_a_step", "steps"), [(0.001, [0, 21]), (50, [0, 7, 14, 21])])
def test_by_default_only_epochs_that_take_a_while_are_saved(
    tmp_path, written, monkeypatch, seconds_a_step, steps
):
    made = trainer()
    monkeypatch.setattr(
        tw.core.timing.Clock,
        "now",
        lambda _: made.run.progress.step * seconds_a_step if made.run else 0,
    )
    fit(tmp_path, made, epochs=3)
    assert written == steps


def test_an_hour_of_short_epochs_is_saved_seventeen_times(tmp_path, written, monkeypatch):
    made = trainer()
    monkeypatch.setattr(
        tw.core.timing.Clock, "now", lambda _: made.run.progress.step * 20 if made.run else 0
    )
    made.fit(blobs(8), epochs=180, folder=tmp_path, show=False)
    assert written[:7] == [0, 1, 2, 4, 8, 16, 31]
    assert (len(written), max(np.diff(written))) == (17, 15)


def test_a_pause_is_saved_only_if_something_has_changed(tmp_path, written):
    run = trainer().start(loader(), epochs=2, folder=tmp_path, paused=True, show=False)
    run.advance(3)
    run.predict(blobs()[0])
    run.pause()
    assert written == [0, 3]
    with run.hold(), torch.no_grad():
        run.model[0].weight.zero_()
    run.pause()
    assert not storage.read_checkpoint(tmp_path)["model"]["0.weight"].any()
    run.rewind(1)
    assert written == [0, 3, 3, 1]
    run.stop()


def test_keeping_a_folder_changes_nothing(tmp_path):
    run = fit(tmp_path, checkpoint_every=tw.Every(steps=3))
    assert_same_weights(run.model, support.plain_loop(loader(), 2)[0])


def test_a_folder_is_never_overwritten(tmp_path):
    run = fit(tmp_path / "run")
    before = contents(tmp_path / "run")
    with pytest.raises(FileExistsError, match="holds a run already"):
        fit(tmp_path / "run")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "log.jsonl").write_text("mine")
    for place in (tmp_path / "notes", tmp_path / "notes" / "log.jsonl"):
        with pytest.raises(FileExistsError, match="not a run's folder"):
            fit(place, if_exists="resume")
        with pytest.raises(FileExistsError, match="nothing is overwritten"):
            run.save(place)
    for _ in range(2):
        fit(tmp_path / "run", if_exists="new")
    assert tw.open_run(tmp_path / "run-3", show=False).state == "finished"
    assert contents(tmp_path / "run") == before
    assert contents(tmp_path / "notes") == {"log.jsonl": b"mine"}


def flip(name):
    def damage(folder):
        data = bytearray((folder / name).read_bytes())
        at = len(data) // 2
        if name.endswith(".pt"):  # inside a tensor, where torch.load would not notice
            with zipfile.ZipFile(folder / name) as archive:
                at = data.index(archive.read("archive/data/0"))
        data[at] ^= 1
        (folder / name).write_bytes(data)

    return damage


def halve(name):
    return lambda folder: (folder / name).write_bytes(contents(folder)[name][:500])


def rewrite(**changes):
    return lambda folder: torch.save(
        torch.load(folder / "latest.pt") | changes, folder / "latest.pt"
    )


def other_model(*layers):
    model = nn.Sequential(*layers)
    return tw.Trainer(model, support.adam(model), nn.CrossEntropyLoss())


DAMAGE = {
    "flipped checkpoint": (flip("latest.pt"), r"latest\.pt is damaged"),
    "short checkpoint": (halve("latest.pt"), r"latest\.pt is damaged"),
    "no checkpoint": (lambda folder: (folder / "latest.pt").unlink(), r"latest\.pt is missing"),
    "newer": (rewrite(version=99), r"latest\.pt has format version 99"),
    "foreign": (rewrite(format="other"), r"latest\.pt was not written by trainwidget"),
    "object": (rewrite(extra=range(3)), r"latest\.pt .*more than tensors and plain data"),
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    fit(folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def assert_refused(folder, made, match, **options):
    """The model, the run that is training it and the folder are left as they were."""
    going = made.start(loader(), epochs=1, paused=True, show=False)
    before = weights(made.model), contents(folder)
    with pytest.raises(tw.FolderError, match=match):
        fit(folder, made, if_exists="resume", **options)
    assert going.state == "paused"
    assert_same_weights(made.model, before[0])
    assert contents(folder) == before[1]
    going.stop()


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_refused_by_name(folder, kind):
    damage, match = DAMAGE[kind]
    damage(folder)
    assert_refused(folder, trainer(), match)


def two_groups(model):
    return torch.optim.Adam([{"params": part.parameters()} for part in (model[:2], model[2:])])


@pytest.mark.parametrize(
    ("make", "options", "match"),
    [
        (lambda: other_model(nn.Linear(8, 3)), {}, r"another model: 0.weight is \(16, 8\)"),
        (lambda: other_model(*support.network(), nn.Tanh()), {}, "the layers differ"),
        (lambda: trainer(lambda m: torch.optim.SGD(m.parameters())), {}, "Adam, not SGD"),
        (lambda: trainer(two_groups), {}, "another optimizer"),
        (trainer, {"epochs": 1}, "had epochs=2, and now has epochs=1"),
        (trainer, {"scheduler": "cosine"}, "had scheduler=None"),
        (trainer, {"epochs": None, "phases": [tw.Phase("a", epochs=2)]}, "another plan"),
        (trainer, {"monitor": "valid/accuracy"}, "monitors the min of 'valid/loss'"),
    ],
)
def test_another_runs_checkpoint_is_refused(folder, make, options, match):
    assert_refused(folder, make(), match, **options)


def test_a_phase_that_was_added_with_code_has_to_be_given_again(tmp_path):
    more = tw.Phase("more", epochs=1, on_begin=lambda context: None)
    run = fit(tmp_path)
    run.add_phase(more)
    run.wait()
    assert_refused(tmp_path, trainer(), "at the end of phases")
    phases = [tw.Phase("train", epochs=2), more]
    assert_same_weights(
        fit(tmp_path, epochs=None, phases=phases, if_exists="resume").model, run.model
    )


def test_open_run_names_what_is_wrong(folder):
    with pytest.raises(tw.FolderError, match="holds no run"):
        tw.open_run(folder / "nothing")
    status = json.loads((folder / "status.json").read_text())
    for text, match in [
        (json.dumps(status | {"version": 99}), "format version 99"),
        (json.dumps(status | {"run": status["run"] | {"plan": 3}}), r"status\.json is damaged"),
        ("", r"status\.json is damaged"),
    ]:
        (folder / "status.json").write_text(text)
        with pytest.raises(tw.FolderError, match=match):
            tw.open_run(folder)
    fit(folder, if_exists="resume")  # a resume does not need that file, and writes it anew
    assert tw.open_run(folder, show=False).progress.step == 14


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on a file's size.")
def test_a_full_disk_warns_and_training_goes_on(tmp_path):
    ours, theirs = processes().Pipe()
    job = processes().Process(target=jobs.job_on_a_full_disk, args=(tmp_path, theirs))
    job.start()
    theirs.close()
    during, litter, said = ours.recv()
    job.join()
    assert (during, litter) == (8, [])
    assert ["File too large" in text for text in said if "a checkpoint" in text] == [True]
    model, losses = support.plain_loop(loader(), 3)
    assert_same_weights(storage.read_checkpoint(tmp_path)["model"], model)
    assert tw.open_run(tmp_path, show=False).history["train/loss"].values.tolist() == losses


def test_a_run_leaves_alone_a_folder_that_was_deleted_and_made_again(tmp_path):
    old = trainer().start(loader(), epochs=5, folder=tmp_path / "run", paused=True, show=False)
    with pytest.warns(RuntimeWarning, match="another run has taken it"):
        (tmp_path / "run").rename(tmp_path / "bin")
        new = fit(tmp_path / "run")
        before = contents(tmp_path / "run")
        old.resume()
        old.wait()
    assert contents(tmp_path / "run") == before
    assert_same_record(tw.open_run(tmp_path / "run", show=False), new)


def test_an_ended_run_goes_on_in_its_folder_unless_another_has_had_it(tmp_path):
    run = fit(tmp_path)
    run.add_epochs(1)
    run.wait()
    assert storage.read_checkpoint(tmp_path)["progress"]["epoch"] == 3
    fit(tmp_path, if_exists="resume", epochs=5)
    with pytest.warns(RuntimeWarning, match="no longer kept"):
        run.add_epochs(1)
        run.wait()
    assert storage.read_checkpoint(tmp_path)["progress"]["epoch"] == 5


def test_save_moves_a_run_to_another_folder(tmp_path):
    run = trainer().start(loader(), epochs=2, folder=tmp_path / "a", paused=True, show=False)
    run.advance(3)
    run.save(tmp_path / "b")
    run.save(tmp_path / "b")
    run.resume()
    run.wait()
    assert [storage.read_checkpoint(tmp_path / n)["progress"]["step"] for n in "ab"] == [3, 14]
    assert tw.open_run(tmp_path / "a", show=False).state == "stopped"


def test_saved_and_live_runs_can_be_overlaid(folder):
    saved, live = tw.open_run(folder, show=False), fit(None, epochs=1)
    alone, together = (saved.plot(*others).axes[0].lines for others in ([], [live]))
    assert {max(line.get_xdata(), default=0) for line in together} >= {7, 14}
    assert len(together) > len(alone)


def test_a_writer_needs_no_trainer(tmp_path):
    for session in range(2):
        record = Record()
        writer = storage.Writer(claim := storage.claim(tmp_path, "resume"), record, None)
        if claim.holds_run:
            record.go_on_from(log.read_up_to(tmp_path, mark := storage.status.read(tmp_path).mark))
            writer.resume(mark)
        writer.start()
        history.extend(record.history, "<b>loss</b>", [session], [float("nan")])
        record.set_state("finished")
        wait_until(lambda: storage.Reader(tmp_path).record.state == "finished")
    assert np.isnan(storage.Reader(tmp_path).record.history["<b>loss</b>"].values).sum() == 2


@pytest.mark.parametrize("seed", range(5))
def test_every_length_of_the_log_is_the_run_as_it_stood(tmp_path, seed):
    chance, record, writer, past = (
        np.random.default_rng(seed),
        Record(),
        log.LogWriter(tmp_path),
        [],
    )

    def view(record):
        curves = {name: each.values.tobytes() for name, each in record.history.items() if len(each)}
        return curves, record.history.epochs, record.events[:], len(record.branches)

    for turn in range(60):
        for name in chance.choice(["a", "b", "c"], 2):
            history.extend(
                record.history, str(name), [turn], [chance.choice([0.1, np.nan, np.inf])]
            )
        history.add_epoch(record.history, {"step": turn})
        record.note("pause", "code", turn=turn)
        if chance.random() < 0.2:
            points = {name: chance.integers(len(each) + 1) for name, each in record.history.items()}
            record.branches += (Branch(0, history.tail(record.history, 0), record.events[1:]),)
            record.history = history.head(record.history, {"points": points, "epochs": turn // 3})
            record.events = record.events[: turn // 4]
        if chance.random() < 0.6:
            writer.append(record, {})
            past.append((writer.mark, view(record)))
    assert [view(log.read_up_to(tmp_path, mark)) for mark, _ in past] == [seen for _, seen in past]


def skip_if_dropout_draws_otherwise():
    """Builds of torch differ in it, and the stored runs have drawn theirs already."""
    torch.manual_seed(0)
    if torch.dropout(torch.ones(8), 0.5, True).tolist() != [0, 0, 2, 0, 0, 0, 2, 2]:
        pytest.skip("It opened and resumed, but this torch cannot repeat its first steps.")


@pytest.mark.filterwarnings("ignore:This resume is not exact. the version of torch")
def test_a_folder_of_format_version_1_opens_and_resumes(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    saved = tw.open_run(folder, show=False)
    assert (saved.state, saved.progress.step, saved.lr) == ("stopped", 10, 3e-3)
    assert ([branch.step for branch in saved.branches], saved.best.step) == ([4], 7)

    def slow_down(step, optimizer):
        optimizer.param_groups[0]["lr"] = 1e-2 if step < 4 else 3e-3

    model, _ = support.plain_loop(loader(), 2, before_step=slow_down)
    resumed = fit(folder, if_exists="resume")
    skip_if_dropout_draws_otherwise()
    # Another processor rounds differently, and Adam blows that up in a bias ahead of BatchNorm.
    torch.testing.assert_close(resumed.model[4].weight, model[4].weight, atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*not exact")  # on another processor, or another torch
def test_a_folder_of_format_version_2_opens_resumes_and_goes_back(tmp_path):
    folder = shutil.copytree(VERSION_1.with_name("version-2"), tmp_path / "run")
    saved = tw.open_run(folder, show=False)
    assert (saved.state, saved.branch.name, saved.config["width"]) == (
        "stopped",
        "lr 3e-3 at step 4",
        16,
    )
    assert (saved.samples["note"], saved._record.views[0].kind) == ({10: "<b>ten</b>"}, "matrix")
    options = {"epochs": 2, "show": False, "folder": folder, "if_exists": "resume", "paused": True}
    resumed = trainer().start(loader(), blobs(30), **options)
    resumed.switch("lr 0.1 at step 4")
    assert (resumed.progress.step, resumed.lr) == (6, 0.1)
    resumed.undo(), resumed.resume(), resumed.wait()
    skip_if_dropout_draws_otherwise()
    model, _ = support.plain_loop(loader(), 2)
    torch.testing.assert_close(resumed.model[4].weight, model[4].weight, atol=1e-4, rtol=1e-3)


def test_what_undo_leaves_is_known_to_a_reader(tmp_path):
    run = trainer().start(loader(), epochs=1, folder=tmp_path, paused=True)
    record_of(run).untracked = ("buffer", "losses")
    run.stop()
    assert record_of(tw.open_run(tmp_path, show=False)).untracked == ("buffer", "losses")
