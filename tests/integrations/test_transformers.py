"""The real Trainer, on the first layer of a pretrained MiniLM."""

import copy
import json

import pytest
import torch
import transformers

import trainwidget as tw
from tests.integrations.loops import hooks_of, steered, told
from tests.support import assert_same_weights, wait_until

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = {0: "awful dull poor boring bad weak", 1: "great lovely fine superb good moving"}

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


@pytest.fixture(scope="module")
def pretrained():
    transformers.set_seed(0)
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(NAME, num_labels=2, num_hidden_layers=1)
    model.bert.embeddings.requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return model, [
        {**tokenizer(f"a {word} film", padding="max_length", max_length=8), "labels": label}
        for label, words in WORDS.items()
        for word in words.split()
    ]


@pytest.fixture
def make(pretrained, tmp_path):
    """Three steps an epoch, of two batches each. The rate warms up for two steps."""
    model, data = pretrained

    def make(*callbacks, **options):
        options = {"eval_strategy": "epoch", "logging_steps": 1, "save_strategy": "no", **options}
        arguments = transformers.TrainingArguments(
            str(tmp_path / "output"),
            num_train_epochs=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-3,
            warmup_steps=2,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
            **options,
        )
        sets = {"train_dataset": data, "eval_dataset": data[::3]}
        return transformers.Trainer(
            copy.deepcopy(model), arguments, callbacks=list(callbacks), **sets
        )

    return make


def trained(trainer):
    trainer.train()
    return trainer


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


def Watch(**options):
    return tw.transformers.Watch(show=False, **options)


