"""Ranking and dropping, for each form of data and each task."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    blobs,
    hooks,
    network,
    trainer,
    weights,
)
from trainwidget.core.commands import command
from trainwidget.core.run import send
from trainwidget.storage import checkpoints

WRONG = [5, 20, 61]


class Noisy(Dataset):
    """Each sample carries its position, and draws from a generator."""

    def __init__(self, generator=None):
        (self.x, self.y), self.generator = blobs(50), generator

    def __len__(self):
        return 50

    def __getitem__(self, row):
        x = self.x[row] + torch.randn(8, generator=self.generator) / 10
        x[7] = row / 64
        return x, self.y[row]


def watching(job):
    seen = []
    job.model.register_forward_pre_hook(
        lambda model, x: seen.append((x[0][:, 7] * 64).long().tolist()) if model.training else None
    )
    return seen


def portraits(run):
    return send(run, command("suspects", "control", shown=2)).result()["portraits"]


@pytest.mark.parametrize(
    "options",
    [
        None,
        {},
        {"drop_last": True},
        pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 1, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
)
def test_a_drop_holds_from_the_next_step_and_a_rewind_repeats_it(options):
    data = Noisy() if options is None else DataLoader(Noisy(), 8, shuffle=True, **options)
    seen, size = watching(job := trainer()), {"batch_size": 8} if options is None else {}
    run = job.start(data, epochs=3, paused=True, **size)
    run.advance(2), run.drop_samples(range(44)), run.advance(8)
    assert {row for batch in seen[2:] for row in batch} == set(range(44, 50))
    assert min(map(len, seen)) == (8 if options == {"drop_last": True} else 2)  # for BatchNorm
    then = weights(job.model)
    run.rewind(4), run.advance(6)
    assert_same_weights(job.model, then)
    assert options is None or sum(len(y) for _, y in data) >= 48


def test_a_datasets_own_generator_is_put_back():
    def train(**callbacks):
        job = trainer(callbacks=[hooks(**callbacks)])
        return job.fit(Noisy(torch.Generator().manual_seed(0)), epochs=3, batch_size=8).model

    tables = []
    assert_same_weights(train(on_epoch_end=lambda c: tables.append(c.run.suspects())), train())
    assert [len(each) for each in tables] == [50] * 3


def test_a_rewind_forgets_the_weights_of_the_abandoned_steps():
    expected = trainer().fit(blobs(), epochs=12, seed=0).suspects()
    run = trainer().start(blobs(), epochs=12, seed=0, paused=True)
    run.advance(10), run.set_lr(0.1), run.advance(30), run.undo(), run.resume()
    assert run.wait().suspects().equals(expected)


def test_a_large_model_is_judged_under_the_snapshots(monkeypatch):
    monkeypatch.setattr("trainwidget.features.suspects.weight_history._BYTES_A_DOUBLING", 1)
    scores = []
    for megabytes in (None, 0):
        options = {"snapshots": tw.Snapshots(megabytes=megabytes), "seed": 0}
        run = trainer().fit(blobs(), epochs=12, replay=[tw.at(4).set_lr(1e-2)], **options)
        scores.append(run.suspects().score.mean())
    assert scores[1] < scores[0]  # with none, only the last weights judge


def test_asking_after_the_end_keeps_the_best_weights_and_calls_no_callback():
    ends = []
    job = trainer(callbacks=[hooks(on_run_end=ends.append)])
    run = job.fit(blobs(), blobs(), epochs=4, monitor_mode="max", restore_best=True)
    best = weights(run.model)
    assert len(run.suspects()) == 100 and (len(ends), run.state) == (1, "finished")
    assert_same_weights(run.model, best)


def test_a_stop_calls_the_ranking_off():
    run = trainer().start(blobs(), epochs=4, paused=True)
    run.advance(3)
    with run.hold():
        asked = send(run, command("suspects", "control", shown=0))
        run.stop()
    assert "called off" in str(asked.exception()) and run.wait().state == "stopped"


def test_a_finished_run_drops_and_trains_on_or_again():
    run = trainer().fit(blobs(), epochs=2)
    worst = run.suspects().index[:10]
    run.drop_samples(worst), run.add_epochs(1)
    assert set(run.wait().suspects().index) == set(range(100)) - set(worst)
    run.rewind(0), run.advance(1)
    assert len(run.suspects()) == 100


@pytest.mark.parametrize("task", ["values", "binary", "tokens"])
def test_a_watched_loop_shows_its_task_by_its_targets(task):
    torch.manual_seed(0)
    x, model = torch.randn(96, 4), nn.Linear(4, 1)
    if task == "values":
        y, loss = x.sum(1, keepdim=True), F.mse_loss
        y[WRONG] += 9
    elif task == "binary":
        x[:, 0] += 3 * x[:, 0].sign()
        y, loss = (x[:, :1] > 0).float(), F.binary_cross_entropy_with_logits
        y[WRONG] = 1 - y[WRONG]
    else:
        x, model = torch.randint(5, (96, 7)), nn.Embedding(5, 5)
        y, loss = x.clone(), lambda scores, y: F.cross_entropy(scores.transpose(1, 2), y)
        y[WRONG], y[:, 0] = (y[WRONG] + 1) % 5, -100
    optimizer, loader = adam(model, 0.1), DataLoader(TensorDataset(x, y), 16)
    with tw.watch(optimizer, model=model) as run:
        for epoch in run.epochs(12):
            for inputs, target in run.batches(loader):
                optimizer.zero_grad(), loss(model(inputs), target).backward(), optimizer.step()
            if epoch == 10:
                run.drop_samples(run.suspects().index[:3])
    assert sorted(set(range(96)) - set(run.suspects().index)) == WRONG
    with pytest.raises(tw.CommandError, match=r"has ended.*tw\.at\(0\)"):
        run.drop_samples([0])


def test_a_forward_that_gives_only_the_loss_and_a_sampler_of_some_rows():
    model, some = network(), SubsetRandomSampler(range(10, 70))
    job = tw.Trainer(model, adam(model), forward=lambda m, b: F.cross_entropy(m(b[0]), b[1]))
    run = job.fit(DataLoader(TensorDataset(*blobs()), 10, sampler=some), epochs=3)
    assert sorted(run.suspects().index) == list(range(10, 70))


def test_the_one_call_functions_speak_of_the_users_rows_labels_and_units():
    size = np.tile([1.0, 9.0], 100) + np.random.default_rng(0).normal(0, 0.5, 200)
    frame = pd.DataFrame({"size": size, "kind": ["mouse", "moose"] * 100}, range(500, 700))
    frame.iloc[10:30:2, 1] = "moose"
    run = tw.train_classifier(None, frame, "kind", epochs=8, lr=1e-2, seed=0, show=False)
    table = run.suspects()
    wrong = sorted(set(range(10, 30, 2)) & set(table.index))
    assert len(table) == 160 and sorted(table.index[: len(wrong)]) == wrong
    assert table.iloc[0, 1:].tolist() == ["moose", "mouse"]
    assert portraits(run)[0] == {"text": f"size: {size[table.index[0]]:.4g}"}
    run.drop_samples(wrong)
    assert set(run.suspects().index) == set(table.index) - set(wrong)
    with pytest.raises(ValueError, match="held out for validation"):
        run.drop_samples(set(range(200)) - set(table.index))

    price = 1000 * size + 50_000 * (np.arange(200) == 7)
    run = tw.train_regressor(None, size[:, None], price, valid=0, epochs=20, lr=1e-2, show=False)
    worst = run.suspects().iloc[0]
    assert (worst.name, worst.label) == (7, pytest.approx(price[7]))
    assert 4000 < worst.predicted < 15_000


def test_a_sample_is_shown_as_a_picture_a_series_or_its_text():
    def shown(data, width, **options):
        model = nn.Sequential(nn.Flatten(), nn.Linear(width, 2))
        job = tw.Trainer(model, adam(model), F.cross_entropy)
        return portraits(job.fit(data, epochs=1, **options))[0]

    def collate(samples):
        return torch.tensor([[len(x) / 1] for x, _ in samples]), torch.tensor([0] * len(samples))

    y = torch.arange(6) % 2
    assert shown((torch.rand(6, 3, 8, 8), y), 192)["png"].startswith("iVBOR")
    assert "png" in shown((torch.rand(6, 1, 8).repeat(1, 8, 1).flatten(1), y), 64)
    assert len(shown((torch.rand(6, 64).cumsum(1), y), 64)["series"]) == 64
    assert shown([("a <b> text", 0)] * 6, 1, collate_fn=collate) == {"text": "a <b> text"}


@pytest.mark.parametrize(
    ("indices", "words"),
    [
        ([100], "has 100 samples"),
        ([-1], "no position"),
        (torch.ones(100, dtype=bool), "no position"),
        (range(100), "no sample to train on"),
    ],
)
def test_what_is_no_position_is_refused(indices, words):
    run = trainer().start(blobs(), epochs=1, paused=True)
    with pytest.raises(ValueError, match=words):
        run.drop_samples(indices)
    assert run.events == []


def test_what_cannot_be_ranked_says_why_and_the_run_goes_on():
    with pytest.raises(tw.CommandError, match=r"ready-made batches.*can be indexed"):
        trainer().fit(batches(), epochs=1).suspects()
    optimizer, (x, y) = adam(model := network()), blobs()
    with tw.watch(optimizer, model=model) as run:
        for inputs, target in run.batches(DataLoader(TensorDataset(x.view(-1, 2, 4), y), 10)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs.flatten(1)), target).backward(), optimizer.step()
            with pytest.raises(tw.CommandError, match="into the dataset or the model's forward"):
                run.suspects()
    assert (run.state, run.progress.step) == ("finished", 10)


def test_several_labels_and_forecasts_have_lists():
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = [["up"] * int(a > 0) + ["right"] * int(b > 0) for a, b in x]
    table = tw.train_classifier(None, x, y, valid=0, epochs=2, show=False).suspects()
    assert [sorted(each) for each in table.label.sort_index()] == [sorted(each) for each in y]
    series = np.stack([np.arange(60.0), -1000 - np.arange(60.0)], 1)
    table = tw.train_forecaster(None, series, window=8, horizon=2, epochs=2, show=False).suspects()
    assert table.label[0] == pytest.approx([8, 9, -1008, -1009], abs=1e-2)


def test_a_snapshot_from_before_samples_could_be_dropped_has_none_dropped(tmp_path):
    options = {"epochs": 2, "folder": tmp_path, "if_exists": "resume", "paused": True}
    run = trainer().start(blobs(), **options)
    run.advance(3), run.stop()
    for file in tmp_path.glob("snapshots/*.pt"):
        content = checkpoints.read(file)
        del content["state"]["samples"]
        checkpoints.write(file, content)
    run = trainer().start(blobs(), **options)
    run.drop_samples([1]), run.rewind(0), run.advance(1)
    assert len(run.suspects()) == 100


@pytest.mark.slow
def test_a_run_in_its_own_process_ranks_and_drops_and_several_ranks_refuse():
    run = trainer().start(blobs(), epochs=3, paused=True, processes=1, show=False)
    run.advance(5), run.drop_samples(run.suspects().index[:4]), run.advance(1)
    assert len(run.suspects()) == 96
    run.stop()
    run = trainer().start(blobs(), epochs=3, paused=True, processes=2, show=False)
    with pytest.raises(tw.CommandError, match="several ranks"):
        run.drop_samples([0])
