"""A resumed run is compared with one that was never broken."""

import contextlib
import json
import random
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

import trainwidget as tw
from tests import support
from tests.fixtures import copies_are_dead  # noqa: F401
from tests.storage.compare import assert_same_record, curves
from tests.support import assert_same_weights, blobs, loader, trainer, wait_until
from trainwidget.core.run import record_of

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Augmented(Dataset):
    def __init__(self):
        self.X, self.y = blobs(60)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.X[i] + (torch.rand(()) + np.random.rand() + random.random()) / 3, self.y[i]


class Private(Augmented):
    def __init__(self, seed):
        super().__init__()
        self.noise = random.Random(seed)

    def __getitem__(self, i):
        return self.X[i] + self.noise.random(), self.y[i]


class Hidden(Private):
    def __init__(self, seed):
        super().__init__(seed)
        self.noise = SimpleNamespace(random=self.noise.random)


def scramble():
    torch.manual_seed(99)
    np.random.seed(99)
    random.seed(99)


def start(make, folder=None, **options):
    """``make()`` gives a trainer and the arguments of its run, as a new process would."""
    made, arguments = make()
    where = {"folder": folder, "if_exists": "resume"} if folder else {}
    return made.start(**{"show": False, "seed": 1, **arguments, **where, **options})


def copy_live(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.partial", "*.lock"))


def copy_at(make, step, tmp_path, **options):
    """The folder as a kill during a pause at that step would leave it."""
    run = start(make, tmp_path / "first", paused=True, **options)
    if step:
        run.advance(step)
    copy_live(tmp_path / "first", tmp_path / "copy")
    run.stop()
    scramble()
    return tmp_path / "copy"


def assert_resumes_exactly(make, step, tmp_path, **options):
    unbroken = start(make, **options).wait()
    resumed = start(make, copy_at(make, step, tmp_path, **options), **options | {"seed": 7}).wait()
    assert [e["step"] for e in resumed.events if e["kind"] == "reopen"] == [step]
    assert_same_weights(resumed.model, unbroken.model)
    assert curves(resumed.history) == curves(unbroken.history)
    assert resumed.best == unbroken.best
    return resumed


def simple(epochs=3, **options):
    return lambda: (trainer(), {"train": loader(), "valid": blobs(30), "epochs": epochs, **options})


@pytest.mark.parametrize("step", [0, 3, 7, 10, 20])
def test_a_resume_ends_where_a_plain_loop_does(tmp_path, step):
    model, losses = support.plain_loop(loader(), 3)
    run = start(simple(), copy_at(simple(), step, tmp_path, seed=None)).wait()
    assert_same_weights(run.model, model)
    assert run.history["train/loss"].values.tolist() == losses


def seeded():
    return torch.Generator().manual_seed(3)


DATA = {
    "tensors": lambda: blobs(60),
    "dataset": Augmented,
    "no workers": lambda: DataLoader(Augmented(), 16, shuffle=True),
    "two workers": lambda: DataLoader(Augmented(), 16, shuffle=True, num_workers=2),
    "loader's generator": lambda: DataLoader(Augmented(), 16, shuffle=True, generator=seeded()),
    "sampler's generator": lambda: DataLoader(
        Augmented(), 16, sampler=torch.utils.data.RandomSampler(range(60), generator=seeded())
    ),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", DATA)
def test_mid_epoch_batches_are_neither_repeated_nor_reshuffled(tmp_path, kind):
    def make():
        return trainer(), {"train": DATA[kind](), "epochs": 3, "batch_size": 16}

    assert_resumes_exactly(make, 6, tmp_path)


@pytest.mark.parametrize(("batched", "step"), [(True, 4), (True, 6), (True, 8), (False, 6)])
def test_a_datasets_own_generator_is_saved_and_one_out_of_reach_is_noticed(tmp_path, batched, step):
    def make():
        data = DataLoader(kind(1), 16) if batched else kind(1)
        return trainer(), {"train": data, "epochs": 3, "batch_size": 16}

    kind = Private
    assert_resumes_exactly(make, step, tmp_path / "found")
    kind = Hidden
    folder = copy_at(make, step, tmp_path)
    with pytest.warns(RuntimeWarning, match="not exact.*inside"):
        assert start(make, folder).wait().progress.step == 12


@pytest.mark.filterwarnings("ignore:.*fork")
def test_persistent_workers_go_on_with_their_random_states(tmp_path):
    def make():
        data = DataLoader(Augmented(), 16, num_workers=2, persistent_workers=True)
        return trainer(), {"train": data, "epochs": 3}

    assert_resumes_exactly(make, 6, tmp_path)


SCHEDULES = {
    "one_cycle": lambda optimizer: "one_cycle",
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 2]),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=1),
    "numpy": lambda optimizer: tw.Schedule(
        lambda opt, total: lr_scheduler.LambdaLR(opt, lambda t: np.cos(t / total))
    ),
    "by_epoch": lambda optimizer: tw.Schedule.by_epoch(lambda epoch: 0.01 / (1 + epoch)),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_a_schedule_goes_on(tmp_path, kind):
    def make():
        made, arguments = simple()()
        return made, arguments | {"scheduler": SCHEDULES[kind](made.optimizer)}

    assert_resumes_exactly(make, 10, tmp_path)


