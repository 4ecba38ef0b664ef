"""Phases: their lengths, their data, what they freeze, and the hooks around them."""

from typing import Generic, TypeVar

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    blobs,
    hooks,
    kinds,
    loader,
    network,
    plain_loop,
    rates,
    trainer,
    weights,
)


def test_head_first_and_then_whole_equals_a_plain_loop():
    optimizer = torch.optim.AdamW((expected := network()).parameters())
    for lr, whole in [(1e-2, False), (1e-3, True)]:
        expected[:4].requires_grad_(whole), expected[1].train(whole)
        optimizer.param_groups[0]["lr"] = lr
        for x, y in loader():
            optimizer.zero_grad(), F.cross_entropy(expected(x), y).backward(), optimizer.step()
    steered = trainer(lambda model: torch.optim.AdamW(model.parameters()))
    head = tw.Phase("head", epochs=1, lr=1e-2, trainable=[steered.model[4]])
    run = steered.fit(loader(), blobs(), phases=[head, tw.Phase("all", epochs=1, lr=1e-3)])
    assert_same_weights(run.model, expected)
    assert repr(run.plan).splitlines() == [
        "phase  epochs  steps  rate  trainable",
        "head        1      7  1e-2         51",
        "all         1      7  1e-3        227",
    ]


@pytest.mark.parametrize("head", [lambda m: m[3], lambda m: m[3].parameters(), lambda m: ["3"]])
def test_frozen_weights_and_buffers_stay_bit_identical_under_decay_and_momentum(head):
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    model = nn.Sequential(
        normed, nn.BatchNorm1d(8), nn.BatchNorm1d(8, affine=False), nn.Linear(8, 3)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
    phases = [tw.Phase("all", epochs=1), tw.Phase("head", epochs=2, trainable=head(model))]
    steered = tw.Trainer(model, optimizer, nn.CrossEntropyLoss())
    run = steered.start(loader(), blobs(), phases=phases, paused=True)
    run.advance(epochs=1)
    body, top = weights(model[:3]), weights(model[3])
    run.resume(), run.wait()
    assert_same_weights(model[:3], body)
    assert model[2].num_batches_tracked == 7 and not torch.equal(model[3].bias, top["bias"])


def test_a_module_that_the_user_put_in_eval_mode_stays_so():
    steered = trainer()
    steered.model[1].eval()
    steered.fit(loader(), blobs(), phases=[tw.Phase(name, epochs=1) for name in "ab"])
    assert steered.model[1].num_batches_tracked == 0 and steered.model[3].training


def test_a_model_that_is_in_eval_mode_as_a_whole_trains_in_training_mode():
    expected, _ = plain_loop(loader(), 1)
    steered = trainer()
    steered.model.eval()
    assert_same_weights(steered.fit(loader(), epochs=1).model, expected)


def test_without_trainable_a_phase_trains_what_was_trainable_at_the_start():
    steered = trainer()
    first = steered.model[0].requires_grad_(False)
    phases = [tw.Phase("thaw", epochs=1, trainable=steered.model), tw.Phase("usual", epochs=1)]
    run = steered.start(loader(), phases=phases, paused=True)
    assert first.weight.requires_grad
    run.advance(epochs=1)
    assert not first.weight.requires_grad and steered.model[4].weight.requires_grad


def test_a_length_in_steps_cycles_the_data():
    expected, _ = plain_loop((batches() * 3)[:15], 1)
    run = trainer().fit(batches(), phases=[tw.Phase("a", steps=15)])
    assert_same_weights(run.model, expected)
    assert [row["steps"] for row in run.history.epochs] == [6, 6, 3]


def test_epochs_and_steps_that_agree_are_taken():
    run = trainer(accumulate=4).fit(batches(), phases=[tw.Phase("a", epochs=3, steps=6)])
    assert (run.progress.epoch, run.progress.step) == (3, 6)


def test_a_phases_own_data_serves_that_phase_alone():
    easy = batches()[-2:]
    expected, _ = plain_loop(easy + batches(), 1)
    phases = [tw.Phase("easy", epochs=1, data=easy), tw.Phase("all", epochs=1)]
    assert_same_weights(trainer().fit(batches(), phases=phases).model, expected)


def test_on_begin_is_called_once_however_the_phase_is_reached():
    seen = []

    def phase(name, **options):
        def on_begin(context):
            assert (context.model, context.optimizer) == (steered.model, steered.optimizer)
            seen.append((context.phase.name, context.phase_index))

        return tw.Phase(name, on_begin=on_begin, **options)

    steered, flat = trainer(), tw.Plateau("train/loss", 1, 99)
    phases = [phase("a"), phase("b", epochs=1), phase("c", until=flat), phase("d", steps=1)]
    run = steered.start(batches(), phases=phases, paused=True)
    run.advance(2), run.next_phase(), run.resume(), run.wait()
    run.add_epochs(1), run.wait(), run.add_phase(phase("e", steps=1)), run.wait()
    assert seen == list(zip("abcde", range(5), strict=True))


def recorder(calls):
    names = [name for name in vars(tw.Callback) if name.startswith("on_")]
    return hooks(**{name: lambda context, n=name[3:]: calls.append(n) for name in names})


def test_hooks_come_in_order_and_can_be_added_later():
    calls, steered = [], trainer(accumulate=2)
    steered.add_callback(recorder(calls))
    steered.fit(batches(48), blobs(), phases=[tw.Phase(name, epochs=1) for name in "ab"])
    batch = ["batch_begin", "batch_end"]
    steps = [*batch, *batch, "step_end", *batch, "step_end"]
    epoch = ["epoch_begin", *steps, "validation_end", "epoch_end"]
    assert calls == ["run_begin", *["phase_begin", *epoch, "phase_end"] * 2, "run_end"]


def test_a_callback_reads_the_metrics_and_its_stop_ends_the_whole_run():
    losses, rows, calls = [], [], []
    watch = hooks(
        on_batch_end=lambda context: losses.append(context.metrics["train/loss"]),
        on_epoch_end=lambda context: (rows.append(context.metrics), context.run.stop()),
    )
    phases = [tw.Phase(name, epochs=1) for name in "ab"]
    run = trainer(callbacks=[watch, recorder(calls)]).fit(loader(), blobs(), phases=phases)
    assert losses == run.history["train/loss"].values.tolist()
    assert rows == [{k: v for k, v in run.history.epochs[0].items() if "/" in k}]
    assert (run.state, run.events[0]["source"]) == ("stopped", "callback")
    assert calls[-3:] == ["epoch_end", "phase_end", "run_end"]


def test_a_callback_sees_the_present_rate_and_may_set_it_at_each_step():
    def halve(context):
        context.run.set_lr(context.run.lr / 2)

    phase = tw.Phase("a", steps=3, lr=1.0, warmup=3)
    run = trainer(callbacks=[hooks(on_batch_begin=halve)]).fit(batches(), phases=[phase])
    assert rates(run) == pytest.approx([1 / 6, 1 / 6, 1 / 8])
    with pytest.raises(tw.CommandError, match="nothing to undo"):
        run.undo()


def test_a_callback_lengthens_the_plan_from_the_last_phases_end():
    def grow(context):
        if context.progress.epoch == 1:
            context.run.add_epochs(1)
        elif context.progress.epoch == 2:
            context.run.add_phase(tw.Phase("more", epochs=1))

    run = trainer(callbacks=[hooks(on_phase_end=grow)]).fit(batches(), epochs=1)
    assert [row["phase"] for row in run.history.epochs] == ["train", "train", "more"]


@pytest.mark.parametrize("hook", ["on_phase_end", "on_run_end"])
def test_a_callback_cannot_lengthen_a_run_that_is_ending(hook):
    grow = hooks(**{hook: lambda context: context.run.add_epochs(1)})
    with pytest.warns(RuntimeWarning, match="is ending"):
        run = trainer(callbacks=[grow]).fit(batches(), epochs=1, replay=[tw.at(2).stop()])
    assert (run.state, kinds(run)) == ("stopped", ["stop"])


def test_a_mistyped_hook_is_refused_and_other_bases_still_work():
    with pytest.raises(TypeError, match="on_epoch_start is not a hook"):
        hooks(on_epoch_start=print)

    class Typed(tw.Callback, Generic[TypeVar("T")]):
        pass

    assert isinstance(Typed[int](), tw.Callback)


def test_on_begin_may_add_a_parameter_group():
    def thaw(context):
        context.optimizer.add_param_group({"params": context.model[0].parameters(), "lr": 1e-4})

    steered = trainer(lambda model: adam(model[1:]))
    phases = [tw.Phase("a", epochs=1), tw.Phase("b", epochs=1, scheduler="cosine", on_begin=thaw)]
    run = steered.fit(loader(), phases=phases)
    first = weights(run.model)
    assert not torch.equal(first["0.weight"], network()[0].weight)
    run.rewind(3), run.resume()
    assert_same_weights(run.wait().model, first)
