"""The contract's job in watched loops on two ranks, against the same job unwatched on them.

Rank 0 steers through the folder, as an attached notebook does. Each scenario asserts on both ranks,
and leaves a file if it has passed.
"""

import faulthandler
import itertools
import os
import shutil
import sys
import threading
import time
import warnings
from datetime import timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import accelerate
import lightning
import torch
from torch import distributed as dist
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import trainwidget as tw
from tests.contract import loops
from tests.contract.loops import has
from tests.support import assert_same_weights, kinds, wait_until
from trainwidget.loop.ranks import peers
from trainwidget.storage import locks

RANK = int(os.environ.get("RANK", 0))
SHORT_TIMEOUT = 3
LIMIT = 1.0  # seconds
_JOBS = itertools.count()


class OnRanks:
    """Twice the data, so that each rank still takes 24 steps. Each draws its own dropout."""

    def __init__(self, spoilt=None):
        self.accumulate = 2 * self.accumulate
        super().__init__(spoilt)
        torch.manual_seed(1 + RANK)


class Plain(OnRanks, loops.Loop):
    def __init__(self, spoilt=None):
        super().__init__(spoilt)
        self.wrapper, self.seen = DistributedDataParallel(self.model), []
        self.loader = DataLoader(self.loader.dataset, 16, sampler=DistributedSampler(self.x))

    def train(self, run):
        for epoch in run.epochs(loops.EPOCHS):
            self.loader.sampler.set_epoch(epoch)
            for x, y in run.batches(self.loader):
                self.optimizer.zero_grad()
                (loss := cross_entropy(self.wrapper(x), y)).backward()
                self.optimizer.step(), self.scheduler.step()
                self.seen.append(loss.item())
                run.log(loss=loss)
                if RANK == 1:
                    run.log(only_there=7)
            if RANK == 0:
                self.validate(run)

    def fit(self, **options):
        own = {"model": self.wrapper, "state": [self.seen], "show": False}
        with tw.watch(self.optimizer, **own | options) as run:
            self.train(run)
        return run


class Accelerate(OnRanks, loops.Loop):
    def __init__(self, spoilt=None):
        super().__init__(spoilt)
        self.accelerator = accelerate.Accelerator(cpu=True)
        self.prepared = self.accelerator.prepare(self.model, self.optimizer, self.loader)

    def train(self, run):
        (model, optimizer, loader), accelerator = self.prepared, self.accelerator
        for _ in run.epochs(loops.EPOCHS):
            for x, y in run.batches(loader):
                accelerator.backward(loss := cross_entropy(model(x), y))
                optimizer.step(), self.scheduler.step(), optimizer.zero_grad()
                run.log(loss=loss)
            self.validate(run)

    def fit(self, **options):
        with tw.watch(self.prepared[1], model=self.prepared[0], show=False, **options) as run:
            self.train(run)
        return run


class Lightning(OnRanks, loops.Lightning):
    def arguments(self, **options):
        return super().arguments(devices=2, strategy="ddp", **options)

    def fit(self, **options):
        watch = tw.lightning.Watch(show=False, **options)
        lightning.Trainer.fit(*self.arguments(callbacks=[watch]))
        return watch.run


class HuggingFace(OnRanks, loops.HuggingFace):
    def made(self, callbacks=None):
        # A folder for each job. Among an earlier job's later checkpoints, rank 0 would remove a
        # new one while rank 1 is writing to it.
        self.home = SimpleNamespace(name=str(HOME / f"out-{next(_JOBS)}"))
        own = {"save_strategy": "steps", "save_steps": 8}
        return super().made(callbacks, ddp_backend="gloo", save_total_limit=1, **own)

    def fit(self, **options):
        self.made([watch := tw.transformers.Watch(show=False, **options)]).train()
        return watch.run


@cache
def unwatched(kind, at=None, rate=None):
    return kind().unwatched(at, rate)[-1]


def steered(loop, folder, steer, **options):
    """The run begins paused, and is resumed once ``steer`` is through."""
    failures = []

    def hand():
        try:
            wait_until(lambda: (folder / "status.json").exists())
            job = tw.open_run(folder, show=False)
            wait_until(lambda: job.state == "paused")
            steer(job)
            if job.state == "paused":
                job.resume()
        except BaseException as failure:
            failures.append(failure)
            tw.open_run(folder, show=False).stop()

    thread = threading.Thread(target=hand if RANK == 0 else None)
    thread.start()
    run = loop.fit(folder=folder, paused=True, **options)
    thread.join()
    for failure in failures:
        raise failure
    ours = {name: each.values.tolist() for name, each in run.history.items()}, run.events
    dist.all_gather_object(all_ranks := [None, None], repr(ours))
    assert all_ranks[0] == all_ranks[1]
    return run


def undo_trials_and_knobs_leave_no_trace(kind, folder):
    def steer(job):
        job.advance(5), job.set_lr(1e-4), job.set_knob("dropout", 0.5), job.advance(13)
        job.undo(), job.undo()
        job.try_out("lr", [1e-4, 1e-3], steps=8), job.undo(), job.rewind(2)
        job.advance(5), job.set_lr(1e-3)

    expected = unwatched(kind, 7, 1e-3)
    run = steered(loop := kind(), folder, steer, knobs=["dropout"])
    assert (run.state, run.progress.step, run.untracked) == ("finished", 24, ())
    assert has(loop, expected) and run.best is not None


