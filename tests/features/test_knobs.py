import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import trainwidget as tw
from tests.support import assert_same_weights, blobs, loader, network, trainer, weights
from trainwidget.core.run import record_of

READY = ["weight_decay", "momentum", "dropout"]
OPTIMIZERS = {
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), 1e-2),
    "sgd": lambda model: torch.optim.SGD(model.parameters(), 1e-2),
}
TURNS = [
    tw.at(3).set_knob("weight_decay", 0.5),
    tw.at(7).set_knob("momentum", 0.5),
    tw.at(9).set_knob("dropout", 0.6),
]


def settings(made):
    (group,) = made.optimizer.param_groups
    return group["weight_decay"], group.get("betas", group.get("momentum")), made.model[3].p


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_turns_equal_edits_in_a_plain_loop_and_are_put_back(name):
    model, step = network(), 0
    optimizer, data = OPTIMIZERS[name](model), loader()
    for _ in range(2):
        for x, y in data:
            group = optimizer.param_groups[0]
            if step == 3:
                group["weight_decay"] = 0.5
            if step == 7:
                group.update({"betas": (0.5, 0.999)} if name == "adamw" else {"momentum": 0.5})
            if step == 9:
                model[3].p = 0.6
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            step += 1

    made = trainer(OPTIMIZERS[name])
    before = settings(made)
    run = made.fit(loader(), epochs=2, knobs=READY, replay=TURNS, show=False)
    assert_same_weights(made.model, model)
    assert settings(made) == before
    assert not made.optimizer._optimizer_step_pre_hooks
    assert run.knobs == {"weight_decay": 0.5, "momentum": 0.5, "dropout": 0.6}


def test_a_revived_run_takes_its_turns_up_again():
    whole = trainer()
    whole.fit(loader(), epochs=3, knobs=READY, replay=TURNS, show=False)
    made = trainer()
    before = settings(made)
    run = made.fit(loader(), epochs=2, knobs=READY, replay=TURNS, show=False)
    run.add_epochs(1)
    run.wait()
    assert_same_weights(made.model, whole.model)
    assert settings(made) == before


@pytest.mark.parametrize("turn", [*((name, 0.5) for name in READY), ("batch_size", 8)])
def test_undo_leaves_no_trace_of_a_turn_and_replay_repeats_it(turn):
    options = {"epochs": 3, "scheduler": "one_cycle", "knobs": turn[0], "show": False}
    untouched, made, again = trainer(), trainer(), trainer()
    untouched.fit(blobs(), seed=0, **options)
    run = made.start(blobs(), seed=0, paused=True, **options)
    run.advance(5)
    found = run.knobs
    run.set_knob(*turn)
    run.resume()
    turned, events = weights(run.wait().model), run.events
    run.undo()
    assert (run.progress.step, run.knobs) == (5, found)
    run.resume()
    assert_same_weights(run.wait().model, untouched.model)
    assert not torch.equal(turned["0.weight"], made.model[0].weight)
    assert_same_weights(again.fit(blobs(), seed=0, replay=events, **options).model, turned)


def test_turns_survive_a_resume_from_a_folder(tmp_path):
    turns = [*TURNS, tw.at(5).set_knob("batch_size", 16)]
    options = {"epochs": 4, "scheduler": "one_cycle", "seed": 0, "show": False}
    options["knobs"] = [*READY, "batch_size"]
    whole, made = trainer().fit(blobs(), replay=turns, **options), trainer()
    trainer().fit(blobs(), replay=[*turns, tw.at(12).stop()], folder=tmp_path / "run", **options)
    before = settings(made)
    run = made.fit(blobs(), folder=tmp_path / "run", if_exists="resume", **options)
    assert_same_weights(run.model, whole.model)
    assert (run.knobs, settings(made)) == (whole.knobs, before)


