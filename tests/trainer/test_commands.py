"""A command returns once it has taken effect, or says why it cannot."""

import json
import threading

import pytest
import torch

import trainwidget as tw
from tests.support import (
    assert_same_weights,
    blobs,
    hooks,
    kinds,
    loader,
    plain_loop,
    rates,
    trainer,
    wait_until,
    weights,
)

ENDLESS = [tw.Phase("endless")]


def paused(**options):
    return trainer().start(loader(), loader(40), paused=True, **(options or {"epochs": 3}))


def test_after_pause_the_model_is_still_and_repeats_are_harmless():
    run = trainer().start(loader(), phases=ENDLESS)
    assert tw.runs() == [run]
    wait_until(lambda: run.progress.step > 3)
    run.resume(), run.pause(), run.pause()
    before, step = weights(run.model), run.progress.step
    with pytest.raises(TimeoutError, match="paused"):
        run.wait(timeout=0.05)
    assert_same_weights(run.model, before)
    run.stop(), run.stop(), run.pause()
    assert_same_weights(run.wait().model, before)
    assert (run.state, len(run.history["train/loss"]), tw.runs()) == ("stopped", step, [])
    assert kinds(run) == ["pause", "stop"]


def test_advance_goes_that_far_and_pauses():
    run = paused()
    places = []
    for distance in ({}, {"steps": 3}, {"epochs": 1}, {"epochs": 1}, {"steps": 99}):
        run.advance(**distance)
        places.append((run.state, run.progress.step, run.progress.epoch))
    assert places == [
        ("paused", 1, 0),
        ("paused", 4, 0),
        ("paused", 7, 1),
        ("paused", 14, 2),
        ("finished", 21, 3),
    ]


@pytest.mark.parametrize("start_paused", [True, False])
def test_next_phase_returns_once_the_next_has_begun(start_paused):
    phases = [tw.Phase("a"), tw.Phase("b", lr=1e-4)]
    slow = tw.Display(speed_limit=None if start_paused else 20)
    run = trainer().start(loader(), loader(800, 4), phases=phases, paused=start_paused, show=slow)
    run.advance(2) if start_paused else wait_until(lambda: run.progress.step)
    run.next_phase()
    assert (run.progress.phase, run.progress.epoch_in_phase, run.lr) == ("b", 0, 1e-4)
    assert "valid/loss" in run.history.epochs[-1]


def test_a_cut_epoch_counts_and_the_next_phase_starts_a_new_one():
    run = paused(phases=[tw.Phase("a"), tw.Phase("b", epochs=1)])
    run.advance(9), run.next_phase(), run.resume()
    rows = [(row["epoch"], row["phase"], row["steps"]) for row in run.wait().history.epochs]
    assert rows == [(1, "a", 7), (2, "a", 2), (3, "b", 7)]


def test_next_phase_in_the_last_phase_finishes_the_run():
    run = paused(phases=ENDLESS)
    run.next_phase()
    assert (run.state, run.history.epochs) == ("finished", [])


@pytest.mark.parametrize("when", ["before", "after the end"])
def test_add_epochs_equals_a_longer_run(when):
    expected, _ = plain_loop(loader(), 3)
    run = paused(epochs=1)
    if when == "before":
        run.add_epochs(2), run.resume()
    else:
        run.resume(), run.wait(), torch.rand(3), run.add_epochs(2)
    assert_same_weights(run.wait().model, expected)


def test_add_epochs_on_a_stopped_run_keeps_the_phases_not_begun():
    run = paused(phases=[tw.Phase("a", epochs=9), tw.Phase("b", epochs=9)])
    run.advance(9), run.stop(), run.add_epochs(2)
    assert [(phase.name, phase.epochs) for phase in run.wait().plan] == [("a", 3), ("b", 9)]
    assert (run.state, run.progress.step) == ("finished", 84)


def test_add_phase_goes_on_from_the_last_weights_and_not_from_the_best():
    def fit(restore_best):
        options = {"monitor_mode": "max", "restore_best": restore_best}
        run = trainer().fit(loader(), loader(40), epochs=2, **options)
        run.add_phase(tw.Phase("more", epochs=1, lr=1e-3))
        return run.wait()

    run = fit(True)
    assert run.history["train/loss"].values.tolist() == [*fit(False).history["train/loss"].values]
    assert (run.best.epoch, rates(run)[13:15]) == (1, [1e-2, 1e-3])


REFUSALS = [
    (lambda run: run.set_lr(-1), ValueError, "lr=-1"),
    (lambda run: run.set_lr(float("nan")), ValueError, "lr=nan"),
    (lambda run: run.set_lr("1e-3"), TypeError, "not a number"),
    (lambda run: run.set_lr([0.1, 0.2]), ValueError, "2 rates.*1 parameter group"),
    (lambda run: run.advance(0), ValueError, "steps=0"),
    (lambda run: run.advance(1, epochs=1), ValueError, "one of steps and epochs"),
    (lambda run: run.add_epochs(0), ValueError, "epochs=0"),
    (lambda run: run.add_epochs(1), tw.CommandError, "has no length"),
    (lambda run: run.add_phase("more"), TypeError, "tw.Phase"),
    (lambda run: run.add_phase(tw.Phase("endless")), ValueError, "repeated"),
    (lambda run: run.rewind(5), ValueError, "ahead of the run"),
    (lambda run: run.undo(), tw.CommandError, "nothing to undo"),
]


