"""Each metric is the exact mean over the samples, and "best" is a copy that NaN never beats."""

import logging
from contextlib import nullcontext
from time import perf_counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import assert_same_weights, batches, blobs, hooks, loader, trainer, weights


class Same(nn.Module):
    """Its output is its input, so a test chooses the outputs."""

    def __init__(self):
        super().__init__()
        self.nothing = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.nothing


def measure(loss, output, target, **options):
    model = Same()
    steered = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0), loss, **options)
    data = list(zip(output.split([7, 2, 11]), target.split([7, 2, 11]), strict=True))
    row = steered.fit(data, data, epochs=1).history.epochs[0]
    train, valid = (
        {name[6:]: value for name, value in row.items() if name.startswith(split)}
        for split in ("train/", "valid/")
    )
    assert train == pytest.approx(valid)
    return valid


def share(hits):
    return hits.double().mean().item()


RANDOM = torch.Generator().manual_seed(0)
SCORES, LABELS = torch.randn(20, 3, generator=RANDOM), torch.randint(3, (20,), generator=RANDOM)
SERIES = torch.randn(20, 3, 5, generator=RANDOM)
TAGS = torch.randint(3, (20, 5), generator=RANDOM)
SOFT = F.one_hot(LABELS) * 0.7 + 0.1
HITS, YES, LOGIT = SCORES.argmax(1) == LABELS, LABELS > 0, SCORES[:, :1]
GAPPED = LABELS.where((torch.arange(20) < 4) | (torch.arange(20) > 9), -100)
WEIGHTED = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2]))
CLASSES = {
    "plain": (nn.CrossEntropyLoss(), SCORES, LABELS, HITS),
    "a function": (F.cross_entropy, SCORES, LABELS, HITS),
    "the user's own": (lambda x, y: F.cross_entropy(x, y), SCORES, LABELS, HITS),
    "log-probabilities": (nn.NLLLoss(), SCORES.log_softmax(1), LABELS, HITS),
    "weighted": (WEIGHTED, SCORES, LABELS, HITS),
    "a whole batch ignored": (nn.CrossEntropyLoss(), SCORES, GAPPED, HITS[GAPPED >= 0]),
    "a class ignored": (nn.CrossEntropyLoss(ignore_index=0), SCORES, LABELS, HITS[YES]),
    "soft": (nn.CrossEntropyLoss(), SCORES, SOFT, HITS),
    "(N, C, T)": (nn.CrossEntropyLoss(), SERIES, TAGS, SERIES.argmax(1) == TAGS),
    "one logit": (nn.BCEWithLogitsLoss(), LOGIT, YES[:, None].float(), (LOGIT[:, 0] > 0) == YES),
    "a probability": (nn.BCELoss(), LOGIT[:, 0].sigmoid(), YES.float(), (LOGIT[:, 0] > 0) == YES),
}


@pytest.mark.parametrize("case", CLASSES)
def test_loss_and_accuracy_are_means_over_the_counted_targets(case):
    loss, output, target, hits = CLASSES[case]
    expected = {"loss": loss(output, target).item(), "accuracy": share(hits)}
    assert measure(loss, output, target) == pytest.approx(expected)


def test_a_column_against_a_row_is_aligned_and_other_shapes_are_refused():
    errors = SCORES[:, 0] - SCORES[:, 1]
    mse = errors.square().mean().item()
    expected = {"loss": mse, "mse": mse, "rmse": mse**0.5, "mae": errors.abs().mean().item()}
    found = measure(nn.MSELoss(), LOGIT, SCORES[:, 1], metrics=["mse", "rmse", "mae"])
    assert found == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"\(7, 3\).*\(7,\)"):
        measure(nn.MSELoss(), SCORES, SCORES[:, 0])