def two_phases(fine=2, *more):
    def make():
        made = trainer(accumulate=2, clip_norm=1.0, precision="fp16")
        phases = [
            tw.Phase("head", epochs=2, trainable=[made.model[4]]),
            tw.Phase("fine", epochs=fine, lr=3e-3, scheduler="cosine", trainable=["0", "4"]),
        ]
        return made, {"train": loader(), "valid": blobs(30), "phases": [*phases, *more]}

    return make


@pytest.mark.parametrize("step", [5, 8, 10])
def test_which_weights_train_survives(tmp_path, step):
    run = assert_resumes_exactly(two_phases(), step, tmp_path, restore_best=True)
    assert all(each.requires_grad for each in run.model.parameters())


def test_a_group_that_a_phase_added_comes_back(tmp_path):
    def make():
        model = support.network()
        optimizer = torch.optim.Adam(model[4].parameters(), 1e-2)

        def add(context):
            context.optimizer.add_param_group({"params": model[:4].parameters(), "lr": 1e-3})

        phases = [tw.Phase("a", epochs=1, trainable=["4"]), tw.Phase("b", epochs=2, on_begin=add)]
        return tw.Trainer(model, optimizer, nn.CrossEntropyLoss()), {
            "train": loader(),
            "phases": phases,
        }

    assert_resumes_exactly(make, 10, tmp_path)


def test_a_replay_goes_on_without_repeating_itself(tmp_path):
    more = tw.Phase("more", epochs=1, on_begin=lambda context: None)
    replay = [tw.at(2).add_phase(more), tw.at(5).set_lr(3e-3), tw.at(9).set_lr(1e-3)]
    run = assert_resumes_exactly(simple(2), 5, tmp_path, replay=replay)
    assert [e["step"] for e in run.events if e["source"] == "replay"] == [2, 5, 9]


def tied(compiled=False):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Linear(8, 8), nn.Linear(8, 3))
        model[2].weight = model[0].weight
        runs = torch.compile(model, backend="eager") if compiled else model
        made = tw.Trainer(runs, support.adam(runs), nn.CrossEntropyLoss())
        return made, {"train": blobs(96), "valid": blobs(32), "epochs": 3}

    return make


def test_tied_weights_stay_tied_and_a_compiled_models_file_fits_the_plain_one(tmp_path):
    unbroken = start(tied()).wait()
    resumed = start(tied(), copy_at(tied(compiled=True), 4, tmp_path)).wait()
    assert resumed.model[0].weight is resumed.model[2].weight
    assert_same_weights(resumed.model, unbroken.model)


