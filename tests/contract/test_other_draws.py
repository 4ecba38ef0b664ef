"""Code that draws random numbers beside a background run: neither disturbs the other."""

import gc
import io
import random
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.contract.loops import LOOPS, Epochs, Trainer, has
from tests.support import adam, kinds, loader, wait_until
from trainwidget.core.control import turns
from trainwidget.torchutil.pause_guard import cells_turn as cell
from trainwidget.torchutil.randomness import Randomness

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*pin_memory")
NEVER = 1e6


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(turns, "_SLICE", 1e-3)
    monkeypatch.setattr(turns, "_LOOK_SECONDS", 0.01)
    monkeypatch.setattr(turns, "PATIENCE", (NEVER, NEVER))
    monkeypatch.setattr("trainwidget.core.timing.PUBLISH_SECONDS", 0)


def seed(number):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def draw():
    """The second is drawn by a call from C."""
    weights = torch.nn.Linear(2, 2).weight.sum().item()
    return weights, next(map(torch.rand, [1])).item(), np.random.rand(), random.random()


def noisy(kind, in_step=lambda: None):
    """Its every step draws from all three global generators."""

    def jitter(_, inputs):
        in_step()
        return inputs[0] * (1 + (np.random.rand() + random.random()) / 100)

    loop = kind()
    loop.model.layers.register_forward_pre_hook(lambda m, x: jitter(m, x) if m.training else None)
    seed(0)
    return loop


def endless(epochs=10**6, **options):
    loop = noisy(Epochs)
    trainer = tw.Trainer(loop.model, loop.optimizer, torch.nn.CrossEntropyLoss())
    return trainer.start(loop.loader, epochs=epochs, **options)


def until_it_trains(run):
    """Without asking the run, which would give it a turn."""
    step = run._record.progress.step
    wait_until(lambda: run._record.progress.step > step + 2)


@pytest.mark.parametrize("kind", LOOPS)
def test_a_cell_that_starts_a_run_draws_and_polls_and_the_run_get_their_own_numbers(kind):
    expected = noisy(kind).unwatched()[-1]
    drawn, steps = [], set()
    with cell(""):
        run = (loop := noisy(kind)).start()
        seed(5)
        while run.state == "running":
            drawn.append(draw())
            steps.add(run.progress.step)
        run.wait()
        drawn.append(draw())
    assert len(steps) > 5 and has(loop, expected) and "disturbed" not in kinds(run)
    seed(5)
    assert drawn == [draw() for _ in drawn]


@pytest.mark.parametrize("kind", LOOPS)
def test_two_runs_at_once_each_end_as_if_alone(kind):
    expected = [noisy(each).unwatched()[-1] for each in (Trainer, kind)]
    with cell(""):
        first = (one := noisy(Trainer)).start(show=tw.Display(speed_limit=100))
        second = (other := noisy(kind)).start()
    first.wait(), second.wait()
    assert has(one, expected[0]) and has(other, expected[1])


def test_a_script_that_holds_one_run_has_the_generators_to_itself_among_several():
    first = endless()
    with first.hold():
        second = endless()
        seed(5)
    drawn = []
    for run in (first, second, first):
        until_it_trains(run)
        with run.hold():
            drawn += [draw() for _ in range(50)]
    first.stop(), second.stop(), seed(5)
    assert drawn == [draw() for _ in drawn]
    assert kinds(first) == kinds(second) == ["stop"]


@pytest.mark.parametrize("around", [cell, io.StringIO], ids=["cell", "script"])
def test_a_blocking_loop_and_a_background_run_take_turns(around):
    (alone := noisy(Epochs)).plain()
    then, loop, other = draw(), noisy(Epochs), noisy(Trainer)
    expected = noisy(Trainer).unwatched()[-1]
    seed(0)
    background = other.start(paused=True)
    with around(""):
        seed(0)
        with tw.watch(loop.optimizer, model=loop.model) as run:
            background.resume()
            loop.train(run)
            assert background._record.progress.step > 5
        with background.hold():
            assert draw() == then
    assert background.wait() and has(other, expected) and has(loop, alone.model.parameters())
    assert "disturbed" not in kinds(run) + kinds(background)


def test_a_run_that_ends_leaves_a_later_cells_seed_alone_though_it_began_with_the_same():
    run, expected = endless(epochs=1, paused=True), torch.manual_seed(0).get_state()
    with cell("torch.manual_seed(0)"):
        run.resume(), seed(0), run.wait()
        assert torch.get_rng_state().equal(expected)


