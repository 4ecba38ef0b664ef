"""After a rewind, a framework's counters, metrics and callbacks are as if it had not been."""

import contextlib
import csv
import random
import shutil
from pathlib import Path

import accelerate
import datasets
import lightning
import peft
import pytest
import torch
import torchmetrics
import transformers
import trl
from lightning.pytorch import callbacks, loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, IterableDataset
from transformers.utils.notebook import NotebookProgressCallback

import trainwidget as tw
from tests.contract.loops import HuggingFace, Lightning, Module
from tests.contract.test_every_loop import killed
from tests.fixtures import copies_are_dead, quiet_and_strict  # noqa: F401
from tests.integrations.loops import steered
from tests.support import assert_same_weights

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
NOT_COPIED = shutil.ignore_patterns("writer.*", "*.partial")


def with_a_detour(run, step, length):
    step and run.advance(step)
    run.set_lr(1e-6), run.advance(length), run.undo(), run.resume()
    return run.wait()


def scalars(folder):
    """The last that was logged at each step."""
    events = EventAccumulator(str(folder)).Reload()
    tags = [each for each in events.Tags()["scalars"] if "loss" in each]
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in tags}


def rows_of(table):
    with table.open() as file:
        return [{n: x for n, x in row.items() if x} for row in csv.DictReader(file)]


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
    left = [sorted(Path(x.home.name).glob("checkpoint-*")) for x in (loop, plain)]
    assert [[each.name for each in own] for own in left] == [["checkpoint-24", "checkpoint-4"]] * 2
    assert "training_step" not in vars(loop.trainer)


@pytest.mark.parametrize("step", [0, 2])
def test_after_hugging_faces_own_resume_in_mid_epoch_it_still_rewinds(step):
    first = HuggingFace()
    first.made(save_strategy="steps", save_steps=8).train()
    checkpoint = f"{first.home.name}/checkpoint-8"
    (plain := HuggingFace()).made().train(resume_from_checkpoint=checkpoint)
    loop = HuggingFace()
    run = tw.transformers.start(loop.made(), paused=True, resume_from_checkpoint=checkpoint)
    with_a_detour(run, step, 9)
    assert_same_weights(loop.model, plain.model)
    run.rewind(8), run.resume()
    assert_same_weights(run.wait().model, plain.model)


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
    with pytest.warns(RuntimeWarning, match="Lightning has removed"):
        run = with_a_detour(tw.lightning.start(*made("watched"), paused=True), 8, 14)
    assert_same_weights(run.model, plain)
    assert (run.state, run.progress.step) == ("finished", trainer.global_step)
    one, other = tmp_path / "watched", tmp_path / "plain"
    logged, expected = (rows_of(each / "csv/version_0/metrics.csv") for each in (one, other))
    assert [row for row in expected if row not in logged] == [] and len(logged) > len(expected)
    assert scalars(one / "board/version_0") == scalars(other / "board/version_0") != {}
    kept = [{each.name for each in home.glob("kept/*.ckpt")} for home in (one, other)]
    assert kept[0] == kept[1] and len(kept[0]) == 2


def with_swa(**options):
    averaging = callbacks.StochasticWeightAveraging(1e-3, swa_epoch_start=3, annealing_epochs=2)
    return (loop := Lightning()), loop.arguments(callbacks=[averaging], max_epochs=5, **options)


def test_a_callback_that_swaps_the_scheduler_goes_back_and_resumes(tmp_path):
    plain, arguments = with_swa()
    lightning.Trainer.fit(*arguments)
    loop, arguments = with_swa()
    run = tw.lightning.start(*arguments, paused=True, folder=tmp_path / "run")
    run.advance(9), run.set_lr(1e-6), run.advance(12), run.undo(), run.advance(11)
    run.set_lr(1e-6), run.advance(6), run.undo()
    with run.hold():
        shutil.copytree(tmp_path / "run", tmp_path / "killed", ignore=NOT_COPIED)
    run.resume(), run.wait()
    assert_same_weights(loop.model, plain.model)
    run.rewind(10), run.resume(), run.wait()
    assert_same_weights(loop.model, plain.model)
    loop, arguments = with_swa()
    tw.lightning.fit(*arguments, folder=tmp_path / "killed", if_exists="resume")
    assert_same_weights(loop.model, plain.model)