def test_momentum_follows_one_cycle_until_it_is_turned_and_then_stays():
    made, used = trainer(), []
    made.optimizer.register_step_post_hook(lambda o, *_: used.append(o.param_groups[0]["betas"][0]))
    phases = [tw.Phase("a", epochs=2, scheduler="one_cycle"), tw.Phase("b", epochs=1)]
    run = made.start(loader(), phases=phases, knobs=["momentum"], paused=True, show=False)
    assert run.knobs["momentum"] == pytest.approx(0.95)
    run.advance(3)
    assert run.knobs["momentum"] < 0.9
    run.set_knob("momentum", 0.3)
    run.advance(2)
    run.add_epochs(1)
    run.resume()
    run.wait()
    assert used[3:] == [0.3] * 25
    assert made.optimizer.param_groups[0]["betas"] == (0.9, 0.999)


def test_rmsprop_can_gain_momentum_on_the_way():
    made = trainer(lambda model: torch.optim.RMSprop(model.parameters(), 1e-3))
    turn = [tw.at(2).set_knob("momentum", 0.9)]
    made.fit(loader(), epochs=1, knobs=["momentum"], replay=turn, show=False)
    assert made.optimizer.state[made.model[0].weight]["momentum_buffer"].any()


def test_a_group_without_decay_keeps_none():
    def grouped(model):
        first, *rest = model.parameters()
        return torch.optim.AdamW([{"params": [first]}, {"params": rest, "weight_decay": 0}])

    made = trainer(grouped)
    run = made.start(loader(), epochs=1, knobs=["weight_decay"], paused=True, show=False)
    for value in (0.0, 0.3):
        run.set_knob("weight_decay", value)
    assert [group["weight_decay"] for group in made.optimizer.param_groups] == [0.3, 0]
    run.stop()


@pytest.mark.parametrize(("size", "steps"), [(4, [10, 4 + 15, 25, 25]), (50, [10, 4 + 2, 2, 2])])
def test_a_new_batch_size_refits_the_plan_and_the_schedule(size, steps):
    options = {"scheduler": "cosine", "knobs": ["batch_size"], "paused": True, "show": False}
    run = trainer().start(blobs(), epochs=4, batch_size=10, **options)
    run.advance(14)
    rate = run.lr
    run.set_knob("batch_size", size)
    assert run.plan[0].steps == sum(steps)
    assert run.lr == pytest.approx(rate, rel=0.1)
    ahead = dict(record_of(run).lr_ahead)
    run.resume()
    rates = run.wait().history["lr"].values
    assert [row["steps"] for row in run.history.epochs] == steps
    assert (np.diff(rates[14:]) < 0).all()
    assert 0 < rates[-1] < 1e-2 * (1 - math.cos(math.pi / 8)) / 2
    assert [rates[step - 1] for step in ahead] == pytest.approx(list(ahead.values()), rel=1e-5)


def test_a_batch_size_that_batchnorm_cannot_take_is_refused():
    run = trainer().start(blobs(), epochs=1, knobs=["batch_size"], paused=True, show=False)
    with pytest.raises(ValueError, match="BatchNorm"):
        run.set_knob("batch_size", 1)
    assert record_of(run).knobs[0].options == (2, 4, 8, 16, 32, 64)
    run.stop()


def test_own_knobs_reach_the_loss_and_are_put_back():
    seen, model, loss = [], network(), nn.CrossEntropyLoss()
    scale = tw.Knob("scale", 1.0, low=0, high=2, on_change=seen.append)
    knobs = [scale, tw.Knob.attribute(loss, "label_smoothing", low=0, high=0.5)]
    made = tw.Trainer(
        model, torch.optim.Adam(model.parameters()), lambda *both: scale.value * loss(*both)
    )
    run = made.start(loader(), epochs=1, knobs=knobs, paused=True, show=False)
    run.advance(2)
    run.set_knob("label_smoothing", 0.2)
    run.set_knob("scale", 0)
    assert loss.label_smoothing == 0.2
    assert run.events[-1] == {
        "step": 2, "kind": "set_knob", "source": "code", "name": "scale", "value": 0, "previous": 1
    }  # fmt: skip
    run.resume()
    assert (run.wait().history["train/loss"].values > 0).tolist() == [True] * 2 + [False] * 5
    assert (seen, scale.value, loss.label_smoothing) == ([0.0, 1.0], 1.0, 0.0)


