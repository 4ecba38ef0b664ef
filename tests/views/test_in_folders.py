"""Views reach a reader through the run's folder, and their last pictures stay there."""

import json
import time

import pytest

import trainwidget as tw
from tests.support import hooks, loader, trainer, wait_until
from trainwidget.core.run import record_of
from trainwidget.storage import files


class Steps:
    """A user's own class: no base, and only what the manual names."""

    title = "steps"

    def __init__(self, data=None):
        self.data = data

    def draw(self, context):
        rows = sum(len(context.model(x)) for x, _ in context.batches())
        return f"{rows} rows at step {context.step}, training={context.model.training}"


def scenes(run):
    return record_of(run).views


def test_a_run_that_nobody_watched_leaves_its_last_pictures(tmp_path):
    views = [tw.views.Confusion(), tw.views.Layers(), Steps(loader(40))]
    run = trainer().fit(loader(), epochs=2, views=views, folder=tmp_path, show=False)
    saved = scenes(tw.open_run(tmp_path, show=False))
    assert json.loads(files.as_json(saved)) == json.loads(files.as_json(scenes(run)))
    assert [(each.kind, each.step) for each in saved] == [
        ("matrix", 14),
        ("layers", 14),
        ("note", 14),
    ]
    assert saved[1].content["rows"][0]["update"] > 0
    assert saved[2].content["text"] == "40 rows at step 14, training=False"


def test_a_view_of_ones_own_may_return_a_figure_and_is_told_if_it_returns_neither(watched):
    class Outputs:
        title = "outputs"

        def draw(self, context):
            from matplotlib.figure import Figure

            figure = Figure((2, 2))
            figure.add_subplot().hist(context.model(context.batches()[0][0]).flatten())
            return figure

    forgetful = type("Forgetful", (), {"title": "none", "draw": lambda self, context: None})
    assert isinstance(Outputs(), tw.views.View)
    run = trainer().fit(loader(), epochs=1, views=[Outputs(), forgetful()], show=False)
    assert [(each.title, each.kind) for each in scenes(run)] == [
        ("outputs", "image"),
        ("none", "error"),
    ]
    assert "Figure or a text" in scenes(run)[1].content["text"]


def test_a_job_draws_once_a_reader_says_that_it_watches(tmp_path):
    run = trainer().start(
        loader(), phases=[tw.Phase("on")], views=[Steps()], folder=tmp_path, show=False
    )
    try:
        reader = tw.open_run(tmp_path, show=False)
        seen = wait_until(lambda: reader.progress.step > 20 and reader.progress.step)
        assert not scenes(reader)[0].step
        record_of(reader).watched_until = time.monotonic() + 60
        wait_until(lambda: (scenes(reader)[0].step or 0) > seen)
        assert run.state == "running"
    finally:
        run.stop()


def test_damaged_pictures_do_not_keep_a_run_shut(tmp_path):
    trainer().fit(loader(), epochs=1, views=[Steps()], folder=tmp_path, show=False)
    (tmp_path / "views.json").write_text('{"views": [')
    saved = tw.open_run(tmp_path, show=False)
    assert saved.progress.step == 7 and "damaged" in scenes(saved)[0].content["text"]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_views_and_what_is_logged_come_back_from_other_processes(processes):
    def tell(context):
        context.run.log_text("story", f"epoch {context.progress.epoch}")
        context.run.log({"valid/length": context.progress.epoch})

    views = [tw.views.Confusion(), tw.views.Layers()]
    made = trainer(callbacks=[hooks(on_epoch_end=tell)])
    run = made.fit(loader(), loader(), epochs=2, views=views, processes=processes, show=False)
    last = run.progress.step
    assert [(each.kind, each.step) for each in scenes(run)] == [("matrix", last), ("layers", last)]
    assert sum(scenes(run)[0].content["totals"]) == 100
    assert list(run.samples["story"].values()) == ["epoch 1", "epoch 2"]
    assert run.history["valid/length"].values.tolist() == [1, 2]
