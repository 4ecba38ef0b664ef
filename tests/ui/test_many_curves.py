"""A curve for each layer, and more."""

import pytest
import torch

import trainwidget as tw
from tests.support import adam, network
from trainwidget.core.present.charts import MAX_CHARTS, MAX_LINES
from trainwidget.core.run import record_of


def train(name, count, **options):
    optimizer = adam(model := network())
    with tw.watch(optimizer, model=model, show=False, **options) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(2)):
                optimizer.zero_grad()
                (loss := model(torch.ones(4, 8)).sum()).backward()
                optimizer.step()
                run.log({name.format(each): 1.0 for each in range(count)} | {"loss": loss})
            run.log({"valid/loss": 1.0, "valid/f1": 0.5})
    return run


@pytest.mark.parametrize("name", ["grad/layer{}", "layer{}/grad"])
def test_thousands_are_kept_and_the_main_ones_are_shown(name, tmp_path, show):
    train(name, 3000, folder=tmp_path / "run")
    run = tw.open_run(tmp_path / "run", show=False)
    assert len(run.history) == 3004 and len(run.history[name.format(2999)]) == 4
    frame = show(record_of(run)).poll(pane="Epochs")
    lines = {chart["title"]: len(chart["lines"]) for chart in frame["charts"]}
    assert {"loss", "f1"} <= lines.keys() and len(lines) <= MAX_CHARTS + 1
    assert max(lines.values()) <= MAX_LINES
    assert frame["undrawn"].startswith(f"{3004 - sum(lines.values()):,} more series")
    cells = frame["epochs"]["rows"][-1]["cells"]
    assert {"train/loss", "valid/f1"} <= cells.keys() and len(cells) < 30
    assert "valid/f1 0.5" in run.summary() and len(run.summary()) < 2000


def test_past_the_limit_only_new_curves_are_lost(monkeypatch):
    monkeypatch.setattr("trainwidget.loop.metrics.MAX_CURVES", 20)
    with pytest.warns(RuntimeWarning, match=r"'grad/19' and any further") as said:
        run = train("grad/{}", 30)
    assert (run.state, len(said), run.best.value) == ("finished", 1, 1.0)
    assert len(run.history["train/loss"]) == len(run.history["grad/18"]) == 4
    assert "grad/19" not in run.history
