"""Each view's numbers, against ones that are worked out another way."""

import base64
import json

import numpy as np
import pytest
import torch
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import trainwidget as tw
from tests.support import blobs, loader, trainer
from trainwidget.core.run import record_of

pytestmark = pytest.mark.usefixtures("watched")


def scene_of(run):
    (scene,) = record_of(run).views
    assert scene.kind != "error", scene.content["text"]
    json.dumps(vars(scene), allow_nan=False)
    return scene


def linear(weight, bias=0.0):
    weight = torch.tensor(weight)
    model = nn.Linear(*weight.shape[::-1])
    model.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight)) + bias})
    return model


def look(view, model, loss, data, **options):
    """The view of a model as it is."""
    made = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.0), loss)
    run = made.start(data, epochs=1, views=[view], paused=True, show=False, **options)
    run.stop()
    return scene_of(run)


@pytest.mark.parametrize("one_logit", [False, True])
def test_the_boundary_lies_where_the_model_puts_it(one_logit):
    X = torch.tensor([[0.0, 0.0], [4.0, 2.0], [1.0, 2.0]])
    y = torch.tensor([0, 1, 0])
    model = linear([[1.0, -2.0]] if one_logit else [[0.0, 2.0], [1.0, 0.0]])
    loss = nn.BCEWithLogitsLoss() if one_logit else nn.CrossEntropyLoss()
    scene = look(tw.views.Boundary(classes=["no", "yes"]), model, loss, (X, y))
    size, plane = scene.content["size"], scene.backdrop
    behind = np.frombuffer(base64.b64decode(scene.content["behind"]), "<u2").reshape(size, size, 2)
    lead = (behind[..., 0].astype(float) - behind[..., 1]) / scene.content["steps"]
    across, up = (np.linspace(*span, size) for span in plane["spans"])
    np.testing.assert_allclose(lead, across[None] - 2 * up[::-1, None], atol=1e-3)
    points = zip(plane["x"], plane["y"], plane["labels"], strict=True)
    assert sorted(points) == [(0, 0, 0), (1, 2, 0), (4, 2, 1)]
    assert plane["classes"] == ["no", "yes"]


def test_a_knob_that_changes_the_data_moves_the_points():
    X, y, model = torch.eye(2), torch.arange(2), nn.Linear(2, 2)
    size = tw.Knob("size", 1, low=1, high=9, on_change=lambda n: X.copy_(n * torch.eye(2)))
    made = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    options = {"views": [tw.views.Boundary()], "knobs": [size], "paused": True, "show": False}
    run = made.start((X, y), epochs=1, **options)
    run.set_knob("size", 5)
    assert sorted(scene_of(run).backdrop["x"]) == [0, 5]
    run.resume()
    assert sorted(scene_of(run.wait()).backdrop["x"]) == [0, 5]  # though the knob is put back


def test_the_confusion_matrix_counts_the_validation_samples_alone():
    X, y = blobs(200, seed=1)
    valid = DataLoader(TensorDataset(X, y), 16, sampler=SubsetRandomSampler(range(50, 120)))
    run = trainer().fit(loader(), valid, epochs=1, views=[tw.views.Confusion()], show=False)
    expected = confusion_matrix(y[50:120], run.predict(X[50:120]).argmax(1))
    assert scene_of(run).content["counts"] == expected.tolist()
    accuracy = run.history["valid/accuracy"].values[-1]
    assert scene_of(run).caption == f"{accuracy:.1%} right on 70 validation samples"


def test_large_sorted_data_is_sampled_evenly_and_many_classes_are_cut_to_the_confused():
    y = torch.arange(40).repeat_interleave(100)
    X = F.one_hot(torch.where(y == 39, 30, y), 40).float()
    scene = look(tw.views.Confusion(), linear(torch.eye(40).tolist()), F.cross_entropy, (X, y))
    assert scene.content["classes"][-2:] == ["30", "39"]
    assert scene.content["counts"][-1][-2:] == [50, 0]
    assert "2,000 of 4,000 training samples" in scene.caption