def test_a_failing_on_change_refuses_the_turn():
    knob = tw.Knob("n", 1, low=0, high=3, on_change=lambda value: 1 / value)
    run = trainer().start(loader(), epochs=1, knobs=[knob], paused=True, show=False)
    with pytest.raises(tw.CommandError, match="ZeroDivisionError"):
        run.set_knob("n", 0)
    assert (run.state, knob.value, run.events) == ("paused", 1, [])
    assert pickle.loads(pickle.dumps(knob)).value == 1
    run.stop()


class Shifted(Dataset):
    def __init__(self):
        (self.x, self.y), self.shift = blobs(48), 0.0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.x[index] + self.shift, self.y[index]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("workers", "first_changed"), [(0, 2), (1, 6), (2, 6)])
def test_a_dataset_knob_applies_when_it_says_and_rewinds_exactly(workers, first_changed):
    data, seen = Shifted(), []

    def forward(model, batch):
        seen.append(bool(batch[0].mean() > 5))
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    run = trainer(forward=forward).start(
        DataLoader(data, 8, shuffle=True, num_workers=workers, persistent_workers=workers > 1),
        epochs=2,
        knobs=[tw.Knob.attribute(data, "shift", low=0, high=10), "dropout"],
        replay=[tw.at(2).set_knob("shift", 10), tw.at(3).set_knob("dropout", 0.1)],
        show=False,
    )
    first = weights(run.wait().model)
    assert seen.index(True) == first_changed
    assert ("next epoch" in record_of(run).knobs[0].note) == bool(workers)
    run.rewind(4)
    run.resume()
    assert_same_weights(run.wait().model, first)


def test_knobs_that_could_do_nothing_are_refused_before_the_run():
    plain = nn.Linear(8, 3)
    bare = tw.Trainer(plain, torch.optim.Adagrad(plain.parameters()), nn.CrossEntropyLoss())
    for train, options, words in [
        (loader(), {"knobs": ["batch_size"]}, "batches itself"),
        (blobs(), {"knobs": ["dropout"]}, "no dropout layer"),
        (blobs(), {"knobs": ["momentum"]}, "no momentum"),
        (blobs(), {"knobs": ["decay"]}, "weight_decay"),
        (blobs(), {"knobs": ["weight_decay"] * 2}, "Two knobs"),
        (blobs(), {"replay": TURNS}, "no knob 'weight_decay'"),
    ]:
        with pytest.raises(ValueError, match=words):
            bare.start(train, epochs=1, show=False, **options)
    assert bare.run is None


@pytest.mark.parametrize(
    ("value", "options", "words"),
    [
        (0.5, {}, "low and high"),
        (2.0, {"low": 0, "high": 1}, "out of range"),
        (0.5, {"low": 0, "high": 1, "log": True}, "0 < low"),
        ("c", {"options": ["a", "b"]}, "'a' or 'b'"),
        (math.nan, {"low": 0, "high": 1}, "finite"),
    ],
)
def test_a_knob_that_has_no_control_says_so(value, options, words):
    with pytest.raises(ValueError, match=words):
        tw.Knob("x", value, **options)


def test_after_the_end_the_model_is_used_with_the_knobs_that_the_run_shows():
    (x, y), model = blobs(), network()
    x, first = x.double(), x.clone()  # so that evaluate has to copy it
    shift = tw.Knob("shift", 0.0, low=0, high=9, on_change=lambda by: x.copy_(first + by))
    gain = tw.Knob("gain", 1.0, low=0, high=9)
    model.register_forward_hook(lambda _, inputs, output: gain.value * output)
    made = tw.Trainer(model, torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss())
    turns = [tw.at(1).set_knob("shift", 5), tw.at(1).set_knob("gain", 3)]
    run = made.fit(blobs(), epochs=1, knobs=[shift, gain], replay=turns, show=False)
    with torch.no_grad():
        scores = 3 * model.eval()(first + 5)
    loss = nn.functional.cross_entropy(scores, y).item()
    assert run.evaluate((x, y))["loss"] == pytest.approx(loss)
    torch.testing.assert_close(run.predict(first + 5), scores)
    with run.hold():
        run.predict(first)
        assert {"shift": shift.value, "gain": gain.value} == run.knobs == {"shift": 5, "gain": 3}
    assert (shift.value, gain.value) == (0, 1) and torch.equal(x.float(), first)
