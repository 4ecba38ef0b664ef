"""Watching changes nothing: the weights are a plain loop's, bit for bit."""

import random
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    blobs,
    loader,
    network,
    plain_loop,
    trainer,
    weights,
)

OPTIMIZERS = {
    "adam": adam,
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 1e-2, fused=True),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_validated_run_equals_a_loop_that_only_trains(optimizer):
    expected, losses = plain_loop(loader(), 3, optimizer=optimizer)
    after_plain = torch.get_rng_state()
    run = trainer(optimizer).fit(loader(), loader(40), epochs=3)
    assert_same_weights(run.model, expected)
    assert run.history["train/loss"].values.tolist() == losses
    assert torch.equal(torch.get_rng_state(), after_plain)


def test_pauses_steps_holds_predictions_and_sweeps_leave_no_trace():
    expected, _ = plain_loop(loader(), 3)
    every = tw.Every(steps=2)
    run = trainer().start(loader(), loader(40), epochs=3, validate_every=every, paused=True)
    for distance in ({"steps": 3}, {"epochs": 1}, {"steps": 1}, {"steps": 8}):
        torch.rand(5), run.model.eval()
        run.advance(**distance)
        run.predict(blobs()[0]), run.evaluate(loader())
        with run.hold():
            torch.manual_seed(7), run.model.eval()
    run.find_lr()
    run.resume()
    assert_same_weights(run.wait().model, expected)


def test_looking_at_a_run_that_is_running_leaves_no_trace():
    data, valid = loader(), loader(40)
    expected, _ = plain_loop(data, 4)
    run = trainer().start(data, valid, epochs=4, show=tw.Display(speed_limit=200))
    while run.state == "running":
        run.evaluate(valid)
        with run.hold():
            run.model.eval()(torch.randn(2, 8))
    assert_same_weights(run.wait().model, expected)


def test_a_rate_set_at_a_step_equals_a_loop_that_sets_it_there():
    def steer(step, optimizer):
        if step == 9:
            optimizer.param_groups[0]["lr"] = 3e-4

    expected, _ = plain_loop(loader(), 3, before_step=steer)
    run = trainer().start(loader(), epochs=3, paused=True)
    run.advance(9), run.set_lr(3e-4), run.resume()
    assert_same_weights(run.wait().model, expected)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        noise = float(np.random.rand()) + random.random()
        return torch.randn(8) + noise + index % 3, index % 3


@pytest.mark.parametrize("workers", [0, 2])
def test_random_augmentation_and_a_loaders_own_generator_are_repeated_by_a_rewind(workers):
    def data():
        np.random.seed(0), random.seed(0)
        own = torch.Generator().manual_seed(1)
        return DataLoader(Augmented(), 8, shuffle=True, generator=own, num_workers=workers)

    expected, _ = plain_loop(data(), 2)
    run = trainer().start(data(), DataLoader(Augmented(), 20), epochs=2, paused=True)
    run.advance(7), run.set_lr(1e-5), run.advance(2), run.undo(), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_other_readers_of_a_persistent_loader_do_not_reset_the_epoch():
    def data():
        return DataLoader(Augmented(), 8, shuffle=True, num_workers=1, persistent_workers=True)

    expected, _ = plain_loop(data(), 2)
    both = data()
    run = trainer().start(both, both, epochs=2, validate_every=tw.Every(steps=4), paused=True)
    run.advance(2), run.evaluate(both), run.predict(both), run.resume()
    assert_same_weights(run.wait().model, expected)
    for step in (0, 2, 8, 6):
        run.rewind(step), run.resume()
        assert_same_weights(run.wait().model, expected)


def test_a_sweep_leaves_a_persistent_loader_where_it_was():
    def data():
        return loader(600, 4, num_workers=1, persistent_workers=True)

    expected, _ = plain_loop(data(), 1)
    run = trainer().start(data(), epochs=1, paused=True)
    run.advance(2), run.find_lr(), run.resume()
    assert_same_weights(run.wait().model, expected)


class Shuffled:
    """The documented order of data that the trainer batches."""

    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        order = torch.randperm(100, generator=torch.Generator().manual_seed(self.seed))
        self.seed += 1
        return (tuple(column[rows] for column in blobs()) for rows in order.split(32))


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return X[index].double().numpy(), int(Y[index])


def frames():
    import pandas

    return pandas.DataFrame(X.double().numpy()), pandas.Series(Y.numpy())


