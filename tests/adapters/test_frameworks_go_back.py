"""After a rewind, a framework's own logs, checkpoints and callbacks are as if it had not been."""

import random

import datasets
import peft
import pytest
import torch
import transformers
import trl
from lightning.pytorch import callbacks, loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, IterableDataset

import trainwidget as tw
from tests.contract.loops import HuggingFace, Lightning, Module
from tests.fixtures import quiet_and_strict  # noqa: F401
from tests.support import assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")


def with_a_detour(run, step, length):
    run.advance(step), run.set_lr(1e-6), run.advance(length), run.undo(), run.resume()
    return run.wait()


def scalars(folder):
    events = EventAccumulator(str(folder)).Reload()
    tags = [each for each in events.Tags()["scalars"] if "loss" in each]
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in tags}


def without_times(log):
    return [{n: x for n, x in row.items() if "second" not in n and "time" not in n} for row in log]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(random.Random(0).sample(self.samples, len(self.samples)))


def noisy(samples):
    """As a collator that masks tokens, it draws from the generator that dropout draws from."""
    batch = transformers.default_data_collator(samples)
    return batch | {"x": batch["x"] + torch.randn_like(batch["x"])}


@pytest.mark.parametrize("streamed", [False, True])
def test_hugging_face(streamed, tmp_path):
    def made(name):
        from torch.utils.tensorboard import SummaryWriter

        loop = HuggingFace()
        loop.data = Stream(loop.data) if streamed else loop.data
        board = transformers.integrations.TensorBoardCallback(SummaryWriter(tmp_path / name))
        options = {"eval_strategy": "steps", "save_strategy": "steps", "save_total_limit": 2}
        options |= {"eval_steps": 4, "save_steps": 4, "load_best_model_at_end": True}
        options |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 40}
        loop.made([transformers.EarlyStoppingCallback(5), board], noisy, **options)
        return loop

    (plain := made("plain")).trainer.train()
    loop = made("watched")
    run = with_a_detour(tw.transformers.start(loop.trainer, paused=True), 7, 15)
    assert_same_weights(loop.model, plain.model)
    assert (run.state, run.progress.step, run.best.step) == ("finished", 24, 4)
    assert without_times(loop.trainer.state.log_history) == without_times(
        plain.trainer.state.log_history
    )
    assert scalars(tmp_path / "watched") == scalars(tmp_path / "plain") != {}
    left = [sorted(type(tmp_path)(x.home.name).iterdir()) for x in (loop, plain)]
    assert [[each.name for each in own] for own in left] == [["checkpoint-24", "checkpoint-4"]] * 2
    assert "training_step" not in vars(loop.trainer)


def test_a_checkpoint_of_an_abandoned_stretch_is_gone_and_one_that_it_removed_is_back():
    def saved():
        return sorted(each.name[11:] for each in home.glob("checkpoint-*"))

    import pathlib

    trainer = (loop := HuggingFace()).made(save_strategy="steps", save_steps=10, save_total_limit=1)
    run, home = tw.transformers.start(trainer, paused=True), pathlib.Path(loop.home.name)
    run.advance(12), run.set_lr(1e-6), run.advance(10)
    assert saved() == ["20"]
    run.undo()
    assert saved() == ["10"]
    run.switch(run.branches[0].name)
    assert saved() == ["20"]


def test_after_hugging_faces_own_resume_in_mid_epoch_it_still_rewinds():
    first = HuggingFace()
    first.made(save_strategy="steps", save_steps=8).train()
    checkpoint = f"{first.home.name}/checkpoint-8"
    (plain := HuggingFace()).made().train(resume_from_checkpoint=checkpoint)
    loop = HuggingFace()
    run = tw.transformers.start(loop.made(), paused=True, resume_from_checkpoint=checkpoint)
    with_a_detour(run, 2, 9)
    assert_same_weights(loop.model, plain.model)


def test_trl_with_lora(tmp_path):
    def made():
        transformers.set_seed(0)
        config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=1, vocab_size=len(tokenizer))
        texts = datasets.Dataset.from_dict({"text": [f"{n} and {n} is {2 * n}" for n in range(12)]})
        own = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}
        own |= {"use_cpu": True, "report_to": [], "logging_steps": 2, "save_strategy": "no"}
        return trl.SFTTrainer(
            transformers.GPT2LMHeadModel(config),
            trl.SFTConfig(str(tmp_path), learning_rate=1e-2, warmup_steps=2, **own),
            train_dataset=texts,
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(
                r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM"
            ),
        )

    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    (plain := made()).train()
    with_a_detour(tw.transformers.start(trainer := made(), paused=True), 1, 6)
    assert_same_weights(trainer.model, plain.model)
    assert without_times(trainer.state.log_history) == without_times(plain.state.log_history)


class Logging(Module):
    def training_step(self, batch):
        batch = batch["one"] if isinstance(batch, dict) else batch
        self.log("train_loss", loss := super().training_step(batch), on_epoch=True)
        return loss


@pytest.mark.parametrize("data", ["sized", "streamed", "several", "workers"])
def test_lightning(data, tmp_path):
    def made(name):
        loop, home = Lightning(), tmp_path / name
        own = [
            callbacks.EarlyStopping("val_loss", mode="max"),
            callbacks.EMAWeightAveraging(decay=0.5),
        ]
        own.append(callbacks.ModelCheckpoint(home / "kept", monitor="val_loss", save_top_k=2))
        logger = [loggers.CSVLogger(home, "csv", 0), loggers.TensorBoardLogger(home, "board", 0)]
        options = {"callbacks": own, "logger": logger, "enable_checkpointing": True}
        trainer, _, train, valid = loop.arguments(max_epochs=9, log_every_n_steps=1, **options)
        if data == "streamed":
            train = DataLoader(Stream(list(train.dataset)), 16)
        elif data == "several":
            train = {"one": DataLoader(train.dataset, 40, shuffle=True), "other": train}
        elif data == "workers":
            train = DataLoader(train.dataset, 16, True, num_workers=1, persistent_workers=True)
        return trainer, Logging(loop), train, valid

    trainer, plain, *sets = made("plain")
    trainer.fit(plain, *sets)
    run = with_a_detour(tw.lightning.start(*made("watched"), paused=True), 8, 14)
    assert_same_weights(run.model, plain)
    assert (run.state, run.progress.step) == ("finished", trainer.global_step)
    one, other = tmp_path / "watched", tmp_path / "plain"
    table = "csv/version_0/metrics.csv"
    assert (one / table).read_text() == (other / table).read_text()
    assert scalars(one / "board/version_0") == scalars(other / "board/version_0") != {}
    assert {x.name for x in (one / "kept").iterdir()} == {
        x.name for x in (other / "kept").iterdir()
    }


def test_an_error_before_the_training_or_in_it_reaches_the_caller():
    trainer, module, *_ = Lightning().arguments()
    with pytest.raises(Exception, match="train_dataloader"):
        tw.lightning.start(trainer, module)
    (loop := HuggingFace()).model.layers[4].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tw.transformers.train(loop.made())
    assert not tw.runs() and "get_batch_samples" not in vars(loop.trainer)