def a_ruin_is_rescued(kind, folder):
    expected = unwatched(kind)
    run = steered(loop := kind(), folder, lambda x: (x.advance(12), x.set_lr(1e3)), rescue=True)
    assert kinds(run).count("rescue") == 1 and has(loop, expected)


def it_cools_down(kind, folder):
    run = steered(loop := kind(), folder, lambda job: (job.advance(10), job.cool_down(4)))
    assert (run.state, run.progress.step) == ("finished", 14)
    (again := kind()).fit(replay=run.events)
    assert has(again, loop.model.parameters())


def it_resumes_after_a_kill_with_its_undo(kind, folder):
    def kill(job):
        job.advance(3), job.set_lr(1e-3), job.advance(11)
        for name in ("one", "two"):
            shutil.copytree(
                folder / "run", folder / name, ignore=shutil.ignore_patterns("writer.*")
            )
        job.stop()

    changed, plain = unwatched(kind, 3, 1e-3), unwatched(kind)
    steered(kind(), folder / "run", kill)
    (loop := kind()).fit(folder=folder / "one", if_exists="resume")
    assert has(loop, changed)
    if RANK == 0:
        (folder / "two/status.json").unlink()  # so that the hand waits for the job
    dist.barrier()
    steered(loop := kind(), folder / "two", lambda job: job.undo(), if_exists="resume")
    assert has(loop, plain)


def it_stops_at_rank_0s_max_time_and_goes_on(kind, folder):
    def dawdle(*_):
        if RANK == 0 and next(steps) == 8:
            time.sleep(LIMIT)

    expected, told, steps = unwatched(kind), [], itertools.count(1)
    options = {"folder": folder / "run", "if_exists": "resume", "notify": told.append}
    (loop := kind()).optimizer.register_step_post_hook(dawdle)
    run = loop.fit(max_time=3600 if RANK else LIMIT, **options)
    dist.all_gather_object(ends := [None, None], (run.state, run.progress.step))
    assert ends[0] == ends[1] and run.state == "stopped"
    run = (loop := kind()).fit(max_time=1e-9 if RANK else 3600, **options)
    assert run.state == "finished" and has(loop, expected) and len(told) == (0 if RANK else 2)
    run.save_weights(file := folder / f"{RANK}.pt", best=False)
    if RANK == 0:
        saved = {name.removeprefix("net."): each for name, each in torch.load(file).items()}
        assert_same_weights(saved, loop.model)
    assert file.exists() == (RANK == 0)


def a_value_is_the_mean_or_one_ranks_own(folder):
    run = (loop := Plain()).fit()
    dist.all_gather_object(seen := [None, None], loop.seen)
    means = torch.tensor(seen, dtype=torch.float64).mean(0)
    torch.testing.assert_close(torch.tensor(run.history["train/loss"].values), means)
    assert seen[0] != seen[1] and run.history["train/only_there"].values.tolist() == [7] * 24
    assert run.history["valid/loss"].steps.tolist() == [6, 12, 18, 24]
    assert all("valid/loss" in row for row in run.history.epochs)


def a_pause_outlasts_the_timeout(folder):
    def wait(job):
        began = time.monotonic()
        wait_until(lambda: time.monotonic() - began > SHORT_TIMEOUT * 1.2)

    usual, peers.TIMEOUT = peers.TIMEOUT, timedelta(seconds=SHORT_TIMEOUT)
    assert steered(Plain(), folder, wait).state == "finished"
    peers.TIMEOUT = usual


def a_lost_rank_is_named_and_the_checkpoint_stays(folder):
    """It comes last, since the default group does not outlive it."""
    loop = Plain()
    if RANK == 1:
        loop.model.register_forward_hook(lambda *_: os._exit(0) if len(loop.seen) == 9 else None)
        (folder.parent / f"{folder.name}-1").touch()
    try:
        loop.fit(folder=folder, checkpoint_every=tw.Every(steps=4))
    except peers.RankLostError as error:
        assert "Rank 0 has lost rank 1" in str(error)
        assert torch.load(folder / "latest.pt")["progress"]["step"] == 8
        assert tw.open_run(folder, show=False).state == "failed"
    else:
        raise AssertionError("The run has gone on alone.")


KINDS = [Plain, Accelerate, Lightning, HuggingFace]
IN_EVERY_LOOP = [
    undo_trials_and_knobs_leave_no_trace,
    a_ruin_is_rescued,
    it_cools_down,
    it_stops_at_rank_0s_max_time_and_goes_on,
    it_resumes_after_a_kill_with_its_undo,
]
IN_ONE = [
    a_value_is_the_mean_or_one_ranks_own,
    a_pause_outlasts_the_timeout,
    a_lost_rank_is_named_and_the_checkpoint_stays,
]
SCENARIOS = {f"{x.__name__}-{k.__name__}": (x, k) for k in KINDS for x in IN_EVERY_LOOP}
SCENARIOS |= {each.__name__: (each,) for each in IN_ONE}

if __name__ == "__main__":
    HOME = Path(sys.argv[1])
    locks._DEAD_AFTER_SECONDS = 0.0  # a copy of a folder stands for a killed job
    warnings.filterwarnings("error", category=RuntimeWarning)
    dist.init_process_group("gloo")
    for name, (scenario, *kind) in SCENARIOS.items():
        if all(word in name for word in sys.argv[2:]):
            faulthandler.dump_traceback_later(60, exit=True)  # ranks that are out of step hang
            scenario(*kind, HOME / name)
            (HOME / f"{name}-{RANK}").touch()
    os._exit(0)
