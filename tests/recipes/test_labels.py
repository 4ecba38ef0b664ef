"""Class weights, several labels a row, and labels that are nearly the same."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional as F

import trainwidget as tw

QUICK = {"show": False, "seed": 0, "epochs": 1}
X = np.random.default_rng(0).choice([-1.0, 1], (90, 3))
FLAGS = pd.DataFrame((X > 0).astype(int), columns=["red", "big", "old"])
LISTS = [sorted(FLAGS.columns[row]) for row in X > 0]
RARE = np.repeat([0, 1, 2], [60, 20, 10])


def learn(X, y, **options):
    return tw.train_classifier(nn.Linear(3, 3), X, y, **QUICK | {"epochs": 8, "lr": 0.3}, **options)


@pytest.mark.parametrize("given", ["balanced", {2: 5}])
def test_class_weights_are_scikit_learns(given):
    run = tw.train_classifier(None, X, RARE, class_weight=given, valid=(X[55:], RARE[55:]), **QUICK)
    weights = torch.tensor(compute_class_weight(given, classes=np.arange(3), y=RARE))
    logits = run.model(torch.tensor(X[55:]).float()).double()
    expected = F.cross_entropy(logits, torch.tensor(RARE[55:]), weights)
    assert run.evaluate()["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("y", "outputs"), [(RARE == 2, 1), (RARE == 2, 2), (np.c_[RARE, RARE] > [0, 1], 2)]
)
def test_balanced_weights_make_a_rare_label_as_likely_as_the_rest(y, outputs):
    call = QUICK | {"epochs": 60, "lr": 0.3, "valid": 0, "batch_size": 90}
    run = tw.train_classifier(nn.Linear(3, outputs), 0 * X, y, class_weight="balanced", **call)
    np.testing.assert_allclose(run.predict_proba(0 * X), 0.5, atol=0.05)


@pytest.mark.parametrize("y", [FLAGS, FLAGS.values == 1, FLAGS.values.tolist()])
def test_several_labels_a_row_as_flags(y):
    run = learn(X, y)
    np.testing.assert_array_equal(run.predict(X), FLAGS)
    np.testing.assert_array_equal(run.predict_proba(X) > 0.5, FLAGS)


def test_several_labels_a_row_by_column_name():
    frame = pd.DataFrame(X, columns=list("abc")).join(FLAGS)
    run = learn(frame, ["old", "red", "big"])
    assert run.classes.tolist() == ["old", "red", "big"]
    np.testing.assert_array_equal(run.predict(frame), FLAGS[run.classes])
    assert run.evaluate(frame)["accuracy"] == run.evaluate((frame, FLAGS))["accuracy"] == 1
    turned = learn(X, FLAGS, classes=["old", "red", "big"])
    np.testing.assert_array_equal(turned.predict(X), FLAGS[turned.classes])


@pytest.mark.parametrize("y", [LISTS, pd.Series(map(set, LISTS))])
def test_several_labels_a_row_as_lists(y):
    run = learn(X, y)
    assert run.predict(X).tolist() == LISTS
    assert run.evaluate((X[:1], [LISTS[0]]))["accuracy"] == 1
    with pytest.raises(ValueError, match="unknown label 'new' in row 1"):
        run.evaluate((X[:2], [[], ["red", "new"]]))


SPELLED = ["Café", "dog", " CAFE\u0301", "d og", "Café", "dog"] * 15


@pytest.mark.parametrize("holder", [list, np.array, pd.Categorical, pd.Series])
def test_labels_that_differ_in_case_spaces_or_unicode_form_are_one_class(holder):
    run = tw.train_classifier(None, X, holder(SPELLED), class_weight={"DOG": 2}, **QUICK)
    clean = tw.train_classifier(None, X, ["Café", "dog"] * 45, class_weight={"dog": 2}, **QUICK)
    assert run.classes.tolist() == ["Café", "dog"]
    np.testing.assert_array_equal(run.predict_proba(X), clean.predict_proba(X))
    assert run.evaluate((X[:2], ["café ", "Dog"])) == run.evaluate((X[:2], ["Café", "dog"]))


@pytest.mark.parametrize("y", [[1, 2, 1, 2, "1", "2"], ["カ", "fin", "カ", "fin", "ｶ", "ﬁn"]])
def test_labels_that_two_files_wrote_differently_are_one_class(y):
    assert set(tw.train_classifier(None, X, y * 15, **QUICK).classes) == set(y[:2])


def test_such_labels_are_one_in_lists_too_and_classes_keeps_them_apart():
    lists = [[label.upper() for label in row] if n < 9 else row for n, row in enumerate(LISTS)]
    assert learn(X, lists).predict(X).tolist() == LISTS
    letters = np.array(["a", "A", "b"])[(X[:, 0] > 0) * (1 + (X[:, 1] > 0))]
    assert learn(X, letters, classes=["a", "A", "b"]).predict(X).tolist() == letters.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"class_weight": "even"}, 'Give "balanced"'),
        ({"class_weight": {7: 2}}, "unknown label 7"),
        ({"class_weight": {1: -2}}, "above zero"),
        ({"class_weight": "balanced", "loss": nn.CrossEntropyLoss()}, "cannot go with loss"),
        ({"y": ["a", "b", " "] * 30}, "a missing label in row 2"),
        ({"y": 2 * FLAGS}, "2 in row .*0 or 1 for each class"),
        ({"y": pd.Series([*LISTS[1:], "red"])}, "in no list in row 89"),
        ({"y": FLAGS, "valid": (X, RARE)}, "a 0 or 1 for each of 3 classes"),
    ],
)
def test_bad_labels_and_weights_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tw.train_classifier(**{"model": None, "X": X, "y": RARE, **QUICK, **arguments})
