"""Schedules equal torch's own, and a rate set by hand composes with each of them."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import trainwidget as tw
from tests.support import (
    adam,
    assert_same_weights,
    batches,
    hooks,
    loader,
    network,
    plain_loop,
    rates,
    trainer,
)
from trainwidget.core.run import record_of


def cosine(optimizer, total=21):
    return torchs.CosineAnnealingLR(optimizer, total)


def one_cycle(optimizer, total=21):
    return torchs.OneCycleLR(optimizer, 1e-2, total_steps=total)


def halving(optimizer, total=None):
    return torchs.StepLR(optimizer, 1, 0.5)


def cyclic(optimizer, total=None):
    return torchs.CyclicLR(optimizer, 1e-3, 1e-2, 4)


def ramp(optimizer, total=None):
    return torchs.LambdaLR(optimizer, lambda step: min(step / 5, 1))


def sequence(optimizer, total=None):
    parts = [torchs.LinearLR(optimizer, 0.1, total_iters=5), cosine(optimizer, 16)]
    return torchs.SequentialLR(optimizer, parts, [5])


def table(optimizer):
    optimizer.param_groups[0]["lr"] = 1.0
    return torchs.LambdaLR(optimizer, [0.03, 0.02, 0.001].__getitem__)


# What the trainer is given, the plain loop's scheduler, and the steps between its ticks.
SCHEDULES = {
    "cosine": (lambda optimizer: "cosine", cosine, 1),
    "one_cycle": (lambda optimizer: "one_cycle", one_cycle, 1),
    "made": (lambda optimizer: tw.Schedule(cosine), cosine, 1),
    "made for epochs": (lambda o: tw.Schedule(cosine, every="epoch"), lambda o: cosine(o, 3), 7),
    "made in sequence": (lambda optimizer: tw.Schedule(sequence), sequence, 1),
    "by_epoch": (lambda o: tw.Schedule.by_epoch(lambda e: [0.03, 0.02, 0.001][e]), table, 7),
    "ready OneCycleLR": (one_cycle, one_cycle, 1),
    "ready CyclicLR": (cyclic, cyclic, 1),
    "ready StepLR": (halving, halving, 7),
    "ready LambdaLR": (lambda optimizer: tw.Schedule(ramp(optimizer), every="step"), ramp, 1),
}


def reference(make, every):
    made, used = [], []

    def tick(step, optimizer):
        if not made:
            made.append(make(optimizer))
        elif step % every == 0:
            made[0].step()
        used.append(optimizer.param_groups[0]["lr"])

    return plain_loop(loader(), 3, before_step=tick)[0], used


def paused(scheduler, **options):
    steered = trainer()
    scheduler = scheduler if isinstance(scheduler, str | None) else scheduler(steered.optimizer)
    return steered.start(loader(), scheduler=scheduler, paused=True, **{"epochs": 3, **options})


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_equals_the_plain_loops_also_after_a_rewind(name):
    given, *plain = SCHEDULES[name]
    expected, used = reference(*plain)
    run = paused(given)
    run.advance(10), run.set_lr(1e-4), run.advance(6), run.rewind(3), run.resume()
    assert_same_weights(run.wait().model, expected)
    assert rates(run) == used


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_typed_rate_is_exact_and_the_schedule_goes_on_from_it(name):
    given, *plain = SCHEDULES[name]
    _, used = reference(*plain)
    run = paused(given)
    run.advance(3), run.set_lr(7e-4), run.advance(6), run.set_lr(3e-3)
    assert run.lr == 3e-3
    projected = dict(record_of(run).lr_ahead)
    run.resume()
    first, second = ([r * (each / used[n]) for each in used] for n, r in [(3, 7e-4), (9, 3e-3)])
    assert rates(run.wait()) == used[:3] + first[3:9] + second[9:]
    assert projected or name == "made in sequence"
    assert projected == pytest.approx({step: second[step - 1] for step in projected})


def test_a_rate_typed_where_the_schedule_is_zero_is_held_until_the_schedule_passes_it():
    run = paused(SCHEDULES["ready LambdaLR"][0])
    run.set_lr(2e-3), run.resume(), run.wait()
    (plain := paused(SCHEDULES["ready LambdaLR"][0])).resume()
    planned = rates(plain.wait())
    assert rates(run.wait()) == [max(each, 2e-3) for each in planned]


def test_a_scheduler_that_may_count_either_asks_for_every():
    with pytest.raises(ValueError, match='every="step"'):
        paused(ramp)


def test_a_ready_scheduler_serves_one_phase_on_its_own_optimizer():
    steered = trainer()
    phases = [tw.Phase("a", epochs=1, scheduler=halving(steered.optimizer)), tw.Phase("b")]
    with pytest.raises(ValueError, match="single phase"):
        steered.start(loader(), phases=phases)
    with pytest.raises(ValueError, match="another optimizer"):
        steered.start(loader(), epochs=1, scheduler=halving(adam(network())))


def test_a_second_fit_starts_a_ready_scheduler_afresh():
    steered = trainer()
    scheduler = one_cycle(steered.optimizer)
    first, second = (steered.fit(loader(), epochs=3, scheduler=scheduler) for _ in range(2))
    assert rates(first) == rates(second)


def test_reduce_on_plateau_follows_the_monitored_metric_and_the_hand():
    steered = trainer(valid_forward=lambda model, batch: torch.tensor(1.0))
    scheduler = torchs.ReduceLROnPlateau(steered.optimizer, factor=0.5, patience=0)
    options = {"epochs": 5, "scheduler": scheduler, "replay": [tw.at(3).set_lr(0.1)]}
    assert rates(steered.fit(batches(16), batches(16), **options)) == [0.01, 0.01, 0.005, 0.1, 0.05]
    with pytest.raises(ValueError, match="mode='min'"):
        steered.fit(batches(16), batches(16), monitor="valid/accuracy", **options)


@pytest.mark.parametrize("warmup", [4, 0.2])
def test_warmup_rises_in_a_line_and_cosine_takes_the_rest(warmup):
    rise = [0.0025, 0.005, 0.0075, 0.01]
    fall = [0.005 * (1 + math.cos(math.pi * step / 17)) for step in range(17)]
    for scheduler, rest in [(None, [0.01] * 17), ("cosine", fall)]:
        run = trainer().fit(loader(), epochs=3, scheduler=scheduler, warmup=warmup)
        assert rates(run) == pytest.approx(rise + rest)
    cycle = rates(trainer().fit(loader(), epochs=3, scheduler="one_cycle", warmup=warmup))
    assert cycle.index(max(cycle)) == 3


def test_warmup_composes_with_an_epoch_schedule_and_a_typed_rate():
    run = paused(halving, warmup=4)
    run.advance(1), run.set_lr(0.01), run.resume()
    assert rates(run.wait())[:8] == pytest.approx([0.0025, *[0.01] * 6, 0.005])


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
@pytest.mark.parametrize("warmup", [None, 1])
@pytest.mark.parametrize("name", ["one_cycle", "cosine"])
def test_a_named_schedule_fits_the_shortest_phases(name, warmup, steps):
    phase = tw.Phase("a", steps=steps, scheduler=name, warmup=warmup)
    run = trainer().fit(loader(), phases=[phase])
    assert [0 < rate <= 1e-2 for rate in rates(run)] == [True] * steps


@pytest.mark.parametrize("at", [5, 14])
@pytest.mark.parametrize("name", ["one_cycle", "cosine"])
def test_add_epochs_stretches_a_named_schedule(name, at):
    _, used = reference(*SCHEDULES[name][1:])
    run = trainer().fit(loader(), epochs=2, scheduler=name, replay=[tw.at(at).add_epochs(1)])
    assert rates(run)[at:] == pytest.approx(used[at:])


def test_a_rate_typed_near_a_schedules_end_does_not_soar_when_it_is_stretched():
    run = trainer().fit(loader(), epochs=3, scheduler="one_cycle", replay=[tw.at(20).set_lr(1e-3)])
    run.add_epochs(3)
    assert max(rates(run.wait())[21:]) == 1e-3


def test_another_schedule_holds_its_last_rate_and_warns_near_zero():
    run = paused(one_cycle)
    with pytest.warns(RuntimeWarning, match="near zero"):
        run.add_epochs(1), run.advance(23)
    run.set_lr(1e-3), run.resume()
    assert rates(run.wait())[20:] == [rates(run)[20]] * 3 + [1e-3] * 5


def two_groups(model):
    groups = [{"params": model[:4].parameters(), "lr": 1e-3}, {"params": model[4].parameters()}]
    return torch.optim.SGD(groups, 1e-2, momentum=0.5)


def test_one_number_keeps_the_groups_ratios_and_a_list_sets_each():
    steered = trainer(two_groups)

    def present():
        return [group["lr"] for group in steered.optimizer.param_groups]

    phases = [tw.Phase("a", lr=0.1), tw.Phase("b", lr=[0.4, 0.2]), tw.Phase("c", lr=0.1)]
    run = steered.start(loader(), phases=phases, paused=True)
    for send, expected in [
        (run.advance, [0.01, 0.1]),
        (lambda: run.set_lr(0), [0, 0]),
        (lambda: run.set_lr(0.5), [0.05, 0.5]),
        (lambda: run.set_lr([0.3, 0.2]), [0.3, 0.2]),
        (run.next_phase, [0.4, 0.2]),
        (run.next_phase, [0.1, 0.05]),
    ]:
        send()
        assert present() == pytest.approx(expected)
        assert run.lr == max(expected)


def test_a_phase_leaves_no_rate_or_momentum_behind_for_the_next():
    seen = []
    watch = hooks(on_batch_begin=lambda c: seen.append(dict(c.optimizer.param_groups[1])))
    steered = trainer(two_groups, callbacks=[watch])
    halving(steered.optimizer)  # leaves a stale initial_lr
    phases = [
        tw.Phase("a", steps=5, lr=0.1, scheduler="one_cycle"),
        tw.Phase("inherits", steps=2, scheduler="cosine"),
        tw.Phase("typed", steps=2, lr=0.03, scheduler="cosine"),
        tw.Phase("inherits that", steps=1),
        tw.Phase("table", steps=1, scheduler=tw.Schedule.by_epoch(lambda epoch: 0.007)),
        tw.Phase("inherits its first", steps=1),
    ]
    run = steered.fit(loader(), phases=phases, replay=[tw.at(7).set_lr(0.02)])
    expected = [0.1, 0.05, 0.02, 0.01, 0.02, 0.007, 0.007]
    assert [group["lr"] for group in seen[5:]] == pytest.approx(expected)
    assert {group["momentum"] for group in seen[5:]} == {0.5}
    assert [phase.lr for phase in run.plan] == [0.1, 0.1, 0.03, 0.02, 0.007, 0.007]


@pytest.mark.parametrize("scheduler", ["one_cycle", "cosine"])
def test_a_new_parameter_group_does_not_break_a_live_schedule(scheduler):
    def add_group(context):
        if context.progress.epoch == 1:
            context.optimizer.add_param_group({"params": context.model[0].parameters(), "lr": 1e-9})

    steered = trainer(lambda model: adam(model[1:]), callbacks=[hooks(on_epoch_end=add_group)])
    run = steered.fit(loader(), epochs=3, scheduler=scheduler)
    _, used = reference(*SCHEDULES[scheduler][1:])
    assert rates(run) == used
    run.rewind(10), run.rewind(2), run.resume()
    assert rates(run.wait()) == used
    assert len(steered.optimizer.param_groups) == 2


def test_a_rate_written_into_the_optimizer_counts_as_typed():
    _, used = reference(cosine, 1)
    steered = trainer()
    run = steered.start(loader(), epochs=3, scheduler="cosine", paused=True)
    run.advance(5)
    steered.optimizer.param_groups[0]["lr"] = used[5] / 2
    run.resume()
    assert rates(run.wait())[5:] == pytest.approx([rate / 2 for rate in used[5:]])
