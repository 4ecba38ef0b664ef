"""A callback of Lightning's or Hugging Face's logs through the Watch's run."""

import pytest

import trainwidget as tw
from tests.integrations import test_lightning, test_transformers

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("ignore:.*pin_memory"),
]
pretrained, make = test_transformers.pretrained, test_transformers.make


def tell(run, step):
    run.log_text("story", f"at {step}")
    run.log({"valid/bleu": step})


def assert_told(folder, steps):
    run = tw.open_run(folder, show=False)
    assert dict(run.samples["story"]) == {step: f"at {step}" for step in steps}
    bleu = run.history["valid/bleu"]
    assert bleu.steps.tolist() == bleu.values.tolist() == steps


def test_under_lightning(tmp_path):
    watch = test_lightning.Watch(folder=tmp_path)

    class Tell(test_lightning.lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            tell(watch.run, trainer.global_step)

    test_lightning.fit(test_lightning.Module(), Tell(), watch)
    assert_told(tmp_path, [4, 8, 12])


@pytest.mark.slow
def test_under_hugging_face(make, tmp_path):
    watch = test_transformers.Watch(folder=tmp_path / "run")

    class Tell(test_transformers.transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **parts):
            tell(watch.run, state.global_step)

    make(watch, Tell()).train()
    assert_told(tmp_path / "run", [3, 6, 9])
