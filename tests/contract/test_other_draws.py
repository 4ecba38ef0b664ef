"""Code that draws random numbers beside a background run: neither disturbs the other."""

import gc
import pickle
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.contract.loops import LOOPS, Epochs, Trainer, has
from tests.support import adam, kinds, loader, network, wait_until
from trainwidget.core.control import draws, turns

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def draw():
    weights = torch.nn.Linear(2, 2).weight.sum().item()
    return weights, torch.rand(1).item(), np.random.rand(), random.random(), random.randrange(99)


def noisy(kind, in_step=lambda: None):
    """Its every step draws from all three global generators."""

    def jitter(_, inputs):
        in_step()
        return inputs[0] * (1 + (np.random.rand() + random.random()) / 100)

    loop = kind()
    loop.model.layers.register_forward_pre_hook(lambda m, x: jitter(m, x) if m.training else None)
    seed(0)
    return loop


@pytest.mark.parametrize("kind", LOOPS)
def test_a_cell_that_seeds_and_draws_and_the_run_each_get_their_own_numbers(kind, monkeypatch):
    monkeypatch.setattr(turns, "_SLICE", 1e-3)
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", 0)
    expected = noisy(kind).unwatched()[-1]
    run = (loop := noisy(kind)).start()
    seed(5)
    drawn, steps = [], set()
    while run.state == "running":
        drawn.append(draw())
        steps.add(run.progress.step)
    run.wait()
    assert len(steps) > 5 and has(loop, expected) and "disturbed" not in kinds(run)
    drawn.append(draw())
    seed(5)
    assert drawn == [draw() for _ in drawn]
    assert sys.getprofile() is None and not turns.running


@pytest.mark.parametrize("kind", LOOPS)
def test_two_runs_at_once_each_end_as_if_alone(kind, monkeypatch):
    monkeypatch.setattr(turns, "_SLICE", 1e-3)
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", 0)
    expected = [noisy(each).unwatched()[-1] for each in (Trainer, kind)]
    first = (one := noisy(Trainer)).start(show=tw.Display(speed_limit=50))
    second = (other := noisy(kind)).start()
    first.wait(), second.wait()
    assert has(one, expected[0]) and has(other, expected[1])


def test_a_run_that_ends_leaves_the_seed_of_the_next_alone_though_it_began_with_the_same():
    def until_others_wait():
        inside.set(), wait_until(lambda: len(turns.queue) > 1 or done.is_set())

    inside, done, loop = threading.Event(), threading.Event(), noisy(Epochs, until_others_wait)
    expected = torch.get_rng_state()
    trainer = tw.Trainer(loop.model, loop.optimizer, torch.nn.CrossEntropyLoss())
    run = trainer.start(loop.loader, steps=3, show=tw.Display(speed_limit=20))
    inside.wait(), torch.manual_seed(0), done.set(), run.wait()
    assert torch.get_rng_state().equal(expected)


def test_draws_after_a_resume_and_after_a_hold_are_kept_apart_too():
    expected = noisy(Epochs).unwatched()[-1]
    run = (loop := noisy(Epochs)).start(paused=True)
    with run.hold():
        draw(), run.resume()
    while run.state == "running":
        draw()
    assert run.wait() and has(loop, expected)


def test_a_callback_may_fit_another_model_and_wait_for_it():
    class Probe(tw.Callback):
        def on_epoch_end(self, context):
            probes.append(Epochs().start().wait().state)

    probes, loop = [], Epochs()
    trainer = tw.Trainer(loop.model, loop.optimizer, torch.nn.CrossEntropyLoss(), callbacks=Probe())
    run = trainer.fit(loop.loader, epochs=2)
    assert probes == ["finished"] * 2 and "disturbed" not in kinds(run)


@pytest.mark.parametrize("kind", [Trainer, Epochs])
def test_a_draw_that_cannot_wait_for_the_step_is_in_the_journal_and_the_code(kind, monkeypatch):
    monkeypatch.setattr(turns, "CELLS_PATIENCE", 0.05)
    inside, drawn = threading.Event(), threading.Event()
    with pytest.warns(RuntimeWarning, match="drew random numbers in the middle of a step"):
        run = noisy(kind, lambda: (inside.set(), drawn.wait())).start()
        inside.wait(), torch.rand(1), drawn.set(), run.wait()
    assert kinds(run) == ["disturbed"]
    assert run.as_code().startswith("# This run cannot be repeated: by step ")
    assert eval(f"dict({run.as_code()})") == {"replay": []}


