"""Undo, rewind and replay, each to the same weights bit for bit."""

import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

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
    snapshots_of,
    trainer,
    weights,
)
from trainwidget.core.run import record_of


def paused(steered=None, **options):
    options = options if "phases" in options else {"epochs": 3, **options}
    return (steered or trainer()).start(loader(), blobs(40), paused=True, **options)


def test_undo_skips_pauses_and_steps_and_goes_back_one_change_at_a_time():
    run, seen = paused(), []
    for steps, lr in [(3, 1e-3), (6, 1e-4)]:
        run.advance(steps)
        seen.append((run.progress, run.lr, weights(run.model)))
        run.set_lr(lr)
    run.advance(2), run.pause()
    for progress, lr, before in reversed(seen):
        run.undo()
        assert (run.state, run.progress, run.lr) == ("paused", progress, lr)
        assert_same_weights(run.model, before)
    with pytest.raises(tw.CommandError, match="nothing to undo"):
        run.undo()


def test_a_rewind_reaches_every_step_exactly_and_twice_over():
    steered = trainer()
    head = tw.Phase("head", epochs=1, trainable="4", scheduler="one_cycle")
    run = paused(steered, phases=[head, tw.Phase("all", steps=9, lr=1e-3)])
    seen = []
    while run.state == "paused":
        seen.append((run.progress, run.lr, run.best, weights(run.model)))
        run.advance()
    last = weights(run.model)
    for step in [*range(15, -1, -1), 9, 9, 0]:
        run.rewind(step)
        assert (run.progress, run.lr, run.best) == seen[step][:3]
        assert len(run.history.get("lr", ())) == step
        assert_same_weights(run.model, seen[step][3])
        run.resume()
        assert_same_weights(run.wait().model, last)


def test_the_abandoned_branch_is_kept_and_the_new_one_sees_the_same_batches():
    run = paused()
    run.advance(12)
    old = run.history["train/loss"].values.tolist()
    run.rewind(5), run.set_lr(1e-4), run.advance(2)
    (ghost,), new = run.branches, run.history["train/loss"].values.tolist()
    assert (ghost.step, ghost.history["train/loss"].values.tolist()) == (5, old[4:])
    assert new[:6] == old[:6] and new[6] != old[6]


def test_undo_takes_back_changes_to_the_plan_also_on_an_ended_run():
    run = paused(phases=[tw.Phase("a", epochs=2), tw.Phase("b", epochs=1)])
    run.advance(3), run.next_phase(), run.resume(), run.wait()
    run.add_phase(tw.Phase("c", epochs=1)), run.wait(), run.undo()
    assert (run.state, run.progress.step, len(run.plan)) == ("finished", 10, 2)
    run.undo()
    assert (run.state, run.progress.phase, run.history.epochs) == ("paused", "a", [])
    run.resume()
    assert_same_weights(run.wait().model, plain_loop(loader(), 3)[0])


def test_a_failed_run_can_be_rewound_and_go_on():
    faults = [ZeroDivisionError()]

    def fail_once(module, inputs, output):
        if steered.run.progress.step == 9 and faults:
            raise faults.pop()

    expected, _ = plain_loop(loader(), 3)
    steered = trainer()
    steered.model[4].register_forward_hook(fail_once)
    with pytest.raises(ZeroDivisionError):
        steered.fit(loader(), epochs=3)
    steered.run.rewind(9), steered.run.resume()
    assert_same_weights(steered.run.wait().model, expected)
    assert steered.run.error is None


class Counter(tw.Callback):
    def __init__(self):
        self.batches = []

    def on_batch_end(self, context):
        self.batches.append(context.progress.step)
        if len(self.batches) == 10:
            context.run.set_lr(context.run.lr / 2)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def test_a_callbacks_state_goes_back_and_its_commands_are_not_applied_twice():
    counter = Counter()
    run = trainer(callbacks=[counter]).fit(loader(), epochs=3)
    for step in (12, 10, 4):
        run.rewind(step), run.resume(), run.wait()
        assert counter.batches == list(range(1, 22))
        assert rates(run) == [1e-2] * 10 + [5e-3] * 11
        assert kinds(run).count("set_lr") == 1
    again = trainer(callbacks=[Counter()]).fit(loader(), epochs=3, replay=run.events)
    assert_same_weights(again.model, run.model)