def test_the_weights_load_without_this_package(tmp_path):
    last = start(simple(6), tmp_path / "last").wait()
    best = start(simple(6), tmp_path / "run", restore_best=True, monitor_mode="max").wait()
    assert best.best.epoch < 6
    code = (
        "import sys, torch\n"
        "files = ['run/latest.pt', 'run/best.pt']\n"
        "found = [torch.load(file, weights_only=True)['model'] for file in files]\n"
        "assert 'trainwidget' not in sys.modules\n"
        "torch.save(found, 'found.pt')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for weights, run in zip(torch.load(tmp_path / "found.pt"), (last, best), strict=True):
        assert_same_weights(weights, run.model)


class Counter(tw.Callback):
    def __init__(self, extra=None):
        self.batches, self.phase_ends, self.extra = 0, 0, extra

    def on_batch_end(self, context):
        self.batches += 1

    def on_phase_end(self, context):
        self.phase_ends += 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def with_callback(callback, epochs=3):
    return lambda: (trainer(callbacks=[callback]), {"train": loader(), "epochs": epochs})


def test_a_stopped_run_resumes_with_its_callbacks_state(tmp_path):
    first = start(with_callback(Counter()), tmp_path, paused=True)
    first.advance(10)
    first.stop()
    start(with_callback(counter := Counter()), tmp_path).wait()
    assert (counter.batches, counter.phase_ends) == (21, 1)


def test_state_that_needs_unpickling_is_named_and_left_out(tmp_path):
    with pytest.warns(RuntimeWarning, match=r"callback Counter.* is of type range"):
        folder = copy_at(with_callback(Counter(range(3))), 10, tmp_path)
    with pytest.warns(RuntimeWarning) as said:
        run = start(with_callback(Counter()), folder).wait()
    assert "not exact: the state of the callback Counter was not saved" in str(said[0].message)
    assert run.progress.step == 21


def test_a_changed_setting_is_named(tmp_path):
    folder = copy_at(simple(), 3, tmp_path)
    with pytest.warns(RuntimeWarning, match="not exact: clip_norm was None and is 1.0"):
        start(lambda: (trainer(clip_norm=1.0), simple()()[1]), folder).wait()


def test_a_pause_inside_validation_is_a_sound_checkpoint(tmp_path):
    inside, go_on = threading.Event(), threading.Event()

    class Slow:
        def __iter__(self):
            for batch in zip(*(column.split(10) for column in blobs(30)), strict=True):
                torch.rand(5)
                inside.set()
                go_on.wait(60)
                yield batch

    def make():
        return trainer(), {"train": loader(), "valid": Slow(), "epochs": 2}

    run = start(make, tmp_path / "first", paused=True)
    run.resume()
    assert inside.wait(60)
    paused = run._link.submit(tw.core.commands.command("pause", "code"))
    go_on.set()
    paused.result()
    assert (run.progress.step, run.progress.epoch) == (7, 0)
    copy_live(tmp_path / "first", tmp_path / "copy")
    run.resume()
    run.wait()
    scramble()
    resumed = start(make, tmp_path / "copy").wait()
    assert_same_weights(resumed.model, run.model)
    assert curves(resumed.history) == curves(run.history)


def test_a_steered_run_comes_back_whole_and_replays(tmp_path):
    make = simple(knobs=["weight_decay"])
    run = start(make, tmp_path, paused=True)
    run.advance(4)
    run.set_lr(0.1)
    run.advance(6)
    run.undo()
    run.set_lr(3e-3)
    run.set_knob("weight_decay", 0.01)
    run.add_epochs(1)
    run.advance(5)
    run.stop()
    assert_same_record(tw.open_run(tmp_path, show=False), run)
    scramble()
    resumed = start(make, tmp_path, paused=True)
    assert resumed.events[:-1] == run.events
    assert curves(resumed.branches[0].history) == curves(run.branches[0].history)
    assert record_of(resumed).earliest == 0
    for _ in range(2):  # the checkpoint's tensors must not be the ones that train
        resumed.advance(5)
        resumed.rewind(9)
    resumed.resume()
    assert resumed.wait().progress.step == 28
    replayed = start(make, replay=json.loads(json.dumps(resumed.events))).wait()
    assert_same_weights(resumed.model, replayed.model)


def test_the_cell_is_run_again_while_its_run_is_going(tmp_path):
    made, arguments = simple()()
    first = made.start(**arguments, folder=tmp_path, paused=True, show=False)
    first.advance(10)
    second = made.fit(**arguments | {"epochs": 5}, folder=tmp_path, if_exists="resume", show=False)
    assert (first.state, second.progress.epoch) == ("stopped", 5)
    assert_same_weights(second.model, support.plain_loop(loader(), 5)[0])


def test_a_finished_run_comes_back_finished_and_grows_only_when_asked(tmp_path):
    first = start(simple(2), tmp_path, seed=None).wait()
    assert_same_weights(start(simple(2), tmp_path).wait().model, first.model)
    for epochs in (4, 4, 2):
        run = start(simple(epochs), tmp_path).wait()
        assert_same_weights(run.model, support.plain_loop(loader(), 4)[0])
    assert_same_weights(start(simple(2), seed=None, replay=run.events).wait().model, run.model)


def test_a_later_phase_may_grow_and_more_may_follow(tmp_path):
    longer = two_phases(3, tw.Phase("last", epochs=1, lr=1e-4))
    run = start(longer, copy_at(two_phases(), 5, tmp_path)).wait()
    assert_same_weights(run.model, start(longer).wait().model)


def test_a_run_that_its_callback_stopped_stays_stopped(tmp_path):
    class Enough(tw.Callback):
        def on_epoch_end(self, context):
            if context.progress.epoch == 1:
                context.run.stop()

    for _ in range(3):
        run = start(with_callback(Enough()), tmp_path).wait()
        assert (run.state, run.progress.step) == ("stopped", 7)
    assert start(with_callback(Enough(), epochs=4), tmp_path).wait().progress.step == 28


def test_a_failed_run_resumes_from_before_the_failure(tmp_path):
    class Fails(tw.Callback):
        def on_batch_end(self, context):
            if context.progress.step == 11:
                raise KeyError("no such thing")

    run = start(with_callback(Fails()), tmp_path, seed=None, checkpoint_every=tw.Every(steps=4))
    wait_until(lambda: run.state == "failed")
    saved = tw.open_run(tmp_path, show=False)
    assert (saved.state, type(saved.error), saved.progress.step) == ("failed", KeyError, 11)
    resumed = start(with_callback(tw.Callback()), tmp_path).wait()
    assert [e["step"] for e in resumed.events] == [8]
    assert_same_weights(resumed.model, support.plain_loop(loader(), 3)[0])
    assert_same_record(tw.open_run(tmp_path, show=False), resumed)


@pytest.mark.parametrize("ended", [False, True])
def test_a_run_that_began_without_a_folder_can_be_saved(tmp_path, ended):
    run = start(simple(2), seed=None, paused=not ended, restore_best=True, monitor_mode="max")
    run.wait() if ended else run.advance(5)
    run.save(tmp_path / "run")
    assert_same_record(tw.open_run(tmp_path / "run", show=False), run)
    run.stop()
    resumed = start(simple(3), tmp_path / "run", monitor_mode="max").wait()
    assert_same_weights(resumed.model, support.plain_loop(loader(), 3)[0])


def test_a_failed_run_is_saved_without_its_half_step(tmp_path):
    class Fails(tw.Callback):
        def on_epoch_end(self, context):
            raise ZeroDivisionError

    run = start(with_callback(Fails()), seed=None)
    wait_until(lambda: run.state == "failed")
    run.save(tmp_path)
    assert_same_record(tw.open_run(tmp_path, show=False), run)
    assert not (tmp_path / "latest.pt").exists()
    run.rewind(5)
    run.stop()
    resumed = start(with_callback(tw.Callback()), tmp_path).wait()
    assert_same_weights(resumed.model, support.plain_loop(loader(), 3)[0])


@pytest.mark.filterwarnings("ignore:The schedule has ended")
@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_commands_and_resumes_equals_its_replay(tmp_path, seed):
    chance, make = random.Random(seed), two_phases(3)
    run = start(make, folder := tmp_path / "0", paused=True)
    for turn in range(1, 25):
        action = chance.choice(
            ["advance"] * 4
            + ["resume", "kill", "set_lr", "add_epochs", "next_phase", "undo", "rewind"]
        )
        if action in ("resume", "kill"):
            if action == "kill":
                folder = copy_live(folder, tmp_path / str(turn))
            run.stop()
            scramble()
            run = start(make, folder, paused=True)
            continue
        arguments = {
            "advance": [chance.randint(1, 4)],
            "set_lr": [chance.choice([1e-3, 5e-3])],
            "add_epochs": [1],
            "rewind": [chance.randint(0, run.progress.step)],
        }
        with contextlib.suppress(tw.CommandError):
            getattr(run, action)(*arguments.get(action, []))
    if run.state == "paused":
        run.resume()
    run.wait()
    replayed = start(make, replay=run.events).wait()
    assert_same_weights(run.model, replayed.model)
    assert curves(run.history) == curves(replayed.history)
