"""train_classifier: its recipe, and labels and tables as people hold them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn

import trainwidget as tw
from tests import support

NAMES = np.array(["wren", "crow", "lark"])


def train(model, X, y, **options):
    return tw.train_classifier(model, X, y, **{"show": False, "seed": 0, "epochs": 1, **options})


def learn(model, X, y, **options):
    return train(model, X, y, **{"epochs": 6, "lr": 0.2, **options})


def linear(outputs=3, inputs=8):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs)


def clear_blobs(count=60):
    X, y = support.blobs(count)
    return (X + 6 * nn.functional.one_hot(y, 8)).double().numpy(), y.numpy()


def frame(X):
    return pd.DataFrame(X, index=[f"r{i}" for i in range(len(X))], columns=list("abcdefgh"))


class Spy(nn.Linear):
    """Keeps the first column of each batch that it trains on."""

    def __init__(self, outputs):
        super().__init__(1, outputs)
        self.batches = []

    def forward(self, x):
        if self.training:
            self.batches.append(x[:, 0].tolist())
        return super().forward(x)

    def seen(self):
        return {int(value) for batch in self.batches for value in batch}


def test_the_defaults_are_the_recipe_written_by_hand():
    X, y = support.blobs(64)
    X = 5 * X  # so that clipping matters
    model = linear()
    run = tw.train_classifier(model, X, y, valid=0, shuffle=False, show=False)

    plain, losses = linear(), []
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-3, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=50)
    for _ in range(25):
        for inputs, labels in zip(X.split(32), y.split(32), strict=True):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(plain(inputs), labels)
            loss.backward()
            assert nn.utils.clip_grad_norm_(plain.parameters(), 1.0) > 1
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    assert run.state == "finished"
    assert run.model is model
    np.testing.assert_allclose(run.history["train/loss"].values, losses, rtol=1e-6)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-8)


def test_the_small_model_scales_raw_columns_and_learns_with_the_defaults():
    X, y = load_wine(return_X_y=True)  # sorted by label, with columns from 0.1 to 1,700
    X = np.c_[X, np.full(len(X), 0.1), np.zeros(len(X))]
    run = tw.train_classifier(None, X[::2], y[::2], show=False, seed=0)
    assert (run.predict(X[1::2]) == y[1::2]).mean() > 0.9
    with run.hold():
        own = run.model(torch.tensor(X[1::2]).float()).argmax(1)
    assert own.tolist() == run.predict(X[1::2]).tolist()


def test_the_best_epoch_is_restored():
    X, y = clear_blobs()
    run = learn(linear(), X, y, valid=(X, (y + 1) % 3))
    losses = run.history["valid/loss"].values
    assert losses.min() < losses[-1]
    assert run.evaluate()["loss"] == pytest.approx(losses.min())


def test_patience_stops_by_accuracy_or_by_what_is_monitored():
    X, y = clear_blobs()
    run = learn(linear(), X, y, epochs=40, patience=3)
    assert run.best.value == run.history["valid/accuracy"].values.max()
    assert run.progress.epoch == run.best.epoch + 3
    by_loss = learn(linear(), X, y, epochs=40, patience=3, lr=1e-6, monitor="valid/loss")
    assert by_loss.progress.epoch == 4  # its gains are under 0.0001


@pytest.mark.parametrize(
    "relabel",
    [
        lambda y: y + 1,
        lambda y: (y * 10 - 10).astype(float).reshape(-1, 1),
        lambda y: NAMES[y].tolist(),
        lambda y: pd.Series(NAMES[y], dtype="string"),
        lambda y: pd.Series(y + 1, dtype="Int64"),
        lambda y: pd.DataFrame({"bird": NAMES[y]}),
        lambda y: pd.Categorical(NAMES[y], categories=["unseen", *NAMES]),
        lambda y: [[1, "two", 3][each] for each in y],
    ],
)
def test_it_answers_in_the_users_labels(relabel):
    X, y = clear_blobs()
    labels = relabel(y)
    run = learn(linear(), X.tolist(), labels)
    assert run.predict(X).tolist() == np.asarray(labels, object).ravel().tolist()
    assert run.evaluate((X, labels))["accuracy"] == 1
    assert run.classes[run.predict_proba(X).argmax(1)].tolist() == run.predict(X).tolist()


def test_tensors_are_answered_with_tensors():
    X, y = map(torch.tensor, clear_blobs())
    assert torch.equal(learn(linear(), X, y + 1).predict(X), y + 1)


def test_one_logit_serves_two_classes():
    X, y = clear_blobs()
    run = learn(linear(1), X, y == 1, epochs=10)
    assert run.predict(X).tolist() == (y == 1).tolist()
    expected = run.model(torch.tensor(X).float()).sigmoid()[:, 0].detach()
    np.testing.assert_allclose(run.predict_proba(X)[:, 1], expected, atol=1e-6)


def test_frames_are_read_by_column_name_whatever_their_dtypes():
    X, y = clear_blobs()
    table = frame(X).assign(
        e=X[:, 4] > 0,
        f=pd.array(X[:, 5].round(), "Int64"),
        g=pd.Categorical(np.sign(X[:, 6])),
        h=pd.array(X[:, 7] > 0, "boolean"),
    )
    run = learn(linear(), table, pd.Series(y, table.index))
    expected = run.predict_proba(table.astype(float).to_numpy())
    turned = table[list("hgfedcba")].assign(note="text")
    np.testing.assert_array_equal(run.predict_proba(turned), expected)
    assert run.predict(turned.iloc[4]).tolist() == run.predict(X[4]).tolist() == [y[4]]
    with pytest.raises(ValueError, match="lacks the column 'c'"):
        run.predict(table.drop(columns="c"))
    with pytest.raises(ValueError, match=r"shape \(60, 7\).*\(N, 8\)"):
        run.predict(X[:, :7])
    with pytest.raises(ValueError, match="missing value in row 'r0', column 'a'"):
        run.predict(table.assign(a=np.nan))


def test_the_split_is_stratified_and_seeded_and_keeps_a_lone_class():
    X, y = np.arange(51), np.repeat([0, 1, 2], [40, 10, 1])

    def held_out(**options):
        return sorted(set(X) - train(Spy(3), X, y, **options).model.seen())

    assert np.bincount(y[held_out()], minlength=3).tolist() == [8, 2, 0]
    assert held_out(seed=None) == held_out(seed=None) != held_out(seed=1)
    assert len(held_out(valid=0.4)) == 20
    assert held_out(valid=(X, y)) == []


def test_a_seed_repeats_the_small_model_bit_for_bit():
    X, y = clear_blobs()
    first = train(None, X, y, seed=5)
    torch.rand(3)
    support.assert_same_weights(first.model, train(None, X, y, seed=5).model)


def test_batch_norm_is_never_given_a_last_sample_alone():
    spy = Spy(4)
    model = nn.Sequential(spy, nn.BatchNorm1d(4), nn.Linear(4, 2))
    run = train(model, np.arange(17), np.arange(17) % 2, valid=0, batch_size=8, epochs=2)
    assert [len(batch) for batch in spy.batches] == [8, 9, 8, 9]
    assert run.plan[0].steps == run.progress.step == 4


@pytest.mark.parametrize("shape", [(2, 24), (1, 3), (1, 8, 8), (1, 2, 2, 2)])
def test_the_small_model_takes_series_and_images(shape):
    y = np.arange(40) % 2
    X = np.random.default_rng(0).normal(size=(40, *shape))
    X[y == 1] += 4
    run = train(None, 1000 + X, NAMES[y], epochs=4, batch_size=8)
    assert run.predict(1000 + X).tolist() == NAMES[y].tolist()


def test_whole_numbers_stay_whole_only_for_an_embedding():
    X, y = np.arange(40).reshape(20, 2) % 7, np.arange(20) % 2
    assert train(nn.LazyLinear(2), X.astype(np.uint8), y).predict(X).shape == (20,)
    assert train(nn.EmbeddingBag(7, 2), X, y).predict(X).shape == (20,)


def test_classes_names_the_outputs_that_the_data_lacks():
    X, y = clear_blobs()
    run = learn(linear(10), X, y + 4, classes=range(10))
    assert run.predict(X).tolist() == (y + 4).tolist()


def test_further_options_reach_the_trainer_and_fit():
    class Slower(tw.Callback):
        def on_epoch_end(self, context):
            context.run.set_lr(1e-5)

    run = train(
        linear(),
        *clear_blobs(),
        epochs=None,
        phases=[tw.Phase("one", epochs=1), tw.Phase("two", epochs=1)],
        batch_size=12,
        accumulate=2,
        metrics={"top": lambda output, target: output.max()},
        callbacks=[Slower()],
        replay=[tw.at(1).set_lr(0.5)],
    )
    assert run.progress.step == 4
    assert len(run.history["valid/top"].values) == 2
    assert [event["lr"] for event in run.events if event["kind"] == "set_lr"][:2] == [0.5, 1e-5]


def changed(array, place, value, dtype=object):
    array = array.astype(dtype)
    array[place] = value
    return array


X, Y = clear_blobs(30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": changed(X, (7, 2), np.nan, float)}, "missing value in row 7, column 2"),
        ({"X": changed(X, (7, 2), None).tolist()}, "missing value in row 7, column 2"),
        ({"X": changed(X, (7, 2), "n/a").tolist()}, "text, 'n/a', in row 7, column 2"),
        ({"X": changed(X, (7, 2), np.inf, float)}, "infinite value in row 7, column 2"),
        ({"X": changed(X, (7, 2), 1e300, float)}, "beyond torch.float32 in row 7, column 2"),
        ({"X": changed(X, (7, 2), np.nan, float)[:, None]}, r"row 7, position \(0, 2\)"),
        ({"X": frame(X).assign(c="red")}, "text, 'red', in row 'r0', column 'c'"),
        ({"X": frame(X).assign(c=pd.Categorical(NAMES[Y]))}, "text, 'wren', .* column 'c'"),
        ({"X": frame(X).assign(c=pd.Timestamp(0))}, "a time in row 'r0', column 'c'"),
        (
            {"X": frame(X).assign(c=pd.array([1, None, 3] * 10, "Int64"))},
            r"missing value in row 'r1', column 'c' \(and 9 more\)",
        ),
        ({"X": [[1, 2], [3]]}, "different lengths"),
        ({"X": []}, "X is empty"),
        ({"X": X[:, :5]}, r"cannot take a batch of shape \(N, 5\)"),
        ({"y": Y[1:]}, "X has 30 rows and y has 29"),
        ({"y": changed(NAMES[Y], 4, None)}, "missing label in row 4"),
        ({"y": np.eye(3)[Y]}, "argmax"),
        ({"y": X[:, 0]}, "train_regressor"),
        ({"y": ["a"] * 30}, "only the label 'a'"),
        ({"X": X[:3], "y": Y[:3]}, "too few samples"),
        ({"X": frame(X), "y": pd.Series(Y, frame(X).index)[::-1]}, "different orders"),
        ({"model": linear(2)}, r"\(N, 2\), but y has 3 classes"),
        ({"model": linear(10)}, r"\(N, 10\), but y has 3 classes.*classes="),
        ({"model": nn.Sequential(linear(1), nn.Sigmoid()), "y": Y % 2}, "ends in Sigmoid"),
        ({"model": nn.Sequential(linear(), nn.Softmax(1))}, "ends in Softmax"),
        ({"model": nn.Linear}, "model is a class"),
        ({"valid": (X, Y + 1)}, "unknown label 3 in row 2"),
        ({"valid": 20}, "not a share"),
        ({"valid": X}, r"\(X, y\) pair"),
        ({"valid": 0, "patience": 2}, "patience needs validation"),
        ({"epoch": 3}, "Did you mean epochs"),
        ({"lr": -1}, "lr=-1"),
    ],
)
def test_bad_input_is_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**{"model": linear(), "X": X, "y": Y, **arguments})
