"""Small inputs on which a run must give the right result with no option set."""

import warnings
from collections import OrderedDict, namedtuple

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, kinds, loader, network, rates, trainer
from trainwidget import storage
from trainwidget.core.run import record_of
from trainwidget.data.identity import differs, identity_of
from trainwidget.hosts.script import ScriptHost
from trainwidget.torchutil.tensors import copied
from trainwidget.ui.frames import Framer


def test_the_callers_autocast_applies():
    made, plain = trainer(), network()
    optimizer, (x, y) = adam(plain), blobs(32)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        torch.manual_seed(1)
        made.fit([(x, y)], epochs=3, show=False)
    torch.manual_seed(1)
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            loss = cross_entropy(plain(x), y)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    assert_same_weights(made.model, plain)


def test_ruins_do_not_take_the_place_of_the_last_healthy_checkpoint(tmp_path):
    every = tw.Every(steps=7)
    run = trainer().start(loader(), epochs=8, folder=tmp_path, checkpoint_every=every, paused=True)
    with pytest.warns(RuntimeWarning, match="exploded"):
        run.advance(21), run.set_lr(1e3), run.resume(), run.wait()
    assert storage.read_checkpoint(tmp_path)["progress"]["step"] == 21
    assert (tmp_path / "diverged.pt").exists()


def test_a_replay_does_not_spare_a_typed_rate_the_alarm():
    run = trainer().start(loader(), epochs=8, replay=[tw.at(3).set_lr(5e-3)], paused=True)
    with pytest.warns(RuntimeWarning, match="exploded"):
        run.advance(21), run.set_lr(1e3), run.resume(), run.wait()
    assert "alarm" in kinds(run)


def test_a_damaged_snapshot_is_passed_over(tmp_path):
    call = {"epochs": 3, "folder": tmp_path, "if_exists": "resume", "paused": True, "show": False}
    run = trainer().start(loader(), **call)
    run.advance(9)
    expected = {name: each.clone() for name, each in run.model.state_dict().items()}
    run.set_lr(0.1), run.advance(3), run.stop(), run.wait()
    for file in (tmp_path / "snapshots").glob("9-*"):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
    (run := trainer().start(loader(), **call)).undo()
    assert_same_weights(run.model, expected)
    run.stop()


@pytest.mark.parametrize("options", [{"scheduler": "one_cycle"}, {"warmup": 30}])
@pytest.mark.parametrize("typed", [5e-3, 3e-2])
@pytest.mark.filterwarnings("error")
def test_a_rate_typed_in_a_warm_up_is_not_taken_higher(options, typed):
    run = trainer().fit(loader(), epochs=10, replay=[tw.at(1).set_lr(typed)], show=False, **options)
    assert rates(run)[1] == pytest.approx(typed) and max(rates(run)) <= max(typed, 1e-2) * 1.0001


def test_a_test_loss_is_held_out_and_a_logged_rate_makes_no_second_curve():
    model, (x, y) = network(), blobs()
    with tw.watch(optimizer := adam(model), model=model, show=False) as run:
        for _ in run.steps(2):
            optimizer.zero_grad(), (loss := cross_entropy(model(x), y)).backward(), optimizer.step()
            run.log(loss=loss, lr=0.01, test_loss=1.0)
    assert set(run.history) == {"lr", "train/loss", "test/loss"}


def test_a_roll_back_keeps_a_tensor_rate_where_its_schedule_has_it():
    model, (x, y) = network(), blobs()
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    with tw.watch(optimizer, model=model, show=False, replay=[tw.at(30).roll_back(0)]) as run:
        for _ in range(32):
            optimizer.zero_grad(), (loss := cross_entropy(model(x), y)).backward(), optimizer.step()
            schedule.step(), run.log(loss=loss)
    assert "roll_back" in kinds(run)
    assert rates(run) == pytest.approx([0.1 * 0.9**step for step in range(32)], rel=1e-4)


def test_wrapper_tensors_of_one_shape_are_not_taken_for_tied():
    from torch.testing._internal.two_tensor import TwoTensor

    one, two = (TwoTensor(torch.full([3], n), torch.full([3], n)) for n in (1.0, 2.0))
    copy = copied(OrderedDict(one=one, two=two))
    assert [each.a.tolist() for each in copy.values()] == [[1, 1, 1], [2, 2, 2]]