def test_tied_weights_stay_tied_in_a_compiled_model():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    plain[1].weight = plain[0].weight
    model = torch.compile(plain, backend="eager")
    steered = tw.Trainer(model, adam(model), nn.CrossEntropyLoss())
    phases = [tw.Phase("top", epochs=1, trainable=plain[1]), tw.Phase("all", epochs=1)]
    run = steered.fit(batches(), phases=phases)
    last = weights(plain)
    run.rewind(2), run.resume(), run.wait()
    assert_same_weights(plain, last)
    assert plain[1].weight is plain[0].weight


def test_random_data_of_unknown_length_is_the_same_after_a_rewind():
    class Noisy:
        def __iter__(self):
            return ((x + torch.randn_like(x), y) for x, y in batches())

    expected, _ = plain_loop(Noisy(), 1)
    run = trainer().start(Noisy(), epochs=1, paused=True)
    run.advance(3), run.set_lr(1e-3), run.advance(), run.undo(), run.stop(), run.add_epochs(1)
    assert_same_weights(run.wait().model, expected)


class Private(Dataset):
    def __init__(self):
        self.reads = 0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.reads += 1
        return torch.arange(8.0).add(self.reads).sin(), index % 3


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: DataLoader(data, 8)])
def test_a_rewind_that_cannot_be_exact_says_so(wrap):
    run = trainer().start(wrap(Private()), epochs=1, batch_size=8, paused=True)
    run.advance(3)
    with pytest.warns(RuntimeWarning, match="not exact"):
        run.rewind(2)


def test_snapshots_keep_to_their_budget_and_still_reach_the_start():
    expected, _ = plain_loop(loader(), 3)
    run = paused(snapshots=tw.Snapshots(every=tw.Every(steps=1), megabytes=0.1))
    for _ in range(20):
        run.advance(), run.set_lr(1e-2)
    kept = snapshots_of(run)
    assert 1 < len(kept) < 10 and sum(each.size for each in kept) <= 0.1 * 2**20
    run.rewind(1), run.resume()
    assert_same_weights(run.wait().model, expected)


def test_a_model_too_big_for_the_budget_trains_and_says_why_it_cannot_go_back():
    run = trainer().fit(loader(), epochs=1, snapshots=tw.Snapshots(megabytes=0.001))
    assert (run.state, record_of(run).earliest) == ("finished", None)
    with pytest.raises(tw.CommandError, match="budget"):
        run.rewind(0)


def test_automatic_snapshots_are_skipped_when_they_cost_too_much(monkeypatch):
    hours = iter(range(0, 10**9, 3600))
    monkeypatch.setattr("trainwidget.features.undo.snapshots.perf_counter", lambda: next(hours))
    run = trainer().fit(loader(), epochs=3, snapshots=tw.Snapshots(every=tw.Every(steps=2)))
    assert [each.step for each in snapshots_of(run)] == [0, 2]


@pytest.mark.parametrize(
    ("every", "steps"), [(None, [0, 7]), (tw.Every(steps=7), [0, 7, 14])], ids=["default", "every"]
)
def test_snapshots_that_cost_nothing_stay_apart_unless_asked_for(monkeypatch, every, steps):
    monkeypatch.setattr("trainwidget.features.undo.snapshots.perf_counter", lambda: 0.0)
    monkeypatch.setattr("trainwidget.features.undo.snapshots._SECONDS_APART", 3600)
    run = trainer().fit(loader(), epochs=3, snapshots=tw.Snapshots(every=every))
    assert [each.step for each in snapshots_of(run)] == steps


NAME = '=<b>"$it\'s" \\ 学习\n'


