"""Common slips are named at the call, and not trained through in silence."""

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import adam, blobs, hooks, network, trainer
from trainwidget.trainer.trainer_config import TrainerConfig

X, y = blobs()


def test_a_replaced_head_is_warned_of_and_not_counted():
    model = network()
    made = tw.Trainer(model, adam(model), nn.CrossEntropyLoss())
    model[4] = nn.Linear(16, 3)
    with pytest.warns(RuntimeWarning, match=r"4\.weight and 1 more will not train"):
        run = made.fit((X, y), epochs=1)
    assert run.plan[0].trainable == 144 + 32


def test_optimizing_a_part_is_quiet_and_only_what_is_held_counts():
    model = network()
    optimizer = adam(model[4])

    def add_first_layer(context):
        optimizer.add_param_group({"params": model[0].parameters()})

    phases = [tw.Phase("a", epochs=1), tw.Phase("b", epochs=1, on_begin=add_first_layer)]
    run = tw.Trainer(model, optimizer, nn.CrossEntropyLoss()).fit((X, y), phases=phases)
    assert [phase.trainable for phase in run.plan] == [51, 51 + 144]


@pytest.mark.parametrize(
    ("data", "options", "cure"),
    [
        ((X, y), {}, r"fit\(\(X, y\)"),
        ((X.numpy(), y.numpy()), {}, r"fit\(\(X, y\)"),
        ((X.tolist(), y.tolist()), {}, r"fit\(\(X, y\)"),
        ((X, y, X, y), {}, r"fit\(\(X, y\), \(X_valid"),
        (((X, y),), {"lr": 0.1}, "The rate goes to the optimizer"),
        (((X, y),), {"clip_norm": 1}, r"Give it to tw\.Trainer"),
        (((X, y),), {"batchsize": 1}, "Did you mean batch_size"),
    ],
)
def test_a_misplaced_argument_of_fit_is_shown_its_place(data, options, cure):
    made = trainer()
    with pytest.raises(TypeError, match=cure):
        made.fit(*data, epochs=1, **options)
    assert made.run is None


def test_an_option_of_fit_is_sent_there_from_the_trainer():
    with pytest.raises(TypeError, match=r"epochs is not an option of Trainer\. Give it to fit"):
        trainer(epochs=3)


def test_a_forward_may_train_on_bare_arrays():
    made = trainer(forward=lambda model, batch: model(batch).square().mean())
    assert made.fit(X, X[:20], epochs=1).state == "finished"
    with pytest.raises(TypeError, match="as a pair"):
        made.fit(X, y, epochs=1)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_resume_refuses_optimizer_values_that_it_would_not_take(tmp_path):
    call = {"epochs": 2, "folder": tmp_path / "run", "if_exists": "resume"}

    def resume(**values):
        trainer(lambda model: torch.optim.Adam(model.parameters(), **values)).fit((X, y), **call)

    trainer(callbacks=[hooks(on_epoch_begin=lambda c: c.run.set_lr(0.5))]).fit((X, y), **call)
    for _ in range(2):
        with pytest.raises(tw.FolderError, match=r"lr=0.01, not 0.0001.*set_lr"):
            resume(lr=1e-4)
    with pytest.raises(tw.FolderError, match=r"betas=\(0.9, 0.999\), not \(0.5, 0.9\)"):
        resume(lr=1e-2, betas=(0.5, 0.9), weight_decay=0.1)
    resume(lr=1e-2)
    resume(lr=0.5)


def test_fp16_on_mps_is_refused_where_torch_cannot_scale_the_loss(monkeypatch):
    monkeypatch.setattr(TrainerConfig, "home", torch.device("mps"))
    trainer(precision="bf16")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.10.0"))
    trainer(precision="fp16")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0"))
    with pytest.raises(ValueError, match=r"Upgrade to torch 2\.8, or use precision"):
        trainer(precision="fp16")