X, Y = blobs()
FORMS = {
    "tensors": lambda: (X, Y),
    "a list of two": lambda: [X, Y],
    "doubles and int32": lambda: (X.double().numpy(), Y.int().numpy()),
    "a column of float labels": lambda: (X, Y.float()[:, None]),
    "lists": lambda: (X.tolist(), Y.tolist()),
    "frames": frames,
    "a mapping": lambda: {"features": X, "label": Y},
    "a named tuple": lambda: namedtuple("Data", "x y")(X, Y),
    "a TensorDataset": lambda: TensorDataset(X, Y),
    "a Dataset": Samples,
    "a list of samples": lambda: list(zip(X, Y, strict=True)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_unbatched_data_is_shuffled_from_the_seed_and_the_epoch(form):
    expected, opt = (model := network()), adam(model)
    torch.manual_seed(5)
    data = Shuffled(5)
    for x, y in [*data, *data]:
        opt.zero_grad(), nn.functional.cross_entropy(model(x), y).backward(), opt.step()
    assert_same_weights(trainer().fit(form(), form(), epochs=2, seed=5).model, expected)


def test_without_a_seed_the_shuffle_follows_the_global_one():
    def fit(seed):
        model = network().eval()[:1]
        torch.manual_seed(seed)
        return weights(
            tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit(blobs(), epochs=1).model
        )

    assert_same_weights(fit(1), fit(1))
    assert not torch.equal(fit(1)["0.weight"], fit(2)["0.weight"])


def test_without_shuffling_the_batches_come_in_order():
    expected, _ = plain_loop(batches(100), 2)
    run = trainer().fit(blobs(), epochs=2, batch_size=16, shuffle=False)
    assert_same_weights(run.model, expected)


def test_a_second_fit_continues_and_inherits_nothing_else():
    expected, _ = plain_loop(loader(), 2)
    both = trainer()
    both.fit(loader(), epochs=1)
    second = both.fit(loader(), epochs=1)
    assert_same_weights(second.model, expected)
    assert (second.progress.step, second.events, both.run) == (7, [], second)


def test_a_seed_set_during_a_pause_is_still_there_after_the_stop():
    run = trainer().start(loader(), epochs=3, paused=True)
    run.advance(2)
    torch.manual_seed(11)
    run.set_lr(0.1), run.stop()
    assert torch.equal(torch.get_rng_state(), torch.manual_seed(11).get_state())


@pytest.mark.filterwarnings("ignore:.*jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_a_scripted_model_trains_and_rewinds():
    expected, _ = plain_loop(loader(), 1)
    model = torch.jit.script(network())
    run = tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit(loader(), blobs(), epochs=1)
    run.rewind(2), run.resume()
    torch.testing.assert_close(weights(run.wait().model)["4.weight"], expected[4].weight.detach())


def test_a_model_of_doubles_takes_floats_and_booleans():
    model = nn.Sequential(nn.Linear(8, 1), nn.Sigmoid()).double()
    run = tw.Trainer(model, adam(model, 0.1), nn.BCELoss()).fit((X, Y == 0), epochs=9, seed=0)
    assert run.evaluate((X, Y == 0))["accuracy"] > 0.85


def test_sparse_gradients_train():
    def make():
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=True)
        return model, torch.optim.SparseAdam(model.parameters(), 0.1)

    x, y = torch.arange(5), torch.arange(5) % 3
    expected, opt = make()
    for _ in range(3):
        opt.zero_grad(), nn.functional.cross_entropy(expected(x), y).backward(), opt.step()
    run = tw.Trainer(*make(), nn.CrossEntropyLoss()).fit([(x, y)], epochs=3)
    assert_same_weights(run.model, expected)


def test_what_a_cell_draws_just_after_a_hold_is_not_taken_from_a_paused_run(monkeypatch):
    expected, _ = plain_loop(loader(), 1)
    run, drawn = trainer().start(loader(), epochs=1, paused=True), threading.Event()
    loop, park = run._link._loop, run._link._loop.pause_guard.park
    # It lingers where it has the run's generators, for as long as the cell might draw.
    monkeypatch.setattr(loop.pause_guard, "park", lambda **how: (drawn.wait(0.1), park(**how)))
    with run.hold():
        pass
    assert loop.pause_guard._parked is not None
    torch.rand(5), drawn.set(), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_a_run_has_the_present_number_of_threads_whatever_an_earlier_one_had():
    seen = []

    def forward(model, batch):
        seen.append(torch.get_num_threads())
        return model(batch[0]).square().mean()

    for count in (1, 2, 1):
        torch.set_num_threads(count)
        trainer(forward=forward).fit(blobs(), steps=1)
    assert seen == [1, 2, 1]
