"""One optimizer step: accumulation, clipping, precision and the user's own forward."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import adam, assert_same_weights, batches, blobs, loader, network, rates, trainer

X, Y = blobs(50)
PADDED = Y.where(torch.arange(50) % 7 > 2, -100).where(torch.arange(50) >= 8, -100)


def linear():
    torch.manual_seed(0)
    model = nn.Linear(8, 3)
    return model, torch.optim.SGD(model.parameters(), 0.05)


def train_by_hand(model, optimizer, data, loss=F.cross_entropy):
    for x, y in data:
        optimizer.zero_grad(), loss(model(x), y).backward(), optimizer.step()
    return model


def split(y, sizes):
    return list(zip(X.split(sizes), y.split(sizes), strict=True))


class Unsized:
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.mark.parametrize("form", [list, Unsized])
@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.CrossEntropyLoss(), Y),
        (nn.CrossEntropyLoss(), PADDED),
        (nn.CrossEntropyLoss(weight=torch.tensor([1.0, 5.0, 0.2])), PADDED),
        (nn.CrossEntropyLoss(reduction="sum"), Y),
        (nn.MSELoss(), X[:, :3]),
    ],
    ids=["plain", "ignored", "weighted", "summed", "regression"],
)
def test_a_window_of_uneven_batches_has_the_gradient_of_one_batch(loss, y, form):
    expected = train_by_hand(*linear(), split(y, [30, 20]), loss)
    data = form(split(y, [8, 20, 2, 13, 7]))
    run = tw.Trainer(*linear(), loss, accumulate=3).fit(data, epochs=1)
    assert run.progress.step == 2
    torch.testing.assert_close(run.model.state_dict(), expected.state_dict())


def test_even_windows_equal_the_usual_accumulation_bit_for_bit():
    optimizer = adam(expected := network())
    for index, (x, y) in enumerate(batches()):
        (F.cross_entropy(expected(x), y) / 3).backward()
        if index % 3 == 2:
            optimizer.step(), optimizer.zero_grad()
    assert_same_weights(trainer(accumulate=3).fit(batches(), epochs=1).model, expected)


def test_clipping_equals_torchs_and_the_norm_is_charted():
    optimizer, norms = adam(expected := network()), []
    for x, y in loader():
        optimizer.zero_grad(), F.cross_entropy(expected(x), y).backward()
        norms.append(nn.utils.clip_grad_norm_(expected.parameters(), 0.5).item())
        optimizer.step()
    run = trainer(clip_norm=0.5).fit(loader(), epochs=1)
    assert_same_weights(run.model, expected)
    assert run.history["train/grad_norm"].values.tolist() == norms


def test_bf16_equals_autocast():
    optimizer = adam(expected := network())
    for x, y in loader():
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(expected(x), y)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    run = trainer(precision="bf16").fit(loader(), loader(), epochs=1)
    assert_same_weights(run.model, expected)
    assert run.predict(X).numpy().shape == (50, 3)


def test_fp16_unscales_before_clipping_and_an_overflow_does_not_move_the_schedule():
    data = [(x * 8, y) for x, y in batches()]
    (expected, optimizer), used = linear(), []
    scaler = torch.amp.GradScaler("cpu")
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    for x, y in data * 3:
        used.append(optimizer.param_groups[0]["lr"])
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(expected(x), y)
        optimizer.zero_grad(), scaler.scale(loss).backward(), scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(expected.parameters(), 1.0)
        scale = scaler.get_scale()
        scaler.step(optimizer), scaler.update()
        if scaler.get_scale() >= scale:
            scheduler.step()
    steered = tw.Trainer(*linear(), nn.CrossEntropyLoss(), precision="fp16", clip_norm=1.0)
    run = steered.fit(data, epochs=3, scheduler="cosine")
    assert used[0] == used[1] > used[-1], "the case has overflows, and steps too"
    assert (rates(run), run.events) == (used, [])
    run.rewind(2), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_device_auto_picks_what_there_is():
    run = trainer(device="auto").fit(blobs(), epochs=1)
    best = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    assert run.model[0].weight.device.type == (best.type if best else "cpu")


def test_a_forward_may_return_the_loss_alone():
    expected = train_by_hand(*linear(), batches())
    steered = tw.Trainer(*linear(), forward=lambda m, batch: F.cross_entropy(m(batch[0]), batch[1]))
    run = steered.fit(batches(), batches(), epochs=1)
    assert_same_weights(run.model, expected)
    assert set(run.history) == {"lr", "train/loss", "valid/loss"}


def test_a_forwards_output_and_target_feed_the_trainers_loss():
    expected = train_by_hand(*linear(), batches())

    def forward(model, batch):
        return {"output": model(batch[0]), "target": batch[1]}

    run = tw.Trainer(*linear(), nn.CrossEntropyLoss(), forward=forward).fit(batches(), epochs=1)
    assert_same_weights(run.model, expected)
    assert "train/accuracy" in run.history


def test_a_forwards_own_loss_comes_first_and_further_numbers_are_charted():
    def forward(model, batch):
        output = model(batch[0])
        penalty, array = output.square().mean(), output.detach().numpy()
        return {"loss": penalty, "output": output, "target": batch[1], "kl": penalty, "a": array}

    def valid_forward(model, batch):
        assert not model.training and not torch.is_grad_enabled()
        first = len(batch[0]) == 40
        return {"loss": torch.tensor(1.0 if first else 5.0), "count": 1 if first else 3, "n": 2}

    expected = train_by_hand(*linear(), batches(), lambda output, y: output.square().mean())
    options = {"forward": forward, "valid_forward": valid_forward}
    steered = tw.Trainer(*linear(), nn.CrossEntropyLoss(), **options)
    run = steered.fit(batches(), split(Y, 40), epochs=1)
    row = run.history.epochs[0]
    assert_same_weights(run.model, expected)
    assert (row["train/kl"], row["valid/loss"], row["valid/n"]) == (row["train/loss"], 4, 2)
    assert "train/accuracy" in row and "train/a" not in row


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda model, batch: None, "forward returned None"),
        (lambda model, batch: {"logits": model(batch[0])}, r"returned \['logits'\]"),
        (lambda model, batch: model(batch[0]), r"shape \(16, 3\)"),
        (lambda model, batch: 0.5, "is a float"),
    ],
)
def test_a_forward_without_a_usable_loss_is_told_what_to_return(forward, words):
    with pytest.raises((TypeError, ValueError), match=words):
        trainer(forward=forward).fit(batches(), epochs=1)