@pytest.mark.parametrize("habit", ["accumulation", "fine-tuning", "plateau", "own resume"])
def test_lightnings_other_habits_go_back_even_after_the_end(habit, tmp_path):
    class Habitual(Module):
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(x for x in self.parameters() if x.requires_grad)
            halving = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            own = {"lr_scheduler": {"scheduler": halving, "monitor": "val_loss"}}
            return {"optimizer": optimizer} | (own if habit == "plateau" else {})

    def made(*more):
        own = {
            "accumulation": [callbacks.GradientAccumulationScheduler({0: 1, 2: 3})],
            "fine-tuning": [callbacks.BackboneFinetuning(2)],
        }
        options = {"accumulate_grad_batches": 1, "val_check_interval": 5}
        options |= {"callbacks": [*own.get(habit, ()), *more], "enable_checkpointing": bool(more)}
        trainer, _, *sets = (loop := Lightning()).arguments(**options)
        (module := Habitual(loop)).backbone = loop.model.layers[0]
        return trainer, module, *sets

    resume = {}
    if habit == "own resume":
        keep = callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7, save_top_k=-1)
        lightning.Trainer.fit(*made(keep))
        resume = {"ckpt_path": tmp_path / "step=7.ckpt"}
    lightning.Trainer.fit(*(plain := made()), **resume)
    run = with_a_detour(tw.lightning.start(*made(), paused=True, **resume), 0, 27)
    assert_same_weights(run.model, plain[1])
    for step in (26, 7):
        run.rewind(step), run.resume()
        assert_same_weights(run.wait().model, plain[1])


def test_hugging_faces_own_schedule_and_mixed_precision_go_back_even_after_the_end():
    def made():
        options = {"bf16": True, "warmup_steps": 3, "learning_rate": 0.01}
        arguments = (loop := HuggingFace()).made(**options).args
        return transformers.Trainer(loop.model, arguments, None, loop.data, loop.data)

    try:
        (plain := made()).train()
        run = with_a_detour(tw.transformers.start(trainer := made(), paused=True), 2, 9)
        run.rewind(13), run.resume()
        assert_same_weights(run.wait().model, plain.model)
        assert without_times(trainer.state.log_history) == without_times(plain.state.log_history)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class Scored(Logging):
    def __init__(self, loop):
        super().__init__(loop)
        self.words = {f"word {index}": index for index in range(5000)}
        self.mean, self.epochs = torchmetrics.MeanMetric(), []

    def training_step(self, batch):
        self.mean(loss := super().training_step(batch))
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        logged = self.trainer.callback_metrics
        self.epochs.append([logged[name].item() for name in ("train_loss_epoch", "mean")])


@pytest.mark.parametrize("data", ["sized", "streamed", "reloaded"])
def test_a_resume_of_lightning_keeps_the_sums_of_its_epoch_and_gives_no_warning(data, tmp_path):
    class Reloading(Scored):
        def train_dataloader(self):
            return DataLoader(self.samples, 16 + 4 * self.current_epoch, shuffle=True)

    def made():
        reloads = {"reload_dataloaders_every_n_epochs": int(data == "reloaded")}
        trainer, _, train, _ = (loop := Lightning()).arguments(limit_val_batches=0, **reloads)
        (module := Reloading(loop)).samples = train.dataset
        sets = {"sized": [train], "streamed": [DataLoader(Stream(list(train.dataset)), 16)]}
        return trainer, module, *sets.get(data, ())

    lightning.Trainer.fit(*(plain := made()))
    run = tw.lightning.start(*made(), paused=True, folder=tmp_path / "run")
    run.advance(4), run.set_lr(1e-6), run.advance(9), run.undo(), run.advance(4)
    folder = killed(run, tmp_path / "killed")
    run = tw.lightning.fit(*made(), folder=folder, if_exists="resume")
    assert run.model.epochs == plain[1].epochs
    assert_same_weights(run.model, plain[1])


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
@pytest.mark.parametrize("by", ["object", "name", None])
def test_a_users_callback_goes_back_if_it_is_listed_and_is_named_if_not(kind, by):
    class Noting(callbacks.Callback if kind == "lightning" else transformers.TrainerCallback):
        def __init__(self):
            self.steps = []

        def on_step_end(self, args, state, *_, **__):
            self.steps.append(state.global_step)

        def on_before_optimizer_step(self, trainer, *_):
            self.steps.append(trainer.global_step + 1)

    noting = Noting()
    given = Lightning().arguments(callbacks=[noting]) if kind == "lightning" else None
    state, steps = {"object": [noting], "name": ["Noting"], None: []}[by], noting.steps
    run = getattr(tw, kind).start(
        *given or [HuggingFace().made([noting])], paused=True, state=state
    )
    with contextlib.nullcontext() if by else pytest.warns(RuntimeWarning, match="Noting"):
        with_a_detour(run, 3, 5)
    assert noting.steps is steps and run.untracked == (() if by else ("Noting",))
    assert steps == [*range(1, 4 if by else 9), *range(4, 25)]