def test_a_users_own_loss_that_broadcasts_is_refused_with_both_shapes():
    target = SCORES[:, 1]
    for loss in (lambda x, y: ((x - y) ** 2).mean(), lambda x, y: F.l1_loss(x.tanh(), y)):
        with pytest.raises(ValueError, match=r"\(7, 1\).*\(7,\)"):
            measure(loss, LOGIT, target)
    found = measure(lambda x, y: (x.squeeze(1) - y).abs().mean(), LOGIT, target)
    assert found["loss"] == pytest.approx(F.l1_loss(LOGIT[:, 0], target).item())
    measure(lambda x, y: ((x - x.T) * (y[:, None] - y)).mean(), LOGIT, target)  # pairs are meant


def test_a_function_is_weighted_by_its_batch():
    def margin(output, target):
        return output.max(1).values.mean()

    found = measure(nn.CrossEntropyLoss(), SCORES, LABELS, metrics=[margin])
    assert found["margin"] == pytest.approx(margin(SCORES, LABELS).item())
    with pytest.raises(TypeError, match=r"'rows' gave .*not one number"):
        measure(nn.CrossEntropyLoss(), SCORES, LABELS, metrics={"rows": lambda x, y: y})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchmetrics_objects_are_computed_over_the_whole_epoch():
    from torchmetrics.classification import BinaryAUROC, MulticlassF1Score

    found = measure(nn.CrossEntropyLoss(), SCORES, LABELS, metrics={"f1": MulticlassF1Score(3)})
    assert found["f1"] == pytest.approx(MulticlassF1Score(3)(SCORES, LABELS).item())
    chance = LOGIT.sigmoid()
    found = measure(nn.BCELoss(), chance, YES.long(), metrics=[BinaryAUROC()])
    assert found["binary_auroc"] == pytest.approx(BinaryAUROC()(chance[:, 0], YES).item())


def test_a_torchmetrics_object_gives_its_direction_and_survives_a_rewind():
    from torchmetrics.classification import MulticlassF1Score

    steered = trainer(metrics={"score": MulticlassF1Score(3)})
    run = steered.start(loader(), blobs(), epochs=2, monitor="score", paused=True)
    run.advance(3), run.set_lr(1e-2), run.resume()
    first = [row["train/score"] for row in run.wait().history.epochs]
    assert run.best.value == run.history["valid/score"].values.max()
    run.undo(), run.resume()
    assert [row["train/score"] for row in run.wait().history.epochs] == first
    unsigned = type("Unsigned", (MulticlassF1Score,), {"higher_is_better": None})(3)
    with pytest.raises(ValueError, match="monitor_mode"):
        trainer(metrics={"score": unsigned}).start(loader(), blobs(), epochs=2, monitor="score")


def scripted(values, **options):
    """A trainer whose validations give these losses."""
    losses = iter(values)
    return trainer(valid_forward=lambda model, batch: torch.tensor(next(losses)), **options)


@pytest.mark.parametrize("ending", ["finished", "stopped", "failed"])
def test_the_best_weights_are_a_copy_restored_however_the_run_ends(ending):
    seen = []

    def watch(context):
        seen.append(weights(context.model))
        if len(seen) == 4 and ending != "finished":
            context.run.stop()
            assert ending == "stopped"

    nan = float("nan")
    steered = scripted([nan, 0.5, nan, 0.75, 0.5], callbacks=[hooks(on_epoch_end=watch)])
    run = steered.start(loader(), batches(16), epochs=5, restore_best=True)
    with pytest.raises(AssertionError) if ending == "failed" else nullcontext():
        run.wait()
    assert (run.state, run.best.epoch, run.best.step, run.best.value) == (ending, 2, 14, 0.5)
    assert_same_weights(run.model, seen[1])


