"""Going back on a real GPU: the tiers, frozen weights, branches, and a loop of one's own."""

import pytest
import torch
from torch import nn

import trainwidget as tw
from tests.support import assert_same_weights, blobs, kinds, loader, snapshots_of, weights
from trainwidget.features.undo import store
from trainwidget.torchutil import memory_budget

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def trainer(**options):
    torch.manual_seed(0)
    layers = nn.Linear(8, 4096), nn.Linear(4096, 4096), nn.Dropout(0.1), nn.Linear(4096, 3)
    model = nn.Sequential(*layers).cuda()
    model[1].requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, **options)
    return tw.Trainer(model, optimizer, nn.CrossEntropyLoss())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("free", [0, 2**34])
def test_undo_and_switch_are_exact_from_memory_and_from_disk(free, fused, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_ALWAYS_FREE", 0)
    monkeypatch.setattr(memory_budget, "free_memory", lambda: free)
    expected = trainer(fused=fused).fit(loader(), blobs(), epochs=2).model
    options = {"epochs": 2, "folder": tmp_path, "paused": True}
    run = trainer(fused=fused).start(loader(), blobs(), **options)
    run.advance(4), run.set_lr(1e-5), run.advance(5)
    tip = weights(run.model)
    assert {each.on_disk for each in snapshots_of(run)} == {not free}
    assert max(each.size for each in snapshots_of(run)) < 2**22
    run.undo(), run.switch("lr 1e-5 at step 4"), run.stop()
    assert_same_weights(run.model, tip)
    run = trainer(fused=fused).start(loader(), blobs(), **options, if_exists="resume")
    run.undo(), run.resume()
    assert_same_weights(run.wait().model, expected)


@pytest.mark.parametrize("iterates", [True, False])
def test_a_loop_of_ones_own_with_a_scaler_is_rescued(iterates):
    made, (x, y) = trainer(), (each.cuda() for each in blobs(96))
    model, optimizer, scaler = made.model, made.optimizer, torch.amp.GradScaler(init_scale=64.0)
    options = {"state": [scaler], "rescue": True, "replay": [tw.at(20).set_lr(1e3)]}
    batches = torch.arange(96).split(16)
    with tw.watch(optimizer, model=model, **options) as run:
        for _ in run.epochs(100):
            for rows in run.batches(batches) if iterates else batches:
                with torch.autocast("cuda", torch.float16):
                    loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
                optimizer.zero_grad(), scaler.scale(loss).backward()
                scaler.step(optimizer), scaler.update()
                run.log(loss=loss)
    assert ("rescue" if iterates else "roll_back") in kinds(run)
    assert run.history["train/loss"].values[-1] < 1
