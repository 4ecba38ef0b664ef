import gc
import math
import weakref

import numpy as np
import pytest
import torch

import trainwidget as tw
from tests.integrations.loops import Script, on_a_thread


@pytest.fixture
def bare():
    """A run, and a function that takes a step."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.1)
    with tw.watch(optimizer, show=False) as run:
        optimizer.step()
        yield run, optimizer.step


def points(run, name):
    series = run.history[name]
    return list(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def test_it_takes_tensors_and_numbers_and_a_bare_name_is_a_train_series(bare):
    run, _ = bare
    run.log({"valid/loss": np.float32(0.5), "a b": np.array([2])}, loss=torch.ones(1, 1), n=3)
    run.log(nan=math.nan, half=torch.tensor(0.5, dtype=torch.bfloat16))
    assert math.isnan(run.history["train/nan"].values[0])
    assert {name: points(run, name) for name in run.history if name != "train/nan"} == {
        "lr": [(1, 0.1)],
        "valid/loss": [(1, 0.5)],
        "train/a b": [(1, 2)],
        "train/loss": [(1, 1)],
        "train/n": [(1, 3)],
        "train/half": [(1, 0.5)],
    }


class Remote(torch.Tensor):
    """Stands in for a tensor on an accelerator, and counts the transfers from it."""

    is_cpu = False
    transfers = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.transfers += function.__name__ in ("item", "tolist", "cpu", "__float__", "numpy")
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize("kind", [torch.Tensor, Remote])
def test_it_keeps_no_graph(bare, kind):
    run, _ = bare
    activation = torch.ones(3)
    saved = weakref.ref(activation)
    run.log(loss=(torch.ones(3, requires_grad=True) * activation).sum().as_subclass(kind))
    del activation
    gc.collect()
    assert saved() is None


def test_values_on_a_device_leave_it_in_batches(bare, monkeypatch):
    run, step = bare
    monkeypatch.setattr("trainwidget.core.timing.Clock.publish_is_due", lambda *_: False)
    total, Remote.transfers = torch.zeros(()).as_subclass(Remote), 0
    for _ in range(50):
        run.log(total=total.add_(1), double=2 * total)
        step()
    assert Remote.transfers == 0
    assert run.history["train/total"].values.tolist() == list(range(1, 51))
    assert Remote.transfers == 1


def test_the_batches_of_an_accumulated_step_make_one_point():
    script = Script(2, accumulate=3).watched()
    steps, values = zip(*points(script.run, "train/loss"), strict=True)
    assert steps == (1, 2, 3, 4)
    assert values == pytest.approx(np.reshape(script.losses, (4, 3)).mean(axis=1))


def test_logging_now_and_then_still_counts_every_step(bare):
    run, step = bare
    for number in range(2, 11):
        step()
        if number % 5 == 0:
            run.log(loss=number)
    assert points(run, "train/loss") == [(5, 5), (10, 10)]
    assert run.history["lr"].steps.tolist() == list(range(1, 11))


def test_epoch_rows_and_validation_are_means_over_samples(bare):
    run, step = bare
    for epoch in run.epochs(3):
        for loss, count in ((1, 3), (5, 1)):
            step()
            run.log(loss=loss + epoch, count=count)
        for loss, count in ((4, 1), (0, 3)):
            run.log({"valid/loss": loss + abs(epoch - 1)}, count=count)
    rows = run.history.epochs
    assert [(r["epoch"], r["steps"], r["train/loss"], r["valid/loss"]) for r in rows] == [
        (1, 2, 2, 2),
        (2, 2, 3, 1),
        (3, 2, 4, 2),
    ]
    assert points(run, "valid/loss") == [(3, 2), (5, 1), (7, 2)]
    assert (run.best.epoch, run.best.step, run.best.value) == (2, 5, 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda run: run.log(loss=torch.ones(2)), ValueError, r"loss has the shape \(2,\)"),
        (lambda run: run.log(loss=np.ones(2)), ValueError, r"loss has the shape \(2,\)"),
        (lambda run: run.log(loss="0.5"), TypeError, "loss is a str"),
        (lambda run: run.log(loss=None), TypeError, "loss is a NoneType"),
        (lambda run: run.log(0.5), TypeError, "needs a name"),
        (lambda run: run.log({"valid/": 1}), ValueError, "cannot name a series"),
        (lambda run: run.log({"lr/mine": 1}), ValueError, "charted already"),
        (lambda run: run.log(loss=1, count=0), ValueError, "count=0"),
        (lambda run: list(run.epochs(0)), ValueError, "count=0"),
        (lambda run: list(run.phases("head")), ValueError, "Give names"),
        (lambda run: list(run.phases(["a", "a"])), ValueError, "repeats"),
    ],
)
def test_bad_input_is_refused_at_the_call_and_the_run_goes_on(bare, call, error, words):
    run, step = bare
    with pytest.raises(error, match=words):
        call(run)
    step()
    run.log()
    assert run.history["lr"].steps.tolist() == [1, 2]


def test_logging_from_outside_the_loop_is_refused(bare):
    refusals = []

    def log(run):
        with pytest.raises(tw.CommandError, match="inside the watched loop") as refusal:
            run.log(loss=1)
        refusals.append(refusal)

    on_a_thread(lambda: log(bare[0])).join()
    log(Script(1).watched().run)
    assert len(refusals) == 2


def test_watching_an_optimizer_that_never_steps_is_pointed_out():
    with pytest.warns(RuntimeWarning, match="without one step"), Script().watch() as run:
        Script(1)(run)


def test_a_pause_shows_the_validation_of_its_own_step():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def train(run):
        for step in run.steps(6):
            optimizer.zero_grad()
            model(torch.ones(1)).backward()
            optimizer.step()
            for value in (step, step + 2) * (step % 2):
                run.log({"valid/loss": value})

    def points():
        return run.history["valid/loss"].steps.tolist(), run.history["valid/loss"].values.tolist()

    run = tw.watch(optimizer, model=model, paused=True, show=False).start(train)
    run.advance(4)
    assert points() == ([2, 4], [2, 4])
    run.set_lr(0.2)
    run.advance(2)
    run.undo()
    assert points() == ([2, 4], [2, 4])
    run.rewind(2)
    assert points() == ([2], [2])
    run.resume()
    run.wait()
    assert points() == ([2, 4, 6], [2, 4, 6])