def test_a_frozen_base_of_parameter_subclasses_is_stored_once(tmp_path):
    class Packed(nn.Parameter):
        pass

    (model := network()).base = Packed(torch.zeros(9 * 2**20), requires_grad=False)
    made = tw.Trainer(model, adam(model), cross_entropy)
    made.fit(
        loader(), blobs(), epochs=1, folder=tmp_path, replay=[tw.at(3).set_lr(0.1)], show=False
    )
    large = [each.name for each in tmp_path.rglob("*.pt") if each.stat().st_size > 2**20]
    assert len(large) == 1 and large[0].startswith("frozen")
    assert_same_weights(tw.load_weights(tmp_path / "latest.pt"), model)


class Files(Dataset):
    def __init__(self, root, labels):
        self.samples = [(f"{root}/{row}.png", label) for row, label in enumerate(labels)]

    def __len__(self):
        return len(self.samples)


def arrow(texts, tokens):
    return datasets.Dataset.from_dict({"text": texts, "input_ids": tokens})


X, Y = blobs(5000)
WHOLE = TensorDataset(X, Y)


@pytest.mark.parametrize(
    ("then", "now", "is_other"),
    [
        ((X, Y), (X, Y.roll(1)), True),
        ((X, Y), (X.flip(0), Y.flip(0)), True),
        ((X, Y), (X.numpy() * (1 + 1e-7), Y.numpy()), False),
        (DataLoader(WHOLE), DataLoader(TensorDataset(X + 0.1, Y)), True),
        (Subset(WHOLE, [0, 1, 2]), Subset(WHOLE, [0, 1, 3]), True),
        (Files("/a", [0, 1]), Files("/a", [1, 0]), True),
        (Files("/a", [0, 1]), Files("/moved", [0, 1]), False),
        ({"x": X, "y": Y}, {"x": -X, "y": Y}, True),
        (arrow(["a", "b"], [[1], [2]]), arrow(["a", "c"], [[1], [2]]), True),
        (arrow(["a", "b"], [[1], [2]]), arrow(["a", "b"], [[1], [3]]), True),
        (arrow(["a", "b"], [[1], [2]]), arrow(["a", "b"], [[1], [2]]).with_format("torch"), False),
    ],
)
def test_data_is_known_again(then, now, is_other):
    assert differs(identity_of(then), identity_of(now)) == is_other


@pytest.mark.filterwarnings("ignore:This undo is not exact")
def test_after_a_late_roll_back_the_figures_are_those_of_the_weights():
    model, (x, y), slip = network(), blobs(), [tw.at(4).set_lr(100.0)]
    with tw.watch(optimizer := adam(model), model=model, show=False, replay=slip) as run:
        for _ in run.epochs(6):
            optimizer.zero_grad(), (loss := cross_entropy(model(x), y)).backward(), optimizer.step()
            run.log({"valid/loss": loss})
    with pytest.warns(RuntimeWarning, match="roll-back"):
        run.undo()
    held = run.history["valid/loss"].values[3]
    assert (
        "those of step 4" in run.summary() and f"Last epoch: valid/loss {held:.4g}" in run.summary()
    )
    framer = Framer(record_of(run))
    framer.window = (0, 1)
    assert list(map(float, framer.next_frame()[0]["latest"]["valid/loss"])) == [held, held]


def test_an_explosion_long_after_a_replayed_change_sounds_the_alarm():
    class Ruin(tw.Callback):
        def on_step_end(self, context):
            if context.progress.step == 150:
                context.model[-1].weight.data.mul_(-1e4)

    with pytest.warns(RuntimeWarning, match="exploded"):
        trainer(callbacks=Ruin()).fit(loader(), steps=200, replay=[tw.at(3).set_lr(5e-3)])


class Noisy(Dataset):
    def __init__(self):
        self.samples, self.noise = TensorDataset(*blobs(64)), np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, row):
        return self.samples[row][0] + self.noise.normal(), self.samples[row][1]


@pytest.mark.parametrize("form", [lambda data: data, lambda data: DataLoader(data, 16)])
def test_a_datasets_own_generator_goes_back_and_neither_a_sweep_nor_validation_moves_it(form):
    plain = trainer().fit(form(Noisy()), epochs=4, seed=0)
    run = trainer().start(
        form(data := Noisy()), Subset(data, [0, 1]), epochs=4, seed=0, paused=True
    )
    run.advance(3), run.find_lr(), run.set_lr(0.1), run.advance(3), run.undo(), run.resume()
    assert_same_weights(run.wait().model, plain.model)