@pytest.mark.parametrize("kind", LOOPS)
def test_a_rate_that_a_cell_writes_while_it_runs_is_journalled(kind):
    run = (loop := kind()).start(paused=True)
    run.set_speed_limit(50), run.resume()
    exec("optimizer.param_groups[0]['lr'] = 1e-4", vars(loop))
    (event,) = [each for each in run.wait().events if each["kind"] == "set_lr"]
    assert event["lr"] == 1e-4
    (again := kind()).start(replay=run.events).wait()
    assert has(again, loop.model.parameters())


def test_every_operator_that_torch_calls_random_is_heard():
    tagged = {
        name
        for name in {*dir(torch._C._VariableFunctions), *dir(torch.Tensor), *dir(torch._C._nn)}
        if hasattr(packet := getattr(torch.ops.aten, name, None), "overloads")
        and "default" in packet.overloads()
        and torch.Tag.nondeterministic_seeded in packet.default.tags
    }
    assert {name for name in tagged - draws.DRAWS if not name.startswith(("_", "miopen"))} == set()
    assert "randn" in tagged


def test_numpys_global_generator_goes_on_unchanged_and_pickles_as_its_own():
    np.random.set_bit_generator(np.random.MT19937()), np.random.seed(3), np.random.randn()
    draws.lock_numpy()
    copy = pickle.dumps(np.random.mtrand._rand)
    expected = np.random.RandomState(3).randn(3)[1:].tolist()
    assert np.random.randn(2).tolist() == pickle.loads(copy).randn(2).tolist() == expected
    assert b"trainwidget" not in copy


def endless(**options):
    loop = noisy(Epochs, **options)
    trainer = tw.Trainer(loop.model, loop.optimizer, torch.nn.CrossEntropyLoss())
    return loop, trainer.start(loop.loader, epochs=10**6)


def test_fits_one_after_another_go_on_with_the_generators_beside_a_run_as_they_do_alone():
    def orders():
        torch.manual_seed(1)
        made = tw.Trainer(model := torch.nn.Linear(8, 3), adam(model), torch.nn.CrossEntropyLoss())
        return [made.fit(loader(), epochs=5).history["train/loss"].values.tolist() for _ in "ab"]

    alone, _ = orders(), endless()
    assert orders() == alone


def test_a_numpy_draw_that_waits_while_the_last_run_ends_goes_ahead():
    def until_a_draw_waits():
        inside.set(), wait_until(lambda: len(turns.queue) > 1)

    inside, loop = threading.Event(), noisy(Epochs, until_a_draw_waits)
    run = tw.Trainer(loop.model, loop.optimizer, torch.nn.CrossEntropyLoss()).start(
        loop.loader, steps=1
    )
    inside.wait()
    assert 0 <= np.random.rand() < 1 and run.wait().state == "finished"


def test_reading_the_rate_and_a_model_in_eval_mode_do_not_wait_for_the_step():
    inside, done, other, x = (
        threading.Event(),
        threading.Event(),
        network().eval(),
        torch.ones(2, 8),
    )
    loop, run = endless(in_step=lambda: (inside.set(), done.wait()))
    inside.wait(), other(x), (lambda: loop.optimizer.param_groups[0]["lr"])()
    done.set(), run.stop()
    assert "disturbed" not in kinds(run)


@pytest.mark.parametrize("kind", [Trainer, Epochs])
def test_an_ended_runs_model_is_freed(kind):
    (loop := kind()).start().wait()
    model = weakref.ref(loop.model)
    del loop
    wait_until(lambda: gc.collect() is not None and model() is None)


def test_seeding_numpy_does_not_wait_for_the_run_while_it_holds_the_lock():
    _, run = endless()
    with np.random.get_bit_generator().lock:
        wait_until(turns.is_over)
        np.random.seed(0)
    run.stop()
    assert "disturbed" not in kinds(run)


def test_a_cell_reads_its_own_numpy_state_though_the_run_has_had_a_turn_since():
    _, run = endless()
    np.random.seed(7)
    step = run.progress.step
    wait_until(lambda: run.progress.step > step + 1)
    assert np.array_equal(np.random.get_state()[1], np.random.RandomState(7).get_state()[1])
