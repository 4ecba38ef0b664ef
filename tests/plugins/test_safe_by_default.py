"""Small inputs on which a run must give the right result with no option set."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, kinds, loader, network, rates, trainer
from trainwidget import storage
from trainwidget.data.identity import differs, identity_of
from trainwidget.torchutil.tensors import copied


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
    ],
)
def test_data_is_known_again(then, now, is_other):
    assert differs(identity_of(then), identity_of(now)) == is_other