def test_a_streams_lone_last_sample_trains_under_batch_norm_and_is_validated_once():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*blobs(65), strict=True)

    run = trainer().fit(Stream(), Stream(), epochs=2)
    assert run.progress.step == 6
    assert run.history["valid/loss"].values[-1] == pytest.approx(run.evaluate(blobs(65))["loss"])


@pytest.mark.parametrize("change", [{"batch_size": 8}, {"shuffle": False}])
def test_a_resume_with_other_batches_is_refused(tmp_path, change):
    trainer().fit(blobs(), epochs=1, folder=tmp_path)
    with pytest.raises(tw.FolderError, match=f"a run with {next(iter(change))}="):
        trainer().fit(blobs(), epochs=2, folder=tmp_path, if_exists="resume", **change)


def test_a_bare_scheduler_that_is_sized_in_steps_is_refused():
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR((made := trainer()).optimizer, 40)
    with pytest.raises(ValueError, match=r'Give tw.Schedule\(scheduler, every="step"\)'):
        made.fit(loader(), steps=40, scheduler=cosine)


def test_a_snapshot_that_cannot_be_allocated_goes_to_disk(monkeypatch):
    def refuse(state):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    plain = trainer().fit(blobs(), epochs=2, seed=0)
    monkeypatch.setattr("trainwidget.features.undo.store.copied", refuse)
    run = trainer().start(blobs(), epochs=2, seed=0, paused=True)
    run.advance(2), run.set_lr(0.1), run.advance(2), run.undo(), run.resume()
    assert_same_weights(run.wait().model, plain.model)


def test_secrets_in_an_error_and_in_a_named_tuple_reach_no_page(tmp_path, monkeypatch):
    monkeypatch.setattr("trainwidget.hosts.make_host", ScriptHost)
    config, secret = {"hub": namedtuple("Hub", "lr hub_token n")(1, "hunter2", 3)}, "hunter2"
    watch = tw.watch(adam(network()), config=config, show=False)
    with pytest.raises(OSError, match=secret), watch as run:
        raise OSError(f"https://me:{secret}@example.org/data")
    run.to_html(page := tmp_path / "run.html")
    assert "example.org" in run.summary() and secret not in run.summary() + page.read_text()


def test_training_further_on_the_same_rows_in_another_order_validates_on_the_same_ones():
    x, y = (each.numpy() for each in blobs(100))
    first = tw.train_classifier(None, x, y, epochs=1, show=False)
    rows = np.setdiff1d(range(100), first.suspects().index)
    held = x[rows], y[rows]
    again = tw.train_classifier(first.model, x[::-1], y[::-1], epochs=1, show=False)
    assert again.evaluate() == pytest.approx(again.evaluate(held))
    tw.train_classifier(first.model, x, y, valid=0, epochs=1, show=False)
    with pytest.raises(ValueError, match="has trained on the rows that would validate it"):
        tw.train_classifier(first.model, x, y, show=False)


def on_steps(folder, stop, read):
    model = network()
    with tw.watch(optimizer := adam(model), model=model, folder=folder, if_exists="resume") as run:
        for step in run.steps(stop):
            optimizer.zero_grad(), model(read(step)).square().mean().backward(), optimizer.step()
    return run


def test_a_loop_on_steps_knows_its_data_but_takes_neither_noise_nor_a_buffer_for_it(tmp_path):
    def table(rows):
        return lambda step: rows[step : step + 4]

    def buffer(rows):
        return lambda step: rows.add_(1)[:4]

    def drawn(count):
        return torch.from_numpy(next(draws).normal(size=(count, 8))).float()

    warnings.filterwarnings("ignore", ".*The loop changes `rows`")
    draws = map(np.random.default_rng, range(9))
    for name, read, count in (("noise", table, 64), ("buffer", buffer, 300)):
        on_steps(tmp_path / name, 3, read(drawn(count)))
        assert on_steps(tmp_path / name, 5, read(drawn(count))).progress.step == 5
    on_steps(tmp_path / "data", 3, table(drawn(300)))
    with pytest.raises(tw.FolderError, match="other training data, in `rows`"):
        on_steps(tmp_path / "data", 5, table(drawn(300)))


def test_a_column_of_lists_that_is_dropped_does_no_harm():
    frame = pd.DataFrame({"x": range(40), "lists": [[n, n] for n in range(40)], "y": [0, 1] * 20})
    run = tw.train_classifier(None, frame, "y", columns={"lists": "drop"}, epochs=1, show=False)
    assert run.state == "finished"
