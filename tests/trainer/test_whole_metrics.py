"""Metrics of a whole validation set, against scikit-learn."""

from functools import partial

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import blobs, trainer


def validated(outputs, target, loss, metrics):
    """The last validation of a linear model in batches of 7, and the model's output."""
    torch.manual_seed(0)
    model, x = nn.Linear(4, outputs), torch.randn(len(target), 4).round()  # it has ties
    fitter = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), loss, metrics=metrics)
    run = fitter.fit((x, target), (x, target), steps=2, batch_size=7)
    found = run.evaluate()
    assert found == {name: run.history[f"valid/{name}"].values[-1] for name in found}
    return found, torch.cat([model(rows) for rows in x.split(7)]).detach().double()


def labels(classes, *shape):
    return torch.randint(classes, (60, *shape), generator=torch.Generator().manual_seed(1))


def assert_has(found, **expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("outputs", [1, 2])
def test_two_classes_are_judged_by_the_second(outputs):
    y, loss = labels(2), nn.CrossEntropyLoss() if outputs == 2 else nn.BCEWithLogitsLoss()
    theirs = [sk.precision_score, sk.recall_score, sk.roc_auc_score, sk.brier_score_loss]
    found, output = validated(outputs, y, loss, ["f1", "auroc", sk.log_loss, *theirs])
    chance = output.softmax(1)[:, 1] if outputs == 2 else output.sigmoid()[:, 0]
    assert_has(
        found,
        f1=sk.f1_score(y, chance > 0.5),
        precision_score=sk.precision_score(y, chance > 0.5),
        recall_score=sk.recall_score(y, chance > 0.5),
        auroc=sk.roc_auc_score(y, chance),
        roc_auc_score=sk.roc_auc_score(y, chance),
        brier_score_loss=sk.brier_score_loss(y, chance),
        log_loss=found["loss"],
    )


def test_many_classes_count_alike_unless_a_partial_says_otherwise_and_ignored_ones_do_not():
    y = labels(4)
    y[::9] = -100
    metrics = {"f1": "f1", "auroc": "auroc", "macro": sk.f1_score, "area": sk.roc_auc_score}
    metrics |= {"weighted": partial(sk.f1_score, average="weighted")}
    metrics |= {"top": sk.top_k_accuracy_score, "matthews": sk.matthews_corrcoef}
    found, output = validated(4, y, nn.CrossEntropyLoss(), metrics)
    y, chances = y[y >= 0], output[y >= 0].softmax(1)
    macro = sk.f1_score(y, chances.argmax(1), average="macro")
    area = sk.roc_auc_score(y, chances, multi_class="ovr")
    assert_has(
        found,
        f1=macro,
        macro=macro,
        auroc=area,
        area=area,
        weighted=sk.f1_score(y, chances.argmax(1), average="weighted"),
        top=sk.top_k_accuracy_score(y, chances),
        matthews=sk.matthews_corrcoef(y, chances.argmax(1)),
    )


def test_several_labels_a_row_are_averaged():
    y = labels(2, 3)
    found, output = validated(3, y, nn.BCEWithLogitsLoss(), ["f1", "auroc", sk.hamming_loss])
    assert_has(
        found,
        f1=sk.f1_score(y, output > 0, average="macro"),
        auroc=sk.roc_auc_score(y, output),
        hamming_loss=sk.hamming_loss(y, output > 0),
    )


def test_a_regression_metric_takes_the_truth_first():
    y, metrics = labels(9).float(), [sk.r2_score, sk.median_absolute_error, sk.mean_squared_error]
    found, output = validated(1, y, nn.MSELoss(), metrics)
    assert_has(found, **{each.__name__: each(y, output[:, 0]) for each in metrics})


def test_perplexity_is_that_of_the_tokens_whatever_the_loss_adds():
    y = labels(5)
    y[::4] = -100
    found, output = validated(5, y, nn.CrossEntropyLoss(label_smoothing=0.3), "perplexity")
    assert_has(found, perplexity=F.cross_entropy(output, y).exp().item())


@pytest.mark.parametrize(
    ("metric", "name", "best"),
    [("f1", "f1", max), ("perplexity", "perplexity", min), (sk.log_loss, "log_loss", min),
     (sk.cohen_kappa_score, "cohen_kappa_score", max)],
)  # fmt: skip
def test_each_knows_which_way_is_better(metric, name, best):
    run = trainer(metrics=[metric]).fit(blobs(), blobs(40, 1), epochs=3, monitor=name)
    assert run.best.value == best(run.history[f"valid/{name}"].values)


def test_what_cannot_be_measured_is_named():
    with pytest.raises(ValueError, match="validation data only"):
        trainer(metrics="f1").fit(blobs(), blobs(), epochs=1, monitor="train/f1")
    with pytest.raises(TypeError, match="scorer"):
        trainer(metrics={"f": sk.make_scorer(sk.f1_score)})
    with pytest.warns(RuntimeWarning, match="'f1' gets no curve"):
        assert "f1" in trainer(metrics="f1").fit(blobs(), epochs=1).evaluate(blobs())
    with pytest.raises(ValueError, match="is for classes"):
        validated(1, labels(9).float(), nn.MSELoss(), "auroc")
