"""What people do in the frameworks' hooks, and what the chart must then say."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import lightning
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.contract.loops import VALID, HuggingFace, Lightning, Module, Net, rows
from tests.support import adam, assert_same_weights, loader, network, weights
from trainwidget.core.run import record_of

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")


def test_the_chart_follows_a_subclasses_loss():
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            seen.append(loss := 7 * model(**inputs)["loss"])
            return loss

    seen, loop = [], HuggingFace()
    arguments = loop.made(eval_strategy="no", gradient_accumulation_steps=1, max_steps=3).args
    run = tw.transformers.train(Weighted(loop.model, arguments, None, loop.data), show=False)
    assert run.history["train/loss"].values == pytest.approx([each.item() for each in seen])


def test_named_evaluation_sets_have_columns_and_the_trainers_monitor_picks_the_best():
    options = {"metric_for_best_model": "eval_far_loss", "greater_is_better": False}
    trainer = HuggingFace().made(**options)
    trainer.eval_dataset = OrderedDict(near=rows(*VALID), far=rows(VALID[0] * 3, VALID[1]))
    run = tw.transformers.train(trainer, show=False)
    far = [row["eval_far_loss"] for row in trainer.state.log_history if "eval_far_loss" in row]
    (name,) = [each for each in run.history.epochs[0] if "far" in each and "loss" in each]
    assert [row[name] for row in run.history.epochs] == pytest.approx(far)
    assert run.best.value == pytest.approx(min(far))


def test_a_model_that_the_trainer_wraps_in_data_parallel_has_one_loss_a_step(monkeypatch):
    class TwoDevices(torch.nn.DataParallel):
        """As on two GPUs, each half of a batch goes through the model on a thread of its own."""

        def forward(self, x, labels):
            with ThreadPoolExecutor(1) as pool:
                halves = list(pool.map(self.module, x.chunk(2), labels.chunk(2)))
            seen.append((losses := torch.stack([each["loss"] for each in halves])).mean().item())
            return {"loss": losses}

    monkeypatch.setattr(torch.nn, "DataParallel", TwoDevices)
    seen, options = [], {"eval_strategy": "no", "gradient_accumulation_steps": 1, "max_steps": 20}
    (trainer := HuggingFace().made(**options)).args._n_gpu = 2
    run = tw.transformers.train(trainer, show=False)
    assert len(seen) == 20 and run.history["train/loss"].values == pytest.approx(seen)


def test_each_trial_of_model_init_gets_a_folder(tmp_path):
    loop, watch = HuggingFace(), tw.transformers.Watch(show=False, folder=tmp_path / "run")
    arguments = loop.made(eval_strategy="no", max_steps=2).args
    trainer = transformers.Trainer(
        None, arguments, None, loop.data, model_init=Net, callbacks=[watch]
    )
    trainer.train(), trainer.train()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["run", "run-2"]


def test_a_typed_rate_beats_one_that_training_step_writes():
    class Warming(Module):
        def training_step(self, batch):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 1e-3 * (self.global_step + 1)
            return super().training_step(batch)

    trainer, _, *data = (loop := Lightning()).arguments()
    run = tw.lightning.start(trainer, Warming(loop), *data, show=False, paused=True)
    run.advance(3), run.set_lr(0)
    before = [each.clone() for each in loop.model.parameters()]
    run.advance(2), run.stop(), run.wait()
    assert all(map(torch.equal, before, loop.model.parameters()))


def test_what_is_logged_between_the_steps_goes_by_its_name_and_its_loop():
    class Logging(Module):
        def on_train_batch_end(self, *_):
            self.log("norm", 1.0)

        def on_train_epoch_end(self):
            self.log("val_fid", 2.0)

    trainer, _, *data = (loop := Lightning()).arguments()
    names = set(tw.lightning.fit(trainer, Logging(loop), *data, show=False).history)
    assert names == {"lr", "train/loss", "valid/loss", "train/norm", "valid/fid"}


def test_max_steps_counts_each_optimizers_and_the_bar_fills():
    class Two(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization, self.one, self.two = False, network(), network(1)

        def training_step(self, batch):
            for net, optimizer in zip((self.one, self.two), self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(cross_entropy(net(batch[0]), batch[1]))
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.one), adam(self.two)

    trainer = Lightning().arguments(max_steps=20, accumulate_grad_batches=1)[0]
    run = tw.lightning.start(trainer, Two(), loader(), show=False, paused=True)
    planned = record_of(run).plan[0].steps
    run.resume()
    assert planned == run.wait().progress.step == 10


def test_a_rescue_takes_back_a_callbacks_average():
    def averaged(**options):
        average = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)
        arguments = (loop := Lightning()).arguments(callbacks=[average])
        tw.lightning.fit(*arguments, show=False, **options)
        return weights(loop.model)

    assert_same_weights(averaged(replay=[tw.at(14).set_lr(1e3)], rescue=True), averaged())
