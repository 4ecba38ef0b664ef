"""Faults of the data are named before their symptoms, and what only resembles one is not."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from benchmarks import cases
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
            nn.functional.cross_entropy(model(x + 1), y).backward()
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


X, Y = blobs(640)


def diagnosed(first, second=None, *, handed=True, logs=True):
    """A loop that evaluates one or two sets, in variables whose names say nothing of their use."""
    model, (a, b) = network(), (X[:400], Y[:400])
    optimizer, c = adam(model), DataLoader(TensorDataset(a, b), 32, shuffle=True)

    def batches(run):
        return run.batches(c) if handed else c

    with tw.watch(optimizer, model=model, show=False) as run:
        for _ in run.epochs(2):
            for x, y in batches(run):
                optimizer.zero_grad()
                (loss := nn.functional.cross_entropy(model(x), y)).backward()
                optimizer.step()
                run.log(loss=loss)
            if logs:
                run.log({"valid/accuracy": len(first) / len(second or first)})
    return run.diagnose()


def loader_of(x):
    return DataLoader(TensorDataset(x, Y[: len(x)]), 64)


@pytest.mark.parametrize("handed", [True, False])
@pytest.mark.parametrize("form", [torch.clone, loader_of])
@pytest.mark.parametrize(
    ("rows", "kind"), [(X[300:500], "validation_leak"), (9 * X[400:], "validation_differs")]
)
def test_validation_data_is_checked_whatever_its_name(rows, kind, form, handed):
    (finding,) = diagnosed(form(rows), handed=handed)
    assert finding.kind == kind and " first" in finding.text


def test_a_set_that_is_partly_new_leaks_even_beside_a_clean_one():
    (finding,) = diagnosed(loader_of(X[500:]), loader_of(X[300:500]))
    assert "100 of 200 samples of second" in finding.text


def test_a_second_loader_of_the_training_set_leaks_only_if_nothing_else_is_validated():
    assert diagnosed(loader_of(X[:400]))[0].kind == "validation_leak"
    for watched in (X[:400], X[:100]):
        report = diagnosed(loader_of(watched), loader_of(X[400:]))
        assert not report and "validation_leak" in report.checked


@pytest.mark.parametrize("array", [X, 9 * torch.ones(50, 3), torch.full((50, 50), -torch.inf)])
def test_the_whole_data_and_arrays_of_another_shape_are_not_held_out(array):
    report = diagnosed(array)
    assert not report and "validation_leak" in report.skipped


def test_an_array_is_not_held_out_by_a_loop_that_logs_no_validation():
    assert not diagnosed(X[:64].clone(), logs=False)


def test_a_loop_that_picks_rows_of_all_its_data_is_not_accused_of_a_leak():
    model, held = network(), X[400:].clone()
    with tw.watch(optimizer := adam(model), model=model, show=False) as run:
        for _ in run.steps(20):
            rows = torch.randint(400, (32,))
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(X[rows]), Y[rows])).backward()
            optimizer.step()
            run.log({"loss": loss, "valid/size": len(held)})
    report = run.diagnose()
    assert not report and "validation_leak" in report.checked


def test_before_the_first_step_the_loader_that_shuffles_is_the_training_set():
    model, a, b = network(), DataLoader(TensorDataset(X, Y), 32, shuffle=True), loader_of(X[:99])

    def loop(run):
        for _ in run.epochs(2):
            for x, y in run.batches(a):
                nn.functional.cross_entropy(model(x), y).backward()
            run.log({"valid/size": len(b)})

    run = tw.watch(adam(model), model=model, paused=True, show=False).start(loop)
    assert "99 of 99 samples of b" in run.diagnose()[0].text


def test_a_leak_into_x_test_is_found_though_no_validation_is_logged():
    (x, y), _ = cases.digits()
    X_test, model = x[:300].clone(), nn.Linear(64, 10)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with tw.watch(optimizer, model=model) as run:
        for _ in run.steps(60):
            rows = torch.randint(len(x), [32])
            loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            run.log(loss=loss)
            model(X_test)
    assert "validation_leak" in [finding.kind for finding in run.diagnose()]
