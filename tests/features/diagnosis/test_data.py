"""Faults of the data are named before their symptoms, and what only resembles one is not."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import trainwidget as tw
from benchmarks.diagnosis.data_faults import HEALTHY, TUNING
from benchmarks.diagnosis.faults import on_both
from benchmarks.diagnosis.jobs import job
from benchmarks.diagnosis.loops import LOOPS, trained
from tests.support import adam, blobs, network


@pytest.fixture(autouse=True)
def unwarned(attended):
    warnings.simplefilter("ignore")


@pytest.mark.parametrize("loop", ["run.batches", pytest.param("Trainer", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "words"),
    list(zip(TUNING, ["NaN in 180", "-1 to 1", "another scale", "are -999", "lacks"], strict=True)),
)
def test_it_is_the_first_finding(fault, words, loop):
    report = trained(replace(fault.plant(job(fault.job)), epochs=2), loop, ends=False).diagnose()
    assert report[0].kind == fault.kind and words in report[0].text
    assert not {"overfitting", "check_failed"} & {each.kind for each in report}


@pytest.mark.parametrize(("name", "base", "change"), HEALTHY[:2])
def test_nan_that_is_dealt_with_is_no_fault(name, base, change):
    report = trained(change(job(base)), "run.batches", ends=True).diagnose()
    assert "not_finite" in set(report.checked) - {each.kind for each in report}


def test_a_series_that_drifts_is_no_fault():
    series, model = torch.linspace(0, 3, 400)[:, None], nn.Linear(1, 1)
    train, valid = (series[:320], series[:320] ** 2), (series[320:], series[320:] ** 2)
    report = tw.Trainer(model, adam(model), nn.MSELoss()).fit(train, valid, epochs=3).diagnose()
    assert "validation_differs" in set(report.checked) - {each.kind for each in report}


def test_targets_that_a_model_cannot_get_to_are_named():
    in_dollars = on_both(lambda x, y: (x, 5e4 * y + 2e5))(job("regression"))
    (finding,) = trained(in_dollars, "Trainer", ends=True).diagnose()
    assert finding.kind == "bad_targets"


def test_nan_is_found_in_recorded_batches_where_no_data_is_in_sight():
    (x, y), model = blobs(64), network()
    x[::8], optimizer = torch.nan, adam(model)
    with tw.watch(optimizer, model=model, show=False) as run:
        for _ in run.steps(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert "inputs of the recorded batches are NaN" in run.diagnose()[0].text


def test_a_report_whose_checks_could_not_run_is_not_clean():
    report = LOOPS["run.steps"](job("table")).diagnose()
    assert "Too few checks could run" in repr(report) and "Nothing" not in repr(report)


@pytest.mark.slow
@pytest.mark.parametrize("freezes", [False, True])
def test_a_narrow_bert_has_no_vanishing_gradients(freezes):
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model, words = BertForSequenceClassification(config), torch.randint(50, (640, 12))
    model.bert.embeddings.requires_grad_(not freezes)
    batches = [{"input_ids": x, "labels": (x[:, 1] > 24).long()} for x in words.split(16)]
    run = tw.Trainer(model, adam(model, 1e-4)).start(batches, epochs=2, paused=True)
    run.advance(40)
    report = run.diagnose()
    assert "vanishing_gradients" in report.checked
    assert "vanishing_gradients" not in [each.kind for each in report]
