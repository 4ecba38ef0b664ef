"""Misses and false alarms: a rate is raised by hand, over a grid of models, rates and steps.

A plain loop records each run's losses, and the alarm's own detector then reads them. A run is
ruined if it ends with under half the accuracy of the one left alone, and sound if it is
within five points.
"""

import copy
import itertools
import math
from collections import Counter

import torch
from torch import nn

from trainwidget.plugins.alarms.detector import LATELY, Detector

from . import cases
from .pairing import report

AFTER = 150  # steps after the raise
RAISED_AT = (10, 20, 43, 150)
FACTORS = (2, 5, 20, 60, 300, 1000)


def deep() -> nn.Module:
    layers = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    return nn.Sequential(*layers)


def smooth() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))


MODELS = (cases.mlp, deep, smooth)
OPTIMIZERS = (
    lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    lambda weights: torch.optim.Adam(weights, 3e-3),
)


def train(model, optimizer, steps: range) -> list[float]:
    (x, y), losses = cases.digits()[0], []
    for step in steps:
        rows = torch.randint(len(y), [32], generator=torch.Generator().manual_seed(step))
        loss = nn.functional.cross_entropy(model(x[rows]), y[rows])
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    return losses


def outcome(start, step: int, factor: float) -> tuple[list[float], float]:
    (model, optimizer), (x, y) = copy.deepcopy(start), cases.digits()[1]
    optimizer.param_groups[0]["lr"] *= factor
    losses = train(model, optimizer, range(step, step + AFTER))
    return losses, (model(x).argmax(1) == y).float().mean().item()


def alarms(before: list[float], after: list[float]) -> dict[str, bool]:
    detector, exploded, fell_back = Detector(), False, False
    for step, loss in enumerate(before + after, 1):
        if step == len(before) + 1:
            detector.rate_was_raised(len(before), before[-LATELY:])
        if not math.isfinite(loss):
            exploded = True
            break
        exploded |= detector.see(step, loss, 32)
        fell_back |= detector.setback.see(step, loss)
    return {"thresholds alone": exploded, "with the setback": exploded or fell_back}


def main() -> None:
    torch.set_num_threads(1)
    runs, sounded = Counter(), Counter()
    for make, optimize, step in itertools.product(MODELS, OPTIMIZERS, RAISED_AT):
        torch.manual_seed(0)
        start = (model := make()), optimize(model.parameters())
        before = train(*start, range(step))
        _, usual = outcome(start, step, 1)
        for factor in FACTORS:
            after, accuracy = outcome(start, step, factor)
            kind = "ruined" if accuracy < usual / 2 else "harmed"
            runs[kind := "sound" if accuracy > usual - 0.05 else kind] += 1
            sounded.update((kind, rule) for rule, alarm in alarms(before, after).items() if alarm)
    rules = "thresholds alone", "with the setback"
    report(
        "Runs in which the alarm sounded",
        {f"{k}, {r}": f"{sounded[k, r]} of {runs[k]}" for k in sorted(runs) for r in rules},
    )


if __name__ == "__main__":
    main()
