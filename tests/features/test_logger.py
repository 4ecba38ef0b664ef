"""A number that a callback logs is charted, goes back with the run, and can be the monitor."""

import pytest

import trainwidget as tw
from tests.support import assert_same_weights, blobs, hooks, loader, trainer, weights

SCORES = {7: 0.2, 14: 0.9, 21: 0.5, 28: 0.4, 35: 0.3}


def points(run, name):
    series = run.history[name]
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


@pytest.mark.parametrize(
    ("hook", "valid", "logged", "monitor"),
    [
        ("on_validation_end", blobs(), "valid/bleu", "valid/bleu"),
        ("on_epoch_end", blobs(), "bleu", "bleu"),
        ("on_epoch_end", None, "valid/bleu", "valid/bleu"),
        ("on_epoch_end", None, "test/bleu", "test/bleu"),
    ],
)
def test_a_logged_number_picks_the_best_weights_and_ends_a_plateau(hook, valid, logged, monitor):
    seen = {}

    def score(context):
        seen[context.progress.step] = weights(context.model)
        context.run.log({logged: SCORES[context.progress.step]})

    options = {"monitor": monitor, "until": tw.Plateau(monitor, patience=2), "restore_best": True}
    made = trainer(callbacks=[hooks(**{hook: score})])
    run = made.fit(loader(), valid, epochs=5, show=False, **options)
    assert (run.best.epoch, run.best.step, run.best.value, run.progress.step) == (2, 14, 0.9, 28)
    assert_same_weights(run.model, seen[14])


def test_the_values_of_a_step_are_one_point_and_an_epochs_row_has_their_mean():
    values, late = iter(range(100)), []

    def at_end(context):
        late.append(context.metrics["train/n"])
        context.run.log(late=1)

    log = hooks(on_batch_end=lambda context: context.run.log(n=next(values)), on_epoch_end=at_end)
    run = trainer(callbacks=[log], accumulate=2).fit(loader(64), epochs=2, show=False)
    assert points(run, "train/n") == {1: 0.5, 2: 2.5, 3: 4.5, 4: 6.5}
    assert [row["train/n"] for row in run.history.epochs] == late == [1.5, 5.5]
    assert points(run, "train/late") == {2: 1, 4: 1}
    assert not any("train/late" in row for row in run.history.epochs)


def test_logged_numbers_are_the_same_after_a_rewind_and_a_resume(tmp_path):
    def start(**options):
        log = hooks(on_batch_end=lambda context: context.run.log(error=-context.progress.step))
        options |= {"epochs": 2, "monitor": "train/error", "show": False}
        return trainer(callbacks=[log]).start(loader(), **options)

    plain, run = start().wait(), start(paused=True, folder=tmp_path)
    run.advance(12), run.rewind(9), run.advance(1)
    run.log_text("note", "from a cell"), run.stop()
    run = start(folder=tmp_path, if_exists="resume").wait()
    assert points(run, "train/error") == points(plain, "train/error")
    assert [row["train/error"] for row in run.history.epochs] == [-4, -11]
    assert run.best == plain.best and run.best.value == -11
    assert dict(run.samples["note"]) == {10: "from a cell"}


def test_a_monitor_that_nothing_logs_is_named():
    made = trainer(callbacks=[hooks()])
    with pytest.raises(ValueError, match="not measured"):
        made.fit(loader(), blobs(), epochs=1, monitor="valid/acuracy", show=False)
    with pytest.warns(RuntimeWarning, match="'valid/bleu' was never"):
        assert made.fit(loader(), blobs(), epochs=1, monitor="bleu", show=False).best is None


@pytest.mark.parametrize(
    ("values", "words"),
    [({"loss": 1}, "measures 'train/loss'"), ({"x": "1"}, "is a str"), ({"/x": 1}, "cannot name")],
)
def test_what_cannot_be_charted_is_refused_in_the_callback(values, words):
    log = hooks(on_batch_end=lambda context: context.run.log(values))
    with pytest.raises((TypeError, ValueError), match=words):
        trainer(callbacks=[log]).fit(loader(), epochs=1, show=False)
