"""Stored folders of watched loops, and of the present format, still open, resume and go back."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.support import kinds

HERE = Path(__file__).parent
X = torch.linspace(-1, 1, 24).reshape(12, 2)

pytestmark = pytest.mark.filterwarnings("ignore:.*not exact")  # on another processor, or torch


def line():
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def ours(**options):
    trainer = tw.Trainer(*line(), torch.nn.MSELoss())
    data = X, X.sum(1, keepdim=True)
    return trainer.start(data, data, epochs=3, batch_size=4, seed=0, show=False, **options)


def watched(**options):
    model, optimizer = line()

    def loop(run):
        count = 0
        for _ in run.epochs(3):
            for x in run.batches(X.split(4)):
                count += 1
                loss = (model(x) - 1 / count).square().mean()
                optimizer.zero_grad(), loss.backward(), optimizer.step()
                run.log(loss=loss)

    return tw.watch(optimizer, model=model, show=False, **options).start(loop)


@pytest.mark.parametrize("version", ["version-3", "version-4"])
@pytest.mark.parametrize(("name", "start"), [("trainer", ours), ("watched", watched)])
def test_a_folder_with_a_branch(version, name, start, tmp_path):
    folder = shutil.copytree(HERE / version / name, tmp_path / "run")
    saved = tw.open_run(folder, show=False)
    assert (saved.state, saved.progress.step, saved.lr) == ("stopped", 5, 0.05)
    run = start(folder=folder, if_exists="resume", paused=True)
    run.switch("lr 0.2 at step 2")
    assert (run.progress.step, run.lr) == (4, 0.2)
    run.undo(), run.resume()
    torch.testing.assert_close(run.wait().model.weight, start().wait().model.weight)


def test_a_watched_loops_folder_of_format_version_2_has_no_checkpoint_and_goes_on(tmp_path):
    folder = shutil.copytree(HERE / "version-2-watched", tmp_path / "run")
    before = tw.open_run(folder, show=False).history["train/loss"].values.tolist()
    run = watched(folder=folder, if_exists="resume").wait()
    assert run.history["train/loss"].values.tolist()[:4] == before and len(before) == 4
    assert (run.progress.step, kinds(run)) == (13, ["set_lr", "reopen"])


def searched(**options):
    """The program of version-3-range, which had range(1, 4), enumerate() and no state=."""

    class Counting(torch.nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * (1 + self.calls / 50)

    torch.manual_seed(0)
    model, losses, rng = Counting(2, 1), [], np.random.default_rng(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    average, sums = [each.detach().clone() for each in model.parameters()], {"seen": np.zeros(3)}

    def loop(run):
        count, hidden = 0, torch.zeros(())
        for epoch in run.epochs(1, 4):
            for i, x in run.enumerate(X.split(4)):
                count += 1
                loss = (model(x + hidden) - epoch / count - i * rng.random()).square().mean()
                optimizer.zero_grad(), loss.backward(), optimizer.step(), scheduler.step()
                hidden = 0.5 * hidden + 0.1 * loss.detach()
                losses.append(loss.item())
                sums["seen"][i] += 1
                for kept, live in zip(average, model.parameters(), strict=True):
                    kept.lerp_(live.detach(), 0.5)
                run.log(loss=loss)

    options.setdefault("state", [losses, average, sums, "hidden"])
    run = tw.watch(optimizer, model=model, show=False, **options).start(loop)
    return run, [losses, average, sums, model.weight]


@pytest.mark.parametrize("undoes", [False, True])
def test_a_folder_of_format_3_resumes_exactly_once_its_program_lists_its_state(undoes, tmp_path):
    folder = shutil.copytree(HERE / "version-3-range", tmp_path / "run")
    saved = tw.open_run(folder, show=False)
    assert (len(saved.history["train/loss"].values), kinds(saved).count("set_lr")) == (5, 1)
    run, kept = searched(folder=folder, if_exists="resume", paused=True)
    assert (run.progress.step, len(kept[0]), run.untracked) == (5, 5, ())
    if undoes:
        run.undo()
    run.resume(), run.wait()
    whole, expected = searched(replay=[] if undoes else [tw.at(2).set_lr(0.02)])
    assert whole.wait().progress.step == run.progress.step == 9
    torch.testing.assert_close(kept, expected)


def test_a_folder_of_format_version_4_with_listed_state(tmp_path):
    folder = shutil.copytree(HERE / "version-4" / "listed", tmp_path / "run")
    run, kept = searched(folder=folder, if_exists="resume", paused=True)
    assert (run.progress.step, len(kept[0]), run.untracked) == (5, 5, ())
    run.undo(), run.resume(), run.wait()
    whole, expected = searched()
    assert whole.wait().progress.step == run.progress.step == 9
    torch.testing.assert_close(kept, expected)


def test_without_that_list_its_resume_gives_the_line_to_paste(tmp_path):
    folder = shutil.copytree(HERE / "version-3-range", tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="resume is not exact") as said:
        searched(folder=folder, if_exists="resume", state=[])[0].wait()
    text = next(str(x.message) for x in said if "resume is" in str(x.message))
    line = text.partition("state=")[2].removesuffix(".")
    assert set(json.loads(line)) == {
        "losses",
        "average",
        "sums",
        "hidden",
    }