def test_the_worst_are_those_with_the_largest_loss():
    X, y = blobs()
    names = ["a", "b", "c"]
    view = tw.views.Worst(count=3, classes=names)
    run = trainer().fit(loader(), (X, y), epochs=1, batch_size=2, views=[view], show=False)
    output = run.predict(X)
    worst = F.cross_entropy(output, y, reduction="none").topk(3).indices
    for panel, row in zip(scene_of(run).content["panels"], worst, strict=True):
        assert panel["traces"][0]["y"] == pytest.approx(X[row].tolist(), rel=1e-5)
        said = f"said {names[output[row].argmax()]} · {output[row].softmax(0).max():.0%}"
        assert panel["lines"] == [f"true {names[y[row]]}", said]


def test_the_worst_of_a_regression_as_an_image():
    X, y = torch.tensor([[0.0, 1, 2, 3, 4, 5], [1, 1, 1, 1, 1, 1]]), torch.tensor([2.0, 6.0])
    scene = look(tw.views.Worst(count=1, shape=(2, 3)), linear([[1.0] * 6]), nn.MSELoss(), (X, y))
    (panel,) = scene.content["panels"]
    assert panel["lines"] == ["true 2", "said 15"]
    assert (panel["image"]["width"], panel["image"]["height"]) == (3, 2)
    assert list(base64.b64decode(panel["image"]["rgba"])[::4]) == [0, 51, 102, 153, 204, 255]


def test_a_fit_is_a_curve_for_one_feature_and_a_scatter_for_more():
    X, y = torch.rand(20, 2), torch.rand(20)
    scene = look(tw.views.Fit(), linear([[3.0]], 1.0), nn.MSELoss(), (X[:, :1], y))
    dots, curve = scene.content["panels"][0]["traces"]
    assert dots["y"] == pytest.approx(y.tolist(), abs=1e-5)
    assert curve["y"] == pytest.approx([3 * x + 1 for x in curve["x"]], abs=1e-5)
    scene = look(tw.views.Fit(), linear([[1.0, 1.0]]), nn.MSELoss(), (X, y))
    _, dots = scene.content["panels"][0]["traces"]
    assert dots["x"] == pytest.approx(y.tolist(), abs=1e-5)
    assert dots["y"] == pytest.approx(X.sum(1).tolist(), abs=1e-5)


def test_a_forecast_is_in_the_series_own_units():
    series = 300 + np.sin(np.arange(200) / 3)
    options = {"window": 12, "horizon": 4, "epochs": 1, "show": False}
    run = tw.train_forecaster(None, series, views=[tw.views.Forecast()], **options).wait()
    known, truth, forecast = scene_of(run).content["panels"][-1]["traces"]
    assert known["y"] + truth["y"][1:] == pytest.approx(series[-16:].tolist(), abs=1e-3)
    expected = np.asarray(run.forecast(series[:-4])).reshape(-1)
    assert forecast["y"][1:] == pytest.approx(expected.tolist(), abs=1e-3)


def test_layers_measures_the_step_just_taken_and_finds_dead_units():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 4), nn.Linear(4, 3))
    with torch.no_grad():
        model[0].bias[:] = torch.tensor([-100.0, 1, 1, 1])
    made = tw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1), nn.CrossEntropyLoss())
    phases = [tw.Phase("ends", epochs=2, trainable=[model[0], model[3]])]
    run = made.start(loader(), phases=phases, views=[tw.views.Layers()], paused=True, show=False)
    run.advance(2)
    before = model[0].weight.detach().clone()
    run.advance(1)
    first, middle, _ = rows = scene_of(run).content["rows"]
    change = model[0].weight.detach() - before
    assert first["update"] == pytest.approx(float(change.norm() / before.norm()), rel=1e-4)
    assert first["gradient"] == pytest.approx(float(change.square().mean().sqrt()) / 0.1, rel=1e-3)
    assert (first["dead"], middle["dead"], middle["frozen"]) == (0.25, None, True)
    run.advance(2)
    run.rewind(3)
    assert scene_of(run).content["rows"] == rows
    run.resume()
    scene = scene_of(run.wait())
    assert [row["frozen"] for row in scene.content["rows"]] == [False, True, False]
    assert scene.content["rows"][0]["update"] > 0
    assert "step" not in scene.caption
