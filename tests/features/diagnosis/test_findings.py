"""Each fault is named first, and its cure can be applied."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch import nn

import trainwidget as tw
from benchmarks.diagnosis.faults import SEEN
from benchmarks.diagnosis.jobs import job
from benchmarks.diagnosis.loops import LOOPS, trained
from harness.page import Page
from tests.support import adam, blobs, network, trainer, wait_until
from trainwidget.core.facts import Notice
from trainwidget.core.run import record_of
from trainwidget.ui.page import run_page

pytestmark = pytest.mark.usefixtures("attended")
QUICK = {each.kind: each for each in reversed(SEEN) if each.job not in ("cnn+bn", "transformer")}


@pytest.fixture
def unwarned(attended):
    warnings.simplefilter("ignore")


def cases():
    for number, fault in enumerate(SEEN):
        is_quick = QUICK.get(fault.kind) is fault and fault.kind != "overfitting"
        marks = [] if is_quick else [pytest.mark.slow]
        yield pytest.param(fault, bool(number % 2), id=f"{fault.kind}-{fault.job}", marks=marks)


@pytest.mark.usefixtures("unwarned")
@pytest.mark.parametrize(("fault", "ends"), list(cases()))
def test_the_first_finding_is_the_cause(fault, ends):
    report = trained(fault.plant(job(fault.job)), fault.loops[0], ends=ends).diagnose()
    assert report[0].kind == fault.kind
    assert not [reason for reason in report.skipped.values() if "failed" in reason]


def at_rate(lr, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    made = tw.Trainer(model, adam(model, lr), nn.CrossEntropyLoss())
    return made.start(blobs(320), epochs=12, seed=0, **options)


@pytest.mark.usefixtures("unwarned")
@pytest.mark.parametrize(("lr", "kind"), [(1e-7, "rate_too_low"), (20, "rate_too_high")])
def test_a_remedy_cures_the_run_and_is_a_replay(lr, kind):
    run = at_rate(lr, paused=True)
    run.advance(40)
    (finding,) = run.diagnose()
    assert finding.kind == kind
    finding.apply()
    run.resume()
    assert run.wait(60).evaluate(blobs(300, 1))["accuracy"] > 0.75
    again = at_rate(lr, replay=finding.remedy).wait(60)
    assert torch.equal(again.model[0].weight, run.model[0].weight)


def with_softmax(**options):
    model = nn.Sequential(network(), nn.Softmax(1))
    return tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit(blobs(), epochs=3, **options)


def test_a_certain_fault_is_warned_of_once_and_has_no_remedy():
    with pytest.warns(RuntimeWarning, match="Remove the model's last softmax") as caught:
        run = with_softmax()
    (finding,) = report = run.diagnose()
    assert len(caught) == 1
    assert finding.remedy is None
    assert "double_softmax" in report.skipped["rate_too_low"]
    with pytest.raises(tw.CommandError, match="change to your code"):
        finding.apply()


def test_a_loop_that_never_steps_is_told_so(unwarned):
    model = network()
    with tw.watch(adam(model), model=model) as run:
        run.log(loss=model(blobs()[0]).mean())
    assert "optimizer.step()" in run.diagnose()[0].text


@pytest.mark.usefixtures("unwarned")
def test_the_report_prints_and_is_in_the_page_with_names_as_text():
    model = nn.Sequential()
    model.add_module("<i>", nn.Linear(8, 3))
    x, y = blobs()
    run = tw.Trainer(model, adam(model), nn.CrossEntropyLoss()).fit((1000 * x, y), epochs=2)
    report = run.diagnose()
    assert repr(report).startswith("1 finding at step 8.\n1. unscaled_inputs: The inputs of <i>")
    for html in (run_page(record_of(run)), report._repr_html_()):
        assert "The inputs of &lt;i&gt;" in html


def test_a_report_and_its_remedy_reach_another_process(tmp_path):
    run = at_rate(1e-7, paused=True, folder=tmp_path)
    run.advance(40)
    (finding,) = tw.open_run(tmp_path).diagnose()
    finding.apply()
    assert run.lr == finding.cure.lr > 1e-4


def test_an_alarm_links_to_the_card_whose_button_sends_the_cure():
    run = at_rate(1e-7, paused=True)
    run.advance(40)
    record_of(run).notice = Notice("alarm", "The loss has exploded.")
    page = Page(record_of(run))
    page.buttons()["Find the cause"].click()
    label = run.diagnose()[0].cure.label
    page.poll()
    wait_until(lambda: label in page.buttons())
    assert any("rate_too_low" in text for text in page.texts())
    page.buttons()[label].click()
    assert [kind for kind, _ in page.link.sent] == ["diagnose", "set_lr"]
    assert label not in page.buttons()
    page.dashboard.close()


def test_a_clean_report_says_what_was_checked():
    report = trainer().fit(blobs(), epochs=2).diagnose()
    assert not report
    assert "Checked: not_in_optimizer" in str(report)
    assert len(report.checked) + len(report.skipped) == 23


@pytest.mark.parametrize("loop", ["run.batches", "run.log alone"])
def test_a_cure_from_earlier_weights_works_in_a_loop_of_ones_own(loop, unwarned):
    run = LOOPS[loop](replace(job("mlp"), lr=1.0))
    run.advance(20)
    (finding,) = run.diagnose()
    assert finding.cure.goes_back
    finding.apply()
    run.resume()
    assert run.wait(60).history["valid/loss"].values[-1] < 0.5