def test_a_command_that_cannot_apply_says_why_and_changes_nothing():
    run = paused(phases=ENDLESS)
    for send, kind, words in REFUSALS:
        with pytest.raises(kind, match=words):
            send(run)
    assert (run.state, run.events, run.lr) == ("paused", [], 1e-2)
    run.stop()
    for send in (run.resume, run.advance, run.next_phase, run.find_lr, lambda: run.set_lr(1)):
        with pytest.raises(tw.CommandError, match=r"has stopped.*add_epochs"):
            send()


def test_the_journal_is_plain_data_with_steps_kinds_and_sources():
    run = paused()
    run.advance(2), run.set_lr(torch.tensor(0.5)), run.add_epochs(1)
    run.add_phase(tw.Phase("b", epochs=1, trainable=[run.model[4]], until=tw.Plateau()))
    run.next_phase(), run.stop()
    assert json.loads(json.dumps(run.events, allow_nan=False)) == run.events
    assert kinds(run) == ["advance", "set_lr", "add_epochs", "add_phase", "next_phase", "stop"]
    assert run.events[1] == {
        "step": 2,
        "kind": "set_lr",
        "source": "code",
        "lr": 0.5,
        "previous": 0.01,
    }


def test_hold_keeps_the_model_still_and_queues_commands():
    run = trainer().start(loader(), phases=ENDLESS)
    with run.hold():
        before = weights(run.model)
        run.predict(blobs()[0]), run.set_lr(0.5), run.pause()
        with pytest.raises(tw.CommandError, match="inside hold"):
            run.wait()
        assert run.lr == 1e-2
    wait_until(lambda: run.state == "paused")
    assert run.lr == 0.5
    assert_same_weights(run.model, before)


def test_an_error_inside_hold_lets_the_run_go_on():
    run = trainer().start(loader(), phases=ENDLESS)
    with pytest.raises(ZeroDivisionError), run.hold():
        step = run.progress.step
        raise ZeroDivisionError
    wait_until(lambda: run.progress.step > step)


def test_predict_and_evaluate_use_eval_mode_on_any_form_of_data():
    run, (x, y) = trainer().fit(loader(), epochs=1), blobs()
    with torch.no_grad():
        expected = run.model.eval()(x)
    run.model.train()
    ordered = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 7)
    for inputs in (x, x.double().numpy(), x.tolist(), ordered, ordered.dataset):
        torch.testing.assert_close(run.predict(inputs), expected)
    loss = torch.nn.functional.cross_entropy(expected, y).item()
    accuracy = (expected.argmax(1) == y).double().mean().item()
    for data in ((x, y), ordered):
        assert run.evaluate(data) == pytest.approx({"loss": loss, "accuracy": accuracy})
    assert run.model.training


class Gated:
    """Validation that is as long as the test needs: it goes on until it is opened."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()

    def __iter__(self):
        self.entered.set()
        yield blobs(4)
        while not self.opened.wait(0.001):
            yield blobs(4)


def test_pause_hold_and_stop_answer_during_a_long_validation():
    valid = Gated()
    run = trainer().start(loader(), valid, epochs=2)
    assert valid.entered.wait(60)
    run.pause()
    assert (run.state, run.progress.step) == ("paused", 7)
    run.predict(blobs()[0]), run.resume()
    assert run.state == "running"
    run.stop()
    assert (run.state, "valid/loss" in run.history) == ("stopped", False)


def test_a_run_stopped_in_validation_goes_on_as_its_replay_does():
    valid = Gated()
    run = trainer().start(loader(), valid, epochs=5)
    assert valid.entered.wait(60)
    with pytest.warns(RuntimeWarning, match="stopped first"):
        with run.hold():
            run.next_phase(), run.stop()
        run.wait()
    valid.opened.set()
    run.add_epochs(1)
    assert run.wait().progress.step == 14
    again = trainer().fit(loader(), valid, epochs=5, replay=run.events)
    assert_same_weights(again.model, run.model)


def test_a_new_run_on_a_model_stops_the_earlier_one():
    shared = trainer()
    first = shared.start(loader(), phases=[tw.Phase("head", trainable="4")], paused=True)
    second = shared.fit(loader(), epochs=1)
    assert (first.state, first.events[-1]["source"]) == ("stopped", "system")
    assert second.plan[0].trainable == sum(each.numel() for each in shared.model.parameters())
    for send in (lambda: first.add_epochs(1), lambda: first.rewind(0)):
        with pytest.raises(tw.CommandError, match="later run"):
            send()


def test_a_refused_start_leaves_the_earlier_run_alone():
    shared = trainer()
    first = shared.start(loader(), epochs=1, paused=True)
    with pytest.raises(ValueError, match="epochs=0"):
        shared.start(loader(), epochs=0)
    assert (first.state, shared.run) == ("paused", first)


def test_a_callback_cannot_start_a_second_loop_on_the_model():
    shared = trainer()
    shared.add_callback(hooks(on_epoch_end=lambda context: shared.start(loader(), epochs=1)))
    with pytest.raises(tw.CommandError, match="being trained"):
        shared.fit(loader(), epochs=1)


def test_a_repeated_resume_is_harmless_though_the_run_has_finished_meanwhile():
    run = trainer().start(blobs(), epochs=1, paused=True, show=False)
    run.resume(), run.wait(), run.resume()
    assert (run.state, kinds(run)) == ("finished", ["resume"])


def test_a_planned_rate_of_none_is_refused():
    with pytest.raises(TypeError, match="lr"):
        tw.at(5).set_lr(None)
