"""Stored folders of watched loops, and of the present format, still open, resume and go back."""

import shutil
from pathlib import Path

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


@pytest.mark.parametrize(("name", "start"), [("trainer", ours), ("watched", watched)])
def test_a_folder_of_format_version_3(name, start, tmp_path):
    folder = shutil.copytree(HERE / "version-3" / name, tmp_path / "run")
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