def test_a_subclass_of_the_trainer_has_back_what_it_assigns():
    class Annealing(transformers.Trainer):
        def __init__(self, *given, **named):
            super().__init__(*given, **named)
            self.calls, self.mean = 0, None

        def compute_loss(self, model, inputs, **options):
            self.calls += 1
            loss = model(**inputs)["loss"]
            self.mean = (loss if self.mean is None else (self.mean + loss) / 2).detach()
            return loss * (1 + self.calls % 3) / self.mean

    def made():
        arguments = (loop := HuggingFace()).made(eval_strategy="no").args
        return Annealing(loop.model, arguments, None, loop.data)

    (plain := made()).train()
    run = with_a_detour(tw.transformers.start(made(), paused=True), 4, 7)
    assert_same_weights(run.model, plain.model)
    assert run.untracked == ()


def test_a_blocking_trainer_goes_back_and_its_callbacks_hear_of_one_training():
    class Counting(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            heard.append("begin")
            watch.run.pause()

        def on_train_end(self, *_, **__):
            heard.append("end")

    def steer(run):
        run.advance(7), run.set_lr(1e-6), run.advance(8), run.undo(), run.advance(3)
        run.rewind(2), run.resume()

    options, heard = {"eval_on_start": True, "ignore_data_skip": True, "logging_steps": 5}, []
    expected = (plain := HuggingFace()).made(**options).train()
    watch, loop = tw.transformers.Watch(), HuggingFace()
    trainer = loop.made([watch, Counting()], **options)
    with steered(lambda: watch.run, steer):
        result = trainer.train()
    assert_same_weights(loop.model, plain.model)
    assert (result.global_step, result.training_loss) == (24, expected.training_loss)
    logs = [without_times(each.trainer.state.log_history) for each in (loop, plain)]
    assert logs[0] == logs[1] and heard == ["begin", "end"]
    assert vars(trainer).keys() == vars(plain.trainer).keys() and trainer.args.eval_on_start


def test_hugging_faces_notebook_bar_follows_a_resume_and_an_undo(tmp_path):
    def start(**options):
        trainer = HuggingFace().made([bar := NotebookProgressCallback()], eval_strategy="steps")
        return bar, tw.transformers.start(trainer, paused=True, **options)

    _, run = start(folder=tmp_path / "run")
    run.advance(1), run.set_lr(1e-3), run.advance(13)
    bar, run = start(folder=killed(run, tmp_path / "killed"), if_exists="resume")
    run.advance(4), run.undo(), run.advance(3)
    assert bar.training_tracker.label.startswith(("[ 4/24", "[ 5/24"))
    run.resume()
    assert run.wait().state == "finished"


def test_an_error_before_the_training_or_in_it_reaches_the_caller():
    trainer, module, *_ = Lightning().arguments()
    with pytest.raises(Exception, match="train_dataloader"):
        tw.lightning.start(trainer, module)
    (loop := HuggingFace()).model.layers[4].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tw.transformers.train(loop.made())
    assert not tw.runs() and "get_batch_samples" not in vars(loop.trainer)
