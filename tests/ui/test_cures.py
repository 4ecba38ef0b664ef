"""The buttons of the Why? and Suspects cards, pressed on a live run."""

import pytest
import torch

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, network, wait_until
from trainwidget.core.run import record_of
from trainwidget.ui.kit import Kit
from trainwidget.ui.messages import ReportCard
from trainwidget.ui.sender import Sender
from trainwidget.ui.suspects import SuspectsCard


def start(lr, **options):
    model = network()
    made = tw.Trainer(model, adam(model, lr), torch.nn.CrossEntropyLoss())
    return made.start(blobs(320), epochs=6, seed=0, show=False, **options)


@pytest.fixture
def card_of():
    kit = Kit()
    yield lambda kind, run: kind(kit, record_of(run), Sender(run, lambda: None))
    kit.close()


def parts(widget):
    if "tw-hidden" not in widget._dom_classes:
        yield widget
        for child in getattr(widget, "children", ()):
            yield from parts(child)


def button(card, name):
    card.refresh()
    buttons = (x for x in parts(card.box) if hasattr(x, "click") and not x.disabled)
    return next((x for x in buttons if x.description.startswith(name)), None)


def ticked(card):
    card.button.click()
    wait_until(lambda: button(card, "Tick all"))
    button(card, "Tick all").click()
    return card


def test_drop_and_retrain_keeps_the_other_changes(card_of):
    run = start(1e-7, replay=[tw.at(50).set_lr(5e-3)], paused=True)
    run.advance(20), run.diagnose()[0].apply(), run.advance(10)
    cure = run.lr
    button(ticked(card_of(SuspectsCard, run)), "Drop and retrain").click()
    wait_until(lambda: run.state == "finished")
    (rows,) = [each["indices"] for each in run.events if each["kind"] == "drop_samples"]
    changes = [tw.at(0).drop_samples(rows), tw.at(20).set_lr(cure), tw.at(50).set_lr(5e-3)]
    assert_same_weights(run.model, start(1e-7, replay=changes).wait().model)


def test_drop_on_a_finished_run_trains_on(card_of):
    run = start(1e-2).wait()
    button(ticked(card_of(SuspectsCard, run)), "Drop").click()
    wait_until(lambda: run.progress.step == 120)
    assert run.events[0]["kind"] == "drop_samples"


def test_a_cure_on_a_finished_run_trains_on(card_of):
    run = start(1e-7).wait()
    run.diagnose()
    button(card_of(ReportCard, run), "Use").click()
    wait_until(lambda: (run.progress.step, run.state) == (120, "finished"))
    assert run.evaluate(blobs(320))["accuracy"] > 0.7


def test_the_card_is_out_of_date_once_the_rate_is_mended_by_hand(card_of):
    run = start(1e-7, paused=True)
    run.advance(40), run.diagnose()
    card = card_of(ReportCard, run)
    assert button(card, "Use")
    run.set_lr(1e-2)
    assert not button(card, "Use")
    assert any("out of date" in getattr(each, "value", "") for each in parts(card.box))
    run.undo()
    assert button(card, "Use")
