"""Folders of format 3 from Lightning and Hugging Face, killed at step 9 after a rate at step 2."""

import shutil
from pathlib import Path

import pytest
import torch

import trainwidget as tw
from tests.storage.frameworks import in_lightning, in_transformers

pytestmark = pytest.mark.filterwarnings(
    "ignore:::lightning",
    "ignore:.*pin_memory",
    "ignore:.*not exact",  # on another processor
)


def outcome(name, trainer, run):
    """The weights, and what the framework and its early stopping have counted."""
    if name == "lightning":
        told = [*run.model.means, trainer.early_stopping_callback.wait_count, trainer.global_step]
    else:
        rows, stopping = trainer.state.log_history, trainer.callback_handler.callbacks[1]
        told = [row[key] for row in rows for key in row if key.endswith(("loss", "step"))]
        told.append(stopping.early_stopping_patience_counter)
    return list(run.model.parameters()), told


@pytest.mark.parametrize("undoes", [False, True])
@pytest.mark.parametrize(
    ("name", "made"), [("lightning", in_lightning), ("transformers", in_transformers)]
)
def test_it_opens_resumes_and_goes_back_past_the_resume(name, made, undoes, tmp_path):
    def start(**options):
        arguments = made(tmp_path / "out")
        return arguments[0], getattr(tw, name).start(*arguments, show=False, **options)

    folder = shutil.copytree(Path(__file__).parent / f"version-3-{name}", tmp_path / "run")
    saved = tw.open_run(folder, show=False)
    assert (saved.progress.step, len(saved.history["train/loss"])) == (9, 9)
    trainer, run = start(replay=[] if undoes else [tw.at(2).set_lr(0.03)])
    expected = outcome(name, trainer, run.wait())
    trainer, run = start(folder=folder, if_exists="resume", paused=True)
    if undoes:
        run.advance(1), run.undo()
        assert run.progress.step == 2
        run.rewind(0)
    run.resume()
    torch.testing.assert_close(outcome(name, trainer, run.wait()), expected, rtol=1e-5, atol=1e-6)