def steered_by_hand():
    run = paused(phases=[tw.Phase("a", scheduler=None), tw.Phase("b", epochs=2)])
    run.advance(3), run.set_lr(0.1 / 3), run.advance(2), run.set_lr(0.5), run.advance(2)
    run.undo(), run.advance(4), run.next_phase(), run.add_epochs(1)
    more = tw.Phase(NAME, steps=9, lr=[1e-3], trainable=run.model[4], until=tw.Plateau(patience=9))
    run.add_phase(more), run.advance(25), run.stop()
    return run


def test_the_journal_and_its_code_both_repeat_a_run_without_its_undone_branch():
    run, phases = steered_by_hand(), [tw.Phase("a"), tw.Phase("b", epochs=2)]
    code = run.as_code()
    assert code.splitlines()[:4] == [
        "replay=[",
        f"    tw.at(3).set_lr({0.1 / 3}),",
        "    tw.at(9).next_phase(),",
        "    tw.at(9).add_epochs(1),",
    ]
    for options in ({"replay": json.loads(json.dumps(run.events))}, eval(f"dict({code})")):
        again = trainer().fit(loader(), blobs(40), phases=phases, **options)
        assert_same_weights(again.model, run.model)
        assert (again.state, again.progress, again.as_code()) == ("stopped", run.progress, code)
    assert run.progress.phase == NAME


def test_a_plateau_is_not_applied_twice_in_a_replay():
    phases = [tw.Phase("a", until=tw.Plateau(patience=1, min_delta=99)), tw.Phase("b", epochs=1)]
    run = trainer().fit(loader(), blobs(), phases=phases)
    again = trainer().fit(loader(), blobs(), phases=phases, replay=run.events)
    assert (again.progress.step, again.events, run.as_code()) == (21, run.events, "replay=[]")


def test_a_phase_that_holds_code_is_undone_and_asked_for_in_a_replay():
    run = paused(epochs=1)
    run.add_phase(tw.Phase("b", epochs=1, data=batches(), on_begin=lambda context: None))
    run.resume(), run.wait(), run.rewind(9), run.resume()
    assert run.wait().progress.step == 13
    assert "on_begin=..., data=..." in run.as_code()
    with pytest.raises(ValueError, match="journal cannot hold"):
        trainer().fit(loader(), epochs=1, replay=run.events)


def test_a_replayed_change_can_be_undone_and_a_rewind_replays_it_again():
    run = trainer().fit(loader(), epochs=1, replay=[tw.at(4).set_lr(1e-3)])
    run.rewind(2), run.resume()
    assert rates(run.wait())[4] == 1e-3
    run.undo(), run.resume()
    assert_same_weights(run.wait().model, plain_loop(loader(), 1)[0])


def test_a_replay_that_outlasts_its_run_says_so():
    with pytest.warns(RuntimeWarning, match="step 7.*set_lr at step 70"):
        trainer().fit(loader(), epochs=1, replay=[tw.at(70).set_lr(1e-3)])


def test_a_reset_brings_back_the_first_weights_after_the_best_were_restored():
    run = trainer().fit(loader(), blobs(), epochs=2, restore_best=True, monitor_mode="max")
    best = weights(run.model)
    run.rewind(0)
    assert (run.best, len(run.history)) == (None, 0)
    assert_same_weights(run.model, network())
    run.resume()
    assert_same_weights(run.wait().model, best)


def test_what_a_callback_sends_after_a_rewind_applies_where_the_rewind_ends():
    def go_back_once(context):
        if context.progress.step == 5 and not context.run.branches:
            context.run.rewind(3), context.run.set_lr(1e-3), context.run.resume()

    run = trainer(callbacks=[hooks(on_batch_end=go_back_once)]).fit(loader(), epochs=1)
    assert rates(run) == [1e-2] * 3 + [1e-3] * 4


def test_a_stop_ends_a_rewind_that_is_retraining():
    def stop_the_second_time(context):
        if context.run.branches and context.progress.step == 2:
            context.run.stop()

    run = paused(trainer(callbacks=[hooks(on_batch_end=stop_the_second_time)]))
    run.advance(6), run.rewind(5)
    assert (run.state, run.progress.step, len(run.history["lr"])) == ("stopped", 2, 2)
