"""Advice is judged by how the run ends: every candidate is also trained to the end.

A fork is a task, a schedule, a rate and a step. Try 3 takes a tenth of the run for each value.
"""

import itertools
import math
import statistics
import warnings
from dataclasses import dataclass

import torch

from .pairing import report, spread, timed
from .tasks import HELD_OUT, TUNING, Task

SCHEDULES = ("cosine", "one_cycle", None)
# The rate as a multiple of the task's usual one, and the share of the run before the fork.
FORKS = ((1 / 4, 0.2), (1, 0.1), (1, 0.5), (4, 0.4))


@dataclass
class Fork:
    """Final validation losses."""

    unchanged: float
    best: float
    by_tip: float
    by_try: float
    by_offer: float | None
    cost: float


def final_loss(run) -> float:
    if run.state != "finished":
        run.resume()
    loss = run.wait().history["valid/loss"].values[-1]
    return math.inf if math.isnan(loss) else float(loss)


def fork(task: Task, scheduler: str | None, factor: float, share: float) -> Fork:
    run, length = task.start(task.lr * factor, scheduler=scheduler), task.steps // 10
    run.advance(step := int(share * task.steps))
    by_offer, offer = None, run.find_lr().lr
    plain = timed(lambda: (run.advance(length), run.evaluate(task.data()[1]), run.rewind(step)))()
    rates, tables = [run.lr / 3, run.lr, run.lr * 3], []
    seconds = timed(lambda: tables.append(run.try_out("lr", rates, steps=length)))()
    kept, ends = run.branch.name, {}
    for name in tables[0]["branch"]:
        if name != run.branch.name:
            run.switch(name)
        ends[name] = final_loss(run)
    unchanged, by_tip = (
        ends[tables[0]["branch"][i]] for i in (1, tables[0]["valid/loss"].argmin())
    )
    if offer:
        run.rewind(step), run.set_lr(offer, peak=True)
        by_offer = final_loss(run)
    return Fork(unchanged, min(ends.values()), by_tip, ends[kept], by_offer, seconds / plain / 3)


def forks(task: Task) -> list[Fork]:
    chosen = FORKS if task.steps >= 1000 else FORKS[::3]
    return [fork(task, each, *at) for each, at in itertools.product(SCHEDULES, chosen)]


def summary(found: list[Fork]) -> dict[str, str]:
    def judged(ends: list[float]) -> str:
        pairs = list(zip(ends, found, strict=True))
        worse = sum(end > 1.01 * each.unchanged for end, each in pairs)
        excess = statistics.mean(max(end / each.best - 1, 0) for end, each in pairs)
        return f"{worse} of {len(found)} over 1% worse than no change, {excess:.1%} above the best"

    offers = sum(each.by_offer is not None for each in found)
    return {
        "no change": judged([each.unchanged for each in found]),
        "the loss at the trial's tip": judged([each.by_tip for each in found]),
        "Try 3": judged([each.by_try for each in found]),
        f"Find rate, with {offers} offers": judged([x.by_offer or x.unchanged for x in found]),
        "Try 3's time, against three plain trials": spread([each.cost for each in found], "×"),
    }


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", RuntimeWarning)  # some candidates explode
    for title, tasks in (("Tuning tasks", TUNING), ("Held-out tasks", HELD_OUT)):
        report(title, summary([each for task in tasks.values() for each in forks(task)]))


if __name__ == "__main__":
    main()
