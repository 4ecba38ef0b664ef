"""Several named validation sets, and evaluate with no argument."""

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import assert_same_weights, blobs, loader, trainer
from trainwidget.core.present.charts import charts_of

SETS = {"near": blobs(40), "far": blobs(30, seed=5)}


def test_each_set_has_the_curves_that_it_would_have_alone_on_shared_charts():
    run = (fitter := trainer(metrics="f1")).fit(blobs(), SETS, epochs=3)
    for name, data in SETS.items():
        alone = (other := trainer(metrics="f1")).fit(blobs(), {name: data}, epochs=3)
        assert_same_weights(fitter.model, other.model)
        for metric, value in alone.evaluate().items():
            curve = f"valid_{name}/{metric}"
            assert list(run.history[curve].values) == list(alone.history[f"valid/{metric}"].values)
            assert run.evaluate()[curve] == run.history.epochs[-1][curve] == value
    lines = [(line.label, line.dots) for line in charts_of(run.history, {})[0].lines]
    assert lines == [("train", False), ("valid_near", True), ("valid_far", True)]


@pytest.mark.parametrize(
    ("monitor", "curve"),
    [("valid/loss", "valid_near/loss"), ("valid_far/loss", "valid_far/loss"),
     ("far/loss", "valid_far/loss")],
)  # fmt: skip
def test_the_first_set_is_the_monitor_unless_another_is_named(monitor, curve):
    run = trainer().fit(blobs(), SETS, epochs=3, monitor=monitor, until=tw.Plateau(monitor))
    assert run.best.value == run.history[curve].values.min()


def test_a_mapping_of_columns_is_one_set_and_a_mapping_of_those_is_several():
    x, y = blobs()
    columns = {"x": x, "labels": y}
    assert "valid/loss" in trainer().fit(columns, columns, steps=1).history
    run = trainer().fit(columns, {"a": columns, "b": loader()}, steps=1)
    assert {"valid_a/loss", "valid_b/loss"} <= set(run.history)


def test_bare_arrays_are_sets_where_the_training_data_is_one():
    model, x = nn.Linear(8, 8), blobs()[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    fitter = tw.Trainer(model, optimizer, forward=lambda m, x: nn.functional.mse_loss(m(x), x))
    assert "valid_b/loss" in fitter.fit(x, {"a": x[:9], "b": x[9:]}, steps=1).history


def test_slips_are_named():
    with pytest.raises(ValueError, match=r"names no set.*valid_far"):
        trainer().fit(blobs(), SETS, epochs=1, monitor="valid_fra/loss")
    with pytest.raises(ValueError, match="a set called 'a/b'"):
        trainer().fit(blobs(), {"a/b": blobs()}, epochs=1)
    with pytest.raises(ValueError, match="had no validation data"):
        trainer().fit(blobs(), steps=1).evaluate()
