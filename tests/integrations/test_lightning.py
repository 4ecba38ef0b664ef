import json

import lightning
import pytest
import rich
from lightning.pytorch.callbacks import RichProgressBar
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from tests.integrations.loops import halving, hooks_of, steered, told
from tests.support import adam, assert_same_weights, blobs, loader, network, weights

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(lightning.LightningModule):
    """Seven batches make four steps, of which the last is short."""

    def __init__(self, each=None):
        super().__init__()
        self.network, self.each, self.losses, self.validated = network(), each, [], []

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, index):
        loss = cross_entropy(self(batch[0]), batch[1])
        self.losses.append(loss.item())
        self.report(loss)
        if self.each:
            self.each(len(self.losses))
        return loss

    def report(self, loss):
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("size", 1.0)
        self.log("slow", float(self.current_epoch), on_step=False, on_epoch=True)

    def validation_step(self, batch, index):
        self.log("val_loss", cross_entropy(self(batch[0]), batch[1]))
        self.log("size", 2.0)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.validated.append(self.trainer.callback_metrics["val_loss"].item())

    def on_train_epoch_end(self):
        self.log("late", 7.0)

    def configure_optimizers(self):
        optimizer = adam(self)
        return [optimizer], [{"scheduler": halving(optimizer), "interval": "step"}]


def fit(module, *callbacks, ckpt_path=None, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "accelerator": "cpu", **options}
    trainer = lightning.Trainer(callbacks=list(callbacks), **dict.fromkeys(quiet, False) | options)
    valid = DataLoader(TensorDataset(*blobs(40, seed=1)), 16)
    trainer.fit(module, loader(), valid, ckpt_path=ckpt_path)
    return module


def Watch(**options):
    return tw.lightning.Watch(show=False, **options)


def test_untouched_the_weights_are_the_same_and_what_is_logged_is_charted():
    plain, watch = fit(Module()), Watch()
    module = fit(Module(), watch)
    assert_same_weights(module, plain)
    run, history = watch.run, watch.run.history
    assert (run.state, run.progress.step, run.progress.epoch) == ("finished", 12, 3)
    assert {name: history[name].values.tolist() for name in history if name != "train/loss"} == {
        "lr": [0.01] * 4 + [0.005] * 4 + [0.0025] * 4,
        "train/size": [1] * 12,
        "train/slow": [0, 1, 2],
        "train/late": [7] * 3,
        "valid/loss": plain.validated,
        "valid/size": [2] * 3,
    }
    first = [sum(plain.losses[i : i + 2]) / 2 for i in (0, 2, 4)] + [plain.losses[6]]
    assert history["train/loss"].values[:4] == pytest.approx(first)
    assert history["valid/loss"].steps.tolist() == [4, 8, 12]
    assert [row["valid/loss"] for row in history.epochs] == plain.validated
    assert hooks_of(module.trainer.optimizers[0]) == []
    module.trainer.validate(module, loader(), verbose=False)
    assert len(history["valid/loss"]) == 3


def test_a_module_that_logs_no_loss_gets_the_one_it_returns():
    class Silent(Module):
        def report(self, loss):
            pass

    module = fit(Silent(), watch := Watch(), max_epochs=1)
    assert watch.run.history["train/loss"].values[0] == pytest.approx(sum(module.losses[:2]) / 2)


def test_it_is_steered_between_whole_steps_stops_in_order_and_is_replayed(tmp_path):
    def steer(run):
        assert (run.progress.step, len(module.losses)) == (1, 2)
        assert [(phase.epochs, phase.steps) for phase in run.plan] == [(3, 12)]
        run.advance(epochs=1)
        assert (run.progress.step, len(run.history["valid/loss"])) == (4, 1)
        run.set_lr(0.3)
        run.set_knob("dropout", 0.5)
        assert run.predict(blobs(5)[0]).shape == (5, 3)
        run.advance(5)
        run.stop()

    ended = []
    witness = lightning.pytorch.callbacks.LambdaCallback(on_train_end=lambda *_: ended.append(1))
    watch = Watch(knobs=["dropout"], folder=tmp_path / "run")
    module = Module(lambda batch: batch == 2 and watch.run.pause())
    with steered(lambda: watch.run, steer):
        fit(module, watch, witness, min_epochs=3)
    run, trainer = watch.run, module.trainer
    assert (run.state, trainer.global_step, trainer.state.status) == ("stopped", 9, "finished")
    assert (ended, trainer.min_epochs) == ([1], 3)
    assert run.history["lr"].values.tolist() == [0.01] * 4 + [0.3] * 4 + [0.15]
    assert trainer.lr_scheduler_configs[0].scheduler.get_last_lr() == [0.0025]
    assert told(tw.open_run(tmp_path / "run")) == told(run)
    again = Watch(knobs=["dropout"], replay=json.loads(json.dumps(run.events)))
    assert_same_weights(fit(Module(), again), module)


def test_a_stop_before_the_first_step_trains_nothing():
    assert_same_weights(fit(Module(), Watch(replay=[tw.at(0).stop()])), weights(Module()))


