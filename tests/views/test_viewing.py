"""What holds for all views: they leave no trace, keep to their time, and stay current."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import trainwidget as tw
from tests.support import adam, assert_same_weights, blobs, loader, network, plain_loop, trainer
from trainwidget.core.facts import Scene
from trainwidget.core.run import record_of
from trainwidget.core.timing import Clock
from trainwidget.features import viewer


class Probe:
    """Calls a function of the model, without the cost of a figure."""

    title = "probe"

    def __init__(self, look):
        self.look = look

    def draw(self, context):
        return Scene("note", {"text": self.look(context.model)})


def scenes(run):
    return record_of(run).views


def meddle(model):
    torch.rand(1), np.random.rand(), random.random()
    model.train()
    model(torch.randn(4, 8))  # it moves BatchNorm's statistics
    model[3].p = 0.9


def test_views_leave_the_numbers_of_a_plain_loop(every_step):
    expected, losses = plain_loop(loader(), 2)
    after = torch.get_rng_state()
    views = [tw.views.Confusion(), tw.views.Worst(), tw.views.Layers(), Probe(meddle)]
    run = trainer().fit(loader(), loader(), epochs=2, views=views, show=False)
    assert [scene.kind for scene in scenes(run)] == ["matrix", "panels", "layers", "note"]
    assert_same_weights(run.model, expected)
    assert run.history["train/loss"].values.tolist() == pytest.approx(losses, rel=1e-6)
    assert torch.equal(torch.get_rng_state(), after)
    assert all(each.training and not each._forward_hooks for each in run.model.modules())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
def test_a_scripted_model_can_be_viewed(watched):
    model = torch.jit.script(network())
    made = tw.Trainer(model, adam(model), nn.CrossEntropyLoss())
    run = made.fit(loader(), epochs=1, views=[tw.views.Confusion(), tw.views.Layers()], show=False)
    assert [scene.kind for scene in scenes(run)] == ["matrix", "layers"]


def test_a_plot_may_call_backward_and_the_gradients_stay(watched):
    def saliency(axes, model):
        with torch.enable_grad():
            x = torch.ones(2, 8, requires_grad=True)
            model(x).sum().backward()
        axes.plot(x.grad[0])

    plain = trainer().fit(loader(), epochs=1, show=False)
    run = trainer().fit(loader(), epochs=1, views=[saliency], show=False)
    assert (scenes(run)[0].kind, scenes(run)[0].title) == ("image", "saliency")
    for one, other in zip(run.model.parameters(), plain.model.parameters(), strict=True):
        assert torch.equal(one.grad, other.grad)


class Noisy(Dataset):
    """Each read moves a generator that nothing can put back."""

    def __init__(self):
        self.data, self.random = blobs(48), np.random.default_rng(0)

    def __len__(self):
        return 48

    def __getitem__(self, index):
        return self.data[0][index] + self.random.normal(), self.data[1][index]


@pytest.mark.parametrize(
    "data",
    [Noisy, lambda: DataLoader(Noisy(), 16), lambda: iter(list(DataLoader(Noisy(), 16)))],
    ids=["dataset", "loader", "generator"],
)
def test_training_data_that_a_look_would_change_is_only_recorded(every_step, data):
    plain = trainer().fit(data(), epochs=1, seed=0, show=False)
    run = trainer().fit(data(), epochs=1, seed=0, views=[tw.views.Confusion()], show=False)
    assert_same_weights(run.model, plain.model)
    assert scenes(run)[0].content["totals"] == [16, 16, 16]


def test_nothing_is_drawn_when_nobody_looks():
    calls = []
    run = trainer().start(loader(), epochs=2, views=[Probe(calls.append)], paused=True, show=False)
    run.advance(3)
    run.resume()
    run.wait()
    assert not calls


def test_views_are_current_after_a_step_a_rewind_an_edit_and_the_end(watched, monkeypatch):
    monkeypatch.setattr(viewer, "SHARE_OF_TIME", 1e-9)  # so that none is drawn on the way

    def bias(model):
        return model[4].bias.tolist()

    X, y = blobs()
    options = {"views": [Probe(bias)], "restore_best": True, "paused": True, "show": False}
    run = trainer().start(loader(), (X, (y + 1) % 3), epochs=3, **options)

    def edit():
        with run.hold(), torch.no_grad():
            run.model[4].bias += 1

    def pause_on_the_way():
        run.set_speed_limit(1)
        run.resume()
        run.pause()
        run.set_speed_limit(None)

    def finish():
        run.resume()
        run.wait()

    seen = []
    for act in (lambda: run.advance(9), lambda: run.rewind(4), edit, pause_on_the_way, finish):
        act()
        with run.hold():
            (scene,) = scenes(run)
            step = run.best.step if act is finish else run.progress.step
            assert (scene.step, scene.content["text"]) == (step, bias(run.model))
        seen.append(scene.content["text"])
    assert run.best.epoch < 3
    assert seen[0] != seen[1] != seen[2] != seen[4]


def test_views_share_a_tenth_of_the_time_and_a_slow_one_starves_no_other(watched, monkeypatch):
    now, draws = [0.0], {0.001: 0, 0.2: 0}
    monkeypatch.setattr(Clock, "now", lambda self: now[0])
    monkeypatch.setattr(viewer, "perf_counter", lambda: now[0])

    def costing(seconds):
        def look(model):
            now[0] += seconds
            draws[seconds] += 1

        return Probe(look)

    class Slow(tw.Callback):
        def on_batch_end(self, context):
            now[0] += 0.05

    run = trainer(callbacks=[Slow()]).fit(
        blobs(), epochs=12, batch_size=2, views=list(map(costing, draws)), show=False
    )
    assert run.progress.step == 600
    assert 0.03 < sum(cost * count for cost, count in draws.items()) / now[0] <= 0.1
    assert draws[0.001] / now[0] > 10
    assert draws[0.2] >= 5


def test_a_view_that_raises_shows_its_error_and_can_recover(watched):
    def fragile(axes, model):
        1 / run.progress.step if run else 1 / 0

    run = None
    views = [fragile, tw.views.Boundary(), tw.views.Fit(), tw.views.Confusion(classes=["a", "b"])]
    run = trainer().start(loader(), epochs=1, views=views, paused=True, show=False)
    texts = [scene.content["text"] for scene in scenes(run)]
    assert texts[0].startswith("ZeroDivisionError")
    assert "in fragile" in texts[0]
    assert "viewer.py" not in texts[0].replace("test_viewing.py", "")
    assert "two features" in texts[1]
    assert "Confusion()" in texts[2]
    assert "2 names" in texts[3]
    run.resume()
    assert (run.wait().state, scenes(run)[0].kind) == ("finished", "image")


def test_a_state_that_the_model_carries_over_is_put_back(every_step):
    class Carrying(nn.Linear):
        carried = 0.0

        def forward(self, x):
            output = super().forward(x) + self.carried
            self.carried = output.detach().mean(0)
            return output

    def train(**options):
        torch.manual_seed(0)
        model = Carrying(8, 3)
        made = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
        return made.fit(blobs(), epochs=1, seed=0, show=False, **options).model

    assert_same_weights(train(views=[tw.views.Confusion()]), train())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"views": [tw.views.Confusion]}, r"Confusion\(\)"),
        ({"views": ["confusion"]}, "tw.views"),
        ({"views": [lambda axes: None]}, r"\(axes, model\)"),
        ({"views": [tw.views.Confusion(3)]}, "not data"),
    ],
)
def test_what_is_no_view_is_refused_at_the_call(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        trainer().start(loader(), epochs=1, show=False, **options)
