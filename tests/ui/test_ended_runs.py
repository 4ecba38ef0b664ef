"""A sweep leaves a dashboard for each run, and only the last few keep their models."""

import weakref
from contextlib import suppress

import pytest
from torch.nn.functional import cross_entropy

import trainwidget as tw
from tests.support import adam, hooks, loader, network, trainer, wait_until
from trainwidget.core.host import Host
from trainwidget.ui import Dashboard
from trainwidget.ui.sender import KEPT_RUNS


def fitted(**options):
    return trainer().fit(loader(), loader(), epochs=1, **options)


def diagnosed():
    (run := fitted()).diagnose()
    return run


def pruned():
    made = trainer(callbacks=hooks(on_epoch_end=lambda _: 1 / 0))
    with suppress(ZeroDivisionError):
        made.fit(loader(), epochs=1)
    return made.run


def watched():
    optimizer = adam(model := network())
    with tw.watch(optimizer, model=model) as run:
        for x, y in run.batches(loader()):
            optimizer.zero_grad()
            (loss := cross_entropy(model(x), y)).backward()
            optimizer.step()
            run.log(loss=loss)
    return run


@pytest.fixture
def dashboards(monkeypatch):
    class Showing(Host):
        def adopt(self, run, **_):
            shown.append(Dashboard(run))

    shown = []
    monkeypatch.setattr("trainwidget.hosts.make_host", Showing)
    yield shown
    for each in shown:
        each.close()


def says(dashboard, words):
    return any(words in str(getattr(each, "value", "")) for each in dashboard.widgets())


def button(dashboard, name):
    return next(x for x in dashboard.widgets() if getattr(x, "description", "") == name)


@pytest.mark.parametrize("train", [diagnosed, pruned, watched])
def test_an_old_runs_model_is_freed_and_its_dashboard_keeps_the_curves_and_says_why(
    train, dashboards
):
    models = []
    for each in [train] + [fitted] * KEPT_RUNS:
        models.append(weakref.ref(each().model))
        wait_until(lambda: dashboards[-1]._run is None)  # so they see the ends in their order
    old, reset = dashboards[0], button(dashboards[0], "Reset")
    wait_until(lambda: says(old, "has been freed") and reset.disabled, 10)
    assert [each() is None for each in models] == [True] + [False] * KEPT_RUNS
    assert "has been freed" in reset.tooltip

    frames = []
    old.chart._send = lambda message, buffers=None: frames.append(message["content"])
    old.chart._handle_custom_msg({"view": "a", "type": "ask"}, [])
    assert "train/loss" in [curve["name"] for curve in wait_until(lambda: frames)[0]["curves"]]


def test_an_old_run_that_the_user_keeps_can_still_be_steered(dashboards):
    run, failed, freed = fitted(), pruned(), weakref.ref(fitted().model)
    for _ in range(KEPT_RUNS):
        fitted()
    wait_until(lambda: freed() is None, 10)
    assert isinstance(failed.error, ZeroDivisionError)
    button(dashboards[0], "Add epochs").click()
    wait_until(lambda: run.progress.epoch == 6)
    run.log({"test/accuracy": 0.9})
    assert "test/accuracy" in run.history and not says(dashboards[0], "has been freed")
