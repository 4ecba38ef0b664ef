"""Seeded random commands. However a run was steered, its journal repeats it bit for bit."""

import json
import os
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import trainwidget as tw
from tests.support import assert_same_weights, batches, blobs, loader, network, wait_until
from trainwidget.core.commands import command
from trainwidget.core.run import record_of, send

# TRAINWIDGET_SEEDS=500 searches further.
SEEDS = range(int(os.environ.get("TRAINWIDGET_SEEDS", 12)))


@pytest.fixture(autouse=True)
def expected_warnings(attended):
    warnings.filterwarnings("ignore", "The schedule (has ended|counts steps)")


class Decay(tw.Callback):
    """Changes the rate now and then, from a state of its own."""

    def __init__(self):
        self.count = 0

    def on_batch_end(self, context):
        self.count += 1
        if self.count % 5 == 0:
            context.run.set_lr(context.run.lr * 0.9)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Unsized:
    def __iter__(self):
        return ((x + torch.randn(8), y) for x, y in batches(48, 12))


def start(seed, **options):
    """The same job for the same seed, on a new model."""
    pick = random.Random(seed).choice
    poisoned = batches(64)
    poisoned[2][0][0, 0] = float("nan")
    data = pick(
        [blobs(56), loader(56), loader(56, generator=torch.Generator()), Unsized(), poisoned]
    )
    stepwise = tw.Schedule(lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1, 0.8), "epoch")
    schedules = [None, "cosine", "one_cycle", stepwise]
    lengths = [{"steps": 7}, {"steps": 8} if isinstance(data, Unsized) else {"epochs": 2}]
    phases = [
        tw.Phase("a", **pick(lengths), scheduler=pick(schedules), trainable=pick([None, "4"])),
        tw.Phase("b", epochs=3, until=pick([None, tw.Plateau(patience=1, min_delta=0.05)])),
        tw.Phase("c", **pick(lengths), lr=3e-3, scheduler=pick(schedules), warmup=pick([None, 2])),
    ]
    model = network()
    steered = tw.Trainer(
        model,
        torch.optim.Adam(model.parameters(), 1e-2, fused=True),
        nn.CrossEntropyLoss(),
        accumulate=pick([1, 1, 2]),
        callbacks=pick([[], [Decay()]]),
    )
    return steered.start(
        data,
        batches(32),
        phases=phases,
        batch_size=16,
        validate_every=pick([tw.Every(epochs=1), tw.Every(steps=3)]),
        restore_best=pick([False, True]),
        snapshots=tw.Snapshots(every=tw.Every(steps=pick([2, 200]))),
        knobs=["dropout", "weight_decay"],
        **options,
    )


def any_move(run, chance):
    pick, name = chance.choice, f"added {chance.random()}"
    return pick(
        [
            ("advance", chance.randint(1, 5)),
            ("advance", chance.randint(1, 5)),
            ("advance", chance.randint(1, 9)),
            ("advance", 1),
            ("set_lr", chance.uniform(1e-4, 1e-2)),
            ("set_lr", chance.uniform(1e-4, 1e-3)),
            ("set_knob", pick(["dropout", "weight_decay"]), pick([0.0, 0.05, 0.1])),
            ("next_phase",),
            ("add_epochs", 1),
            ("add_phase", tw.Phase(name, steps=3, scheduler=pick([None, "cosine"]))),
            ("undo",),
            ("rewind", chance.randint(max(run.progress.step - 6, 0), run.progress.step)),
            pick([("stop",), ("pause",), ("evaluate", blobs(8)), ("rewind", 0)]),
        ]
    )


def come_to_rest(run):
    wait_until(lambda: run.state != "running")


def finish(run):
    come_to_rest(run)
    while run.state == "paused":  # at a non-finite batch
        run.resume(), come_to_rest(run)
    return run.wait()


def assert_possible(run):
    step, rows = run.progress.step, run.history.epochs
    assert list(run.history["lr"].steps if step else []) == list(range(1, step + 1))
    assert [row["epoch"] for row in rows] == list(range(1, run.progress.epoch + 1))
    assert sum(row["steps"] for row in rows) <= step
    steps = [event["step"] for event in run.events]
    assert steps == sorted(steps) and all(each <= step for each in steps)


def assert_repeats(seed, run):
    assert_possible(run)
    again = start(seed, replay=json.loads(json.dumps(run.events))).wait(60)
    assert (again.state, again.progress, again.best) == (run.state, run.progress, run.best)
    assert_same_weights(again.model, run.model)
    for name, series in run.history.items():
        assert again.history[name].values.tolist() == series.values.tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_any_steering_with_rewinds_and_resumes_equals_its_replay(seed, tmp_path):
    chance = random.Random(-seed)
    kept = {"folder": tmp_path / "run", "if_exists": "resume"} if seed % 2 else {}
    kept["rescue"] = rescue = seed % 3 == 0
    run = start(seed, paused=True, **kept)
    for _ in range(25):
        kind, *arguments = any_move(run, chance)
        if "folder" in kept and chance.random() < 0.15:
            print("reopen at", run.progress.step)
            run.stop()
            run = start(seed, paused=True, **kept)
        if rescue and kind == "set_lr" and chance.random() < 0.5:
            arguments = [30.0]
        print(kind, arguments, "at", run.progress.step, run.state)
        with suppress(tw.CommandError, ValueError):
            getattr(run, kind)(*arguments)
        come_to_rest(run)
        assert run.state != "failed", run.error
        assert_possible(run)
    assert_repeats(seed, finish(run))


@pytest.mark.filterwarnings("ignore:restore_best left the last")  # they may end it at step 0
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_commands_from_several_threads_are_all_answered_and_can_be_replayed(seed):
    run = start(seed, paused=True)

    def steer(thread):
        chance, typed = random.Random(seed * 10 + thread), []
        for _ in range(12):
            kind, *arguments = chance.choice([any_move(run, chance)] * 4 + [("resume",)])
            with suppress(tw.CommandError, ValueError):
                if thread == 0 and kind == "set_lr":  # as a control sends it
                    send(run, command(kind, "control", lr=arguments[0])).result(60)
                else:
                    getattr(run, kind)(*arguments)
                typed += arguments if kind == "set_lr" else []
        return typed

    pool = ThreadPoolExecutor(3)
    typed = [rate for rates in pool.map(steer, range(3), timeout=60) for rate in rates]
    pool.shutdown()
    finish(run)
    events = run.events + [event for branch in run.branches for event in branch.events]
    assert set(typed) <= {event["lr"] for event in events if event["kind"] == "set_lr"}
    assert not record_of(run).activity
    assert_repeats(seed, run)