def test_a_plateau_counts_validations_and_add_epochs_resets_its_patience():
    losses = [1.0, 0.5, 0.45, 0.42, 0.9, 0.9, 0.9]
    options = {"until": tw.Plateau("valid/loss", 2, 0.1), "validate_every": tw.Every(steps=2)}
    run = scripted(losses).fit(loader(), batches(16), epochs=9, **options)
    assert (run.state, run.progress.step, run.best.step) == ("finished", 8, 8)
    assert [(e["kind"], e["source"]) for e in run.events] == [("next_phase", "until")]
    run.add_epochs(9)
    assert run.wait().progress.step == 14


def test_a_plateau_takes_its_direction_from_the_metric_or_from_mode():
    def phases(until):
        return [tw.Phase("a", until=until), tw.Phase("b", epochs=1)]

    rising = tw.Plateau(patience=1, mode="max")
    run = scripted([1.0, 2.0, 3.0, 2.0, 0.0]).fit(loader(), batches(16), phases=phases(rising))
    assert [row["phase"] for row in run.history.epochs] == ["a"] * 4 + ["b"]
    run = trainer().fit(loader(), blobs(), phases=phases(tw.Plateau("valid/accuracy", 1)))
    *gains, last = [row["valid/accuracy"] for row in run.history.epochs[:-1]]
    assert len(gains) > 1 and gains == sorted(gains) and last <= gains[-1]


def test_without_validation_the_training_loss_is_monitored():
    run = trainer().fit(loader(), epochs=3)
    assert run.best.value == min(row["train/loss"] for row in run.history.epochs)


@pytest.mark.parametrize(
    ("every", "steps"), [(tw.Every(epochs=2), [14, 28]), (tw.Every(steps=10), [10, 20, 28])]
)
def test_validation_comes_at_its_interval_across_phases(every, steps):
    phases = [tw.Phase("a", epochs=1), tw.Phase("b", epochs=3)]
    run = trainer().fit(loader(), blobs(), phases=phases, validate_every=every)
    assert run.history["valid/loss"].steps.tolist() == steps
    assert run.history["train/accuracy"].steps.tolist() == list(range(1, 29))


def test_log_lines_the_summary_and_the_frame_tell_the_same_run(caplog):
    with caplog.at_level(logging.INFO, "trainwidget"):
        run = trainer().fit(loader(), blobs(), epochs=2, log_every=tw.Every(steps=5))
    heads = [line.split(" · ")[0] for line in caplog.messages]
    assert heads == ["step 5", "epoch 1", "step 10", "epoch 2"]
    assert "finished after 2 epochs, 14 steps" in run.summary()
    assert f"valid/loss {run.best.value:.4g} in epoch 2" in run.summary()
    frame = run.history.to_frame()
    assert frame[["epoch", "phase", "steps"]].values.tolist() == [[1, "train", 7], [2, "train", 7]]
    assert frame["valid/loss"].tolist() == run.history["valid/loss"].values.tolist()


def test_times_leave_the_pauses_out(monkeypatch):
    away = []
    monkeypatch.setattr("trainwidget.core.timing.perf_counter", lambda: perf_counter() + sum(away))
    run = trainer().start(loader(), epochs=2, paused=True)
    run.advance(3), away.append(3600), run.resume()
    times, rows = run.wait().times, run.history.epochs
    assert times.epoch == pytest.approx(sum(row["seconds"] for row in rows) / 2)
    assert 0 < 14 * times.batch < 2 * times.epoch < times.total < 3600


def test_past_the_limit_a_curve_is_left_out_and_the_run_goes_on(monkeypatch):
    monkeypatch.setattr("trainwidget.loop.metrics.MAX_CURVES", 250)
    names = iter(range(10_000))

    def forward(model, batch):
        return {"loss": model(batch[0]).sum(), **{f"n{next(names)}": 1 for _ in range(100)}}

    with pytest.warns(RuntimeWarning, match="left out: a run holds at most 250") as said:
        run = trainer(forward=forward).fit(batches(), epochs=1)
    assert (run.state, len(run.history), len(said)) == ("finished", 250, 1)
    assert len(run.history["train/loss"]) == 6 and "train/n599" not in run.history.epochs[0]
