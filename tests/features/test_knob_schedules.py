"""A knob that follows a schedule or the phases, as in KL annealing."""

import pytest
from torch.nn import functional as F

import trainwidget as tw
from tests.support import adam, assert_same_weights, loader, network
from trainwidget.core.present.text import event_text

PHASES = [tw.Phase("warm-up", steps=5), tw.Phase("main", steps=4), tw.Phase("last", steps=3)]
BY_PHASE = {"warm-up": (0.0, 1.0), "last": lambda step: 0.5 / (step + 1)}


def rising(step):
    return step / 8


def penalised(schedule):
    beta = tw.Knob("beta", 0.25, low=0, high=1, schedule=schedule)

    def loss(output, target):
        return F.cross_entropy(output, target) + beta.value * output.square().mean()

    return network(), loss, beta


def begin(schedule, method="fit", **options):
    model, loss, beta = penalised(schedule)
    fitter = tw.Trainer(model, adam(model), loss)
    return getattr(fitter, method)(loader(), phases=PHASES, knobs=[beta], **options), model, beta


def curve(run):
    assert run.history["knob/beta"].steps.tolist() == list(range(1, run.progress.step + 1))
    return run.history["knob/beta"].values.tolist()


def scheduled(run):
    return [event["step"] for event in run.events if event["source"] == "schedule"]


def test_it_trains_as_a_plain_loop_with_that_value_in_either_loop():
    def own_loop(model, loss, after_step, optimizer):
        for _ in range(2):
            for x, y in loader():
                optimizer.zero_grad()
                (value := loss(model(x), y)).backward()
                optimizer.step()
                after_step(value)

    (plain, _, _), values = penalised(None), [min(step / 8, 1) for step in range(14)]
    left = iter(values)
    own_loop(
        plain,
        lambda out, y: F.cross_entropy(out, y) + next(left) * out.square().mean(),
        lambda _: None,
        adam(plain),
    )
    model, loss, beta = penalised(rising)
    run = tw.Trainer(model, adam(model), loss).fit(loader(), epochs=2, knobs=[beta])
    assert_same_weights(model, plain)
    assert (curve(run), len(run.events), beta.value) == (values, 1, 0.25)
    model, loss, beta = penalised(rising)
    with tw.watch(optimizer := adam(model), model=model, knobs=[beta]) as run:
        own_loop(model, loss, lambda value: run.log({"loss": value}), optimizer)
    assert_same_weights(model, plain)
    assert (curve(run), scheduled(run)) == (values, [0])


def test_it_follows_the_phases_that_it_names():
    run, _, _ = begin(BY_PHASE)
    assert curve(run) == [0, 0.25, 0.5, 0.75, 1, 1, 1, 1, 1, 0.5, 0.25, 0.5 / 3]
    assert scheduled(run) == [0, 9] and run.as_code() == "replay=[]"
    assert event_text(run.events[1]) == "beta follows its schedule, from 0.5"


def test_a_turn_holds_until_the_next_named_phase_and_is_replayed():
    run, model, _ = begin(BY_PHASE, replay=[tw.at(2).set_knob("beta", 0.1), tw.at(7).next_phase()])
    assert curve(run) == [0, 0.25, *[0.1] * 5, 0.5, 0.25, 0.5 / 3]
    again, other, _ = begin(BY_PHASE, replay=run.events)
    assert_same_weights(model, other)
    assert scheduled(again) == scheduled(run) == [0, 7]


@pytest.mark.parametrize("schedule", [rising, BY_PHASE])
def test_undo_and_rewind_give_it_back_to_its_schedule(schedule, attended):
    expected, untouched, _ = begin(schedule)
    run, model, _ = begin(schedule, "start", paused=True)
    run.advance(steps=3)
    run.set_knob("beta", 0.9)
    run.advance(steps=7)
    run.undo()
    run.advance(steps=7)
    run.rewind(2)
    run.resume()
    assert (curve(run.wait()), scheduled(run)) == (curve(expected), scheduled(expected))
    assert_same_weights(model, untouched)


@pytest.mark.parametrize("schedule", [rising, BY_PHASE])
@pytest.mark.parametrize("step", [3, 9])
def test_a_resume_goes_on_along_it(schedule, step, attended, tmp_path):
    expected, untouched, _ = begin(schedule)
    run, _, _ = begin(schedule, "start", paused=True, folder=tmp_path / "run")
    run.advance(steps=step)
    run.stop()
    run, model, _ = begin(schedule, folder=tmp_path / "run", if_exists="resume")
    assert (curve(run), scheduled(run)) == (curve(expected), scheduled(expected))
    assert_same_weights(model, untouched)


def test_slips_are_named():
    with pytest.warns(RuntimeWarning, match="the phase 'warmup'"):
        begin({"warmup": 1.0})
    with pytest.raises(ValueError, match="out of range"):
        penalised({"main": (0.0, 2.0)})
    with pytest.raises(ValueError, match="is a float"):
        tw.Knob("beta", 0, low=0, high=1, schedule={"main": (0, 1)})
    with pytest.raises(TypeError, match="Give a function of the step"):
        penalised("linear")
