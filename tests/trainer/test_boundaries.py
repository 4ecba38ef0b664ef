"""The end of a run, what a callback leaves behind, and code that is called ahead of time."""

import time

import pytest
import torch
from torch.optim import lr_scheduler

import trainwidget as tw
from tests.support import assert_same_weights, batches, hooks, plain_loop, rates, trainer


@pytest.mark.parametrize(
    ("every", "steps"),
    [
        (tw.Every(steps=16), [16, 30]),
        (tw.Every(steps=15), [15, 30]),
        (tw.Every(epochs=2), [12, 24, 30]),
    ],
)
def test_the_final_weights_are_validated_once_and_may_be_the_best(every, steps):
    run = trainer().fit(batches(), batches(), epochs=5, validate_every=every, restore_best=True)
    assert run.history["valid/loss"].steps.tolist() == steps
    assert run.best.step == 30 and run.history.epochs[-1]["valid/loss"] == run.best.value
    assert_same_weights(run.model, plain_loop(batches(), 5)[0])


def test_a_run_that_is_cut_short_ends_validated():
    every = tw.Every(steps=100)
    for steps in (6, 8):
        run = trainer().start(batches(), batches(), epochs=5, validate_every=every, paused=True)
        run.advance(steps), run.next_phase()
        assert run.wait().history["valid/loss"].steps.tolist() == [steps]


def test_the_last_validation_does_not_steer_a_run_that_goes_on():
    def fit(epochs):
        halve = tw.Schedule(
            lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        )
        options = {"validate_every": tw.Every(epochs=2), "monitor_mode": "max"}
        return trainer().fit(batches(), batches(), epochs=epochs, scheduler=halve, **options)

    run = fit(3)
    run.add_epochs(3)
    assert rates(run.wait()) == rates(fit(6))


@pytest.mark.parametrize("hook", [name for name in vars(tw.Callback) if name.startswith("on_")])
def test_a_callback_that_evaluates_leaves_no_mode_behind(hook):
    expected, _ = plain_loop(batches(), 2)
    callback = hooks(**{hook: lambda context: context.model.eval()})
    run = trainer(callbacks=[callback]).fit(batches(), batches(), epochs=2)
    assert_same_weights(run.model, expected)


def test_a_callback_that_evaluates_and_trains_again_leaves_frozen_statistics_frozen():
    steered = trainer(callbacks=[hooks(on_epoch_end=lambda c: c.model.eval().train())])
    phases = [tw.Phase("head", epochs=2, trainable=[steered.model[4]])]
    assert not steered.fit(batches(), phases=phases).model[1].running_mean.any()


@pytest.mark.parametrize("hook", ["on_phase_begin", "on_epoch_begin", "on_batch_begin"])
def test_a_hook_that_begins_something_may_set_the_mode_of_a_part(hook):
    callback = hooks(**{hook: lambda context: context.model[1].eval()})
    run = trainer(callbacks=[callback]).fit(batches(), batches(), epochs=2)
    assert not run.model[1].running_mean.any()


def test_a_schedule_that_raises_fails_the_run_only_when_its_time_comes():
    schedule = tw.Schedule.by_epoch(lambda epoch: [0.1, 0.01][epoch])
    with pytest.raises(IndexError):
        (steered := trainer()).fit(batches(), epochs=4, scheduler=schedule)
    assert steered.run.progress.epoch == 2


def test_a_schedule_that_draws_random_numbers_trains_as_in_a_plain_loop():
    made = []

    def make(optimizer, total=None):
        return lr_scheduler.LambdaLR(optimizer, lambda step: torch.rand(()).item())

    def before_step(step, optimizer):
        made[0].step() if step else made.append(make(optimizer))

    expected, _ = plain_loop(batches(), 2, before_step=before_step)
    run = trainer().fit(batches(), epochs=2, scheduler=tw.Schedule(make))
    assert_same_weights(run.model, expected)


@pytest.mark.slow
@pytest.mark.parametrize("listening", [False, True])
def test_the_cost_of_phases_grows_with_their_number(listening):
    def seconds(count):
        phases = [tw.Phase(str(number), steps=1) for number in range(count)]
        steered = trainer(callbacks=[hooks(on_phase_end=id)] * listening)
        began = time.process_time()
        steered.fit(batches(), phases=phases)
        return time.process_time() - began

    seconds(10)
    assert seconds(3000) < 20 * seconds(300)