def test_an_error_fails_the_run_and_the_callback_can_be_used_again():
    watch, module = Watch(), Module(lambda batch: 1 / (batch - 5))
    with pytest.raises(ZeroDivisionError):
        fit(module, watch)
    assert (watch.run.state, type(watch.run.error)) == ("failed", ZeroDivisionError)
    assert hooks_of(module.trainer.optimizers[0]) == []
    fit(module, watch, max_epochs=1)
    assert watch.run.state == "finished"


def test_a_fit_from_a_checkpoint_goes_on_with_its_folder(tmp_path):
    watch = Watch(folder=tmp_path / "run", if_exists="resume")
    fit(Module(), watch, max_epochs=1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    fit(Module(), watch, ckpt_path=tmp_path / "last.ckpt")
    assert watch.run.history["lr"].steps.tolist() == list(range(1, 13))
    assert [row["epoch"] for row in watch.run.history.epochs] == [1, 2, 3]


def test_manual_optimization_gets_a_rate_for_each_optimizer():
    class Pair(Module):
        def training_step(self, batch, index):
            self.zero_grad()
            self.manual_backward(cross_entropy(self(batch[0]), batch[1]))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return adam(self.network[:2]), adam(self.network[2:], self.second)

    def train(second, *callbacks):
        module = Pair()
        module.automatic_optimization, module.second = False, second
        return fit(module, *callbacks, max_epochs=1, accumulate_grad_batches=1)

    watch = Watch(replay=[tw.at(0).set_knob("lr/2", 0.05)])
    assert_same_weights(train(1.0, watch), train(0.05))
    assert watch.run.history["lr/2"].steps.tolist() == list(range(1, 8))


def test_a_ruinous_rate_is_rescued_and_views_are_drawn(monkeypatch):
    monkeypatch.setattr("trainwidget.core.record.Record.watched", True)
    watch = Watch(rescue=True, replay=[tw.at(6).set_lr(1e6)], views=[tw.views.Confusion()])
    module = fit(Module(), watch)
    assert [event["kind"] for event in watch.run.events].count("rescue") == 1
    assert_same_weights(module, fit(Module()))
    assert sum(watch.run._record.views[0].content["totals"]) == 40


def test_a_resume_keeps_what_was_set_by_hand_and_each_checkpoint_finds_its_branch(tmp_path):
    def watch(**options):
        return Watch(knobs=["dropout"], folder=tmp_path / "run", if_exists="resume", **options)

    keep = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    first = watch(replay=[tw.at(2).set_lr(0.3), tw.at(3).set_knob("dropout", 0.5)])
    fit(Module(), first, keep, enable_checkpointing=True)
    rates = first.run.history["lr"].values.tolist()

    second, seen = watch(replay=[tw.at(5).set_lr(1e-4), tw.at(6).stop()]), set()
    module = Module(lambda batch: seen.add(module.network[3].p))
    fit(module, second, ckpt_path=tmp_path / "epoch=0.ckpt")
    assert seen == {0.5}
    assert second.run.history["lr"].values.tolist() == [*rates[:5], 1e-4]
    assert [(branch.step, len(branch.whole["lr"])) for branch in second.run.branches] == [(4, 12)]
    assert second.run.best.step in second.run.history["valid/loss"].steps

    fit(Module(), third := watch(), ckpt_path=tmp_path / "epoch=1.ckpt")
    for run in (third.run, tw.open_run(tmp_path / "run", show=False)):
        assert run.history["lr"].values.tolist() == rates
        assert [row["epoch"] for row in run.history.epochs] == [1, 2, 3]
        assert sorted(branch.step for branch in run.branches) == [4, 8]


def test_a_checkpoint_after_a_stop_goes_on_at_the_typed_rate(tmp_path):
    first = Watch(replay=[tw.at(1).set_lr(0.3)])
    module = Module(lambda batch: batch == 7 and first.run.stop())
    fit(module, first).trainer.save_checkpoint(tmp_path / "last.ckpt")
    fit(Module(), second := Watch(), ckpt_path=tmp_path / "last.ckpt")
    assert set(second.run.history["lr"].values) <= {0.3, 0.15, 0.075}


def test_in_a_notebook_the_rich_bar_redraws_seldom_and_once_more_at_the_end(monkeypatch):
    bar, drawn = RichProgressBar(console_kwargs={"force_jupyter": True}), []
    monkeypatch.setattr("trainwidget.integrations.lightning.rich_bar.REDRAW_SECONDS", 1e9)
    monkeypatch.setattr("rich.live.Live.refresh", lambda _: drawn.append(trainer.global_step))
    options = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=3, callbacks=[bar], **options)
    tw.lightning.fit(trainer, Module(), loader(), show=False)
    assert set(drawn) <= {0, 1, 21} and drawn[-1] == 21
    assert "refresh" not in vars(bar.progress.live)
    rich.reconfigure()


def test_a_name_that_both_loops_log_is_charted_once_after_a_validation_in_mid_epoch():
    class Counting(Module):
        def report(self, loss):
            self.log("size", float(self.global_step))

    fit(Counting(), watch := Watch(), accumulate_grad_batches=1, val_check_interval=2, max_epochs=1)
    assert watch.run.history["train/size"].values.tolist() == list(range(7))
