"""A step of the user's own, against the same function in a plain loop."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import adam, assert_same_weights, batches, blobs, hooks, loader, network
from trainwidget.storage import FolderError


def gan():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "maker": nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)),
            "judge": nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 1)),
        }
    )
    judge, maker = adam(model.judge), adam(model.maker, 3e-3)

    def step(model, batch):
        fake = model.maker(torch.randn(len(batch[0]), 4))
        judge.zero_grad()
        losses = F.softplus(-model.judge(batch[0])) + F.softplus(model.judge(fake.detach()))
        (judge_loss := losses.mean()).backward()
        judge.step()
        maker.zero_grad()
        (maker_loss := F.softplus(-model.judge(fake)).mean()).backward()
        maker.step()
        return {"judge": judge_loss, "maker": maker_loss.item()}

    return model, {"judge": judge, "maker": maker}, step


def backward(model, batch):
    (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
    return loss


def lbfgs():
    model = network()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.01, max_iter=2, history_size=3)

    def step(model, batch):
        return optimizer.step(lambda: optimizer.zero_grad() or backward(model, batch))

    return model, {"only": optimizer}, step


class Sharpness(torch.optim.Optimizer):
    """SAM in its usual form: a wrapper whose own ``step`` is never called."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.base = torch.optim.SGD(self.param_groups, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        for each in self.param_groups[0]["params"]:
            self.state[each]["before"] = each.clone()
            if each.grad is not None:
                each.add_(each.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def descend(self):
        for each in self.param_groups[0]["params"]:
            each.copy_(self.state[each]["before"])
        self.base.step()
        self.zero_grad()


def sam():
    model = network()
    optimizer = Sharpness(model.parameters())

    def step(model, batch):
        loss = backward(model, batch)
        optimizer.climb()
        backward(model, batch)
        optimizer.descend()
        return loss

    return model, {"only": optimizer}, step


def accumulating():
    model = network()
    optimizer = adam(model)

    def step(model, batch):
        loss = backward(model, batch)
        if model[1].num_batches_tracked % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    return model, {"only": optimizer}, step


every_kind = pytest.mark.parametrize("kind", [gan, lbfgs, sam, accumulating])


def made(kind, **options):
    model, optimizers, step = kind()
    return tw.Trainer(model, optimizers, step=step, **options)


def plain(kind, epochs, before_step=lambda step, model, optimizers: None):
    model, optimizers, step = kind()
    returned = []
    for _ in range(epochs):
        for batch in loader():
            before_step(len(returned), model, optimizers)
            returned.append(step(model, batch))
    return model, returned


def rate_at(when, name, rate):
    def before_step(step, model, optimizers):
        if step == when:
            optimizers[name].param_groups[0]["lr"] = rate

    return before_step


@every_kind
def test_a_sweep_an_undo_and_a_rewind_leave_the_weights_of_a_plain_loop(kind):
    expected, _ = plain(kind, 2)
    trainer = made(kind)
    run = trainer.start(loader(), epochs=2, paused=True)
    run.advance(5)
    assert all(map(math.isfinite, run.find_lr().losses))
    run.set_lr(0.002)
    run.advance(4)
    run.undo()
    run.advance(5)
    run.rewind(6)
    run.resume()
    assert run.wait().state == "finished"
    assert_same_weights(trainer.model, expected)


@every_kind
def test_a_run_that_was_stopped_within_an_epoch_resumes_exactly(kind, tmp_path):
    expected, _ = plain(kind, 2)
    run = made(kind).start(loader(), epochs=2, paused=True, folder=tmp_path)
    run.advance(9)
    run.stop()
    again = made(kind)
    again.fit(loader(), epochs=2, folder=tmp_path, if_exists="resume")
    assert_same_weights(again.model, expected)


def test_each_returned_number_is_a_curve_and_the_loss_is_their_sum():
    _, returned = plain(gan, 1)
    history = made(gan).fit(loader(), epochs=1).history
    judge, maker = [r["judge"].item() for r in returned], [r["maker"] for r in returned]
    assert history["train/judge"].values.tolist() == pytest.approx(judge)
    assert history["train/maker"].values.tolist() == pytest.approx(maker)
    total = [one + other for one, other in zip(judge, maker, strict=True)]
    assert history["train/loss"].values.tolist() == pytest.approx(total)


def test_a_further_rate_is_a_knob_that_is_undone_replayed_resumed_and_put_back(tmp_path):
    expected, _ = plain(gan, 3, rate_at(3, "maker", 0.02))
    model, optimizers, step = gan()
    trainer = tw.Trainer(model, optimizers, step=step)
    run = trainer.start(loader(), epochs=2, paused=True, folder=tmp_path)
    run.advance(3)
    run.set_knob("lr/maker", 0.02)
    run.advance(2)
    run.set_knob("lr/maker", 0.0)
    run.advance(4)
    run.undo()
    run.resume()
    run.wait()
    assert optimizers["maker"].param_groups[0]["lr"] == 3e-3

    resumed = made(gan)
    resumed.fit(loader(), epochs=3, folder=tmp_path, if_exists="resume")
    assert_same_weights(resumed.model, expected)
    replayed = made(gan)
    longer = replayed.fit(loader(), epochs=2, replay=run.events)
    longer.add_epochs(1)
    longer.wait()
    assert_same_weights(replayed.model, expected)
    assert longer.history["lr/maker"].values.tolist() == pytest.approx([3e-3] * 3 + [0.02] * 18)


def test_trying_out_a_further_rate_makes_branches_that_go_on_exactly():
    expected, _ = plain(gan, 2, rate_at(3, "maker", 0.02))
    trainer = made(gan)
    run = trainer.start(loader(), epochs=2, paused=True)
    run.advance(3)
    table = run.try_out("lr/maker", [0.02, 0.001], steps=5)
    run.switch(table["branch"][0])
    run.resume()
    run.wait()
    assert_same_weights(trainer.model, expected)
    assert run.history["lr/maker"].steps.tolist() == list(range(1, 15))


def test_a_phase_sets_the_first_rate_and_trains_parts_of_any_optimizer():
    def second_phase(step, model, optimizers):
        rate_at(7, "judge", 0.001)(step, model, optimizers)
        model.maker[0].requires_grad_(step < 7)

    expected, _ = plain(gan, 2, second_phase)
    trainer = made(gan)
    later = tw.Phase("later", epochs=1, lr=0.001, trainable=["judge", "maker.1", "maker.2"])
    trainer.fit(loader(), phases=[tw.Phase("first", epochs=1), later])
    assert_same_weights(trainer.model, expected)


def test_a_schedule_moves_the_rate_of_a_wrapper_whose_own_step_is_never_called():
    run = made(sam).fit(loader(), epochs=1, scheduler="cosine")
    cosine = [0.025 * (1 + math.cos(math.pi * step / 7)) for step in range(7)]
    assert run.history["lr"].values.tolist() == pytest.approx(cosine)


def test_the_loss_and_the_metrics_serve_validation():
    expected, _ = plain(lbfgs, 1)
    X, y = blobs(30, seed=1)
    trainer = made(lbfgs, loss=nn.CrossEntropyLoss(), metrics=["accuracy"])
    row = trainer.fit(loader(), (X, y), epochs=1).history.epochs[-1]
    assert_same_weights(trainer.model, expected)
    output = expected.eval()(X)
    assert row["valid/loss"] == pytest.approx(F.cross_entropy(output, y).item())
    assert row["valid/accuracy"] == pytest.approx((output.argmax(1) == y).float().mean().item())


def test_a_rescue_takes_a_batch_with_nan_back_out_of_the_weights():
    data = batches(192)
    model, _, step = gan()
    for batch in data[:8] + data[9:]:
        step(model, batch)
    data[8][0][0, 0] = math.nan
    trainer = made(gan)
    trainer.fit(data, epochs=1, rescue=True)
    assert_same_weights(trainer.model, model)


def test_a_loss_that_is_not_finite_pauses_an_attended_run_at_its_step(attended):
    data = batches()
    data[3][0][0, 0] = math.nan
    run = made(gan).start(data, epochs=1, paused=True)
    run.advance(6)
    assert (run.state, run.progress.step, run.events[-1]["kind"]) == ("paused", 4, "alarm")


def test_a_checkpoint_of_other_optimizers_is_refused(tmp_path):
    made(gan).fit(loader(), epochs=1, folder=tmp_path)
    model, optimizers, step = gan()
    trainer = tw.Trainer(model, optimizers["judge"], step=step)
    with pytest.raises(FolderError, match="other optimizers"):
        trainer.fit(loader(), epochs=2, folder=tmp_path, if_exists="resume")


def returning(value):
    return tw.Trainer(model := network(), adam(model), step=lambda model, batch: value)


REFUSED = {
    "accumulate cannot": lambda: made(gan, accumulate=2),
    "clip_norm cannot": lambda: made(gan, clip_norm=1.0),
    "precision cannot": lambda: made(gan, precision="bf16"),
    "forward cannot": lambda: made(gan, forward=backward),
    "with processes=": lambda: made(gan).fit(loader(), epochs=1, processes=2),
    "valid cannot": lambda: made(gan).fit(loader(), loader(), epochs=1),
    "metrics need": lambda: made(gan, metrics=["mae"]).fit(loader(), epochs=1),
    "several optimizers need a step": lambda: tw.Trainer(*gan()[:2]),
    "'maker' holds none": lambda: tw.Trainer((p := gan())[0].judge, p[1], step=p[2]),
    "step=3 cannot be called": lambda: tw.Trainer(*gan()[:2], step=3),
    "step returned None": lambda: returning(None).fit(loader(), epochs=1),
    "step returned a tuple": lambda: returning((1.0, 2.0)).fit(loader(), epochs=1),
    r"of shape \(2,\)": lambda: returning(torch.ones(2)).fit(loader(), epochs=1),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_apply_is_refused_by_name(words):
    with pytest.raises((TypeError, ValueError), match=words):
        REFUSED[words]()


def test_on_step_end_comes_once_a_step_with_the_mean_of_its_batches():
    seen = []
    hook = hooks(on_step_end=lambda c: seen.append((c.progress.step, c.metrics["train/loss"])))
    model = network()
    trainer = tw.Trainer(model, adam(model), F.cross_entropy, accumulate=3, callbacks=[hook])
    losses = trainer.fit(loader(), epochs=1).history["train/loss"]
    assert [step for step, _ in seen] == [1, 2, 3]
    assert [loss for _, loss in seen] == pytest.approx(losses.values.tolist())


def test_rivals_have_no_best_epoch_unless_a_monitor_is_named():
    assert made(gan).fit(loader(), epochs=2).best is None
    assert made(gan).fit(loader(), epochs=2, monitor="train/loss").best.epoch in (1, 2)
