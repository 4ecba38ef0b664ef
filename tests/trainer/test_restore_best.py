import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import assert_same_weights, blobs, network, trainer
from trainwidget.core.facts import Notice
from trainwidget.core.run import record_of

WORST = {"restore_best": True, "monitor_mode": "max", "seed": 0}  # so the best is not the last


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)


def tempered(epochs, **options):
    model, loss = network(), Tempered()
    optimizer = torch.optim.Adam([*model.parameters(), loss.scale], 0.02)
    return tw.Trainer(model, optimizer, loss).fit(
        blobs(), blobs(30), epochs=epochs, **WORST, **options
    )


def test_the_losss_own_parameters_are_restored_too(tmp_path):
    for _ in range(2):  # the second time from the checkpoint
        run = tempered(3, folder=tmp_path / "run", if_exists="resume")
        assert run.best.epoch == 1
        assert run.evaluate(blobs(30))["loss"] == pytest.approx(run.best.value)
    assert_same_weights(torch.load(tmp_path / "run/best.pt")["model"], run.model)
    run.add_epochs(1)
    assert (
        run.wait().history.epochs[-1]["valid/loss"] == tempered(4).history.epochs[-1]["valid/loss"]
    )


def test_a_notice_names_the_restored_epoch_until_the_run_goes_on():
    run = tempered(2)
    record = record_of(run)
    assert record.notice == Notice("info", "The model has the weights of its best epoch, 1.")
    seen = []
    record.subscribe(lambda: seen.append(record.notice))
    run.add_epochs(1)
    run.wait()
    assert None in seen


def test_the_notice_does_not_hide_a_warning():
    run = trainer().start(blobs(), blobs(30), epochs=1, paused=True, **WORST)
    record_of(run).notice = warning = Notice("warning", "Look here.")
    run.resume()
    assert record_of(run.wait()).notice is warning


def test_it_warns_if_no_value_was_finite():
    x, y = blobs(30)
    with pytest.warns(RuntimeWarning, match="left the last weights"):
        trainer().fit(blobs(), (x * float("nan"), y), epochs=1, **WORST)
