"""Advice for SGD under one-cycle, in warm-ups and at step 0, in a watched loop too.

``python -m benchmarks.offers [tuning] [held-out] [--slow-steps]``. Each is trained to the end.
With ``--slow-steps`` no time is granted to play the rest of a run out, as with a large model.
"""

import itertools
import math
import statistics
import sys
import warnings
from functools import partial

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import trainwidget as tw
from trainwidget.features.advice import rollout

from . import cases
from .advice import final_loss
from .diagnosis.jobs import cnn, data, mlp
from .pairing import report
from .tasks import SGD, Task, character_mlp, characters, friedman, regressor, shape_cnn, shapes

STEPS, WARM_UP = 400, 120


def pictures():
    x, y = data("pictures")
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


TASKS = {
    "tuning": [
        Task(cases.digits, partial(mlp, 64, 64, 64, 10), SGD, 0.2, steps=STEPS),
        Task(friedman, regressor, SGD, 0.05, torch.nn.MSELoss(), STEPS),
    ],
    "held-out": [
        Task(pictures, cnn, SGD, 0.1, steps=STEPS),
        Task(characters, character_mlp, SGD, 0.3, steps=STEPS),
        Task(shapes, shape_cnn, SGD, 0.1, steps=STEPS),
    ],
}
# The schedule, its peak as a multiple of the task's usual one, and the step of the advice.
FORKS = [
    *[("one_cycle", 1, step) for step in (0, 60, 200)],
    ("one_cycle", 1 / 20, 0),
    ("warm-up", 1 / 2, 30),
    ("warm-up", 1 / 20, 60),
    ("constant", 1 / 2, 0),
    ("constant", 1 / 2, 200),
]


def in_trainer(task, schedule, lr):
    options = {
        "one_cycle": {"scheduler": "one_cycle"},
        "warm-up": {"scheduler": "cosine", "warmup": WARM_UP},
    }
    return task.start(lr, **options.get(schedule, {}))


def scheduler_of(optimizer, schedule, lr):
    if schedule == "one_cycle":
        return lr_scheduler.OneCycleLR(optimizer, lr, STEPS + 1)
    if schedule == "warm-up":
        rise = lr_scheduler.LinearLR(optimizer, 1 / WARM_UP, total_iters=WARM_UP)
        fall = lr_scheduler.CosineAnnealingLR(optimizer, STEPS - WARM_UP)
        return lr_scheduler.SequentialLR(optimizer, [rise, fall], [WARM_UP])
    return None


def watched(task, schedule, lr):
    torch.manual_seed(0)
    model, (train, valid) = task.model(), task.data()
    optimizer = task.optimizer(model.parameters(), lr)
    scheduler = scheduler_of(optimizer, schedule, lr)
    length = 200 if len(train[0]) >= 200 * task.batch else 40  # so that the epochs are whole
    samples = TensorDataset(*(each[: length * task.batch] for each in train))
    loader = DataLoader(samples, task.batch, shuffle=True)

    def loop(run):
        for _ in run.epochs(STEPS // length):
            model.train()
            for x, y in run.batches(loader):
                optimizer.zero_grad()
                (loss := task.loss(model(x), y)).backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
                run.log(loss=loss)
            model.eval()
            with torch.no_grad():
                run.log({"valid/loss": task.loss(model(valid[0]), valid[1])})

    return tw.watch(optimizer, model=model, paused=True, show=False).start(loop)


def ending(run):
    try:
        return final_loss(run)
    except FloatingPointError:
        return math.inf


def fork(task, start, schedule, factor, step):
    """The final loss after each piece of advice, as a multiple of that with no change, or None."""
    run = start(task, schedule, task.lr * factor)
    if step := step or 2 * (start is watched):  # it has to have recorded a step
        run.advance(step)
    offer, unchanged, found = run.find_lr().lr, ending(run), {"Find rate": None, "Try 3": None}
    if offer:
        run.rewind(step), run.set_lr(offer, peak=True)
        found["Find rate"] = ending(run) / unchanged
    run.rewind(step)
    rate = run.lr
    run.try_out("lr", [rate / 3, rate, rate * 3], steps=STEPS // 10)
    if any(each["kind"] == "set_lr" and each["lr"] != rate for each in run.events):
        found["Try 3"] = ending(run) / unchanged
    run.stop()
    print(
        f"  {start.__name__}, {schedule} at {task.lr * factor:g}, step {step}: {found}", flush=True
    )
    return found


def judged(ratios):
    changed = [each for each in ratios if each is not None]
    worse = f"{sum(each > 1.01 for each in changed)} of {len(ratios)} over 1% worse than no change"
    gain = f", with a median gain of {1 - statistics.median(changed):.0%}" if changed else ""
    return f"{worse}; {len(changed)} changes{gain}"


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # some candidates explode
    if "--slow-steps" in sys.argv:
        rollout.MAX_SECONDS = 0
    for half in [each for each in TASKS if each in sys.argv] or TASKS:
        for start in (in_trainer, watched):
            forks = itertools.product(TASKS[half], FORKS)
            found = [fork(task, start, *at) for task, at in forks]
            figures = {name: judged([each[name] for each in found]) for name in found[0]}
            report(f"{half}, {start.__name__}", figures)


if __name__ == "__main__":
    main()