class AtStep(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_optimizer_step(self, args, state, control, **parts):
        if state.global_step + 1 == self.step:
            self.action()


def test_untouched_the_weights_are_the_same_and_what_is_logged_is_charted(make):
    plain, trainer = trained(make()), trained(make(watch := Watch()))
    assert_same_weights(trainer.model, plain.model)
    run, history = watch.run, watch.run.history
    assert (run.state, run.progress.step, run.progress.epoch) == ("finished", 9, 3)
    assert {name: history[name].values.tolist() for name in history} == {
        "lr": logged(plain, "learning_rate"),
        "train/loss": pytest.approx(logged(plain, "loss"), abs=6e-5),  # version 4 rounds its log
        "train/grad_norm": logged(plain, "grad_norm"),
        "valid/loss": logged(plain, "eval_loss"),
    }
    assert [row["valid/loss"] for row in history.epochs] == logged(plain, "eval_loss")
    assert hooks_of(trainer.optimizer.optimizer) == []
    trainer.evaluate()
    assert len(history["valid/loss"]) == 3


def test_it_is_steered_through_the_warm_up_stops_in_order_and_is_replayed(make, tmp_path):
    def steer(run):
        assert (run.progress.step, len(run.history["train/loss"])) == (1, 1)
        run.set_lr(1e-4)
        run.advance(epochs=1)
        assert (run.progress.step, len(run.history["valid/loss"])) == (3, 1)
        assert run.predict({"input_ids": [[101, 2204, 102]]}).shape == (1, 2)
        run.advance(2)
        run.stop()

    watch = Watch(folder=tmp_path / "run")
    trainer = make(watch, AtStep(1, lambda: watch.run.pause()))
    with steered(lambda: watch.run, steer):
        result = trainer.train()
    run, scheduled = watch.run, logged(trainer, "learning_rate")
    assert (run.state, result.global_step) == ("stopped", 5)
    assert scheduled == pytest.approx([0, 5e-4, 1e-3, 1e-3 * 6 / 7, 1e-3 * 5 / 7])
    assert run.history["lr"].values == pytest.approx([rate / 5 for rate in scheduled])
    assert told(tw.open_run(tmp_path / "run")) == told(run)
    again = make(Watch(replay=json.loads(json.dumps(run.events))))
    assert_same_weights(trained(again).model, trainer.model)


@pytest.mark.parametrize("step", [0, 2, 3])
def test_a_stop_needs_no_log_and_leaves_the_weights_of_its_step(make, step):
    def keep(model):
        kept.append(copy.deepcopy(model))

    kept, options = [], {"logging_steps": 500, "eval_strategy": "no"}
    trainer = make(watch := Watch(replay=[tw.at(0).set_lr(1e-3), tw.at(step).stop()]), **options)
    keep(trainer.model)
    trainer.add_callback(AtStep(step, lambda: keep(trainer.model)))
    assert_same_weights(trained(trainer).model, kept[-1])
    assert (watch.run.state, watch.run.progress.step) == ("stopped", step)
    assert len(watch.run.history.get("train/loss", ())) == step


def test_an_error_ends_the_run_although_the_trainer_does_not_tell(make):
    failing = AtStep(2, lambda: 1 / 0)
    trainer = make(watch := Watch(), failing, max_steps=3)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    wait_until(lambda: watch.run.state == "failed")
    assert len(watch.run.history["train/loss"]) == 1
    assert hooks_of(trainer.optimizer.optimizer) == []

    with pytest.raises(ZeroDivisionError):
        trainer.train()
    failed, failing.step = watch.run, None
    trainer.train()  # at once
    assert (failed.state, watch.run.state, watch.run.progress.step) == ("failed", "finished", 3)
    torch.nn.Identity()(0)
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("cause", ["rate", "batch"])
def test_it_is_rescued_at_the_default_logging_interval(make, cause):
    def spoil(module, inputs, output):
        if cause == "batch" and watch.run.progress.step == 5 and not spoilt:
            return spoilt.append(1) or output * float("nan")
        return output

    spoilt, ruin = [], [tw.at(5).set_lr(1e4)] if cause == "rate" else None
    trainer = make(watch := Watch(rescue=True, replay=ruin), logging_steps=500)
    trainer.model.classifier.register_forward_hook(spoil)
    trainer.train()
    run, losses = watch.run, watch.run.history["train/loss"].values
    assert [e["kind"] for e in run.events].count("rescue") == 1
    assert (run.progress.step, len(losses)) == (9, 9 - (cause == "batch")) and losses[
        -1
    ] < 1.1 * losses[0]
    assert all(each.abs().max() < 100 for each in trainer.model.parameters())
    if cause == "batch":
        assert run.history["lr"].values[6:].tolist() == pytest.approx(
            [3e-3 / 7, 2e-3 / 7, 1e-3 / 7]
        )


@pytest.mark.parametrize("same_callback", [False, True])
def test_a_resume_goes_on_at_its_step_with_the_typed_rate(make, tmp_path, same_callback):
    options = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8}
    watch = Watch(folder=tmp_path / "run", replay=[tw.at(2).set_lr(1e-4)])
    first = trained(make(watch, **options))
    rates = watch.run.history["lr"].values.tolist()
    watch = watch if same_callback else Watch(folder=tmp_path / "run", if_exists="resume")
    second = make(watch, **options)
    second.train(resume_from_checkpoint=str(tmp_path / "output" / "checkpoint-4"))
    for run in (watch.run, tw.open_run(tmp_path / "run", show=False)):
        assert run.history["train/loss"].steps.tolist() == list(range(1, 9))
        assert run.history["lr"].values.tolist() == rates
        assert [(e["kind"], e["step"]) for e in run.events] == [("set_lr", 2), ("reopen", 4)]
        assert [(b.step, b.history["lr"].steps[-1]) for b in run.branches] == [(4, 8)]
    assert [row["epoch"] for row in watch.run.history.epochs] == [1, 2, 3]
    assert_same_weights(second.model, first.model)


@pytest.mark.slow
def test_a_search_for_the_batch_size_is_one_run(make, tmp_path):
    def run_out_of_memory(model, args, inputs):
        if model.training and len(inputs["labels"]) > 1:
            runs.add(watch.run)
            raise RuntimeError("CUDA out of memory.")

    runs, watch = set(), Watch(folder=tmp_path / "run")
    trainer = make(watch, auto_find_batch_size=True)
    trainer.model.register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
    trainer.train()
    assert (runs, watch.run.state) == ({watch.run}, "finished")
    assert watch.run.history["train/loss"].steps.tolist() == list(range(1, 19))
    assert [row["steps"] for row in watch.run.history.epochs] == [6, 6, 6]
    assert tw.open_run(tmp_path / "run", show=False).state == "finished"