def test_fits_one_after_another_go_on_with_the_generators_beside_a_run_as_they_do_alone():
    def orders():
        with cell("torch.manual_seed(1)"):
            torch.manual_seed(1)
            model = torch.nn.Linear(8, 3)
            made = tw.Trainer(model, adam(model), torch.nn.CrossEntropyLoss())
            return [list(made.fit(loader(), epochs=2).history["train/loss"].values) for _ in "ab"]

    alone, _ = orders(), endless()
    assert orders() == alone


def test_a_callback_may_fit_another_model_and_wait_for_it():
    class Probe(tw.Callback):
        def on_epoch_end(self, context):
            probes.append(Epochs().start().wait().state)

    probes, loop = [], Epochs()
    trainer = tw.Trainer(loop.model, loop.optimizer, torch.nn.CrossEntropyLoss(), callbacks=Probe())
    run = trainer.fit(loop.loader, epochs=2)
    assert probes == ["finished"] * 2 and "disturbed" not in kinds(run)


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_run_goes_on_beside_a_cell_that_draws_nothing_and_journals_it(is_busy, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", (NEVER, 0.05) if is_busy else (0.05, NEVER))
    run = endless()
    with cell(""):
        step = run._record.progress.step
        while run._record.progress.step < step + 3:
            sum(range(1000)) if is_busy else time.sleep(0.02)
    run.stop()
    assert run.events[0] == {"kind": "disturbed", "source": "system", "step": step}
    assert kinds(run) == ["disturbed", "stop"]
    assert run.as_code().startswith(f"# This run may not repeat: around step {step},")


def test_a_run_waits_for_a_cell_that_has_drawn_and_says_so_but_not_for_good(monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", (0.05, 0.05))
    run = endless()
    with cell(""):
        draw()
        step = run._record.progress.step
        wait_until(lambda: turns.here.turn.usage.unused > 0.2)
        assert (run._record.activity, run._record.progress.step) == ("waiting for a cell", step)
        monkeypatch.setattr(turns, "PATIENCE_AFTER_A_DRAW", (0.2, 0.2))
        until_it_trains(run)
    assert (run._record.activity, kinds(run)) == ("", ["disturbed"])


@pytest.mark.parametrize(("code", "number"), [("prepare()", 7), ("torch.manual_seed(0)", 0)])
def test_a_cell_that_seeds_after_the_run_has_gone_on_is_told(code, number, monkeypatch):
    monkeypatch.setattr(turns, "PATIENCE", (0.05, 0.05))
    run = endless()
    with pytest.warns(RuntimeWarning, match="went on beside this cell"), cell(code):
        until_it_trains(run)
        torch.manual_seed(number)


@pytest.mark.parametrize("kind", [Trainer, Epochs])
def test_a_cell_that_cannot_wait_for_the_step_is_in_the_journal(kind, monkeypatch):
    monkeypatch.setattr(turns, "CELLS_PATIENCE", 0.05)
    inside, drawn = threading.Event(), threading.Event()
    run = noisy(kind, lambda: (inside.set(), drawn.wait())).start()
    inside.wait()
    with cell(""):
        drawn.set()
    assert kinds(run.wait()) == ["disturbed"]
    assert eval(f"dict({run.as_code()})") == {"replay": []}


@pytest.mark.parametrize("kind", LOOPS)
def test_a_rate_that_a_cell_writes_while_it_runs_is_journalled(kind):
    run = (loop := kind()).start(paused=True)
    with cell(""):
        run.resume()
        loop.optimizer.param_groups[0]["lr"] = 1e-4
    (event,) = [each for each in run.wait().events if each["kind"] == "set_lr"]
    assert event["lr"] == 1e-4
    (again := kind()).start(replay=run.events).wait()
    assert has(again, loop.model.parameters())


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64, np.random.Philox])
def test_numpys_generator_stays_the_users_own_and_a_file_holds_its_state(kind, request):
    usual = np.random.get_bit_generator()
    request.addfinalizer(lambda: np.random.set_bit_generator(usual))
    np.random.set_bit_generator(own := kind())
    expected = noisy(Trainer).unwatched()[-1]
    run = (loop := noisy(Trainer)).start().wait()
    run.rewind(3), run.resume(), run.wait()
    assert has(loop, expected) and np.random.get_bit_generator() is own

    randomness, file = Randomness(torch.device("cpu")), io.BytesIO()
    np.random.randn(), torch.save(randomness.state_dict(), file)
    following = np.random.randn(3).tolist()
    np.random.set_bit_generator(np.random.MT19937())
    randomness.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert np.random.randn(3).tolist() == following


@pytest.mark.parametrize("kind", [Trainer, Epochs])
def test_an_ended_runs_model_is_freed(kind):
    (loop := kind()).start().wait()
    model = weakref.ref(loop.model)
    del loop
    wait_until(lambda: gc.collect() is not None and model() is None)
